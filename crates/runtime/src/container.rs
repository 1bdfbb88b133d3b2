//! A running container: its init, and its mounts.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::{Signal, pidfd_send_signal};
use sandlot_agent::channel::exactly;
use sandlot_agent::protocol::{self, Cgroup, Exited, Job, Namespace, Overlay, Request, Setup};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::error::{Error, Result, Step};
use crate::launcher::Worker;
use crate::link::Link;
use crate::{ContainerSpec, Exit, Mount, Runtime, STAGE, SocketKind, TOOL_LAYER};

/// The kernel stacks 500 layers, and the runtime adds two.
const MAX_LAYERS: usize = 498;

/// What the containers of one sandbox have in common.
pub(crate) struct Site {
    pub runtime: Runtime,
    /// Holds the upper directories of mounts.
    pub folder: PathBuf,
    /// Holds those of roots. With a disk limit, only agents see what is mounted there.
    pub disk: PathBuf,
    pub cgroup: Cgroup,
    pub memory_limit: Option<u64>,
}

#[derive(Clone)]
pub struct Container(Arc<Inner>);

struct Inner {
    site: Arc<Site>,
    init: Link,
    pidfd: AsyncFd<OwnedFd>,
    upper: PathBuf,
    /// Oldest first.
    mounts: Mutex<Vec<Mounted>>,
    /// Who waits for each process. `None` once the container has gone.
    exits: Mutex<Option<HashMap<u64, watch::Sender<Option<Exit>>>>>,
    gone: CancellationToken,
}

struct Mounted {
    target: PathBuf,
    upper: PathBuf,
    work: PathBuf,
    attached: bool,
}

impl Site {
    fn overlay(&self, under: &Path, layers: Vec<PathBuf>) -> Result<Overlay> {
        if layers.len() > MAX_LAYERS {
            return Err(Error::Invalid(format!(
                "{} layers are more than the {MAX_LAYERS} that can be mounted: merge some steps",
                layers.len()
            )));
        }
        let serial = self.runtime.serial();
        Ok(Overlay {
            layers,
            upper: under.join(format!("upper-{serial}")),
            work: under.join(format!("work-{serial}")),
        })
    }

    fn mount(&self, mount: Mount) -> Result<(protocol::Mount, Mounted)> {
        let target = Path::new("/").join(&mount.target);
        if target.file_name().is_none() {
            let problem = format!("cannot mount at {target:?}: name a folder below the root");
            return Err(Error::Invalid(problem));
        }
        let overlay = self.overlay(&self.folder, mount.layers)?;
        let mounted = Mounted {
            target: target.clone(),
            upper: overlay.upper.clone(),
            work: overlay.work.clone(),
            attached: true,
        };
        let mount = protocol::Mount {
            target,
            overlay,
            read_only: mount.read_only,
        };
        Ok((mount, mounted))
    }
}

impl Container {
    /// Makes `worker` a container's init. Without `namespaces`, it is its sandbox's first.
    pub(crate) async fn start(
        site: Arc<Site>,
        worker: Worker,
        spec: ContainerSpec,
        sockets: Vec<SocketKind>,
        namespaces: &[OwnedFd],
    ) -> Result<(Self, Vec<OwnedFd>)> {
        let root = site.overlay(&site.disk, [spec.layers, spec.extra_layers].concat())?;
        let upper = root.upper.clone();
        let mounts = spec.mounts.into_iter().map(|mount| site.mount(mount));
        let (mounts, mounted): (Vec<_>, Vec<_>) = mounts.collect::<Result<_>>()?;
        let runtime = &site.runtime.0;
        let job = Job::Container(Box::new(Setup {
            owners: runtime.identity.owners(),
            hostname: spec.hostname,
            stage: runtime.scratch.join(STAGE),
            tool_layer: runtime.scratch.join(TOOL_LAYER),
            root,
            mounts,
            files: spec.files,
            cgroup: site.cgroup.clone(),
            memory_limit: site.memory_limit,
            sockets,
        }));
        let namespaces: Vec<_> = namespaces.iter().map(OwnedFd::as_fd).collect();
        worker.give(&job, &namespaces).await?;
        let ((), handles) = worker.outcome().await.map_err(crate::remedy::set_up)?;

        let mut handles = handles.into_iter();
        let pidfd = handles.next().ok_or(Error::Gone)?;
        let container = Self(Arc::new(Inner {
            site,
            init: worker.0,
            pidfd: crate::watch(pidfd, Interest::READABLE).step("watching init")?,
            upper,
            mounts: Mutex::new(mounted),
            exits: Mutex::new(Some(HashMap::new())),
            gone: CancellationToken::new(),
        }));
        tokio::spawn(container.clone().listen());
        Ok((container, handles.collect()))
    }

    /// Passes exits on, until init ends or says something that it should not.
    async fn listen(self) {
        while let Ok(Some((Exited { id, exit }, _))) = self.0.init.receive().await {
            let waiter = (self.0.exits.lock().as_mut()).and_then(|exits| exits.remove(&id));
            if let Some(waiter) = waiter {
                waiter.send_replace(Some(exit));
            }
        }
        self.start_kill();
        // The kernel lets a PID 1 end only after every other process of its namespace.
        let _ = self.0.pidfd.readable().await;
        self.0.exits.lock().take();
        self.0.gone.cancel();
    }

