//! The index of images and names, in SQLite. Every call blocks.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::Mutex;
use rusqlite::types::Type;
use rusqlite::{Connection, OptionalExtension, Row, TransactionBehavior, params};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::ensure;
use crate::error::Context;
use crate::image::Record;
use crate::{Error, Result, unix_time};

/// Covers the layout of the whole `images` folder.
const FORMAT_VERSION: u32 = 1;

const SCHEMA: &str = "
    CREATE TABLE images (id TEXT PRIMARY KEY, record TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE refs (
        name TEXT PRIMARY KEY,
        image TEXT NOT NULL REFERENCES images ON DELETE CASCADE,
        created INTEGER NOT NULL,
        updated INTEGER NOT NULL
    ) WITHOUT ROWID;
    CREATE INDEX refs_by_image ON refs (image);
";

/// A name that points to an image.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ref {
    pub kind: RefKind,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RefKind {
    /// A registry's name for it.
    Tag,
    /// The key of a recipe. Stand-ins never take a tag, so they cannot shadow the real image.
    StandIn,
    /// The key of a build.
    Build,
    /// From `Image.publish`.
    Published { scope: String, environment: String },
}

impl RefKind {
    pub fn named(self, name: impl ToString) -> Ref {
        let name = name.to_string();
        Ref { kind: self, name }
    }
}

pub struct RefRow {
    pub name: Ref,
    pub image: String,
    pub created: u64,
    pub updated: u64,
}

pub struct Index {
    path: PathBuf,
    connection: Mutex<Option<Connection>>,
}

impl Index {
    pub fn new(path: PathBuf) -> Self {
        let connection = Mutex::default();
        Self { path, connection }
    }

    /// Whether this daemon has used the index.
    pub fn is_open(&self) -> bool {
        self.connection.lock().is_some()
    }

    pub fn image(&self, id: &str) -> Result<Option<Record>> {
        self.with(|db| {
            let mut query = db.prepare_cached("SELECT record FROM images WHERE id = ?")?;
            query.query_row([id], |row| from_json(row, 0)).optional()
        })
    }

    pub fn follow(&self, name: &Ref) -> Result<Option<Record>> {
        self.with(|db| {
            let sql = "SELECT record FROM refs JOIN images ON id = image WHERE name = ?";
            let mut query = db.prepare_cached(sql)?;
            query
                .query_row([to_json(name)?], |row| from_json(row, 0))
                .optional()
        })
    }

    /// The whole index at one moment.
    pub fn contents(&self) -> Result<(Vec<Record>, Vec<RefRow>)> {
        self.with(|db| {
            let moment = db.transaction()?;
            let mut images = moment.prepare("SELECT record FROM images")?;
            let mut refs = moment.prepare("SELECT name, image, created, updated FROM refs")?;
            let images = images.query_map([], |row| from_json(row, 0))?;
            let refs = refs.query_map([], |row| {
                Ok(RefRow {
                    name: from_json(row, 0)?,
                    image: row.get(1)?,
                    created: row.get::<_, i64>(2)? as u64,
                    updated: row.get::<_, i64>(3)? as u64,
                })
            })?;
            Ok((
                images.collect::<Result<_, _>>()?,
                refs.collect::<Result<_, _>>()?,
            ))
        })
    }

    /// Adds or replaces images, and points names at images by id.
    pub fn put(&self, images: &[Record], names: &[(Ref, String)]) -> Result<()> {
        self.with(|db| {
            let change = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            for image in images {
                let sql =
                    "INSERT INTO images VALUES (?1, ?2) ON CONFLICT DO UPDATE SET record = ?2";
                change.execute(sql, params![image.id, to_json(image)?])?;
            }
            for (name, image) in names {
                let sql = "INSERT INTO refs VALUES (?1, ?2, ?3, ?3)
                           ON CONFLICT DO UPDATE SET image = ?2, updated = ?3";
                change.execute(sql, params![to_json(name)?, image, unix_time() as i64])?;
            }
            change.commit()
        })
    }

    /// Whether the name existed.
    pub fn delete_ref(&self, name: &Ref) -> Result<bool> {
        self.with(|db| Ok(db.execute("DELETE FROM refs WHERE name = ?", [to_json(name)?])? > 0))
    }

    /// Their names go with them.
    pub fn delete_images(&self, ids: &[String]) -> Result<()> {
        let sql = "DELETE FROM images WHERE id IN (SELECT value FROM json_each(?))";
        self.with(|db| db.execute(sql, [to_json(&ids)?]).map(drop))
    }

    fn with<T>(&self, work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>) -> Result<T> {
        let mut slot = self.connection.lock();
        let connection = match &mut *slot {
            Some(connection) => connection,
            None => slot.insert(connect(&self.path)?),
        };
        Ok(work(connection)?)
    }
}

fn connect(path: &Path) -> Result<Connection> {
    // The switch to WAL does not wait for a busy database, so daemons open it in turns.
    let folder = ensure(path.parent().unwrap_or(path))?;
    let turn = File::open(folder).cannot("open the image store")?;
    turn.lock().cannot("lock the image store")?;
    let db = Connection::open(path)?;
    db.busy_timeout(Duration::from_secs(60))?;
    db.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON",
    )?;
    match db.pragma_query_value(None, "user_version", |row| row.get(0))? {
        0 => db.execute_batch(&format!(
            "BEGIN; {SCHEMA} PRAGMA user_version = {FORMAT_VERSION}; COMMIT"
        ))?,
        FORMAT_VERSION => {}
        other => {
            return Err(Error::Unsupported(format!(
                "the image store {} has format {other}, and this sandlot reads format \
                 {FORMAT_VERSION}; upgrade sandlot or choose another --home",
                folder.display()
            )));
        }
    }
    Ok(db)
}

fn to_json(value: &impl Serialize) -> rusqlite::Result<String> {
    serde_json::to_string(value).map_err(|e| rusqlite::Error::ToSqlConversionFailure(e.into()))
}

fn from_json<T: DeserializeOwned>(row: &Row, column: usize) -> rusqlite::Result<T> {
    serde_json::from_str(&row.get::<_, String>(column)?)
        .map_err(|e| rusqlite::Error::FromSqlConversionFailure(column, Type::Text, e.into()))
}
