//! What a caller asks for.

use std::path::PathBuf;

use sandlot_agent::protocol::LentPath;

use crate::Backend;

pub struct SandboxSpec {
    /// Shows in the names of its cgroup and its folder.
    pub name: String,
    /// From [`crate::Runtime::choose`].
    pub backend: Backend,
    pub limits: Limits,
    pub container: ContainerSpec,
}

/// They bind all of a sandbox's containers together.
#[derive(Debug, Default, Clone)]
pub struct Limits {
    pub memory_bytes: Option<u64>,
    /// Logical CPUs of quota.
    pub cpu_cores: Option<f64>,
    /// A weight against other sandboxes, set where the host allows it.
    pub cpu_request: Option<f64>,
    pub pids: Option<u64>,
    /// For what is written to the containers' roots. Mounts are outside it.
    pub disk_bytes: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Limit {
    Memory,
    Cpu,
    Pids,
    Disk,
}

#[derive(Debug, Default, Clone)]
pub struct ContainerSpec {
    /// Bottom first.
    pub layers: Vec<PathBuf>,
    /// Above `layers`: what the container sees, though its image does not hold it.
    pub extra_layers: Vec<PathBuf>,
    pub hostname: String,
    /// Paths and contents. They lie under the upper directory, so no snapshot holds them.
    pub files: Vec<(String, Vec<u8>)>,
    /// Paths and targets of symbolic links, which lie with the `files`.
    pub links: Vec<(String, String)>,
    pub mounts: Vec<Mount>,
    /// From [`crate::GpuLease::apply`].
    pub devices: Vec<LentPath>,
}

/// An overlay with an upper directory of its own.
#[derive(Debug, Default, Clone)]
pub struct Mount {
    pub target: String,
    /// Bottom first. May be empty.
    pub layers: Vec<PathBuf>,
    pub read_only: bool,
    /// Whether writes to the target fail from its unmount until the next mount there. Otherwise
    /// they land in the folder beneath.
    pub guarded: bool,
    /// Whether making a hard link fails. It holds only if the container starts with such a mount.
    pub refuse_hard_links: bool,
}
