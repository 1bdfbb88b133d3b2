-- Version 1 kept a record as one JSON value. Now its execs and samples are rows of their own, and
-- what a search asks for is in columns.
ALTER TABLE records RENAME TO old_records;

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
CREATE TABLE record_execs (
    record INTEGER NOT NULL REFERENCES records ON DELETE CASCADE,
    position INTEGER NOT NULL, body TEXT NOT NULL, PRIMARY KEY (record, position));
CREATE TABLE record_samples (
    record INTEGER NOT NULL REFERENCES records ON DELETE CASCADE,
    at REAL NOT NULL, memory_bytes INTEGER NOT NULL, cpu_seconds REAL NOT NULL,
    PRIMARY KEY (record, at)) WITHOUT ROWID;
-- The start of each command, apart from its output so that a search reads little.
CREATE TABLE record_commands (
    record INTEGER NOT NULL REFERENCES records ON DELETE CASCADE,
    position INTEGER NOT NULL, text TEXT NOT NULL, PRIMARY KEY (record, position)) WITHOUT ROWID;
-- When each daemon with running sandboxes was last known to live.
CREATE TABLE daemons_seen (daemon TEXT PRIMARY KEY, at REAL NOT NULL) WITHOUT ROWID;

DELETE FROM old_records WHERE NOT json_valid(body);

INSERT INTO records
SELECT old.rowid, old.id, daemon, created_at, iif(function_id IS NULL, 'user', 'function'),
    body ->> '$.definition.parent.sandbox_id', app_id, coalesce(body ->> '$.definition.app_name', ''), name,
    coalesce((SELECT group_concat(char(10) || key || '=' || value || char(10), '') FROM json_each(body, '$.labels.tags')), ''),
    coalesce(reason, 'ready'), ended,
    failed_commands > 0
        OR coalesce(reason NOT IN ('exited', 'user_terminated', 'app_stopped', 'idle_timeout'), 0),
    EXISTS (SELECT 1 FROM json_each(body, '$.history.connections') WHERE type = 'object' AND NOT value ->> 'allowed'),
    0, 0,
    json_set(
        json_remove(body, '$.execs', '$.history.samples', '$.definition.function_id'),
        '$.history.failed_commands', failed_commands,
        '$.history.command_count', (SELECT count(*) FROM json_each(body, '$.execs')
            WHERE type = 'object' AND value ->> '$.argv[0]' != '/__modal/.bin/modal-sandbox-fs-tools'),
        '$.definition.runtime', 'container',
        '$.definition.role',
        json(iif(function_id IS NULL, '"user"', json_object('function', function_id))))
FROM (
    SELECT rowid, *, body ->> '$.definition.function_id' AS function_id,
        body ->> '$.status.phase.terminated.reason' AS reason,
        (SELECT count(*) FROM json_each(body, '$.execs')
            WHERE type = 'object'
                AND value ->> '$.argv[0]' != '/__modal/.bin/modal-sandbox-fs-tools'
                AND value -> 'outcome' NOT IN ('null', '"interrupted"', '{"code":0}')) AS failed_commands
    FROM old_records) AS old;

INSERT INTO record_execs
SELECT old_records.rowid,
    coalesce(max(body ->> '$.history.exec_count' - json_array_length(body, '$.execs'), 0), 0) + key + 1,
    iif(value ->> '$.argv[0]' = '/__modal/.bin/modal-sandbox-fs-tools', value,
        json_set(value, '$.number',
            sum(value ->> '$.argv[0]' != '/__modal/.bin/modal-sandbox-fs-tools')
                OVER (PARTITION BY old_records.rowid ORDER BY key)))
FROM old_records, json_each(body, '$.execs') WHERE type = 'object' AND typeof(key) = 'integer';

INSERT OR IGNORE INTO record_samples
SELECT old_records.rowid, value ->> 'at', value ->> 'memory_bytes', value ->> 'cpu_seconds'
FROM old_records, json_each(body, '$.history.samples') WHERE type = 'object';

INSERT OR IGNORE INTO record_commands
SELECT record, position, (SELECT substr(group_concat(value, ' '), 1, 256) FROM json_each(body, '$.argv'))
FROM record_execs WHERE body ->> 'number' IS NOT NULL
UNION ALL
SELECT number, 0, (SELECT substr(group_concat(value, ' '), 1, 256) FROM json_each(body, '$.main.argv'))
FROM records;

DROP TABLE old_records;

-- It covers every search, which then reads no body but those of its page.
CREATE INDEX records_by_age ON records (
    created_at, role, state, ended, failed, denied, raised, app_id, app, name, tags, id, parent_id);
CREATE INDEX records_by_daemon ON records (daemon, created_at);
CREATE INDEX records_by_name ON records (name, created_at) WHERE name IS NOT NULL;
CREATE INDEX records_running ON records (daemon) WHERE NOT ended;
CREATE INDEX records_with_output ON records (created_at, ended, output_bytes) WHERE output_bytes > 0;
CREATE INDEX records_damaged ON records (state) WHERE state = 'damaged';
