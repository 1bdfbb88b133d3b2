-- state.db as format version 1 lays it out. Never edit this to make a test pass.
PRAGMA journal_mode = WAL;
PRAGMA user_version = 1;

CREATE TABLE objects (
    id TEXT PRIMARY KEY, kind TEXT NOT NULL, environment TEXT NOT NULL, name TEXT,
    created_at REAL NOT NULL, body TEXT NOT NULL);
CREATE UNIQUE INDEX objects_by_name ON objects (kind, environment, name);
CREATE INDEX objects_by_age ON objects (kind, environment, created_at);
CREATE TABLE records (
    id TEXT PRIMARY KEY, daemon TEXT NOT NULL, app_id TEXT NOT NULL, name TEXT,
    created_at REAL NOT NULL, ended INTEGER NOT NULL, body TEXT NOT NULL);
CREATE INDEX records_by_age ON records (created_at);
CREATE INDEX records_by_daemon ON records (daemon, created_at);
CREATE INDEX records_by_name ON records (app_id, name, created_at) WHERE name IS NOT NULL;
CREATE INDEX records_running ON records (daemon) WHERE NOT ended;

INSERT INTO objects VALUES
    ('en-0000000000000000000001', 'Environment', 'main', 'main', 1700000000.0, '{}'),
    ('st-0000000000000000000001', 'Secret', 'main', 'keys', 1700000000.0,
     '{"values": {"API_KEY": "sésame"}}'),
    ('vo-0000000000000000000001', 'Volume', 'main', 'data', 1700000000.0,
     '{"version": "V2", "daemon": null}'),
    ('ap-0000000000000000000001', 'App', 'main', 'old-app', 1700000000.0,
     '{"description": "old-app", "state": "deployed", "daemon": "000000000001", "tags": {},
       "functions": {}, "version": 0, "deployed_at": 1700000000.0, "stopped_at": null}');

-- Records are dropped by the age in this column, so it holds the present time.
INSERT INTO records VALUES
    ('sb-01HF7YAT000000000000000001', '000000000001', 'ap-0000000000000000000001', 'worker',
     strftime('%s', 'now'), 1, '{
  "id": "sb-01HF7YAT000000000000000001", "daemon": "000000000001", "created_at": 1700000000.0,
  "definition": {
    "app_id": "ap-0000000000000000000001", "app_name": "old-app", "environment": "main",
    "image_id": "im-0000000000000000000001", "stand_ins": [], "timeout": 300.0, "idle_timeout": null,
    "resources": {
      "memory_request": 134217728, "memory_limit": 268435456, "cpu_request": null, "cpu_limit": null},
    "block_network": true, "exit_snapshot": false, "function_id": null, "parent": null},
  "labels": {"name": "worker", "tags": {"kind": "kept"}},
  "status": {
    "phase": {"terminated": {
      "reason": "failed", "exit_code": 3, "detail": null, "injected": false, "victim": null}},
    "since": 1700000009.0, "started_at": 1700000001.0, "ready_at": 1700000001.0},
  "history": {
    "usage": {
      "memory_bytes": 61440, "peak_memory_bytes": 524288, "cpu_seconds": 0.25,
      "throttled_seconds": 0.0, "pids_refused": 0},
    "samples": [{"at": 1700000002.0, "memory_bytes": 61440, "cpu_seconds": 0.25}],
    "exec_count": 1,
    "connections": [{
      "at": {"secs_since_epoch": 1700000003, "nanos_since_epoch": 0}, "host": "192.0.2.1",
      "name": null, "port": 80, "allowed": false, "rule": "block_network", "count": 1}],
    "exit_snapshot": null, "leaked": false, "injected": []},
  "main": {
    "id": "main", "argv": ["work"], "container": null,
    "received_at": 1700000000.0, "started_at": 1700000001.0, "finished_at": 1700000009.0,
    "outcome": {"code": 3}, "waited": true, "stdin_bytes": 0,
    "stdout": {"bytes": 5, "read": false, "end": "done\n", "whole": true},
    "stderr": {"bytes": 0, "read": false, "end": "", "whole": true}},
  "execs": [{
    "id": "first", "argv": ["echo", "hi"], "container": null,
    "received_at": 1700000002.0, "started_at": 1700000002.0, "finished_at": 1700000003.0,
    "outcome": {"code": 0}, "waited": true, "stdin_bytes": 0,
    "stdout": {"bytes": 3, "read": true, "end": "hi\n", "whole": true},
    "stderr": {"bytes": 0, "read": true, "end": "", "whole": true}}]}');
