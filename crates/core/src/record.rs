//! What is known of a sandbox. This is a stored format: a new field needs a default.

use std::collections::BTreeSet;

pub use sandlot_net::Attempt;
use sandlot_parity::Difference;
pub use sandlot_runtime::Waiting;
use serde::{Deserialize, Serialize};

use crate::clock::unix_time;
use crate::ids::{ExecId, SandboxId, SidecarId};
use crate::model::{
    Definition, Ending, Labels, Outcome, Phase, Reason, Source, Status, Stream, is_filesystem_call,
};

/// Times are seconds since 1970.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub id: SandboxId,
    pub daemon: String,
    pub created_at: f64,
    pub definition: Definition,
    pub labels: Labels,
    pub status: Status,
    pub history: History,
    pub main: ProcessRecord,
    /// The latest, oldest first.
    #[serde(default)]
    pub execs: Vec<ProcessRecord>,
    /// The latest, oldest first.
    #[serde(default)]
    pub sidecars: Vec<SidecarRecord>,
}

impl Record {
    /// Ends the record of a sandbox whose daemon died. That daemon was last known to live at `seen`.
    pub(crate) fn orphan(&mut self, seen: f64) {
        let ending = Ending::new(Reason::PlatformError).because("its daemon died");
        let sidecars = self.sidecars.iter_mut();
        let containers = sidecars.map(|sidecar| (&mut sidecar.status, &mut sidecar.main));
        for (status, main) in containers.chain([(&mut self.status, &mut self.main)]) {
            if status.result().is_none() {
                status.phase = Phase::Terminated(ending.clone());
                status.since = status.since.max(seen);
            }
            main.outcome.get_or_insert(Outcome::Interrupted);
        }
        for exec in &mut self.execs {
            exec.outcome.get_or_insert(Outcome::Interrupted);
        }
    }

    /// Its ending is an error, or one of its commands exited non-zero or timed out.
    pub fn has_failed(&self) -> bool {
        let ending = self.status.result();
        self.history.failed_commands > 0 || ending.is_some_and(|ending| ending.reason.is_error())
    }

    /// The termination reason once there is one, and the phase until then.
    pub fn state(&self) -> String {
        match self.status.result() {
            Some(ending) => ending.reason.to_string(),
            None => self.status.phase.name().into(),
        }
    }

    /// One sentence on why it ended, or on where it stands.
    pub fn cause(&self) -> String {
        match &self.status.phase {
            Phase::Terminated(ending) => return ending.to_string(),
            Phase::Scheduled => "The sandbox is waiting for its start.",
            Phase::Starting if self.status.started_at.is_some() => {
                "The sandbox is running, and its readiness probe has not passed yet."
            }
            Phase::Starting => "The sandbox is starting.",
            Phase::Ready => "The sandbox is running.",
            Phase::Terminating { .. } => "The sandbox is shutting down.",
        }
        .to_owned()
    }

    /// Real seconds from its creation to its end, or to now.
    pub fn duration(&self) -> f64 {
        (self.status.finished_at().unwrap_or_else(unix_time) - self.created_at).max(0.0)
    }

    /// The execs that users wrote, without the calls of `sb.filesystem`.
    pub fn commands(&self) -> impl DoubleEndedIterator<Item = &ProcessRecord> {
        self.execs.iter().filter(|exec| !exec.is_filesystem_call())
    }

    /// Main processes first, and then the commands, oldest first.
    pub fn processes(&self) -> impl Iterator<Item = (Source, &ProcessRecord)> {
        let sidecars = self
            .sidecars
            .iter()
            .map(|it| (Source::Sidecar(it.id.clone()), &it.main));
        let commands = self
            .execs
            .iter()
            .filter_map(|it| Some((Source::Command(it.number?), it)));
        [(Source::Main, &self.main)]
            .into_iter()
            .chain(sidecars)
            .chain(commands)
    }

