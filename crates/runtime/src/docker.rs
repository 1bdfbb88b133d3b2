//! Carrying a nested container's /var/lib/docker through a filesystem snapshot.

use std::path::{Path, PathBuf};

use rustix::pipe::{PipeFlags, pipe_with};
use sandlot_agent::protocol::{DOCKER_ARCHIVE, Job, Overlay};
use sandlot_tree::{Dialect, Limits, Request, Target};
use serde::de::IgnoredAny;
use tokio::sync::Mutex;

use crate::Runtime;
use crate::error::{Result, Step};
use crate::launcher::Launcher;

pub struct State {
    folder: PathBuf,
    upper: PathBuf,
    /// Held while the archive is in the upper directory.
    saving: Mutex<()>,
}

impl State {
    /// Fills `folder` from the archive in the layers of `root`, if they have one.
    pub async fn restore(runtime: &Runtime, folder: &Path, root: &Overlay) -> Result<Self> {
        let jobs = runtime.tree_jobs();
        let read = |limit| Request::Read {
            layers: root.layers.clone(),
            path: format!("/{DOCKER_ARCHIVE}"),
            limit,
        };
        if jobs.run(&read(0), None, None).await? {
            let target = Target {
                into: folder.to_owned(),
                lowers: Vec::new(),
                limits: Limits::default(),
            };
            let unpack = Request::Unpack {
                target,
                dialect: Dialect::Verbatim,
                under: "/".to_owned(),
            };
            let parent = folder.parent().unwrap_or(folder);
            std::fs::create_dir_all(parent).step("making a folder for Docker's files")?;
            let (reader, writer) = pipe_with(PipeFlags::CLOEXEC).step("making a pipe")?;
            let read = read(u64::MAX);
            let (read, unpacked) = tokio::join!(
                jobs.run::<IgnoredAny>(&read, None, Some(writer)),
                jobs.run::<IgnoredAny>(&unpack, Some(reader), None),
            );
            unpacked.and(read)?;
        }
        Ok(Self {
            folder: folder.to_owned(),
            upper: root.upper(),
            saving: Mutex::default(),
        })
    }

    pub async fn while_saved<T>(
        &self,
        launcher: &Launcher,
        work: impl Future<Output = T>,
    ) -> Result<T> {
        let _saving = self.saving.lock().await;
        let outcome = match self.save(launcher, Some(self.folder.clone())).await {
            Ok(()) => Ok(work.await),
            Err(error) => Err(error),
        };
        // It would count towards the disk limit. If it stays, the next save replaces it.
        let _ = self.save(launcher, None).await;
        outcome
    }

    async fn save(&self, launcher: &Launcher, state: Option<PathBuf>) -> Result<()> {
        let upper = self.upper.clone();
        let job = Job::SaveDockerState { state, upper };
        let saved: Result<(), sandlot_tree::Failure> = launcher.run(job, Vec::new()).await?;
        Ok(saved?)
    }
}
