//! Sandboxes' records, which outlive the daemon that ran them.

use std::path::Path;

use rusqlite::types::Value;
use rusqlite::{Connection, Params, params, params_from_iter};

use super::Store;
use crate::clock::unix_time;
use crate::record::Record;
use crate::{Error, Result};

/// Records are kept for this long, and at most this many.
const KEPT_SECONDS: f64 = 30.0 * 86_400.0;
const KEPT_COUNT: i64 = 200_000;

#[derive(Debug, Default, Clone)]
pub struct RecordFilter {
    pub daemon: Option<String>,
    pub app_id: Option<String>,
    pub name: Option<String>,
    pub running_only: bool,
    pub created_before: Option<f64>,
    pub limit: Option<u32>,
}

#[derive(Clone)]
pub struct Records(pub(crate) Store);

impl Records {
    /// For reading a home's records without running a daemon. `None` if it has never had any.
    pub async fn open(home: &Path) -> Result<Option<Self>> {
        if !home.join(super::FILE_NAME).exists() {
            return Ok(None);
        }
        let records = Self(Store::open(home, true)?);
        records.close_those_of_dead_daemons(home).await?;
        Ok(Some(records))
    }

    pub(crate) async fn save(&self, record: Record) -> Result<()> {
        self.0.call(move |db| save(db, &record)).await
    }

    pub async fn get(&self, id: &str) -> Result<Record> {
        let id = id.to_owned();
        self.0
            .call(move |db| {
                let found = select(db, "id = ?1", [&id])?.pop();
                found.ok_or_else(|| {
                    Error::NotFound(format!("Sandbox with ID '{id:.80}' not found."))
                })
            })
            .await
    }

    /// Newest first.
    pub async fn list(&self, filter: RecordFilter) -> Result<Vec<Record>> {
        let mut clause = String::from(if filter.running_only {
            "NOT ended"
        } else {
            "TRUE"
        });
        let mut values = Vec::new();
        for (condition, value) in [
            (" AND daemon = ?", filter.daemon.map(Value::from)),
            (" AND app_id = ?", filter.app_id.map(Value::from)),
            (" AND name = ?", filter.name.map(Value::from)),
            (
                " AND created_at < ?",
                filter.created_before.map(Value::from),
            ),
        ] {
            if let Some(value) = value {
                clause.push_str(condition);
                values.push(value);
            }
        }
        // The plus keeps SQLite from walking all records in order of age to find the few that run.
        clause.push_str(if filter.running_only {
            " ORDER BY +created_at"
        } else {
            " ORDER BY created_at"
        });
        clause.push_str(" DESC LIMIT ?");
        values.push(filter.limit.map_or(-1, i64::from).into());
        self.0
            .call(move |db| select(db, &clause, params_from_iter(values)))
            .await
    }

    pub(crate) async fn close_those_of_dead_daemons(&self, home: &Path) -> Result<()> {
        let home = home.to_owned();
        self.0
            .call(move |db| {
                let daemons: Vec<String> = db
                    .prepare("SELECT DISTINCT daemon FROM records INDEXED BY records_running WHERE NOT ended")?
                    .query_map([], |row| row.get(0))?
                    .collect::<Result<_, _>>()?;
                for daemon in daemons.iter().filter(|daemon| !sandlot_home::is_alive(&home, daemon)) {
                    for mut record in select(db, "daemon = ?1 AND NOT ended", [daemon])? {
                        record.orphan();
                        save(db, &record)?;
                    }
                }
                Ok(())
            })
            .await
    }

    pub(crate) async fn prune(&self) -> Result<()> {
        self.0
            .call(|db| prune(db, unix_time() - KEPT_SECONDS, KEPT_COUNT))
            .await
    }
}

fn prune(db: &Connection, oldest: f64, count: i64) -> Result<()> {
    db.execute(
        "DELETE FROM records WHERE created_at < ?1 AND ended",
        [oldest],
    )?;
    db.execute(
        "DELETE FROM records WHERE rowid <= (SELECT max(rowid) FROM records) - ?1 AND ended",
        [count],
    )?;
    Ok(())
}

/// Records are history, so a damaged one must not stop a daemon or hide the others.
fn select(db: &Connection, clause: &str, values: impl Params) -> Result<Vec<Record>> {
    db.prepare_cached(&format!("SELECT id, body FROM records WHERE {clause}"))?
        .query_and_then(values, |row| {
            let (id, body): (String, String) = row.try_into()?;
            let warn = |error: &_| tracing::warn!("skipping the damaged record of {id}: {error}");
            Ok(serde_json::from_str(&body).inspect_err(warn).ok())
        })?
        .filter_map(Result::transpose)
        .collect()
}

fn save(db: &Connection, record: &Record) -> Result<()> {
    // Saves can overtake each other, and a late one must not bring a sandbox back to life.
    let mut upsert = db.prepare_cached(
        "INSERT INTO records VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)
         ON CONFLICT (id) DO UPDATE SET name = ?4, ended = ?6, body = ?7 WHERE ?6 OR NOT ended",
    )?;
    upsert.execute(params![
        record.id,
        record.daemon,
        record.definition.app_id,
        record.labels.name,
        record.created_at,
        record.status.result().is_some(),
        serde_json::to_string(record)?
    ])?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pruning_takes_the_old_and_the_surplus_but_nothing_that_runs() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), false).unwrap();
        let db = store.0.lock();
        for n in 1..=6 {
            let insert = "INSERT INTO records VALUES (?1, '', '', NULL, ?1, ?1 != 1, '')";
            db.execute(insert, [n]).unwrap();
        }
        let left = || {
            db.query_row(
                "SELECT group_concat(id, '' ORDER BY id) FROM records",
                [],
                |row| row.get::<_, String>(0),
            )
        };
        prune(&db, 2.5, 100).unwrap();
        assert_eq!(left().unwrap(), "13456");
        prune(&db, 0.0, 2).unwrap();
        assert_eq!(left().unwrap(), "156");
    }
}
