//! Containers that share one set of limits, and end together.

use std::fs;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::container::SandboxContext;
use crate::error::{Error, Result, Step, blocking};
use crate::{
    Backend, Container, ContainerSpec, MemoryKill, Runtime, SandboxSpec, Usage, backend, disk,
};

/// Dropping it destroys it in the background.
pub struct Sandbox {
    main: Container,
    resources: Arc<Resources>,
}

/// All that must be freed.
struct Resources {
    context: Arc<SandboxContext>,
    containers: Mutex<Containers>,
    released: OnceCell<()>,
}

#[derive(Default)]
struct Containers {
    all: Vec<Container>,
    killed: bool,
}

impl Sandbox {
    pub(crate) async fn create(runtime: Runtime, spec: SandboxSpec) -> Result<Self> {
        // The fork goes on while the cgroup is made.
        let suits_spare = spec.backend == Backend::Container && spec.limits.disk_bytes.is_none();
        let worker = match runtime.0.spare.take_if(suits_spare).await {
            Some(spare) => spare,
            None => runtime.launcher().fork().await?,
        };
        let plain = |c: &char| c.is_ascii_alphanumeric() || *c == '-';
        let name: String = spec.name.chars().filter(plain).take(64).collect();
        let name = format!("{name}-{}", runtime.serial());
        let folder = runtime.0.scratch.join(&name);
        let (owner, limits) = (runtime.clone(), spec.backend.cgroup_limits(&spec.limits));
        let shape = backend::cgroup_shape(&runtime, spec.backend);
        let group = blocking(move || owner.0.cgroups.create(&name, &limits, shape)).await?;
        let context = Arc::new(SandboxContext {
            runtime,
            backend: spec.backend,
            disk: match spec.limits.disk_bytes {
                Some(_) => folder.join("disk"),
                None => folder.clone(),
            },
            folder,
            group: Arc::new(group),
            limits: spec.limits.clone(),
        });
        let resources = Arc::new(Resources {
            context: context.clone(),
            containers: Mutex::default(),
            released: OnceCell::new(),
        });

        let start = async {
            if let Some(bytes) = spec.limits.disk_bytes {
                disk::mount(&context.runtime, &context.disk, bytes).await?;
            }
            Container::start(context, worker, spec.container, true).await
        };
        match start.await {
            Ok(main) => {
                if suits_spare {
                    let runtime = &resources.context.runtime;
                    runtime.0.spare.replace(runtime).await;
                }
                resources.containers.lock().all.push(main.clone());
                Ok(Self { main, resources })
            }
            Err(error) => {
                resources.release().await;
                Err(error)
            }
        }
    }

    pub fn main(&self) -> &Container {
        &self.main
    }

    /// Starts a container with its own files, processes and network, under this sandbox's limits.
    pub async fn add_container(&self, spec: ContainerSpec) -> Result<Container> {
        let context = self.resources.context.clone();
        let worker = context.runtime.launcher().fork().await?;
        let container = Container::start(context, worker, spec, false).await?;
        let mut containers = self.resources.containers.lock();
        if containers.killed {
            container.init().start_kill();
            return Err(Error::Gone);
        }
        containers
            .all
            .retain(|other| !other.init().gone.is_cancelled());
        containers.all.push(container.clone());
        Ok(container)
    }

    /// Zero for what this host has no cgroup to measure. Totals outlast the sandbox.
    pub fn usage(&self) -> Usage {
        self.resources.context.group.usage()
    }

    /// False if none of its processes has had the CPU since the last [`Self::usage`].
    pub fn may_have_run(&self) -> bool {
        self.resources.context.group.may_have_run()
    }

    /// Returns when the kernel has killed one of its processes for want of memory. Cancel safe.
    pub async fn memory_kill(&self) -> MemoryKill {
        self.resources.context.group.memory_kill().await
    }

    /// A process's exit can arrive before the notice of the kill that caused it, so ask at each.
    pub fn memory_kill_now(&self) -> Option<MemoryKill> {
        self.resources.context.group.memory_kill_now()
    }

    /// Ends every process of every container. The files stay.
    pub async fn kill(&self) {
        self.resources.kill().await;
    }

    /// Kills it, and frees its cgroup and files.
    pub async fn destroy(&self) {
        drop(self.main.take_sockets());
        self.resources.release().await;
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if !self.resources.released.initialized()
            && let Ok(tasks) = tokio::runtime::Handle::try_current()
        {
            let resources = self.resources.clone();
            tasks.spawn(async move { resources.release().await });
        }
    }
}

impl Resources {
    async fn kill(&self) {
        let all = {
            let mut containers = self.containers.lock();
            containers.killed = true;
            containers.all.clone()
        };
        all.iter().for_each(|it| it.init().start_kill());
        for container in all {
            container.gone().await;
        }
    }

    async fn release(self: &Arc<Self>) {
        let release = async || {
            self.kill().await;
            let (resources, context) = (self.clone(), &self.context);
            let group = async {
                let emptied = match context.group.delegated_folders() {
                    Some(groups) => context.runtime.tree_jobs().remove_subgroups(groups).await,
                    None => Ok(()),
                };
                let removed = blocking(move || resources.context.group.remove()).await;
                removed.or_else(|error| emptied.and(Err(error)))
            };
            let files = async {
                if context.disk != context.folder {
                    // Removing a mount point unmounts it in every other mount namespace.
                    let disk = context.disk.clone();
                    let _ = blocking(move || fs::remove_dir(disk).step("freeing a disk")).await;
                }
                context.runtime.tree_jobs().remove(&context.folder).await
            };
            let (group, files) = tokio::join!(group, files);
            if let Err(error) = group.and(files) {
                tracing::warn!("a sandbox left something behind: {error}");
            }
        };
        self.released.get_or_init(release).await;
    }
}
