//! The home's SQLite database, which several daemons may use at once.

mod catalog;
mod schema;

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use rusqlite::Connection;
use sandlot_home::{Durability, database};

pub use self::catalog::{
    Catalog, Creation, DEFAULT_ENVIRONMENT, Kind, Object, Page, environment_or_default,
};
use crate::Result;

const FILE_NAME: &str = "state.db";

/// Whether a home stores any function.
pub async fn has_functions(home: &Path) -> Result<bool> {
    let home = home.to_owned();
    let ask = move || {
        let sql = "SELECT 1 FROM objects WHERE kind = 'Function'";
        Ok(Store::exists_in(&home)
            && (Store::open(&home, Durability::Durable)?
                .0
                .lock()
                .prepare(sql)?)
            .exists([])?)
    };
    tokio::task::spawn_blocking(ask).await?
}

/// One connection to it.
#[derive(Clone)]
pub struct Store(Arc<Mutex<Connection>>);

impl Store {
    pub(crate) fn exists_in(folder: &Path) -> bool {
        folder.join(FILE_NAME).exists()
    }

    /// Makes the database or brings it up to date, if need be. Blocks.
    pub fn open(folder: &Path, durability: Durability) -> Result<Self> {
        let (path, version) = (folder.join(FILE_NAME), schema::STEPS.len() as u32);
        let db = database::open(&path, durability, version, |change, found| {
            let mut steps = schema::STEPS.iter().skip(found as usize);
            steps.try_for_each(|step| change.execute_batch(step))
        })?;
        db.set_prepared_statement_cache_capacity(64);
        Ok(Self(Arc::new(Mutex::new(db))))
    }

    /// Blocks.
    pub(crate) fn copy_objects_of(&self, source: &Self) -> Result<()> {
        let (source, mut db) = (source.0.lock(), self.0.lock());
        let (change, mut all) = (db.transaction()?, source.prepare("SELECT * FROM objects")?);
        let columns = all.column_count();
        let insert = format!(
            "INSERT INTO objects VALUES ({})",
            vec!["?"; columns].join(", ")
        );
        let mut rows = all.query([])?;
        while let Some(row) = rows.next()? {
            let values = (0..columns).map(|column| row.get::<_, rusqlite::types::Value>(column));
            let values = values.collect::<Result<Vec<_>, _>>()?;
            change
                .prepare_cached(&insert)?
                .execute(rusqlite::params_from_iter(values))?;
        }
        Ok(change.commit()?)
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