    pub(crate) fn init(&self) -> &Link {
        &self.0.init
    }

    pub(crate) fn expect_exit(&self) -> Result<(u64, watch::Receiver<Option<Exit>>)> {
        let id = self.0.site.runtime.serial();
        let (sender, receiver) = watch::channel(None);
        (self.0.exits.lock().as_mut().ok_or(Error::Gone)?).insert(id, sender);
        Ok((id, receiver))
    }

    pub(crate) fn forget_exit(&self, id: u64) {
        if let Some(exits) = self.0.exits.lock().as_mut() {
            exits.remove(&id);
        }
    }

    /// Returns when no process of the container is left.
    pub async fn gone(&self) {
        self.0.gone.cancelled().await;
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.0.gone.is_cancelled()
    }

    /// Ends every process. The files stay.
    pub async fn kill(&self) {
        self.start_kill();
        self.gone().await;
    }

    pub(crate) fn start_kill(&self) {
        if pidfd_send_signal(&self.0.pidfd, Signal::KILL).is_err() {
            self.0.init.hang_up();
        }
    }

    /// What the container has changed in its root, as a layer. Read it with [`Runtime::tree`].
    pub fn upper(&self) -> PathBuf {
        self.0.upper.clone()
    }

    /// What it has changed in the latest mount at `target`. That outlasts a detach, until the next
    /// attach there.
    pub fn mount_upper(&self, target: &str) -> Option<PathBuf> {
        let (target, mounts) = (Path::new("/").join(target), self.0.mounts.lock());
        let latest = mounts.iter().rfind(|mounted| mounted.target == target)?;
        Some(latest.upper.clone())
    }

    /// Mounts over whatever is at the target, which is made if need be.
    pub async fn attach(&self, mount: Mount) -> Result<()> {
        let runtime = &self.0.site.runtime;
        let (mount, mounted) = self.0.site.mount(mount)?;
        let stage = runtime.0.scratch.join(STAGE);
        let namespace = self.namespace(Namespace::Mount).await?;
        let job = Job::Attach { stage, mount };
        let attached = runtime.0.launcher.run::<()>(job, vec![namespace]).await;
        let unused: Vec<_> = if attached.is_ok() {
            let mut mounts = self.0.mounts.lock();
            let replaced = |old: &mut Mounted| !old.attached && old.target == mounted.target;
            let replaced = mounts.extract_if(.., replaced).collect();
            mounts.push(mounted);
            replaced
        } else {
            vec![mounted]
        };
        for folder in unused.into_iter().flat_map(|old| [old.upper, old.work]) {
            // What stays goes with the sandbox's folder.
            let _ = runtime.remove_tree(&folder).await;
        }
        attached
    }

    /// Unmounts the latest mount at `target`, unless it is in use.
    pub async fn detach(&self, target: &str) -> Result<()> {
        let path = Path::new("/").join(target);
        let is_it = |mounted: &Mounted| mounted.attached && mounted.target == path;
        if !self.0.mounts.lock().iter().any(is_it) {
            return Err(Error::NotMounted(target.to_owned()));
        }
        let namespace = self.namespace(Namespace::Mount).await?;
        let job = Job::Detach {
            target: path.clone(),
        };
        let launcher = &self.0.site.runtime.0.launcher;
        match launcher.run(job, vec![namespace]).await {
            Err(Error::Agent(failure)) if failure.cause().kind() == io::ErrorKind::ResourceBusy => {
                return Err(Error::Busy(target.to_owned()));
            }
            outcome => outcome?,
        }
        if let Some(mounted) = self.0.mounts.lock().iter_mut().rfind(|old| is_it(old)) {
            mounted.attached = false;
        }
        Ok(())
    }

    /// Writes the folder at `path`, as the container sees it, to `archive` as a tar.
    pub async fn export(&self, path: &str, archive: OwnedFd) -> Result<()> {
        let mounts = self.namespace(Namespace::Mount).await?;
        let user = self.namespace(Namespace::User).await?;
        let (path, launcher) = (path.into(), &self.0.site.runtime.0.launcher);
        let packed: Result<(), sandlot_tree::Failure> =
            (launcher.run(Job::Export { path }, vec![mounts, user, archive])).await?;
        Ok(packed?)
    }

    pub(crate) async fn namespace(&self, kind: Namespace) -> Result<OwnedFd> {
        self.open(Request::OpenNamespace(kind)).await
    }

    async fn open(&self, request: Request) -> Result<OwnedFd> {
        let (answer, theirs) = Link::pair()?;
        self.0.init.send(&request, &[theirs.as_fd()]).await?;
        drop(theirs);
        let ((), carried) = answer.reply().await?;
        let [opened] = exactly(carried).step("reading init's answer")?;
        Ok(opened)
    }
}

impl sandlot_sys::SocketSource for Container {
    fn open_socket(
        &self,
        kind: sandlot_sys::SocketKind,
    ) -> std::pin::Pin<Box<dyn Future<Output = io::Result<OwnedFd>> + Send + '_>> {
        let request = Request::OpenSocket(match kind {
            sandlot_sys::SocketKind::Route => SocketKind::NetlinkRoute,
            sandlot_sys::SocketKind::Tcp => SocketKind::Tcp,
        });
        Box::pin(async move { self.open(request).await.map_err(io::Error::other) })
    }
}
