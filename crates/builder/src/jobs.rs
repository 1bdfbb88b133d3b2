//! The builds that a daemon is running or ran lately, and who waits for them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use sandlot_image::{BuildLog, LogUpdate, Outcome, new_image_id};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::build::Build;

/// How many ended builds keep their log.
const KEPT_LOGS: usize = 64;
/// How long a build goes on while nobody waits for it. A client comes back between polls, and after
/// a broken connection, well within this.
const UNWATCHED_LIMIT: Duration = Duration::from_secs(10);

/// A build that this daemon is running or ran lately.
#[derive(Clone)]
pub struct BuildStep {
    pub id: String,
    pub app_id: String,
    pub started: SystemTime,
    pub ended: Option<SystemTime>,
}

/// Reads a build's log. The build goes on while one of these exists.
#[derive(Clone)]
pub struct BuildReader {
    log: BuildLog,
    _waiter: watch::Receiver<()>,
}

impl BuildReader {
    /// Waits until there is text past `position`, or the build has ended.
    pub async fn read(&self, position: usize) -> LogUpdate {
        self.log.read(position).await
    }

    pub async fn outcome(&self) -> Outcome {
        let mut position = 0;
        loop {
            let update = self.read(position).await;
            match update.outcome {
                Some(outcome) => return outcome,
                None => position = update.next,
            }
        }
    }
}

#[derive(Default)]
pub struct Jobs {
    jobs: Mutex<VecDeque<Job>>,
    tasks: TaskTracker,
    stopping: CancellationToken,
}

struct Job {
    step: BuildStep,
    /// Equal for requests that may share one build.
    shared_as: Option<String>,
    base_id: Option<String>,
    log: BuildLog,
    /// Its receivers are those who wait. It is sent on when one comes.
    waiters: watch::Sender<()>,
}

impl Jobs {
    /// Returns the id of the build that the caller is to follow.
    pub fn start(&self, build: Build) -> String {
        let (request, shared_as) = (&build.request, build.shared_as());
        let mut jobs = self.jobs.lock();
        let same = |job: &&Job| shared_as.is_some() && job.shared_as == shared_as;
        if let Some(job) = jobs.iter().filter(same).find(|job| !job.log.has_ended()) {
            job.waiters.send_replace(());
            return job.step.id.clone();
        }
        let ended = jobs.iter().filter(|job| job.log.has_ended()).count();
        let mut surplus = ended.saturating_sub(KEPT_LOGS);
        jobs.retain(|job| {
            let forget = surplus > 0 && job.log.has_ended();
            surplus -= usize::from(forget);
            !forget
        });
        let (id, waiters) = (new_image_id(), watch::Sender::new(()));
        let log = BuildLog::new(request.watcher.clone().map(|watcher| {
            let id = id.clone();
            Arc::new(move |text: &str| watcher(&id, text)) as _
        }));
        jobs.push_back(Job {
            step: BuildStep {
                id: id.clone(),
                app_id: request.app_id.clone(),
                started: SystemTime::now(),
                ended: None,
            },
            shared_as,
            base_id: request.bases.values().next().cloned(),
            log: log.clone(),
            waiters: waiters.clone(),
        });
        let (image_id, stopping) = (id.clone(), self.stopping.clone());
        let work = async move {
            let outcome = tokio::select! {
                built = build.run(image_id, &log) => built.map(|it| it.config).map_err(|it| it.to_string()),
                () = stopping.cancelled() => Err("the daemon stopped before the build ended".into()),
                () = abandoned(&waiters) => Err("the build was stopped, since no client waited for it".into()),
            };
            log.end(outcome);
        };
        self.tasks
            .spawn(work.instrument(tracing::info_span!("build", image = id)));
        id
    }

    pub fn reader(&self, id: &str) -> Option<BuildReader> {
        let jobs = self.jobs.lock();
        let job = jobs.iter().rfind(|job| job.step.id == id)?;
        job.waiters.send_replace(());
        Some(BuildReader {
            log: job.log.clone(),
            _waiter: job.waiters.subscribe(),
        })
    }

    pub fn chain(&self, id: &str) -> Vec<BuildStep> {
        let jobs = self.jobs.lock();
        let (mut chain, mut wanted) = (Vec::new(), Some(id));
        for job in jobs.iter().rev() {
            if wanted == Some(&job.step.id) {
                wanted = job.base_id.as_deref();
                chain.push(BuildStep {
                    ended: job.log.ended(),
                    ..job.step.clone()
                });
            }
        }
        chain.reverse();
        chain
    }

    pub async fn stop(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

/// Returns once nobody has waited for [`UNWATCHED_LIMIT`].
async fn abandoned(waiters: &watch::Sender<()>) {
    loop {
        waiters.closed().await;
        let mut arrivals = waiters.subscribe();
        let is_late = tokio::time::timeout(UNWATCHED_LIMIT, arrivals.changed())
            .await
            .is_err();
        if is_late && waiters.receiver_count() == 1 {
            return;
        }
    }
}
