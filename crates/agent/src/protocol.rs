//! What the daemon and its agents say to each other. Both come from one build, so there is no version.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Failure;

pub type Reply<T> = Result<T, Failure>;

/// The first message to a process that the launcher has forked.
#[derive(Debug, Serialize, Deserialize)]
pub enum Job {
    /// Carries the sandbox's user and network namespace if they exist. The reply carries init's
    /// pidfd, then the sockets. From then on the channel holds [`Request`]s and [`Exited`]s.
    Container(Box<Setup>),
    /// Carries the streams that it names.
    Tree {
        request: sandlot_tree::Request,
        stdin: bool,
        stdout: bool,
    },
    /// Carries the container's mount namespace.
    Attach { stage: PathBuf, mount: Mount },
    /// Carries the container's mount namespace.
    Detach { target: PathBuf },
    /// Carries the container's mount and user namespace, and where the archive goes.
    Export { path: PathBuf },
    /// Mounts where all later jobs see it: the mount that it carries, or else a tmpfs of that size.
    MountDisk { path: PathBuf, bytes: u64 },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Setup {
    pub owners: Owners,
    pub hostname: String,
    /// An empty folder, over which the job mounts its private workspace.
    pub stage: PathBuf,
    /// The layer that holds the filesystem tool.
    pub tool_layer: PathBuf,
    pub root: Overlay,
    pub mounts: Vec<Mount>,
    pub files: Vec<(String, Vec<u8>)>,
    pub cgroup: Cgroup,
    pub memory_limit: Option<u64>,
    pub sockets: Vec<SocketKind>,
}

/// Whether users other than root exist in a container.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Owners {
    Real,
    /// Only root is mapped. Changes of owner and of user report success and do nothing.
    Pretended,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Overlay {
    /// Bottom first.
    pub layers: Vec<PathBuf>,
    /// Made by the agent, as is `work`.
    pub upper: PathBuf,
    pub work: PathBuf,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Mount {
    pub target: PathBuf,
    pub overlay: Overlay,
    pub read_only: bool,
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
