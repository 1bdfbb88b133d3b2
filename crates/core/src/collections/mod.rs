//! Dicts and Queues: opaque bytes in a SQLite database that the daemons of a home share.
//!
//! Each call is one transaction, which first drops what has expired in its collection.

mod database;
mod dict;
mod queue;
mod waiting;

use std::path::PathBuf;
use std::time::Duration;

use rusqlite::{Row, params};
use sandlot_home::{DaemonDir, Durability, Heartbeats};

pub use dict::{Dict, Entry};
pub use queue::{Item, Queue};

use crate::clock::{Clock, unix_time};
use crate::store::{Creation, Page, environment_or_default};
use crate::{Config, Error, Result, ids};
use database::{Database, Statements};
use waiting::WaitLists;

/// The SDKs send a heartbeat every five minutes.
const EPHEMERAL_SILENCE: Duration = Duration::from_secs(15 * 60);
/// A long answer is read in parts of about this size.
const PAGE_BYTES: usize = 1 << 20;
const SELECT: &str =
    "SELECT number, id, name, created_at, size, partitions, daemon FROM collections";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Dict,
    Queue,
}

impl Kind {
    /// As users read it, and as it is stored.
    fn name(self) -> &'static str {
        match self {
            Self::Dict => "Dict",
            Self::Queue => "Queue",
        }
    }

    fn new_id(self) -> String {
        ids::new(match self {
            Self::Dict => "di",
            Self::Queue => "qu",
        })
    }
}

pub struct Collection {
    /// What its entries or partitions refer to.
    number: i64,
    pub id: String,
    pub name: Option<String>,
    pub created_at: f64,
    /// A Dict's entries, or the items in all partitions of a Queue.
    pub size: i64,
    pub partitions: i64,
    /// An ephemeral one ends with this daemon, at the latest.
    daemon: Option<String>,
}

pub struct Collections {
    database: Database,
    clock: Clock,
    home: PathBuf,
    daemon: String,
    heartbeats: Heartbeats,
    waiting: WaitLists,
}

/// A transaction on one collection, in which nothing has expired.
struct Opened<'a> {
    db: &'a Statements<'a>,
    collection: Collection,
    /// By the movable clock.
    now: f64,
}

impl Collections {
    pub(crate) fn new(config: &Config, dir: &DaemonDir, clock: Clock) -> Self {
        let database = match config.fresh {
            true => Database::new(dir.path.clone(), Durability::Volatile),
            false => Database::new(config.home.clone(), Durability::Durable),
        };
        Self {
            waiting: WaitLists::new(database.clone()),
            database,
            clock,
            home: config.home.clone(),
            daemon: dir.id.clone(),
            heartbeats: Heartbeats::new(EPHEMERAL_SILENCE),
        }
    }

    pub fn dict<'a>(&'a self, id: &'a str) -> Dict<'a> {
        Dict { owner: self, id }
    }

    pub fn queue<'a>(&'a self, id: &'a str) -> Queue<'a> {
        Queue { owner: self, id }
    }

    pub async fn named(
        &self,
        kind: Kind,
        environment: &str,
        name: String,
        creation: Creation,
    ) -> Result<Collection> {
        let (noun, environment) = (kind.name(), environment_or_default(environment).to_owned());
        if creation == Creation::Overwrite {
            return Err(Error::Invalid(format!(
                "A {noun} cannot be created over another. Clear or delete the old one."
            )));
        } else if creation != Creation::Lookup {
            ids::check_name(noun, &name)?;
        }
        let find_or_add = move |db: &Statements| {
            let sql = format!("{SELECT} WHERE kind = ?1 AND environment = ?2 AND name = ?3");
            match (db.first(&sql, [noun, &environment, &name], read)?, creation) {
                (None, Creation::Lookup) => Err(Error::NotFound(format!(
                    "{noun} '{name:.80}' not found in environment '{environment:.80}'."
                ))),
                (Some(_), Creation::FailIfExists) => Err(Error::AlreadyExists(format!(
                    "{noun} '{name}' already exists in environment '{environment:.80}'."
                ))),
                (Some(found), _) => Ok(found),
                (None, _) => add(db, kind, &environment, Some(&name), None),
            }
        };
        self.database.transaction(find_or_add).await
    }

    pub async fn ephemeral(&self, kind: Kind, environment: &str) -> Result<Collection> {
        let environment = environment_or_default(environment).to_owned();
        let daemon = self.daemon.clone();
        let add = move |db: &Statements| add(db, kind, &environment, None, Some(&daemon));
        let collection = self.database.transaction(add).await?;
        self.heartbeats.track(&collection.id);
        Ok(collection)
    }

    /// Keeps an ephemeral one.
    pub fn heartbeat(&self, id: &str) {
        self.heartbeats.beat(id);
    }

    pub async fn get(&self, kind: Kind, id: &str) -> Result<Collection> {
        self.open(kind, id, |it| Ok(it.collection)).await
    }

