-- Format version 1 of collections.db. Times are seconds since 1970.

-- `size` counts a Dict's entries or a Queue's items. An ephemeral one has a daemon and no name.
CREATE TABLE collections (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, kind TEXT NOT NULL,
    environment TEXT NOT NULL, name TEXT, daemon TEXT, created_at REAL NOT NULL,
    size INTEGER NOT NULL DEFAULT 0, partitions INTEGER NOT NULL DEFAULT 0);
CREATE UNIQUE INDEX collections_by_name ON collections (kind, environment, name);
CREATE INDEX collections_by_age ON collections (kind, environment, created_at);

CREATE TABLE entries (
    number INTEGER PRIMARY KEY, dict INTEGER NOT NULL REFERENCES collections ON DELETE CASCADE,
    expires_at REAL NOT NULL, key BLOB NOT NULL, value BLOB NOT NULL);
CREATE UNIQUE INDEX entries_by_key ON entries (dict, key);
CREATE INDEX entries_by_expiry ON entries (dict, expires_at);
CREATE INDEX entries_in_order ON entries (dict);
CREATE TRIGGER entry_added AFTER INSERT ON entries BEGIN
    UPDATE collections SET size = size + 1 WHERE number = new.dict;
END;
CREATE TRIGGER entry_removed AFTER DELETE ON entries BEGIN
    UPDATE collections SET size = size - 1 WHERE number = old.dict;
END;

-- A partition has a row only while it has items.
CREATE TABLE partitions (
    number INTEGER PRIMARY KEY, queue INTEGER NOT NULL REFERENCES collections ON DELETE CASCADE,
    key BLOB NOT NULL, expires_at REAL NOT NULL, items INTEGER NOT NULL, bytes INTEGER NOT NULL);
CREATE UNIQUE INDEX partitions_by_key ON partitions (queue, key);
CREATE INDEX partitions_by_expiry ON partitions (queue, expires_at);
CREATE TRIGGER partition_added AFTER INSERT ON partitions BEGIN
    UPDATE collections SET size = size + new.items, partitions = partitions + 1
    WHERE number = new.queue;
END;
CREATE TRIGGER partition_changed AFTER UPDATE OF items ON partitions BEGIN
    UPDATE collections SET size = size + new.items - old.items WHERE number = new.queue;
END;
CREATE TRIGGER partition_removed AFTER DELETE ON partitions BEGIN
    UPDATE collections SET size = size - old.items, partitions = partitions - 1
    WHERE number = old.queue;
END;

-- No number is used twice, since a client that iterates keeps the last one as its place.
CREATE TABLE items (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    partition INTEGER NOT NULL REFERENCES partitions ON DELETE CASCADE, value BLOB NOT NULL);
CREATE INDEX items_in_order ON items (partition);

INSERT INTO collections (number, id, kind, environment, name, created_at) VALUES
    (1, 'di-0000000000000000000001', 'Dict', 'main', 'scores', 1700000000),
    (2, 'qu-0000000000000000000001', 'Queue', 'main', 'jobs', 1700000000);
-- The pickles of "key", 1, 2 and 3.
INSERT INTO entries VALUES (1, 1, 1e11, x'80049507000000000000008c036b6579942e', x'80044b012e');
INSERT INTO partitions VALUES (1, 2, x'', 1e11, 2, 10);
INSERT INTO items VALUES (1, 1, x'80044b022e'), (2, 1, x'80044b032e');
PRAGMA user_version = 1;
PRAGMA journal_mode = WAL;
