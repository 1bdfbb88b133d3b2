//! What the daemon and its agents say to each other. Both come from one build, so there is no version.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Failure;

pub type Reply<T> = Result<T, Failure>;

/// The first message to a process that the launcher has forked.
#[derive(Debug, Serialize, Deserialize)]
pub enum Job {
    /// The reply has an [`Attached`] for each mount. It carries init's pidfd and the
    /// [`NETWORK_SOCKETS`]. From then on the channel holds [`Request`]s and [`Event`]s.
    Container(Box<Setup>),
    /// Does ahead of time what all containers of [`Isolation::Namespaces`] need. The next message
    /// must be the job for one. There is a reply only if this fails.
    Prepare { stage: PathBuf, owners: Owners },
    /// Carries the streams that it names.
    Tree {
        request: sandlot_tree::Request,
        stdin: bool,
        stdout: bool,
    },
    /// Carries the container's mount namespace. Answers [`Attached`], and the inner guards' ids.
    Mount(Box<MountJob>),
    /// Carries the mount namespace of a gVisor container's agent. Readies a [`GuestJob::Bind`].
    MountForGuest(Box<MountJob>),
    /// Carries the container's mount namespace. The guards inside the mount go with it.
    Unmount {
        mount: MountId,
        inner_guards: Vec<MountId>,
    },
    /// Carries the container's mount and user namespace, and where the archive goes.
    /// With `named`, the path may be a file's, and the archive holds it as one entry with all in it.
    Export { path: PathBuf, named: bool },
    /// Carries the pidfd of a container's init. Answers its processes.
    ListProcesses,
    /// Mounts where all later jobs see it: the mount that it carries, or else a tmpfs of that size.
    MountDisk { path: PathBuf, bytes: u64 },
    /// Opens one that may change the network namespace which the job carries, or else a new one.
    OpenRouteSocket,
    /// Packs a nested container's Docker folder into [`DOCKER_ARCHIVE`] in its upper directory.
    /// Without the folder, it removes that archive.
    SaveDockerState {
        state: Option<PathBuf>,
        upper: PathBuf,
    },
    /// Removes the groups beneath these, which may belong to a container's users.
    RemoveSubgroups(Vec<PathBuf>),
}

/// Where a snapshot holds what was in /var/lib/docker. As plain files, the deletions that Docker's
/// layers record would be taken for ours.
pub const DOCKER_ARCHIVE: &str = "__modal/docker.tar";

impl Job {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Container(_) => "container",
            Self::Prepare { .. } => "prepare",
            Self::Tree { .. } => "tree",
            Self::Mount(_) | Self::MountForGuest(_) => "mount",
            Self::Unmount { .. } => "unmount",
            Self::Export { .. } => "export",
            Self::ListProcesses => "list processes",
            Self::MountDisk { .. } => "mount disk",
            Self::OpenRouteSocket => "open route socket",
            Self::SaveDockerState { .. } => "save Docker state",
            Self::RemoveSubgroups(_) => "remove subgroups",
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Setup {
    pub isolation: Isolation,
    pub confinement: Confinement,
    pub hostname: String,
    /// An empty folder, over which the job mounts its private workspace.
    pub stage: PathBuf,
    /// The layer that holds the filesystem tool.
    pub tool_layer: PathBuf,
    pub root: Overlay,
    /// A mount inside another comes after it.
    pub mounts: Vec<Mount>,
    pub files: Vec<(String, Vec<u8>)>,
    pub links: Vec<(String, String)>,
    pub devices: Vec<LentPath>,
    pub cgroup: Cgroup,
    pub memory_limit: Option<u64>,
}

/// What stands between a container's processes and the host.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Isolation {
    /// Namespaces of the host's kernel.
    Namespaces,
    /// The same, with the rights that Docker needs. Its files go to this new folder.
    Nested {
        docker_state: PathBuf,
    },
    Gvisor(Gvisor),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Gvisor {
    pub runsc: PathBuf,
    /// The most processes and threads that each user may have.
    pub processes: Option<u64>,
}

/// A device node, file or folder of the host that a container sees.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LentPath {
    pub source: PathBuf,
    pub target: PathBuf,
    pub read_only: bool,
}

/// What a container's processes may do.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Confinement {
    pub owners: Owners,
    /// Whether they may make user namespaces, and mount inside those.
    pub may_nest: bool,
    /// Whether they run in a child of the sandbox's cgroup, where its limits are out of reach.
    pub in_subgroup: bool,
}

/// Whether users other than root exist in a container.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Owners {
    Real,
    /// Only root is mapped. Changes of owner and of user report success and do nothing.
    Pretended,
}

