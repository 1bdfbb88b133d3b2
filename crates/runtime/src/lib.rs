//! A sandbox as a Rust value: its containers, processes, limits, usage and teardown.
//!
//! This crate knows nothing of Modal. It never enters a namespace itself: the embedded agent does.

mod cgroup;
mod container;
mod disk;
mod error;
mod identity;
mod launcher;
mod link;
mod process;
mod remedy;
mod sandbox;
mod spec;
mod trial;

use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::process::{Resource, getrlimit, setrlimit};
use sandlot_agent::protocol::Job;
use serde::de::DeserializeOwned;

pub use cgroup::{MemoryKill, Usage};
pub use container::Container;
pub use error::{Error, Result};
pub use identity::Identity;
pub use link::watch;
pub use process::{Process, ProcessHandle, SpawnError};
pub use sandbox::Sandbox;
pub use sandlot_agent::protocol::{Exit, ProcessSpec, SocketKind, TerminalSize};
pub use spec::{ContainerSpec, Limit, Limits, Mount, SandboxSpec};

use cgroup::Hierarchy;
use error::{Step, blocking};
use launcher::Launcher;

pub struct RuntimeConfig {
    /// Unique among the machine's daemons. It becomes part of a cgroup's name.
    pub name: String,
    /// A folder for this runtime alone, which it makes and removes.
    pub scratch: PathBuf,
    pub cgroup_parent: Option<PathBuf>,
}

#[derive(Clone)]
pub struct Runtime(Arc<Shared>);

struct Shared {
    identity: Identity,
    launcher: Launcher,
    cgroups: Hierarchy,
    scratch: PathBuf,
    serial: AtomicU64,
}

const STAGE: &str = "stage";
const TOOL_LAYER: &str = "tool";

impl Runtime {
    pub async fn start(config: RuntimeConfig) -> Result<Self> {
        // A sandbox holds several descriptors, and the usual soft limit is 1,024.
        let mut descriptors = getrlimit(Resource::Nofile);
        descriptors.current = descriptors.maximum;
        let _ = setrlimit(Resource::Nofile, descriptors);

        let scratch = std::path::absolute(&config.scratch).step("finding the scratch folder")?;
        let folder = scratch.clone();
        // First, since it may move this process, and must not leave a child of ours behind.
        let cgroups = blocking(move || {
            let made = fs::create_dir_all(folder.join(STAGE))
                .and_then(|()| launcher::write_tool_layer(&folder.join(TOOL_LAYER)));
            made.step(format_args!("filling {}", folder.display()))?;
            Hierarchy::claim(&config.name, config.cgroup_parent.as_deref(), &folder)
        });
        let mut cgroups = cgroups.await?;
        let (launcher, identity) = Launcher::start().await.inspect_err(|_| {
            cgroups.release();
            let _ = fs::remove_dir_all(&scratch);
        })?;
        cgroups.admit_launcher(launcher.pid);
        Ok(Self(Arc::new(Shared {
            identity,
            launcher,
            cgroups,
            scratch,
            serial: AtomicU64::new(0),
        })))
    }

    pub fn identity(&self) -> &Identity {
        &self.0.identity
    }

    /// Whether this host can enforce `limit`. The error names the fix.
    pub fn check_limit(&self, limit: Limit) -> Result<()> {
        self.0.cgroups.check(limit)
    }

    /// Which kind of cgroups limits are set in, and where.
    pub fn describe_cgroups(&self) -> String {
        self.0.cgroups.to_string()
    }

    pub fn disk_limit_warning(&self) -> Option<String> {
        let why = disk::why_in_memory()?;
        Some(format!(
            "A sandbox with a disk limit keeps its files in memory, where they count towards its \
             memory limit, because {why}. Allow for that, or run sandlot as root with e2fsprogs."
        ))
    }

    pub async fn create_sandbox(&self, spec: SandboxSpec) -> Result<Sandbox> {
        // In a task of its own, so that a caller who stops waiting leaves nothing half made.
        let created = tokio::spawn(Sandbox::create(self.clone(), spec)).await;
        created.step("creating a sandbox")?
    }

    /// Does a job on trees, with a container's ids. Dropping the future ends the job.
    pub async fn tree<A: DeserializeOwned>(
        &self,
        request: &sandlot_tree::Request,
        stdin: Option<OwnedFd>,
        stdout: Option<OwnedFd>,
    ) -> Result<A> {
        let job = Job::Tree {
            request: request.clone(),
            stdin: stdin.is_some(),
            stdout: stdout.is_some(),
        };
        let streams = stdin.into_iter().chain(stdout).collect();
        let answer: Result<A, sandlot_tree::Failure> = self.0.launcher.run(job, streams).await?;
        Ok(answer?)
    }

    /// Removes a file or tree, whichever of a container's users own it. A missing one is fine.
    pub async fn remove_tree(&self, path: &Path) -> Result<()> {
        let path = std::path::absolute(path).step("finding a tree to remove")?;
        let request = sandlot_tree::Request::Remove { path };
        self.tree(&request, None, None).await
    }

    /// Frees the cgroups and files of a runtime whose process has died.
    pub async fn clear_dead(&self, name: &str, scratch: &Path) -> Result<()> {
        let (name, folder) = (name.to_owned(), scratch.to_owned());
        blocking(move || cgroup::clear_recorded(&name, &folder)).await?;
        self.remove_tree(scratch).await
    }

    /// Frees all that the runtime holds. Destroy its sandboxes first.
    pub async fn shutdown(&self) {
        if let Err(error) = self.remove_tree(&self.0.scratch).await {
            tracing::warn!("{error}");
        }
        self.0.launcher.stop().await;
        let runtime = self.clone();
        let _ = tokio::task::spawn_blocking(move || runtime.0.cgroups.release()).await;
    }

    /// A number that this runtime gives out once.
    fn serial(&self) -> u64 {
        self.0.serial.fetch_add(1, Ordering::Relaxed)
    }
}
