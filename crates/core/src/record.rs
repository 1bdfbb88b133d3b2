//! What is known of a sandbox. This is a stored format: a new field needs a default.

use std::collections::BTreeSet;

pub use sandlot_net::Attempt;
use sandlot_parity::Difference;
use serde::{Deserialize, Serialize};

use crate::clock::unix_time;
use crate::process::Outcome;
use crate::sandbox::{Ending, Reason};
use crate::tags::Tags;

/// Times are seconds since 1970.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub daemon: String,
    pub created_at: f64,
    pub definition: Definition,
    pub labels: Labels,
    pub status: Status,
    pub history: History,
    pub main: ProcessRecord,
    /// The latest, oldest first.
    pub execs: Vec<ProcessRecord>,
}

impl Record {
    /// Ends the record of a sandbox whose daemon died.
    pub(crate) fn orphan(&mut self) {
        let ending = Ending::new(Reason::PlatformError).because("its daemon died");
        self.status.enter(Phase::Terminated(ending));
        for process in self.execs.iter_mut().chain([&mut self.main]) {
            process.outcome.get_or_insert(Outcome::Interrupted);
        }
    }
}

/// What is fixed when a sandbox is created.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Definition {
    pub app_id: String,
    pub app_name: String,
    pub environment: String,
    pub image_id: String,
    /// A sentence for each stand-in that the image was made from.
    pub stand_ins: Vec<String>,
    /// In seconds. A function's container has none.
    pub timeout: Option<f64>,
    pub idle_timeout: Option<f64>,
    /// With the limits that flags and fault rules added.
    pub resources: Resources,
    pub block_network: bool,
    pub exit_snapshot: bool,
    /// Set on the container of a function.
    pub function_id: Option<String>,
    /// The function's container that created it.
    pub parent: Option<Parent>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Parent {
    pub sandbox_id: String,
    pub block_network: bool,
}

/// Memory in bytes, CPU in cores.
#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Resources {
    pub memory_request: Option<u64>,
    pub memory_limit: Option<u64>,
    pub cpu_request: Option<f64>,
    pub cpu_limit: Option<f64>,
}

impl Resources {
    /// What Modal reserves.
    pub fn memory_reserved(&self) -> u64 {
        self.memory_request.unwrap_or(128 << 20)
    }

    pub fn cpu_reserved(&self) -> f64 {
        self.cpu_request.unwrap_or(0.125)
    }
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Labels {
    pub name: Option<String>,
    pub tags: Tags,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Status {
    pub phase: Phase,
    pub since: f64,
    pub started_at: Option<f64>,
    pub ready_at: Option<f64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Scheduled,
    Starting,
    Ready,
    Terminating { deadline: f64, reason: Reason },
    Terminated(Ending),
}

impl Phase {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Scheduled => "scheduled",
            Self::Starting => "starting",
            Self::Ready => "ready",
            Self::Terminating { .. } => "terminating",
            Self::Terminated(_) => "terminated",
        }
    }
}

impl Status {
    pub(crate) fn new(phase: Phase) -> Self {
        Self {
            phase,
            since: unix_time(),
            started_at: None,
            ready_at: None,
        }
    }

    pub(crate) fn enter(&mut self, phase: Phase) {
        self.since = unix_time();
        if phase == Phase::Ready {
            self.ready_at = Some(self.since);
        }
        self.phase = phase;
    }

    pub fn result(&self) -> Option<&Ending> {
        match &self.phase {
            Phase::Terminated(ending) => Some(ending),
            _ => None,
        }
    }

    pub fn finished_at(&self) -> Option<f64> {
        self.result().map(|_| self.since)
    }
}

/// What has been measured of a sandbox, and done to it.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    pub usage: Usage,
    pub samples: Vec<Sample>,
    /// With those that the record no longer lists.
    pub exec_count: u64,
    pub connections: Vec<Attempt>,
    /// The image's id, or why there is none.
    pub exit_snapshot: Option<Result<String, String>>,
    /// It was running when its daemon stopped, and nothing had asked it to end.
    pub leaked: bool,
    /// A phrase for each fault that a rule injected.
    pub injected: Vec<String>,
    /// What it did that Modal would have treated otherwise.
    pub differences: BTreeSet<Difference>,
}

#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub struct Usage {
    pub memory_bytes: u64,
    pub peak_memory_bytes: u64,
    pub cpu_seconds: f64,
    pub throttled_seconds: f64,
    /// Forks that the limit on processes refused.
    pub pids_refused: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub at: f64,
    pub memory_bytes: u64,
    /// Since the start.
    pub cpu_seconds: f64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ProcessRecord {
    pub id: String,
    pub argv: Vec<String>,
    /// The name of the sidecar that it ran in.
    pub container: Option<String>,
    pub received_at: f64,
    pub started_at: Option<f64>,
    pub finished_at: Option<f64>,
    pub outcome: Option<Outcome>,
    pub waited: bool,
    pub stdin_bytes: u64,
    pub stdout: OutputRecord,
    pub stderr: OutputRecord,
}

impl ProcessRecord {
    /// Whether it was a call of `sb.filesystem`, and no command of the user's.
    pub fn is_filesystem_call(&self) -> bool {
        crate::sandbox::is_filesystem_call(&self.argv)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OutputRecord {
    pub bytes: u64,
    /// A client has asked for it.
    pub read: bool,
    /// Its last part, with secrets masked.
    pub end: String,
    /// `end` is all of it, unchanged.
    pub whole: bool,
}
