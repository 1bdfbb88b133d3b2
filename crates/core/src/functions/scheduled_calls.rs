//! Calls a deployed function whenever its schedule is due.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use sandlot_home::Lease;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::pool::Pool;
use super::{Arguments, Origin, Schedule};
use crate::clock::Hold;

/// How often a daemon asks whether the one that ran a schedule has gone.
const LEASE_RETRY: Duration = Duration::from_secs(1);
/// How long a move of the clock waits for a call that it set off.
const WAIT_FOR_CALL: Duration = Duration::from_secs(25);

/// The one daemon of a home that runs an app's schedules holds the lock on this file.
pub(super) fn lock_file(folder: &Path, app_id: &str) -> PathBuf {
    folder.join(format!("{app_id}.lock"))
}

/// Runs the schedules of one app, whose periods count from `start`, until the guard is dropped.
///
/// `lease` is kept across deployments, so that the app does not pass to another daemon at one.
pub(super) fn run(pools: Vec<Arc<Pool>>, start: Timestamp, lease: Arc<ScheduleLease>) -> DropGuard {
    let replaced = CancellationToken::new();
    for pool in pools {
        let Some(schedule) = pool.function().settings.schedule.clone() else {
            continue;
        };
        // The clock must not move before the first timer is set.
        let hold = pool.starter.clock.hold();
        let (stopping, replaced, lease) = (
            pool.starter.stopping.clone(),
            replaced.clone(),
            lease.clone(),
        );
        tokio::spawn(async move {
            tokio::select! {
                () = stopping.cancelled() => {}
                () = replaced.cancelled() => {}
                () = follow(&pool, &schedule, start, &lease, hold) => {}
            }
        });
    }
    replaced.drop_guard()
}

pub(super) struct ScheduleLease {
    path: PathBuf,
    held: tokio::sync::OnceCell<Lease>,
}

impl ScheduleLease {
    pub fn new(path: PathBuf) -> Arc<Self> {
        let held = Default::default();
        Arc::new(Self { path, held })
    }

    async fn try_to_hold(&self) -> bool {
        let path = self.path.clone();
        let take = move || {
            std::fs::create_dir_all(path.parent()?).ok()?;
            Lease::exclusive_creating(&path).ok()?
        };
        let take = || async {
            tokio::task::spawn_blocking(take)
                .await
                .ok()
                .flatten()
                .ok_or(())
        };
        self.held.get_or_try_init(take).await.is_ok()
    }
}

/// Times that passed while another daemon had the lease, or none did, are not made up for.
async fn follow(
    pool: &Arc<Pool>,
    schedule: &Schedule,
    start: Timestamp,
    lease: &ScheduleLease,
    hold: Hold,
) {
    let (clock, mut hold) = (&pool.starter.clock, Some(hold));
    while !lease.try_to_hold().await {
        hold = None;
        tokio::time::sleep(LEASE_RETRY).await;
    }
    let mut last = clock.date();
    while let Some(due) = schedule.next_after(last, start) {
        let left = Duration::try_from(due.duration_since(clock.date()));
        let timer = clock.after(left.unwrap_or_default());
        drop(hold);
        hold = Some(timer.fired().await);
        last = due.max(clock.date());
        call(pool);
    }
}

fn call(pool: &Arc<Pool>) {
    let arguments = Arguments {
        payload: pool.starter.api.empty_input().into(),
        ..Arguments::default()
    };
    match pool.call(Origin::default(), vec![arguments]) {
        Ok((call, _)) => {
            // Otherwise the rest of a long move would time the call out before it had begun.
            let hold = pool.starter.clock.hold();
            tokio::spawn(async move {
                drop(tokio::time::timeout(WAIT_FOR_CALL, call.outcome()).await);
                drop(hold);
            });
        }
        Err(error) => {
            let name = pool.function().name().to_owned();
            (pool.starter.api).warn(&format!("The schedule of {name} was skipped. {error}"));
        }
    }
}
