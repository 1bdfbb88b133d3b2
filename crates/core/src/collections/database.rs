//! collections.db, which is made only once a Dict or Queue is asked for.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rusqlite::{Connection, Params, Row, TransactionBehavior};
use sandlot_home::{Durability, database};
use tokio::sync::{Mutex, oneshot};

use crate::{Error, Result};

const FILE_NAME: &str = "collections.db";
const FORMAT_VERSION: u32 = 1;
/// Free pages and the journal are given back to the disk once they pass this.
const SLACK_BYTES: i64 = 8 << 20;

#[derive(Clone)]
pub(super) struct Database {
    path: Arc<Path>,
    durability: Durability,
    connection: Arc<Mutex<Option<Connection>>>,
}

/// The statements of one transaction.
pub(super) struct Statements<'a> {
    connection: &'a Connection,
    path: &'a Path,
}

impl Database {
    pub fn new(folder: PathBuf, durability: Durability) -> Self {
        Self {
            path: folder.join(FILE_NAME).into(),
            durability,
            connection: Arc::default(),
        }
    }

    pub async fn exists(&self) -> bool {
        tokio::fs::try_exists(&self.path).await.unwrap_or(true)
    }

    /// Runs `work` while no other daemon can write. It is undone if the caller has gone by its end,
    /// so that no item is taken for a client that will never get it.
    pub async fn transaction<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Statements) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (_caller, caller) = oneshot::channel::<()>();
        self.connected(move |connection, path| {
            let mut caller = caller;
            let begun = connection.transaction_with_behavior(TransactionBehavior::Immediate);
            let transaction = begun.map_err(failure(path))?;
            let connection = &*transaction;
            let result = work(&Statements { connection, path })?;
            if caller.try_recv() == Err(oneshot::error::TryRecvError::Empty) {
                transaction.commit().map_err(failure(path))?;
            }
            Ok(result)
        })
        .await
    }

    /// A number that changes when another daemon has written.
    pub async fn foreign_version(&self) -> Result<i64> {
        self.connected(|connection, path| pragma(connection, "data_version").map_err(failure(path)))
            .await
    }

    /// Shrinks the file if it is mostly unused.
    pub async fn compact(&self) -> Result<()> {
        let compact = |db: &Connection| {
            let (free, all) = (pragma(db, "freelist_count")?, pragma(db, "page_count")?);
            match free * 2 > all && free * pragma(db, "page_size")? > SLACK_BYTES {
                true => db.execute_batch("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)"),
                false => Ok(()),
            }
        };
        self.connected(move |connection, path| compact(connection).map_err(failure(path)))
            .await
    }

    async fn connected<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection, &Path) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        // Callers wait here, where they hold no thread.
        let mut slot = self.connection.clone().lock_owned().await;
        let (path, durability) = (self.path.clone(), self.durability);
        let run = move || {
            let connection = slot.take().map_or_else(|| open(&path, durability), Ok)?;
            work(slot.insert(connection), &path)
        };
        tokio::task::spawn_blocking(run).await?
    }
}

impl Statements<'_> {
    /// Returns how many rows changed.
    pub fn execute(&self, sql: &str, values: impl Params) -> Result<usize> {
        let statement = self.connection.prepare_cached(sql);
        (statement.and_then(|mut it| it.execute(values))).map_err(failure(self.path))
    }

    pub fn first<T>(
        &self,
        sql: &str,
        values: impl Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<Option<T>> {
        Ok(self.rows_until(sql, values, read, |_| true)?.pop())
    }

    pub fn rows<T>(
        &self,
        sql: &str,
        values: impl Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        self.rows_until(sql, values, read, |_| false)
    }

    /// Stops after the row for which `is_last` holds.
    pub fn rows_until<T>(
        &self,
        sql: &str,
        values: impl Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
        mut is_last: impl FnMut(&T) -> bool,
    ) -> Result<Vec<T>> {
        let query = || {
            let mut rows = Vec::new();
            for row in self
                .connection
                .prepare_cached(sql)?
                .query_map(values, read)?
            {
                rows.push(row?);
                if rows.last().is_some_and(&mut is_last) {
                    break;
                }
            }
            Ok(rows)
        };
        query().map_err(failure(self.path))
    }
}

fn open(path: &Path, durability: Durability) -> Result<Connection> {
    let connection = database::open(path, durability, FORMAT_VERSION, |new, _| {
        new.execute_batch(include_str!("schema.sql"))
    })?;
    connection.set_prepared_statement_cache_capacity(64);
    let limited = connection.pragma_update(None, "journal_size_limit", SLACK_BYTES);
    limited.map_err(failure(path))?;
    Ok(connection)
}

fn pragma(connection: &Connection, name: &str) -> rusqlite::Result<i64> {
    connection.pragma_query_value(None, name, |row| row.get(0))
}

fn failure(path: &Path) -> impl FnOnce(rusqlite::Error) -> Error {
    Error::during(path.display())
}
