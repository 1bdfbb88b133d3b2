//! Frees, while a daemon runs, what has expired, was deleted or has served its purpose.
//!
//! A layer that merely has no image stays for `image prune`, since the index may be an old copy.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use sandlot_content::Result;
use sandlot_runtime::TreeJobs;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::layers::{Summary, from_runtime};
use crate::record::DELETED;
use crate::sweep::{self, Contents, Stored};
use crate::uses::{Holds, is_idle};
use crate::{Catalog, Record, unix_time};

const TICK: Duration = Duration::from_secs(1);
/// In seconds. Other processes delete images too.
const LONGEST_PAUSE: u64 = 60;
/// The pause while a sandbox keeps a deleted image's layers open.
const PAUSE_WHILE_IN_USE: u64 = 5;
/// How long the record of an expired image outlasts its layers.
const EXPIRED_RECORD_LIFETIME: u64 = 3600;

pub struct Collector {
    catalog: Arc<Catalog>,
    jobs: TreeJobs,
    /// When the store is next gone through, in seconds since 1970.
    due: AtomicU64,
    stopping: CancellationToken,
    task: TaskTracker,
}

impl Collector {
    pub fn start(catalog: Arc<Catalog>, jobs: TreeJobs) -> Arc<Self> {
        let collector = Arc::new(Self {
            catalog,
            jobs,
            // A short run ends first, and so never pays for it.
            due: AtomicU64::new(unix_time() + 3),
            stopping: CancellationToken::new(),
            task: TaskTracker::new(),
        });
        collector.task.spawn(collector.clone().run());
        collector
    }

    pub fn run_by(&self, time: u64) {
        self.due.fetch_min(time, Ordering::Relaxed);
    }

    pub async fn stop(&self) {
        self.stopping.cancel();
        self.task.close();
        self.task.wait().await;
    }

    async fn run(self: Arc<Self>) {
        let tick = || self.stopping.run_until_cancelled(tokio::time::sleep(TICK));
        while tick().await.is_some() {
            let uploads = self.catalog.content().uploads.clone();
            if !uploads.is_idle() {
                _ = tokio::task::spawn_blocking(move || uploads.free_finished()).await;
            }
            if self.due.load(Ordering::Relaxed) <= unix_time() {
                self.collect(false).await;
            }
        }
        let has_deleted = self.due.load(Ordering::Relaxed) == DELETED;
        if has_deleted || (self.catalog.config.fresh && self.catalog.index.is_open()) {
            self.collect(true).await;
        }
    }

    async fn collect(&self, is_stopping: bool) {
        self.due
            .store(unix_time() + LONGEST_PAUSE, Ordering::Relaxed);
        let collect = async {
            let collected = self.catalog.blocking(move |it| take_ended(it, is_stopping));
            let (trash, due) = collected.await?;
            self.run_by(due);
            match trash {
                Some(trash) => self.jobs.remove(&trash).await.map_err(from_runtime),
                None => Ok(()),
            }
        };
        if let Err(error) = collect.await {
            tracing::warn!("freeing deleted and expired images: {error}");
        }
    }
}

/// Returns the folder to remove, and when to look again.
fn take_ended(catalog: &Catalog, is_stopping: bool) -> Result<(Option<PathBuf>, u64)> {
    if !catalog.index.exists() {
        return Ok((None, u64::MAX));
    }
    let has_stopped = |daemon: &str| is_stopping && daemon == catalog.config.daemon_id;
    let is_alive = |daemon: &str| sandlot_home::is_alive(&catalog.paths.home, daemon);
    sweep::end_scopes(catalog, |daemon| !has_stopped(daemon) && is_alive(daemon))?;
    let (ended, live): (Vec<_>, Vec<_>) =
        (catalog.index.contents()?.0.into_iter()).partition(Record::has_ended);
    let next_expiry = live.iter().filter_map(|image| image.expires).min();
    if ended.is_empty() && is_stopping {
        return Ok((None, u64::MAX));
    }

    let holds = Holds::read(&catalog.paths)?;
    let series_of = |image: &Record| image.series.as_ref().map(|series| series.id.clone());
    let garbage = Contents::of(&ended, &ended.iter().filter_map(series_of).collect());
    let needed = Contents::of(&live, &holds.series);
    let is_idle = |stored: &Stored| {
        let lifetime = Summary::read(&stored.path).and_then(|summary| summary.idle_lifetime);
        lifetime.is_some_and(|seconds| is_idle(&stored.path, Duration::from_secs(seconds)))
    };
    let mut candidates = Stored::all(catalog)?;
    candidates
        .retain(|it| !needed.contains(&it.name) && (garbage.contains(&it.name) || is_idle(it)));
    let swept = sweep::sweep(catalog, &candidates)?;

    // A record is the proof that its layers are unwanted, so it stays for as long as they do.
    let (mut freed, mut due) = (Vec::new(), next_expiry.unwrap_or(u64::MAX));
    let mut open_series = HashSet::new();
    for image in &ended {
        let contents = Contents::of([image], &HashSet::new());
        let is_old = |time| time == DELETED || time + EXPIRED_RECORD_LIFETIME < unix_time();
        if swept.in_use.iter().any(|name| contents.contains(name)) {
            due = due.min(unix_time() + PAUSE_WHILE_IN_USE);
        } else if series_of(image)
            .is_some_and(|id| holds.series.contains(&id) && open_series.insert(id))
        {
            // The layers after the last snapshot that still exists go when the series ends.
        } else if image.expires.is_some_and(is_old) {
            freed.push(image.id.clone());
        }
    }
    sweep::forget(catalog, &freed)?;
    Ok((swept.trash, due))
}
