//! The launcher, which forks a process for each job, and its replacement when it dies.
//!
//! The daemon keeps the launcher's namespaces and both ends of its queue. So a new launcher sees
//! the same mounts, has the same rights over running containers, and finds the jobs that waited.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix::net::{RecvFlags, recv};
use sandlot_agent::protocol::Job;
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use crate::agent::AgentProcess;
use crate::channel::Channel;
use crate::error::{Error, Result, Step};
use crate::{Identity, cgroup, remedy};

/// How long a stop waits for jobs that are still running.
const LAST_JOBS: Duration = Duration::from_secs(5);
const REPLACEMENT_TIMEOUT: Duration = Duration::from_secs(5);
const BETWEEN_REPLACEMENTS: Duration = Duration::from_millis(500);

pub struct Launcher {
    identity: Identity,
    queue: Channel,
    first_pid: u32,
    cgroup: Arc<OnceLock<PathBuf>>,
    stopping: DropGuard,
    supervisor: TaskTracker,
}

impl Launcher {
    /// Starts it under the best identity that works.
    pub async fn start() -> Result<Self> {
        let (queue, jobs) = Channel::pair()?;
        let (process, identity) = start_mapped().await?;
        let namespaces = process.serve(&jobs).await.map_err(remedy::namespaces)?;
        let (stopping, tasks) = (CancellationToken::new(), TaskTracker::new());
        let (first_pid, cgroup) = (process.pid(), Arc::default());
        let supervisor = Supervisor {
            jobs,
            namespaces,
            cgroup: Arc::clone(&cgroup),
        };
        tasks.spawn(supervisor.run(process, stopping.clone()));
        tasks.close();
        Ok(Self {
            identity,
            queue,
            first_pid,
            cgroup,
            stopping: stopping.drop_guard(),
            supervisor: tasks,
        })
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Moves a launcher that has just started, and all that replace it, to a v2 cgroup.
    pub fn move_to(&self, group: PathBuf) -> Result<()> {
        cgroup::move_to(&group, self.first_pid)?;
        self.cgroup.get_or_init(|| group);
        Ok(())
    }

    /// Has a process forked, which waits for its job.
    pub async fn fork(&self) -> Result<Worker> {
        let (channel, theirs) = Channel::pair()?;
        let sent = self.queue.send(&(), &[theirs.as_fd()]).await;
        sent.map_err(vanished)?;
        Ok(Worker(channel))
    }

    /// Does a short job. Dropping the future abandons it.
    pub async fn run<T: DeserializeOwned>(&self, job: Job, carried: Vec<OwnedFd>) -> Result<T> {
        Ok(self.run_for_descriptors(job, carried).await?.0)
    }

    #[tracing::instrument(level = "debug", name = "job", skip_all, fields(kind = job.name()))]
    pub async fn run_for_descriptors<T: DeserializeOwned>(
        &self,
        job: Job,
        carried: Vec<OwnedFd>,
    ) -> Result<(T, Vec<OwnedFd>)> {
        let worker = self.fork().await?;
        let borrowed: Vec<_> = carried.iter().map(OwnedFd::as_fd).collect();
        worker.give(&job, &borrowed).await?;
        // Whoever is at the other end of a pipe must see it close when the job is done with it.
        drop(carried);
        let outcome = worker.outcome().await;
        tracing::debug!(
            error = outcome.as_ref().err().map(Error::to_string),
            "ended"
        );
        outcome
    }

    pub async fn stop(&self) {
        self.stopping.token().cancel();
        self.queue.hang_up();
        self.supervisor.wait().await;
    }
}

async fn start_mapped() -> Result<(AgentProcess, Identity)> {
    let mut identity = Identity::detect();
    let mut process = AgentProcess::start(&[]).await?;
    let mut mapped = identity.map(process.pid()).await;
    if let (Identity::Subordinate { .. }, Err(error)) = (&identity, &mapped) {
        // A map is written once, and one of the two may have been.
        identity = Identity::single(error);
        process = AgentProcess::start(&[]).await?;
        mapped = identity.map(process.pid()).await;
    }
    mapped.map_err(remedy::namespaces)?;
    Ok((process, identity))
}

struct Supervisor {
    /// The launcher's end of the queue.
    jobs: OwnedFd,
    namespaces: Vec<OwnedFd>,
    cgroup: Arc<OnceLock<PathBuf>>,
}

impl Supervisor {
    async fn run(self, mut process: AgentProcess, stopping: CancellationToken) {
        while stopping
            .run_until_cancelled(process.halted())
            .await
            .is_some()
        {
            process.kill().await;
            match stopping.run_until_cancelled(self.replace()).await {
                Some(replacement) => process = replacement,
                None => return,
            }
            tracing::warn!("sandlot's launcher was killed or stopped, so a new one takes over");
        }
        let _ = timeout(LAST_JOBS, process.halted()).await;
        process.kill().await;
    }

    async fn replace(&self) -> AgentProcess {
        loop {
            let started = timeout(REPLACEMENT_TIMEOUT, self.start()).await;
            match started.step("waiting for the launcher").flatten() {
                Ok(process) => return process,
                Err(error) => tracing::warn!("a new launcher did not start: {error}"),
            }
            // Discarding a job's socket fails the job, which would otherwise wait without end.
            while let Ok((1.., _)) = recv(&self.jobs, &mut [0; 1], RecvFlags::DONTWAIT) {}
            sleep(BETWEEN_REPLACEMENTS).await;
        }
    }

    async fn start(&self) -> Result<AgentProcess> {
        let process = AgentProcess::start(&self.namespaces).await?;
        if let Some(group) = self.cgroup.get() {
            cgroup::move_to(group, process.pid())?;
        }
        process.serve(&self.jobs).await?;
        Ok(process)
    }
}

/// A process that the launcher has forked for one job.
pub struct Worker(pub Channel);

impl Worker {
    pub async fn give(&self, job: &Job, carried: &[BorrowedFd<'_>]) -> Result<()> {
        match self.0.send(job, carried).await {
            // If the fork failed, the launcher has left the reason as the outcome.
            Err(Error::Gone) => Ok(()),
            sent => sent,
        }
    }

    pub async fn outcome<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        self.0.reply().await.map_err(vanished)
    }
}

fn vanished(error: Error) -> Error {
    match error {
        Error::Gone => Error::host(
            "sandlot's agent process was killed, or the daemon is stopping",
            "Try again, and see the daemon's log if this goes on",
        ),
        other => other,
    }
}