impl Owners {
    /// How many ids are mapped, from 0 up.
    pub fn count(self) -> u32 {
        match self {
            Self::Real => crate::ID_COUNT,
            Self::Pretended => 1,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Overlay {
    /// Bottom first.
    pub layers: Vec<PathBuf>,
    /// The agent makes it, and in it the overlay's own directories.
    pub folder: PathBuf,
}

impl Overlay {
    pub fn upper(&self) -> PathBuf {
        self.folder.join("upper")
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MountJob {
    pub stage: PathBuf,
    pub mount: Mount,
    /// The guard that an earlier mount left at this target.
    pub guard: Option<MountId>,
    /// Targets inside this one that must have a guard before anything can be written.
    pub inner_guards: Vec<PathBuf>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Mount {
    pub target: PathBuf,
    pub overlay: Overlay,
    pub read_only: bool,
    /// Whether it lies on a guard: an empty, read-only mount that stays when the overlay goes.
    pub guarded: bool,
    pub refuse_hard_links: bool,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Attached {
    pub mount: MountId,
    pub guard: Option<MountId>,
}

/// The root folder of a mount.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MountId {
    pub device: u64,
    pub inode: u64,
}

/// Where a container's processes go. Init itself stays outside.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Cgroup {
    /// Each controller's name and folder. Empty where the host offers none.
    V1(Vec<(String, PathBuf)>),
    V2(PathBuf),
}

/// An unbound socket in a sandbox's network namespace. `Tcp` and `Udp` are IPv4.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum SocketKind {
    NetlinkRoute,
    NetlinkNetfilter,
    Tcp,
    Udp,
}

/// What it takes to give a new network namespace its routes, rules, proxy and resolver.
pub const NETWORK_SOCKETS: [SocketKind; 4] = [
    SocketKind::NetlinkRoute,
    SocketKind::NetlinkNetfilter,
    SocketKind::Tcp,
    SocketKind::Udp,
];

/// A message to a container's init. Those with an answer carry a socket for it first.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Also carries the three streams, unless it asks for a terminal. Answered by [`Progress`].
    Spawn {
        id: u64,
        process: ProcessSpec,
    },
    SignalGroup {
        id: u64,
        pid: i32,
        signal: i32,
    },
    OpenSocket(SocketKind),
    OpenNamespace(Namespace),
    /// Carries sockets, for init to send back once one is readable. Not for gVisor.
    HoldSockets,
    /// Asks for them now.
    ReleaseSockets,
    /// Only for gVisor.
    Guest(GuestJob),
}

/// What the [`Job`] of like name does for other containers. gVisor has its own mount table.
#[derive(Debug, Serialize, Deserialize)]
pub enum GuestJob {
    Bind(Binding),
    Unbind {
        mount: MountId,
        inner_guards: Vec<MountId>,
    },
    /// Also carries where the archive goes.
    Export {
        path: PathBuf,
        named: bool,
    },
}

/// The part of a [`MountJob`] that is done inside gVisor. It names no path of the host.
#[derive(Debug, Serialize, Deserialize)]
pub struct Binding {
    pub source: String,
    pub target: PathBuf,
    pub guarded: bool,
    pub guard: Option<MountId>,
    pub inner_guards: Vec<PathBuf>,
}

impl Binding {
    pub fn new(mount: &Mount) -> Self {
        let source = mount.overlay.folder.file_name().unwrap_or_default();
        Self {
            source: source.to_string_lossy().into_owned(),
            target: mount.target.clone(),
            guarded: mount.guarded,
            guard: None,
            inner_guards: Vec::new(),
        }
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Namespace {
    User,
    Network,
    Mount,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct ProcessSpec {
    pub argv: Vec<String>,
    /// The whole environment. Its `PATH` finds `argv[0]`.
    pub env: Vec<(String, String)>,
    pub workdir: String,
    pub create_workdir: bool,
    pub terminal: Option<TerminalSize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub cols: u16,
}

/// How a spawn is going, in any order. The socket closes once the program is running.
#[derive(Debug, Serialize, Deserialize)]
pub enum Progress {
    Forked {
        pid: i32,
    },
    /// Carries the terminal's master.
    Terminal,
    Failed(SpawnFailure),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum SpawnFailure {
    NotFound,
    NotExecutable { errno: i32 },
    Workdir { errno: i32 },
    Other(Failure),
}

/// A message from a container's init.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    Exited(Exited),
    /// Carries the sockets of [`Request::HoldSockets`].
    SocketsReleased,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Exited {
    pub id: u64,
    pub exit: Exit,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
    /// The container ended under the process.
    ContainerGone,
}
