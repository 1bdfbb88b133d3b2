//! The index of images and names, in SQLite. Every call blocks.

use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rusqlite::types::Type;
use rusqlite::{Connection, OptionalExtension, Row, Transaction, TransactionBehavior, params};
use sandlot_content::{Context, Error, Result};
use sandlot_home::{Durability, database};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::record::DELETED;
use crate::{Record, unix_time};

/// Covers the layout of the whole `images` folder. Version 2 only adds optional fields, but a
/// reader of version 1 would miss the layers of a snapshot's series.
const FORMAT_VERSION: u32 = 2;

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
    /// Whether names that users give, and their removal, wait for the disk.
    syncs: bool,
    connection: Mutex<Option<Connection>>,
}

impl Index {
    pub fn new(path: PathBuf, syncs: bool) -> Self {
        let connection = Mutex::default();
        Self {
            path,
            syncs,
            connection,
        }
    }

    pub fn exists(&self) -> bool {
        self.path.exists()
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

    /// The images that have not ended, once any [`Self::put_in_series`] that has begun is done.
    pub fn live_images(&self) -> Result<Vec<Record>> {
        self.change(false, |db| {
            let mut query = db.prepare("SELECT record FROM images")?;
            let images = query.query_map([], |row| from_json(row, 0))?;
            images
                .filter(|image| !image.as_ref().is_ok_and(Record::has_ended))
                .collect()
        })
    }

    /// Adds or replaces images, and points names at images by id.
    pub fn put(&self, images: &[&Record], names: &[(Ref, String)]) -> Result<()> {
        self.change(false, |db| put(db, images, names))
    }

    /// The same, to survive a power cut.
    pub fn put_synced(&self, images: &[&Record], names: &[(Ref, String)]) -> Result<()> {
        self.change(true, |db| put(db, images, names))
    }

    /// Adds a snapshot that follows `previous` in its series, and says whether it could. Once all
    /// the earlier ones have ended their layers may be gone, and it is recorded as deleted.
    pub fn put_in_series(&self, mut image: Record, previous: Option<&str>) -> Result<bool> {
        self.change(false, |db| {
            let series = image.series.as_ref().map(|series| series.id.clone());
            let has_live = |condition: &str, value: Option<&str>| {
                let sql = format!(
                    "SELECT 1 FROM images WHERE {condition} = ?1 AND coalesce(record ->> 'expires' > ?2, 1)"
                );
                db.prepare_cached(&sql)?.exists(params![value, unix_time() as i64])
            };
            let follows = previous.is_none()
                || has_live("id", previous)?
                || has_live("record ->> '$.series.id'", series.as_deref())?;
            if !follows {
                image.expires = Some(DELETED);
            }
            put(db, &[&image], &[]).map(|()| follows)
        })
    }

    /// Makes all that has been written survive a power cut.
    pub fn sync(&self) -> Result<()> {
        // Only a transaction that changes a page is synced.
        self.change(true, |db| {
            db.pragma_update(None, "user_version", FORMAT_VERSION)
        })?;
        let mut folders = self.path.ancestors().skip(1).take(2);
        (folders.try_for_each(|it| Durability::Durable.sync(it))).cannot("sync the image store")
    }

    /// Whether the name existed.
    pub fn delete_ref(&self, name: &Ref) -> Result<bool> {
        self.change(true, |db| {
            Ok(db.execute("DELETE FROM refs WHERE name = ?", [to_json(name)?])? > 0)
        })
    }

    /// Their names go at once.
    pub fn mark_deleted(&self, ids: &[String]) -> Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        self.change(true, |db| {
            let sql = "UPDATE images SET record = json_set(record, '$.expires', ?2)
                       WHERE id IN (SELECT value FROM json_each(?1))";
            db.execute(sql, params![to_json(&ids)?, DELETED as i64])?;
            let sql = "DELETE FROM refs WHERE image IN (SELECT value FROM json_each(?))";
            db.execute(sql, [to_json(&ids)?]).map(drop)
        })
    }

    /// Drops the records of images that have ended. One that has been pulled again since stays.
    pub fn forget(&self, ids: &[String]) -> Result<()> {
        let sql = "DELETE FROM images
                   WHERE id IN (SELECT value FROM json_each(?1)) AND record ->> 'expires' <= ?2";
        self.with(|db| {
            db.execute(sql, params![to_json(&ids)?, unix_time() as i64])
                .map(drop)
        })
    }

    fn change<T>(
        &self,
        is_synced: bool,
        work: impl FnOnce(&Transaction) -> rusqlite::Result<T>,
    ) -> Result<T> {
        let change = |db: &mut Connection| {
            let change = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let result = work(&change)?;
            change.commit().map(|()| result)
        };
        self.with(|db| match is_synced && self.syncs {
            true => database::synced(db, change),
            false => change(db),
        })
    }

    fn with<T>(&self, work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>) -> Result<T> {
        let mut slot = self.connection.lock();
        let connection = match &mut *slot {
            Some(connection) => connection,
            None => slot.insert(connect(&self.path)?),
        };
        work(connection).cannot("use the image index")
    }
}

fn put(db: &Transaction, images: &[&Record], names: &[(Ref, String)]) -> rusqlite::Result<()> {
    for image in images {
        let sql = "INSERT INTO images VALUES (?1, ?2) ON CONFLICT DO UPDATE SET record = ?2";
        db.execute(sql, params![image.id, to_json(image)?])?;
    }
    for (name, image) in names {
        let sql = "INSERT INTO refs VALUES (?1, ?2, ?3, ?3)
                   ON CONFLICT DO UPDATE SET image = ?2, updated = ?3";
        db.execute(sql, params![to_json(name)?, image, unix_time() as i64])?;
    }
    Ok(())
}

/// Fresh daemons share the index with the others, so for them too a power cut must not damage it.
fn connect(path: &Path) -> Result<Connection> {
    sandlot_home::private_folder(path.parent().unwrap_or(path)).cannot("create the image store")?;
    let migrate = |db: &Transaction, version| match version {
        0 => db.execute_batch(SCHEMA),
        _ => Ok(()),
    };
    database::open(path, Durability::Durable, FORMAT_VERSION, migrate).map_err(
        |error| match error {
            sandlot_home::Error::NewerFormat { .. } => Error::Unsupported(error.to_string()),
            _ => Error::failed(error),
        },
    )
}

fn to_json(value: &impl Serialize) -> rusqlite::Result<String> {
    serde_json::to_string(value).map_err(|e| rusqlite::Error::ToSqlConversionFailure(e.into()))
}

fn from_json<T: DeserializeOwned>(row: &Row, column: usize) -> rusqlite::Result<T> {
    serde_json::from_str(&row.get::<_, String>(column)?)
        .map_err(|e| rusqlite::Error::FromSqlConversionFailure(column, Type::Text, e.into()))
}
