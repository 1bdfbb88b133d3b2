//! What the operator chose when starting the daemon.

use std::path::PathBuf;

use ipnet::IpNet;
use sandlot_builder::Pull;
use sandlot_net::{Mock, Recording};

#[derive(Debug, Default, Clone)]
pub struct Config {
    pub home: PathBuf,
    /// Named objects and records start empty and are dropped at exit.
    pub fresh: bool,
    /// With `fresh`, named objects start as a copy of the home's.
    pub copies_home: bool,
    /// Applies every difference that `sandlot_parity` lists.
    pub strict: bool,
    /// Fault rules to load at the start.
    pub faults: Option<PathBuf>,
    pub keep: Keep,
    pub pull: Pull,
    pub registry_mirror: Option<String>,
    pub offline: bool,
    pub allow_host: Vec<u16>,
    pub allow_net: Vec<IpNet>,
    pub share_mirrors: bool,
    pub mocks: Vec<Mock>,
    pub recording: Option<Recording>,
    pub enforce_requests: bool,
    /// A limit that the host cannot enforce is dropped with a warning, and not refused.
    pub ignore_limits: bool,
    pub disk_limit: Option<u64>,
    pub pids_limit: Option<u64>,
    /// Bytes of output kept for one sandbox, over all its processes.
    pub output_limit: Option<u64>,
    pub cgroup_parent: Option<PathBuf>,
    pub max_sandboxes: Option<usize>,
    pub ignore_gpu: bool,
    /// What the gateway asks for each call, in millionths of a dollar.
    pub gateway_price: Option<u64>,
    pub runtime: sandlot_runtime::RuntimeOptions,
}

impl Config {
    /// Whether records and kept output are in the daemon's own folder, and end with it.
    pub fn has_private_records(&self) -> bool {
        self.fresh
    }
}

/// Whose files are kept after their end.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub enum Keep {
    #[default]
    Failed,
    All,
    None,
}

impl std::str::FromStr for Keep {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match &*text.trim().to_ascii_lowercase() {
            "failed" => Ok(Self::Failed),
            "all" => Ok(Self::All),
            "none" => Ok(Self::None),
            _ => Err("write failed, all or none"),
        }
    }
}
