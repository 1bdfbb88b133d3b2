//! The tables of state.db. A new home goes through every step, so a step never changes once released.

/// The step at index N leads from format version N to N + 1.
pub(super) const STEPS: [&str; 2] = [TO_VERSION_1, TO_VERSION_2];

const TO_VERSION_1: &str = "
    CREATE TABLE objects (
        id TEXT PRIMARY KEY, kind TEXT NOT NULL, environment TEXT NOT NULL, name TEXT,
        created_at REAL NOT NULL, body TEXT NOT NULL);
    CREATE UNIQUE INDEX objects_by_name ON objects (kind, environment, name);
    CREATE INDEX objects_by_age ON objects (kind, environment, created_at);
    CREATE TABLE records (
        id TEXT PRIMARY KEY, daemon TEXT NOT NULL, app_id TEXT NOT NULL, name TEXT,
        created_at REAL NOT NULL, ended INTEGER NOT NULL, body TEXT NOT NULL);";

const TO_VERSION_2: &str = include_str!("to_version_2.sql");
