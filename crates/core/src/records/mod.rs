//! Sandboxes' records in state.db, which outlive the daemon that ran them.
//!
//! A record is a row, with a row for each exec and each sample. A save writes only what is new.
//! One task does all of a daemon's saves, on a connection of its own, so no search delays them.

mod filter;
mod rows;
mod survey;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use rusqlite::{Connection, TransactionBehavior, params_from_iter};
use sandlot_home::{Durability, unless_missing};
use tokio::sync::{mpsc, oneshot};

pub use self::filter::RecordFilter;
pub(crate) use self::rows::Update;
pub use self::survey::{StateCount, Survey};
use crate::clock::unix_time;
use crate::ids::SandboxId;
use crate::record::Record;
use crate::store::Store;
use crate::{Error, Result, output};

/// Records are kept for this long, and at most this many.
const KEPT_SECONDS: f64 = 30.0 * 86_400.0;
const KEPT_COUNT: i64 = 200_000;
/// The output of all of a home's sandboxes.
const KEPT_OUTPUT_BYTES: i64 = 2 << 30;
const STREAMED_PAGE: u32 = 64;
const SAVES_PER_TRANSACTION: usize = 256;

/// Newest first.
#[derive(Debug, Default)]
pub struct RecordPage {
    pub records: Vec<Record>,
    /// The `created_before` of the next page, if there may be one.
    pub next: Option<f64>,
}

type Save = (Update, oneshot::Sender<Result<()>>);

#[derive(Clone)]
pub struct Records {
    home: PathBuf,
    folder: PathBuf,
    reader: Store,
    saves: mpsc::UnboundedSender<Save>,
}

impl Records {
    /// The two stores are connections to the database in `folder`.
    pub(crate) fn new(home: &Path, folder: &Path, reader: Store, writer: Store) -> Self {
        let (saves, queue) = mpsc::unbounded_channel();
        tokio::spawn(write_queued(writer, queue));
        Self {
            home: home.to_owned(),
            folder: folder.to_owned(),
            reader,
            saves,
        }
    }

    /// For reading a home's records without running a daemon. `None` if it has never had any.
    pub async fn open(home: &Path) -> Result<Option<Self>> {
        let folder = home.to_owned();
        match tokio::task::spawn_blocking(move || Store::exists_in(&folder)).await? {
            true => Self::create(home).await.map(Some),
            false => Ok(None),
        }
    }

    /// Like [`Self::open`], but makes the database if there is none.
    pub(crate) async fn create(home: &Path) -> Result<Self> {
        let folder = home.to_owned();
        let store = tokio::task::spawn_blocking(move || Store::open(&folder, Durability::Durable))
            .await??;
        let records = Self::new(home, home, store.clone(), store);
        records.close_orphans().await?;
        Ok(records)
    }

    /// Where the records and their output are: the home, or under `--fresh` the daemon's folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Saves are written in the order of these calls, whether or not their futures are awaited.
    pub(crate) fn save(&self, update: Update) -> impl Future<Output = Result<()>> + use<> {
        let (done, saved) = oneshot::channel();
        drop(self.saves.send((update, done)));
        async { saved.await.map_err(Error::during("saving a record"))? }
    }

    pub async fn get(&self, id: &SandboxId) -> Result<Record> {
        let id = id.to_string();
        let read = move |db: &mut Connection| {
            let found = rows::select(db, "id = ?1", [&id])?.records.pop();
            found.ok_or_else(|| Error::NotFound(format!("Sandbox with ID '{id:.80}' not found.")))
        };
        self.reader.call(read).await
    }

