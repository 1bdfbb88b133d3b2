//! A running container, whichever back end it runs on.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use sandlot_agent::protocol::{
    self, Attached, Binding, GuestJob, Isolation, Job, MountId, MountJob, Namespace, Overlay,
    Request, Setup, SocketKind,
};
use sandlot_sys::{Boxed, NetworkSockets, SocketSource, SocketsBack};

use crate::cgroup::Group;
use crate::error::{Error, Result};
use crate::init::Init;
use crate::launcher::{Launcher, Worker};
use crate::mounts::{Mounts, Pending};
use crate::{
    Backend, ContainerSpec, Limits, Mount, Process, ProcessSpec, Runtime, SpawnError, backend,
    docker, process, remedy,
};

/// The kernel stacks 500 layers, and the runtime adds two.
const MAX_LAYERS: usize = 498;

/// What the containers of one sandbox have in common.
pub(crate) struct SandboxContext {
    pub runtime: Runtime,
    pub backend: Backend,
    /// Holds the changes to mounts.
    pub folder: PathBuf,
    /// Holds the changes to roots. With a disk limit, only agents see what is mounted there.
    pub disk: PathBuf,
    pub group: Arc<Group>,
    pub limits: Limits,
}

impl SandboxContext {
    fn overlay(&self, under: &Path, layers: Vec<PathBuf>) -> Result<Overlay> {
        if layers.len() > MAX_LAYERS {
            return Err(Error::Invalid(format!(
                "{} layers are more than the {MAX_LAYERS} that can be mounted: merge some steps",
                layers.len()
            )));
        }
        let folder = under.join(format!("overlay-{}", self.runtime.serial()));
        Ok(Overlay { layers, folder })
    }

    fn mount(&self, mount: Mount) -> Result<protocol::Mount> {
        let target = Path::new("/").join(&mount.target);
        if target.file_name().is_none() {
            let problem = format!("cannot mount at {target:?}: name a folder below the root");
            return Err(Error::Invalid(problem));
        }
        Ok(protocol::Mount {
            target,
            overlay: self.overlay(&self.folder, mount.layers)?,
            read_only: mount.read_only,
            guarded: mount.guarded,
            refuse_hard_links: mount.refuse_hard_links,
        })
    }

    fn setup(&self, spec: ContainerSpec, is_main: bool) -> Result<Setup> {
        let runtime = &self.runtime;
        let (isolation, confinement) = backend::setup(self, is_main)?;
        let mounts = spec.mounts.into_iter().map(|mount| self.mount(mount));
        Ok(Setup {
            isolation,
            confinement,
            hostname: spec.hostname,
            stage: runtime.stage(),
            tool_layer: runtime.tool_layer(),
            root: self.overlay(&self.disk, [spec.layers, spec.extra_layers].concat())?,
            mounts: mounts.collect::<Result<_>>()?,
            files: spec.files,
            links: spec.links,
            devices: spec.devices,
            cgroup: self.group.for_agent(),
            memory_limit: self.limits.memory_bytes,
        })
    }
}

#[derive(Clone)]
pub struct Container(Arc<ContainerState>);

struct ContainerState {
    sandbox: Arc<SandboxContext>,
    init: Arc<Init>,
    upper: PathBuf,
    docker: Option<docker::State>,
    mounts: Mutex<Mounts>,
    /// Held from the plan of a mount or unmount until its outcome is noted.
    changing_mounts: tokio::sync::Mutex<()>,
    sockets: Mutex<Vec<OwnedFd>>,
}