    /// Those that have a name, newest first.
    pub async fn list(&self, kind: Kind, environment: &str, page: Page) -> Result<Vec<Collection>> {
        let environment = environment_or_default(environment).to_owned();
        let before = page.created_before.unwrap_or(f64::MAX);
        let (limit, now) = (page.limit.map_or(-1, i64::from), self.clock.unix_time());
        let list = move |db: &Statements| {
            let sql = format!(
                "{SELECT} WHERE kind = ?1 AND environment = ?2 AND name IS NOT NULL \
                 AND created_at < ?3 ORDER BY created_at DESC LIMIT ?4"
            );
            let listed = db.rows(&sql, params![kind.name(), environment, before, limit], read)?;
            let listed = listed.into_iter();
            listed
                .map(|it| without_expired(db, kind, it, now))
                .collect()
        };
        self.database.transaction(list).await
    }

    pub async fn delete(&self, kind: Kind, id: &str) -> Result<()> {
        self.open(kind, id, |it| remove(it.db, &it.collection.id))
            .await?;
        self.heartbeats.forget(id);
        self.waiting.wake_all();
        Ok(())
    }

    /// Frees what has expired or been abandoned. It goes by real time, since a daemon whose clock
    /// was moved must not empty the collections that only other daemons use.
    pub(crate) async fn tidy(&self) -> Result<()> {
        if !self.database.exists().await {
            return Ok(());
        }
        let expire = |db: &Statements| {
            for collection in db.rows(&format!("{SELECT} WHERE size > 0"), [], read)? {
                for kind in [Kind::Dict, Kind::Queue] {
                    expire(db, kind, collection.number, unix_time())?;
                }
            }
            db.rows(&format!("{SELECT} WHERE daemon IS NOT NULL"), [], read)
        };
        let ephemeral = self.database.transaction(expire).await?.into_iter();
        let is_abandoned = |it: &Collection| {
            let daemon = it.daemon.as_deref().unwrap_or_default();
            self.heartbeats.is_abandoned(&it.id, daemon, &self.home)
        };
        let abandoned = ephemeral.filter(is_abandoned).map(|it| it.id);
        self.remove_all(abandoned.collect()).await?;
        self.database.compact().await
    }

    pub(crate) async fn shutdown(&self) -> Result<()> {
        self.remove_all(self.heartbeats.take_all()).await
    }

    async fn remove_all(&self, ids: Vec<String>) -> Result<()> {
        if !ids.is_empty() {
            ids.iter().for_each(|id| self.heartbeats.forget(id));
            let remove = move |db: &Statements| ids.iter().try_for_each(|id| remove(db, id));
            self.database.transaction(remove).await?;
            self.waiting.wake_all();
        }
        Ok(())
    }

    async fn open<T: Send + 'static>(
        &self,
        kind: Kind,
        id: &str,
        work: impl FnOnce(Opened) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.heartbeat(id);
        let (id, now) = (id.to_owned(), self.clock.unix_time());
        let opened = move |db: &Statements| {
            let collection = without_expired(db, kind, by_id(db, kind, &id)?, now)?;
            work(Opened {
                db,
                collection,
                now,
            })
        };
        self.database.transaction(opened).await
    }
}

fn read(row: &Row) -> rusqlite::Result<Collection> {
    Ok(Collection {
        number: row.get(0)?,
        id: row.get(1)?,
        name: row.get(2)?,
        created_at: row.get(3)?,
        size: row.get(4)?,
        partitions: row.get(5)?,
        daemon: row.get(6)?,
    })
}

fn by_id(db: &Statements, kind: Kind, id: &str) -> Result<Collection> {
    let (sql, noun) = (format!("{SELECT} WHERE id = ?1 AND kind = ?2"), kind.name());
    let missing = || Error::NotFound(format!("{noun} with ID '{id:.80}' not found."));
    db.first(&sql, [id, noun], read)?.ok_or_else(missing)
}

fn add(
    db: &Statements,
    kind: Kind,
    environment: &str,
    name: Option<&str>,
    daemon: Option<&str>,
) -> Result<Collection> {
    let id = kind.new_id();
    db.execute(
        "INSERT INTO collections (id, kind, environment, name, daemon, created_at) \
         VALUES (?1, ?2, ?3, ?4, ?5, ?6)",
        params![id, kind.name(), environment, name, daemon, unix_time()],
    )?;
    by_id(db, kind, &id)
}

fn remove(db: &Statements, id: &str) -> Result<()> {
    let removed = db.execute("DELETE FROM collections WHERE id = ?1", [id]);
    removed.map(drop)
}

/// Says whether anything had expired.
fn expire(db: &Statements, kind: Kind, number: i64, now: f64) -> Result<bool> {
    let sql = match kind {
        Kind::Dict => "DELETE FROM entries WHERE dict = ?1 AND expires_at <= ?2",
        Kind::Queue => "DELETE FROM partitions WHERE queue = ?1 AND expires_at <= ?2",
    };
    Ok(db.execute(sql, params![number, now])? > 0)
}

fn without_expired(db: &Statements, kind: Kind, it: Collection, now: f64) -> Result<Collection> {
    match expire(db, kind, it.number, now)? {
        true => by_id(db, kind, &it.id),
        false => Ok(it),
    }
}

/// For [`Statements::rows_until`]: says when rows of the given sizes fill a page.
fn fills_page() -> impl FnMut(usize) -> bool {
    const ROW_BYTES: usize = 256;
    let mut bytes = 0;
    move |size| {
        bytes += ROW_BYTES + size;
        bytes >= PAGE_BYTES
    }
}

/// The Python SDK raises `RequestSizeError` for these last words.
fn too_large(problem: String) -> Error {
    Error::Invalid(format!("{problem} (status = '413')"))
}