    pub async fn list(&self, filter: RecordFilter) -> Result<RecordPage> {
        let (mut clause, mut values) = filter.to_sql();
        // The plus keeps SQLite from walking all records in order of age to find a few.
        let are_few = filter.running_only || filter.numbers.is_some();
        let order = if are_few { "+" } else { "" };
        clause += &format!(" ORDER BY {order}created_at DESC LIMIT ?");
        values.push(filter.limit.map_or(-1, i64::from).into());
        let read = move |db: &mut Connection| {
            let found = rows::select(db, &clause, params_from_iter(values))?;
            let is_full = filter.limit == Some(found.rows);
            Ok(RecordPage {
                records: found.records,
                next: found.last_created_at.filter(|_| is_full),
            })
        };
        self.reader.call(read).await
    }

    /// All that the filter matches, newest first, read a page at a time.
    pub fn stream(&self, filter: RecordFilter) -> BoxStream<'static, Result<Record>> {
        let most = filter.limit.unwrap_or(u32::MAX);
        let first = RecordFilter {
            limit: Some(most.min(STREAMED_PAGE)),
            ..filter
        };
        let records = self.clone();
        let read = move |filter: Option<RecordFilter>| {
            let records = records.clone();
            async move {
                let Some(filter) = filter else {
                    return Ok::<_, Error>(None);
                };
                let page = records.list(filter.clone()).await?;
                let next = page.next.map(|at| RecordFilter {
                    created_before: Some(at),
                    ..filter
                });
                Ok(Some((stream::iter(page.records).map(Ok), next)))
            }
        };
        stream::try_unfold(Some(first), read)
            .try_flatten()
            .take(most as usize)
            .boxed()
    }

    /// Of all that the filter would match in any state and on any page.
    pub async fn survey(&self, filter: RecordFilter) -> Result<Survey> {
        self.reader.call(move |db| Survey::take(db, &filter)).await
    }

    /// Notes that a daemon still lives. If it dies, its sandboxes are taken to have ended then.
    pub(crate) async fn mark_seen(&self, daemon: &str) -> Result<()> {
        let daemon = daemon.to_owned();
        self.reader
            .call(move |db| rows::mark_seen(db, &daemon))
            .await
    }

    /// Ends the records of the sandboxes that dead daemons were running.
    pub async fn close_orphans(&self) -> Result<()> {
        let home = self.home.clone();
        let close = move |db: &mut Connection| {
            for daemon in rows::daemons_with_running(db)? {
                if !sandlot_home::is_alive(&home, &daemon) {
                    in_transaction(db, |db| rows::close_orphans(db, &daemon))?;
                }
            }
            Ok(())
        };
        self.reader.call(close).await
    }

    pub(crate) async fn prune(&self) -> Result<()> {
        let prune = |db: &mut Connection| {
            let dropped = rows::prune(db, unix_time() - KEPT_SECONDS, KEPT_COUNT)?;
            Ok([dropped, rows::prune_output(db, KEPT_OUTPUT_BYTES)?].concat())
        };
        let (ids, folder) = (self.reader.call(prune).await?, self.folder.clone());
        let remove = move || {
            let remove = |id| unless_missing(std::fs::remove_dir_all(output::folder(&folder, id)));
            Vec::from_iter(ids.iter().map(remove).filter_map(Result::err)).pop()
        };
        let failure = tokio::task::spawn_blocking(remove).await?;
        failure.map_or(Ok(()), |error| {
            Err(Error::during("removing old output")(error))
        })
    }
}

/// Saves that arrive during one transaction share the next.
async fn write_queued(store: Store, mut queue: mpsc::UnboundedReceiver<Save>) {
    let mut saves = Vec::new();
    while queue.recv_many(&mut saves, SAVES_PER_TRANSACTION).await > 0 {
        let (updates, waiters): (Vec<_>, Vec<_>) = saves.drain(..).unzip();
        let write = move |db: &Connection| updates.iter().try_for_each(|it| rows::write(db, it));
        let written = store.call(move |db| in_transaction(db, write)).await;
        for waiter in waiters {
            drop(waiter.send(written.clone()));
        }
    }
}

fn in_transaction(db: &mut Connection, work: impl FnOnce(&Connection) -> Result<()>) -> Result<()> {
    let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
    work(&transaction)?;
    Ok(transaction.commit()?)
}