impl Container {
    /// Makes `worker` a container's init.
    pub(crate) async fn start(
        sandbox: Arc<SandboxContext>,
        worker: Worker,
        spec: ContainerSpec,
        is_main: bool,
    ) -> Result<Self> {
        let setup = sandbox.setup(spec, is_main)?;
        let mut docker = None;
        if let Isolation::Nested { docker_state } = &setup.isolation {
            docker =
                Some(docker::State::restore(&sandbox.runtime, docker_state, &setup.root).await?);
        }
        let upper = setup.root.upper();
        let pending: Vec<_> = setup.mounts.iter().map(Pending::new).collect();
        let job = Job::Container(Box::new(setup));
        worker.give(&job, &[]).await?;
        let outcome = worker.outcome::<Vec<Attached>>().await;
        let (attached, handles) = outcome.map_err(remedy::set_up)?;

        let mut mounts = Mounts::default();
        for (pending, attached) in pending.into_iter().zip(attached) {
            mounts.mounted(pending, attached, Vec::new());
        }
        let mut handles = handles.into_iter();
        let pidfd = handles.next().ok_or(Error::Gone)?;
        tracing::debug!(backend = sandbox.backend.name(), "a container is set up");
        Ok(Self(Arc::new(ContainerState {
            init: Init::watch(worker.0, pidfd, sandbox.group.clone())?,
            sandbox,
            upper,
            docker,
            mounts: Mutex::new(mounts),
            changing_mounts: tokio::sync::Mutex::default(),
            sockets: Mutex::new(handles.collect()),
        })))
    }

    pub(crate) fn init(&self) -> &Init {
        &self.0.init
    }

    fn launcher(&self) -> &Launcher {
        self.0.sandbox.runtime.launcher()
    }

    /// Returns once the program is running. With no `argv`, it only makes and enters the working
    /// directory, and returns [`SpawnError::NotFound`].
    pub async fn spawn(&self, process: ProcessSpec) -> Result<Process, SpawnError> {
        process::spawn(&self.0.init, process).await
    }

    /// Its processes but for init. `None` on a back end whose processes the host cannot see.
    pub async fn processes(&self) -> Option<Vec<crate::ListedProcess>> {
        let pidfd = self
            .0
            .init
            .pidfd()
            .ok()
            .filter(|_| self.0.sandbox.backend.shows_processes())?;
        self.launcher()
            .run(Job::ListProcesses, vec![pidfd])
            .await
            .ok()
    }

    /// Returns when no process of the container is left.
    pub async fn gone(&self) {
        self.0.init.gone.cancelled().await;
    }

    /// Ends every process. The files stay.
    pub async fn kill(&self) {
        self.0.init.start_kill();
        self.gone().await;
    }

    /// Those of its own network namespace, which they keep alive. They can be taken once.
    pub fn take_sockets(&self) -> Result<NetworkSockets> {
        let sockets = std::mem::take(&mut *self.0.sockets.lock());
        let [route, netfilter, tcp, udp] = sockets.try_into().or(Err(Error::Gone))?;
        Ok(NetworkSockets {
            route,
            netfilter,
            tcp,
            udp,
        })
    }

    /// What the container has changed in its root, as a layer that [`crate::TreeJobs`] can read.
    pub fn changes(&self) -> PathBuf {
        self.0.upper.clone()
    }

    /// Runs `take` on [`Self::changes`] while those also hold Docker's files, if it has any.
    pub async fn snapshot<F: Future>(&self, take: impl FnOnce(PathBuf) -> F) -> Result<F::Output> {
        match &self.0.docker {
            Some(docker) => {
                docker
                    .while_saved(self.launcher(), take(self.changes()))
                    .await
            }
            None => Ok(take(self.changes()).await),
        }
    }

    /// The same for the latest mount at `target`. It outlasts an unmount, until the next mount there.
    pub fn mount_changes(&self, target: &str) -> Option<PathBuf> {
        self.0.mounts.lock().upper(&Path::new("/").join(target))
    }

    /// Mounts over whatever is at the target, which is made if need be. Not cancel safe.
    pub async fn mount(&self, mount: Mount) -> Result<()> {
        let (runtime, mount) = (&self.0.sandbox.runtime, self.0.sandbox.mount(mount)?);
        let _changing = self.0.changing_mounts.lock().await;
        let (job, pending) = self.0.mounts.lock().plan_mount(mount, runtime.stage());
        let (outcome, unused) = match self.attach(job).await {
            Ok((attached, guards)) => {
                let replaced = self.0.mounts.lock().mounted(pending, attached, guards);
                (Ok(()), replaced)
            }
            Err(error) => (Err(error), Some(pending.into_folder())),
        };
        if let Some(folder) = unused {
            // What stays goes with the sandbox's folder.
            let _ = runtime.tree_jobs().remove(&folder).await;
        }
        outcome
    }

