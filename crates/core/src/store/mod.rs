//! The home's SQLite database, which several daemons may use at once.

mod catalog;
mod records;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rusqlite::Connection;

pub use catalog::{
    Catalog, Creation, DEFAULT_ENVIRONMENT, Kind, Object, Page, environment_or_default,
};
pub use records::{RecordFilter, Records};

use crate::{Error, Result};

const FILE_NAME: &str = "state.db";
const FORMAT_VERSION: u32 = 1;

const SCHEMA: &str = "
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
    CREATE INDEX records_running ON records (daemon) WHERE NOT ended;";

#[derive(Clone)]
pub struct Store(Arc<Mutex<Connection>>);

impl Store {
    /// Blocks. A store that is not `durable` never syncs, for state that is dropped at exit anyway.
    pub fn open(folder: &Path, durable: bool) -> Result<Self> {
        let path = folder.join(FILE_NAME);
        // SQLite does not wait for another process's switch to WAL, so openers take turns.
        let turn = File::open(folder).and_then(|folder| folder.lock().map(|()| folder));
        let _turn = turn.map_err(Error::during(format!("opening {}", folder.display())))?;
        let (db, version) = connect(&path, durable).map_err(|error| {
            Error::Failed(format!(
                "cannot open {}: {error}; restore it, or use another --home",
                path.display()
            ))
        })?;
        if version > FORMAT_VERSION {
            return Err(Error::Unsupported(format!(
                "{} has format version {version}, and this sandlot reads up to {FORMAT_VERSION}; \
                 upgrade sandlot, or use another --home",
                path.display()
            )));
        }
        Ok(Self(Arc::new(Mutex::new(db))))
    }

    /// Runs `work` off the async threads. It finishes even if the caller is cancelled.
    pub async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let db = self.0.clone();
        tokio::task::spawn_blocking(move || work(&mut db.lock())).await?
    }
}

fn connect(path: &Path, durable: bool) -> rusqlite::Result<(Connection, u32)> {
    let db = Connection::open(path)?;
    db.busy_timeout(Duration::from_secs(30))?;
    db.pragma_update(None, "synchronous", if durable { "NORMAL" } else { "OFF" })?;
    // Deleted secrets must not linger in free pages.
    db.pragma_update(None, "secure_delete", "ON")?;
    let version = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if version == 0 {
        db.pragma_update(None, "journal_mode", "WAL")?;
        db.execute_batch(&format!(
            "BEGIN; {SCHEMA} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
        ))?;
    }
    Ok((db, version))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_format_is_refused_and_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), false).unwrap();
        store
            .0
            .lock()
            .pragma_update(None, "user_version", 99)
            .unwrap();
        let refusal = Store::open(folder.path(), false).err().unwrap().to_string();
        assert!(refusal.contains("format version 99") && refusal.contains("upgrade sandlot"));
        assert_eq!(
            connect(&folder.path().join("state.db"), false).unwrap().1,
            99
        );
    }
}