    /// Older execs and calls of `sb.filesystem` that the record no longer lists.
    pub fn execs_omitted(&self) -> u64 {
        let listed = self.execs.len() as u64;
        self.history.exec_count.saturating_sub(listed)
    }

    pub fn denials(&self) -> impl Iterator<Item = &Attempt> {
        let attempts = self.history.connections.iter();
        attempts.filter(|attempt| !attempt.allowed && attempt.not_recorded().is_none())
    }

    /// What `--record` could not keep, or `--replay` could not answer.
    pub fn not_recorded(&self) -> impl Iterator<Item = &str> {
        (self.history.connections.iter()).filter_map(Attempt::not_recorded)
    }

    /// Whether its CPU limit has held it back for long enough to be worth a change.
    pub fn is_throttled(&self) -> bool {
        self.definition.resources.cpu_limit.is_some() && self.history.usage.throttled_seconds >= 0.5
    }

    /// Nothing here stopped it, but on Modal a crowded host might have.
    pub(crate) fn survived_over_its_request(&self) -> bool {
        self.history.usage.peak_memory_bytes > self.definition.resources.memory_reserved()
            && !self
                .status
                .result()
                .is_some_and(|ending| ending.reason.is_for_memory())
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
    /// Of those, how many were commands and not calls of `sb.filesystem`.
    pub command_count: u64,
    /// Commands that exited non-zero or timed out, with those that the record no longer lists.
    pub failed_commands: u64,
    /// In a function's container, the inputs that raised.
    pub raised_inputs: u64,
    /// How much its kept output took on the disk when it was last saved.
    pub kept_output_bytes: u64,
    /// Largest first: at a memory kill, or else when it was last near its limit.
    pub largest: Vec<LargeProcess>,
    pub connections: Vec<Attempt>,
    /// The image's id, or why there is none.
    pub exit_snapshot: Option<Result<String, String>>,
    /// It was running when its daemon stopped, and nothing had asked it to end.
    pub leaked: bool,
    /// Its daemon kept its files after its end. They may have made room since.
    pub files_were_kept: bool,
    /// A phrase for each fault that a rule injected.
    pub injected: Vec<String>,
    /// What it did that would have gone otherwise on Modal.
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

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SidecarRecord {
    pub id: SidecarId,
    pub name: String,
    pub status: Status,
    pub main: ProcessRecord,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ProcessRecord {
    pub id: ExecId,
    /// Counts a sandbox's commands from 1. Main processes and calls of `sb.filesystem` have none.
    #[serde(default)]
    pub number: Option<u64>,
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
    /// Its processes when it timed out, was cut off, left a child behind, or was last looked at.
    #[serde(default)]
    pub tree: Vec<TreeEntry>,
    /// The kernel killed one of its processes for want of memory.
    #[serde(default)]
    pub ran_out_of_memory: bool,
}

impl ProcessRecord {
    /// Whether a child kept one of its streams open after its exit.
    pub fn has_held_stream(&self) -> bool {
        self.stdout.held_open || self.stderr.held_open
    }

    pub fn streams(&self) -> [(Stream, &OutputRecord); 2] {
        [
            (Stream::Stdout, &self.stdout),
            (Stream::Stderr, &self.stderr),
        ]
    }

    pub fn is_filesystem_call(&self) -> bool {
        is_filesystem_call(&self.argv)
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
    /// Another process kept it open after the command had exited.
    #[serde(default)]
    pub held_open: bool,
}

/// One of a command's processes. Each comes just before its children.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TreeEntry {
    pub pid: i32,
    pub depth: usize,
    pub command: String,
    pub waiting: Option<Waiting>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LargeProcess {
    pub pid: i32,
    pub command: String,
    pub memory_bytes: u64,
    /// The number of the command that it belongs to.
    pub exec: Option<u64>,
    /// It was gone before it could be measured.
    pub is_estimate: bool,
}

impl LargeProcess {
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        (self.pid, self.exec) == (other.pid, other.exec)
    }
}