    /// Unmounts the latest mount that was made at `target`, unless it is in use. Not cancel safe.
    pub async fn unmount(&self, target: &str) -> Result<()> {
        let path = Path::new("/").join(target);
        let _changing = self.0.changing_mounts.lock().await;
        let planned = self.0.mounts.lock().plan_unmount(&path);
        let (mount, inner_guards) = planned.ok_or_else(|| Error::NotMounted(target.to_owned()))?;
        match self.detach(mount, inner_guards).await {
            Err(Error::Agent(failure)) if failure.cause().kind() == io::ErrorKind::ResourceBusy => {
                Err(Error::Busy(target.to_owned()))
            }
            outcome => outcome.map(|()| self.0.mounts.lock().unmounted(&path)),
        }
    }

    async fn attach(&self, job: MountJob) -> Result<(Attached, Vec<MountId>)> {
        let carried = vec![self.0.init.namespace(Namespace::Mount).await?];
        if !self.is_gvisor() {
            return self
                .launcher()
                .run(Job::Mount(Box::new(job)), carried)
                .await;
        }
        let bind = GuestJob::Bind(Binding {
            guard: job.guard,
            inner_guards: job.inner_guards.clone(),
            ..Binding::new(&job.mount)
        });
        let job = Job::MountForGuest(Box::new(job));
        self.launcher().run::<()>(job, carried).await?;
        self.0.init.run_in_guest(bind, None).await
    }

    async fn detach(&self, mount: MountId, inner_guards: Vec<MountId>) -> Result<()> {
        if self.is_gvisor() {
            let job = GuestJob::Unbind {
                mount,
                inner_guards,
            };
            return self.0.init.run_in_guest(job, None).await;
        }
        let namespace = self.0.init.namespace(Namespace::Mount).await?;
        let job = Job::Unmount {
            mount,
            inner_guards,
        };
        self.launcher().run(job, vec![namespace]).await
    }

    fn is_gvisor(&self) -> bool {
        self.0.sandbox.backend == Backend::Gvisor
    }

    /// Writes the folder at `path`, as the container sees it, to `archive` as a tar.
    pub async fn export(&self, path: &str, archive: OwnedFd) -> Result<()> {
        self.pack(path.into(), false, archive).await
    }

    /// Writes a file or a folder, as [`sandlot_tree::pack_named`] does.
    pub async fn export_named(&self, path: PathBuf, archive: OwnedFd) -> Result<()> {
        self.pack(path, true, archive).await
    }

    async fn pack(&self, path: PathBuf, named: bool, archive: OwnedFd) -> Result<()> {
        let init = &self.0.init;
        let packed: Result<(), sandlot_tree::Failure> = if self.is_gvisor() {
            init.run_in_guest(GuestJob::Export { path, named }, Some(archive))
                .await?
        } else {
            let mounts = init.namespace(Namespace::Mount).await?;
            let carried = vec![mounts, init.namespace(Namespace::User).await?, archive];
            self.launcher()
                .run(Job::Export { path, named }, carried)
                .await?
        };
        Ok(packed?)
    }

    async fn open_socket(&self, kind: sandlot_sys::SocketKind) -> Result<OwnedFd> {
        let init = &self.0.init;
        match kind {
            sandlot_sys::SocketKind::Tcp => init.open(Request::OpenSocket(SocketKind::Tcp)).await,
            sandlot_sys::SocketKind::Route => {
                let network = init.namespace(Namespace::Network).await?;
                (self.0.sandbox.runtime.open_route_socket(Some(network))).await
            }
        }
    }
}

impl SocketSource for Container {
    fn open_socket(&self, kind: sandlot_sys::SocketKind) -> Boxed<'_, io::Result<OwnedFd>> {
        Box::pin(async move { self.open_socket(kind).await.map_err(io::Error::other) })
    }

    fn hold_sockets(&self, sockets: Vec<OwnedFd>, back: SocketsBack) -> Boxed<'_, ()> {
        Box::pin(async move {
            match self.0.sandbox.backend {
                Backend::Container => self.0.init.hold_sockets(sockets, back).await,
                // A nested container's init is too close to a workload that has every capability.
                Backend::Gvisor | Backend::Nested => back(sockets),
            }
        })
    }

    fn release_sockets(&self) -> Boxed<'_, ()> {
        Box::pin(self.0.init.release_sockets())
    }
}
