-- images/index.db as format version 1 lays it out. Never edit this to make a test pass.
-- ARCHIVE stands for the SHA-256 of the lower layer's tar.
PRAGMA journal_mode = WAL;
PRAGMA user_version = 1;

CREATE TABLE images (id TEXT PRIMARY KEY, record TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE refs (
    name TEXT PRIMARY KEY,
    image TEXT NOT NULL REFERENCES images ON DELETE CASCADE,
    created INTEGER NOT NULL,
    updated INTEGER NOT NULL
) WITHOUT ROWID;
CREATE INDEX refs_by_image ON refs (image);

INSERT INTO images VALUES
    ('im-0000000000000000000001', '{
  "id": "im-0000000000000000000001", "origin": "imported",
  "layers": [
    {"id": "00000000000000000000000000000001", "archive": {"hash": "ARCHIVE", "dialect": "Oci"}}],
  "config": {"env": [["PATH", "/bin"]], "workdir": null, "entrypoint": [], "cmd": [], "shell": []},
  "stand_ins": [], "root": null, "scope": null, "created": 1700000000, "expires": null}'),
    ('im-0000000000000000000002', '{
  "id": "im-0000000000000000000002", "origin": "snapshot",
  "layers": [
    {"id": "00000000000000000000000000000001", "archive": {"hash": "ARCHIVE", "dialect": "Oci"}},
    {"id": "00000000000000000000000000000002", "archive": null}],
  "config": {"env": [["PATH", "/bin"]], "workdir": null, "entrypoint": [], "cmd": [], "shell": []},
  "stand_ins": [], "root": null, "scope": "", "created": 1700000000, "expires": null}');

-- A name is looked up by this exact text.
INSERT INTO refs VALUES
    ('{"kind":"tag","name":"tiny:1"}', 'im-0000000000000000000001', 1700000000, 1700000000),
    ('{"kind":{"published":{"scope":"","environment":"main"}},"name":"saved:latest"}',
     'im-0000000000000000000002', 1700000000, 1700000000);
