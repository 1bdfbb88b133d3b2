-- state.db as format version 2 lays it out. Never edit this to make a test pass.
PRAGMA journal_mode = WAL;
PRAGMA user_version = 2;

BEGIN TRANSACTION;
CREATE TABLE daemons_seen (daemon TEXT PRIMARY KEY, at REAL NOT NULL) WITHOUT ROWID;
CREATE TABLE objects (
        id TEXT PRIMARY KEY, kind TEXT NOT NULL, environment TEXT NOT NULL, name TEXT,
        created_at REAL NOT NULL, body TEXT NOT NULL);
INSERT INTO "objects" VALUES('st-LnkQeRVrtLtJh8fFngJ3cz','Secret','main','keys',1798557919.59157,'{"values":{"API_KEY":"sésame"}}');
INSERT INTO "objects" VALUES('ap-F8JYeZVqEg4yjwKXVUUGv3','App','main','old-app',1.79855791972404599195e+09,'{"description":"old-app","state":"deployed","daemon":"qic799nchcfu","tags":{},"functions":{},"classes":{},"is_being_deployed":false,"version":0,"deployed_at":1798557919.723935,"stopped_at":null}');
CREATE TABLE record_commands (
    record INTEGER NOT NULL REFERENCES records ON DELETE CASCADE,
    position INTEGER NOT NULL, text TEXT NOT NULL, PRIMARY KEY (record, position)) WITHOUT ROWID;
INSERT INTO "record_commands" VALUES(1,0,'sh -c echo done; read x; exit 3');
INSERT INTO "record_commands" VALUES(1,1,'sh -c echo hi; echo oops >&2; echo left > /left; exit 4');
CREATE TABLE record_execs (
    record INTEGER NOT NULL REFERENCES records ON DELETE CASCADE,
    position INTEGER NOT NULL, body TEXT NOT NULL, PRIMARY KEY (record, position));
INSERT INTO "record_execs" VALUES(1,1,'{"id":"dc54cd363eba427cb016fc5741954f5c","number":1,"argv":["sh","-c","echo hi; echo oops >&2; echo left > /left; exit 4"],"container":null,"received_at":1798557920.465383,"started_at":1798557920.519357,"finished_at":1798557920.535363,"outcome":{"code":4},"waited":true,"stdin_bytes":0,"stdout":{"bytes":3,"read":true,"end":"hi\n","whole":true,"held_open":false},"stderr":{"bytes":5,"read":true,"end":"oops\n","whole":true,"held_open":false},"tree":[],"ran_out_of_memory":false}');
CREATE TABLE record_samples (
    record INTEGER NOT NULL REFERENCES records ON DELETE CASCADE,
    at REAL NOT NULL, memory_bytes INTEGER NOT NULL, cpu_seconds REAL NOT NULL,
    PRIMARY KEY (record, at)) WITHOUT ROWID;
INSERT INTO "record_samples" VALUES(1,1.79855792067406892783e+09,126976,0.003457489);
INSERT INTO "record_samples" VALUES(1,1.79855792076300406451e+09,69632,0.003707013);
CREATE TABLE records (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, daemon TEXT NOT NULL,
    created_at REAL NOT NULL, role TEXT NOT NULL, parent_id TEXT, app_id TEXT NOT NULL,
    app TEXT NOT NULL, name TEXT,
    -- Each tag as NAME=VALUE, with a newline before and after it.
    tags TEXT NOT NULL,
    -- The termination reason once there is one, and the phase until then; or 'damaged'.
    state TEXT NOT NULL,
    ended INTEGER NOT NULL, failed INTEGER NOT NULL, denied INTEGER NOT NULL, raised INTEGER NOT NULL,
    -- What its kept output takes on the disk, or 0 once that has made room.
    output_bytes INTEGER NOT NULL,
    body TEXT NOT NULL);
INSERT INTO "records" VALUES(1,'sb-01HF7YAT000000000000000002','qic799nchcfu',1798557920.28934,'user',NULL,'ap-F8JYeZVqEg4yjwKXVUUGv3','old-app','worker','
kind=kept
','failed',1,1,0,0,285,'{"id":"sb-01HF7YAT000000000000000002","daemon":"qic799nchcfu","created_at":1798557920.28934,"definition":{"app_id":"ap-F8JYeZVqEg4yjwKXVUUGv3","app_name":"old-app","environment":"main","image_id":"im-24e68da497abb1c9434ed9","stand_ins":[],"workdir":"/","timeout":300.0,"idle_timeout":null,"resources":{"memory_request":null,"memory_limit":null,"cpu_request":null,"cpu_limit":null},"is_measured":true,"block_network":true,"exit_snapshot":false,"role":"user","runtime":"container","parent":null},"labels":{"name":"worker","tags":{"kind":"kept"}},"status":{"phase":{"terminated":{"reason":"failed","exit_code":3,"detail":null,"injected":false,"victim":null,"is_host_failure":false}},"since":1798557920.796984,"started_at":1798557920.459769,"ready_at":1798557920.459769},"history":{"usage":{"memory_bytes":69632,"peak_memory_bytes":520192,"cpu_seconds":0.003707013,"throttled_seconds":0.0,"pids_refused":0},"samples":[],"exec_count":1,"command_count":1,"failed_commands":1,"raised_inputs":0,"kept_output_bytes":285,"largest":[],"connections":[],"exit_snapshot":null,"leaked":false,"files_were_kept":true,"injected":[],"differences":[]},"main":{"id":"main","number":null,"argv":["sh","-c","echo done; read x; exit 3"],"container":null,"received_at":1798557920.289387,"started_at":1798557920.459683,"finished_at":1798557920.759939,"outcome":{"code":3},"waited":true,"stdin_bytes":0,"stdout":{"bytes":5,"read":false,"end":"done\n","whole":true,"held_open":false},"stderr":{"bytes":0,"read":false,"end":"","whole":true,"held_open":false},"tree":[],"ran_out_of_memory":false},"execs":[],"sidecars":[]}');
CREATE UNIQUE INDEX objects_by_name ON objects (kind, environment, name);
CREATE INDEX objects_by_age ON objects (kind, environment, created_at);
CREATE INDEX records_by_age ON records (
    created_at, role, state, ended, failed, denied, raised, app_id, app, name, tags, id, parent_id);
CREATE INDEX records_by_daemon ON records (daemon, created_at);
CREATE INDEX records_by_name ON records (name, created_at) WHERE name IS NOT NULL;
CREATE INDEX records_running ON records (daemon) WHERE NOT ended;
CREATE INDEX records_with_output ON records (created_at, ended, output_bytes) WHERE output_bytes > 0;
CREATE INDEX records_damaged ON records (state) WHERE state = 'damaged';
COMMIT;

-- Records are dropped by the age in this column, so it holds the present time.
UPDATE records SET created_at = strftime('%s', 'now');
