//! Containers that share a user namespace, a network namespace and one set of limits.

use std::fs;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use sandlot_agent::protocol::Namespace;
use sandlot_sys::NetworkSockets;
use tokio::sync::OnceCell;

use crate::cgroup::Group;
use crate::container::Site;
use crate::error::{Error, Result, Step, blocking};
use crate::{Container, ContainerSpec, MemoryKill, Runtime, SandboxSpec, SocketKind, Usage, disk};

const NETWORK_SOCKETS: [SocketKind; 4] = [
    SocketKind::NetlinkRoute,
    SocketKind::NetlinkNetfilter,
    SocketKind::Tcp,
    SocketKind::Udp,
];

/// Dropping it destroys it in the background.
pub struct Sandbox {
    main: Container,
    sockets: Mutex<Vec<OwnedFd>>,
    holdings: Arc<Holdings>,
}

/// All that must be given back.
struct Holdings {
    site: Arc<Site>,
    group: Group,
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
        let worker = runtime.0.launcher.fork().await?;
        let plain = |c: &char| c.is_ascii_alphanumeric() || *c == '-';
        let name: String = spec.name.chars().filter(plain).take(64).collect();
        let name = format!("{name}-{}", runtime.serial());
        let folder = runtime.0.scratch.join(&name);
        let (owner, limits) = (runtime.clone(), spec.limits.clone());
        let group = blocking(move || owner.0.cgroups.create(&name, &limits)).await?;
        let site = Arc::new(Site {
            runtime,
            disk: match spec.limits.disk_bytes {
                Some(_) => folder.join("disk"),
                None => folder.clone(),
            },
            folder,
            cgroup: group.for_agent(),
            memory_limit: spec.limits.memory_bytes,
        });
        let holdings = Arc::new(Holdings {
            site: site.clone(),
            group,
            containers: Mutex::default(),
            released: OnceCell::new(),
        });

        let start = async {
            if let Some(bytes) = spec.limits.disk_bytes {
                disk::mount(&site.runtime, &site.disk, bytes).await?;
            }
            Container::start(site, worker, spec.container, NETWORK_SOCKETS.into(), &[]).await
        };
        match start.await {
            Ok((main, sockets)) => {
                holdings.containers.lock().all.push(main.clone());
                Ok(Self {
                    main,
                    sockets: Mutex::new(sockets),
                    holdings,
                })
            }
            Err(error) => {
                holdings.release().await;
                Err(error)
            }
        }
    }

    pub fn main(&self) -> &Container {
        &self.main
    }

    /// Starts a container with its own files and processes, on this sandbox's network.
    pub async fn add_container(&self, spec: ContainerSpec) -> Result<Container> {
        let namespaces = [
            self.main.namespace(Namespace::User).await?,
            self.main.namespace(Namespace::Network).await?,
        ];
        let site = self.holdings.site.clone();
        let worker = site.runtime.0.launcher.fork().await?;
        let (container, _) = Container::start(site, worker, spec, vec![], &namespaces).await?;
        let mut containers = self.holdings.containers.lock();
        if containers.killed {
            container.start_kill();
            return Err(Error::Gone);
        }
        containers.all.retain(|other| !other.is_gone());
        containers.all.push(container.clone());
        Ok(container)
    }

    /// They keep the network namespace alive, and can be taken once.
    pub fn take_sockets(&self) -> Result<NetworkSockets> {
        let sockets = std::mem::take(&mut *self.sockets.lock());
        let [route, netfilter, tcp, udp] = sockets.try_into().or(Err(Error::Gone))?;
        Ok(NetworkSockets {
            route,
            netfilter,
            tcp,
            udp,
        })
    }

    /// Zero for what this host has no cgroup to measure. Totals outlast the sandbox.
    pub fn usage(&self) -> Usage {
        self.holdings.group.usage()
    }

    /// False if none of its processes has had the CPU since the last [`Self::usage`].
    pub fn may_have_run(&self) -> bool {
        self.holdings.group.may_have_run()
    }

    /// Returns when the kernel has killed one of its processes for want of memory. Cancel safe.
    pub async fn memory_kill(&self) -> MemoryKill {
        self.holdings.group.memory_kill().await
    }

    /// A process's exit can arrive before the notice of the kill that caused it, so ask at each.
    pub fn memory_kill_now(&self) -> Option<MemoryKill> {
        self.holdings.group.memory_kill_now()
    }

    /// Ends every process of every container. The files stay.
    pub async fn kill(&self) {
        self.holdings.kill().await;
    }

    /// Kills it, and frees its cgroup and files.
    pub async fn destroy(&self) {
        self.sockets.lock().clear();
        self.holdings.release().await;
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if !self.holdings.released.initialized()
            && let Ok(tasks) = tokio::runtime::Handle::try_current()
        {
            let holdings = self.holdings.clone();
            tasks.spawn(async move { holdings.release().await });
        }
    }
}

impl Holdings {
    async fn kill(&self) {
        let all = {
            let mut containers = self.containers.lock();
            containers.killed = true;
            containers.all.clone()
        };
        all.iter().for_each(Container::start_kill);
        for container in all {
            container.gone().await;
        }
    }

    async fn release(self: &Arc<Self>) {
        let release = async || {
            self.kill().await;
            let (holdings, site) = (self.clone(), &self.site);
            let group = blocking(move || holdings.group.remove());
            let files = async {
                if site.disk != site.folder {
                    // Removing a mount point unmounts it in every other mount namespace.
                    let disk = site.disk.clone();
                    let _ = blocking(move || fs::remove_dir(disk).step("freeing a disk")).await;
                }
                site.runtime.remove_tree(&site.folder).await
            };
            let (group, files) = tokio::join!(group, files);
            if let Err(error) = group.and(files) {
                tracing::warn!("a sandbox left something behind: {error}");
            }
        };
        self.released.get_or_init(release).await;
    }
}
