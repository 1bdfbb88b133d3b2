//! A sandbox as a Rust value: its containers, processes, limits, usage and teardown.
//!
//! This crate knows nothing of Modal. It never enters a namespace itself: the embedded agent does.

mod agent;
mod backend;
pub mod cdi;
mod cgroup;
mod channel;
mod container;
mod disk;
mod docker;
mod error;
mod gpu;
mod identity;
mod init;
mod launcher;
mod mounts;
mod process;
mod remedy;
mod sandbox;
mod spare;
mod spec;
mod tree_jobs;
pub mod trial;

use std::fs;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::process::{Resource, getrlimit, setrlimit};
use sandlot_agent::protocol::Job;
use tracing::Instrument;

pub use backend::{Backend, Choice, Requested, RuntimeOptions, RuntimeRequest};
pub use cgroup::{MemoryKill, Usage};
pub use channel::watch;
pub use container::Container;
pub use error::{Error, Result};
pub use gpu::{GpuLease, GpuRequest, Gpus};
pub use identity::Identity;
pub use process::{Process, ProcessHandle, SpawnError};
pub use sandbox::Sandbox;
pub use sandlot_agent::DEFAULT_PATH;
pub use sandlot_agent::process_list::{ListedProcess, Waiting};
pub use sandlot_agent::protocol::{Exit, ProcessSpec, TerminalSize};
pub use spec::{ContainerSpec, Limit, Limits, Mount, SandboxSpec};
pub use tree_jobs::TreeJobs;

use cgroup::Hierarchy;
use error::{Step, blocking};
use launcher::Launcher;
use spare::Spare;

pub struct RuntimeConfig {
    /// Unique among the machine's daemons. It becomes part of a cgroup's name.
    pub name: String,
    /// A folder for this runtime alone, which it makes and removes.
    pub scratch: PathBuf,
    pub cgroup_parent: Option<PathBuf>,
    pub options: RuntimeOptions,
}

#[derive(Clone)]
pub struct Runtime(Arc<RuntimeState>);

struct RuntimeState {
    options: RuntimeOptions,
    gpus: Gpus,
    jobs: TreeJobs,
    spare: Spare,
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
        let options = config.options.resolved()?;
        let gpus = Gpus::lend(&options)?;
        let (folder, for_docker) = (scratch.clone(), options.allow_nesting);
        // First, since it may move this process, and must not leave a child of ours behind.
        let cgroups = blocking(move || {
            let made = fs::create_dir_all(folder.join(STAGE))
                .and_then(|()| agent::write_tool_layer(&folder.join(TOOL_LAYER)));
            made.step(format_args!("filling {}", folder.display()))?;
            Hierarchy::claim(
                &config.name,
                config.cgroup_parent.as_deref(),
                &folder,
                for_docker,
            )
        });
        let mut cgroups = cgroups.await?;
        let jobs = TreeJobs::start().await.inspect_err(|_| {
            cgroups.release();
            let _ = fs::remove_dir_all(&scratch);
        })?;
        cgroups.admit_launcher(|group| jobs.0.move_to(group));
        Ok(Self(Arc::new(RuntimeState {
            options,
            gpus,
            jobs,
            spare: Spare::default(),
            cgroups,
            scratch,
            serial: AtomicU64::new(0),
        })))
    }

    pub fn identity(&self) -> &Identity {
        self.0.jobs.identity()
    }

    pub fn tree_jobs(&self) -> &TreeJobs {
        &self.0.jobs
    }

    /// The back end that serves `request`. The error says why none does.
    pub fn choose(&self, request: &RuntimeRequest) -> Result<Choice> {
        backend::choose(self, request)
    }

    pub fn gpus(&self) -> &Gpus {
        &self.0.gpus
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
        let create = Sandbox::create(self.clone(), spec).in_current_span();
        tokio::spawn(create).await.step("creating a sandbox")?
    }

    /// A `NETLINK_ROUTE` socket of a new network namespace, which lives as long as the socket.
    pub async fn open_empty_network(&self) -> Result<OwnedFd> {
        self.open_route_socket(None).await
    }

    /// Frees all that the runtime holds. Destroy its sandboxes first.
    pub async fn shutdown(&self) {
        drop(self.0.spare.take_if(true).await);
        if let Err(error) = self.0.jobs.remove(&self.0.scratch).await {
            tracing::warn!("{error}");
        }
        self.0.jobs.stop().await;
        let runtime = self.clone();
        let _ = tokio::task::spawn_blocking(move || runtime.0.cgroups.release()).await;
    }

    async fn open_route_socket(&self, network: Option<OwnedFd>) -> Result<OwnedFd> {
        let (job, carried) = (Job::OpenRouteSocket, Vec::from_iter(network));
        let ((), mut opened) = self.launcher().run_for_descriptors(job, carried).await?;
        opened.pop().ok_or(Error::Gone)
    }

    fn options(&self) -> &RuntimeOptions {
        &self.0.options
    }

    fn launcher(&self) -> &Launcher {
        &self.0.jobs.0
    }

    fn stage(&self) -> PathBuf {
        self.0.scratch.join(STAGE)
    }

    fn tool_layer(&self) -> PathBuf {
        self.0.scratch.join(TOOL_LAYER)
    }

    /// A number that this runtime gives out once.
    fn serial(&self) -> u64 {
        self.0.serial.fetch_add(1, Ordering::Relaxed)
    }
}
