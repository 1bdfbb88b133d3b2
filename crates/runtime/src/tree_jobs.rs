//! Work on files that a container's users own, which a user's daemon cannot touch itself.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandlot_agent::protocol::Job;
use sandlot_tree::Request;
use serde::de::DeserializeOwned;

use crate::error::{Result, Step, blocking};
use crate::launcher::Launcher;
use crate::{Identity, cgroup};

#[derive(Clone)]
pub struct TreeJobs(pub(crate) Arc<Launcher>);

impl TreeJobs {
    /// For a command that starts no container. A [`crate::Runtime`] has its own.
    pub async fn start() -> Result<Self> {
        Ok(Self(Arc::new(Launcher::start().await?)))
    }

    pub fn identity(&self) -> &Identity {
        self.0.identity()
    }

    /// Dropping the future ends the job.
    pub async fn run<A: DeserializeOwned>(
        &self,
        request: &Request,
        stdin: Option<OwnedFd>,
        stdout: Option<OwnedFd>,
    ) -> Result<A> {
        let job = Job::Tree {
            request: request.clone(),
            stdin: stdin.is_some(),
            stdout: stdout.is_some(),
        };
        let streams = stdin.into_iter().chain(stdout).collect();
        let answer: Result<A, sandlot_tree::Failure> = self.0.run(job, streams).await?;
        Ok(answer?)
    }

    /// Removes a file or tree, whoever owns it. A missing one is fine.
    pub async fn remove(&self, path: &Path) -> Result<()> {
        let path = std::path::absolute(path).step("finding a tree to remove")?;
        self.run(&Request::Remove { path }, None, None).await
    }

    /// Frees the cgroups and files of a runtime whose process has died. It needs no free disk space.
    pub async fn clear_dead(&self, name: &str, scratch: &Path) -> Result<()> {
        let (name, folder) = (name.to_owned(), scratch.to_owned());
        let groups = blocking(move || cgroup::recorded(&name, &folder)).await?;
        let remove = |groups: Vec<PathBuf>| blocking(move || cgroup::remove_all(&groups));
        if remove(groups.clone()).await.is_err() {
            self.remove_subgroups(groups.clone()).await?;
            remove(groups).await?;
        }
        self.remove(scratch).await
    }

    /// For those that a container has made, which a user's daemon cannot remove itself.
    pub(crate) async fn remove_subgroups(&self, groups: Vec<PathBuf>) -> Result<()> {
        self.0.run(Job::RemoveSubgroups(groups), Vec::new()).await
    }

    /// Waits a few seconds for running jobs. Later ones fail.
    pub async fn stop(&self) {
        self.0.stop().await;
    }
}
