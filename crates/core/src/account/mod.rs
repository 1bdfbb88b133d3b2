//! What users are told of a sandbox, worked out from its record.
//!
//! `Account` is a public format, described by `docs/report.schema.json`.

mod advice;
mod findings;
pub mod words;

use std::time::SystemTime;

use serde::{Serialize, Serializer};

pub use self::advice::advice;
pub use self::findings::{Finding, FindingKind, findings};
use crate::clock::unix_time;
use crate::process::Outcome;
use crate::record::{Attempt, Phase, ProcessRecord, Record};
use crate::sandbox::Reason;
use crate::tags::Tags;

#[derive(Serialize)]
pub struct Account<'a> {
    id: &'a str,
    app: &'a str,
    name: Option<&'a str>,
    tags: &'a Tags,
    image_id: &'a str,
    function_id: Option<&'a str>,
    parent_id: Option<&'a str>,
    #[serde(serialize_with = "whole_if_it_is")]
    timeout_s: Option<f64>,
    #[serde(serialize_with = "whole_if_it_is")]
    idle_timeout_s: Option<f64>,
    block_network: bool,
    memory_request_bytes: u64,
    memory_limit_bytes: Option<u64>,
    cpu_request: f64,
    cpu_limit: Option<f64>,

    state: &'static str,
    created_at: f64,
    started_at: Option<f64>,
    ended_at: Option<f64>,
    termination_reason: Option<Reason>,
    exit_code: Option<i32>,
    cause: String,
    killed_process: Option<&'a str>,
    injected: bool,
    faults: &'a [String],
    advice: Vec<String>,

    memory_bytes: u64,
    peak_memory_bytes: u64,
    cpu_seconds: f64,
    throttled_seconds: f64,
    forks_refused: u64,

    main: Command<'a>,
    execs: Vec<Command<'a>>,
    execs_omitted: u64,
    connections: Vec<Connection<'a>>,
}

impl<'a> From<&'a Record> for Account<'a> {
    fn from(record: &'a Record) -> Self {
        let (definition, history) = (&record.definition, &record.history);
        let (ending, usage) = (record.status.result(), history.usage);
        Self {
            id: &record.id,
            app: &definition.app_name,
            name: record.labels.name.as_deref(),
            tags: &record.labels.tags,
            image_id: &definition.image_id,
            function_id: definition.function_id.as_deref(),
            parent_id: definition.parent.as_ref().map(|it| &*it.sandbox_id),
            timeout_s: definition.timeout,
            idle_timeout_s: definition.idle_timeout,
            block_network: definition.block_network,
            memory_request_bytes: definition.resources.memory_reserved(),
            memory_limit_bytes: definition.resources.memory_limit,
            cpu_request: definition.resources.cpu_reserved(),
            cpu_limit: definition.resources.cpu_limit,
            state: record.status.phase.name(),
            created_at: record.created_at,
            started_at: record.status.started_at,
            ended_at: record.status.finished_at(),
            termination_reason: ending.map(|ending| ending.reason),
            exit_code: ending.map(|ending| ending.exit_code),
            cause: record.cause(),
            killed_process: ending.and_then(|ending| ending.victim.as_deref()),
            injected: ending.is_some_and(|ending| ending.injected),
            faults: &history.injected,
            advice: advice(record),
            memory_bytes: ending.map_or(usage.memory_bytes, |_| 0),
            peak_memory_bytes: usage.peak_memory_bytes,
            cpu_seconds: usage.cpu_seconds,
            throttled_seconds: usage.throttled_seconds,
            forks_refused: usage.pids_refused,
            main: Command::from(&record.main),
            execs: record.commands().map(Command::from).collect(),
            execs_omitted: record.execs_omitted(),
            connections: history.connections.iter().map(Connection::from).collect(),
        }
    }
}

#[derive(Serialize)]
struct Command<'a> {
    argv: &'a [String],
    sidecar: Option<&'a str>,
    started_at: Option<f64>,
    ended_at: Option<f64>,
    exit_code: Option<i32>,
    timed_out: bool,
    waited: bool,
    stdout_read: bool,
    stderr_read: bool,
    stdout_bytes: u64,
    stderr_bytes: u64,
    stdout_end: &'a str,
    stderr_end: &'a str,
}

impl<'a> From<&'a ProcessRecord> for Command<'a> {
    fn from(process: &'a ProcessRecord) -> Self {
        Self {
            argv: &process.argv,
            sidecar: process.container.as_deref(),
            started_at: process.started_at,
            ended_at: process.finished_at,
            exit_code: process.outcome.map(Outcome::exit_code),
            timed_out: process.outcome == Some(Outcome::TimedOut),
            waited: process.waited,
            stdout_read: process.stdout.read,
            stderr_read: process.stderr.read,
            stdout_bytes: process.stdout.bytes,
            stderr_bytes: process.stderr.bytes,
            stdout_end: &process.stdout.end,
            stderr_end: &process.stderr.end,
        }
    }
}

#[derive(Serialize)]
struct Connection<'a> {
    host: &'a str,
    name: Option<&'a str>,
    port: u16,
    allowed: bool,
    rule: &'a str,
    count: u64,
    first_at: f64,
}

impl<'a> From<&'a Attempt> for Connection<'a> {
    fn from(attempt: &'a Attempt) -> Self {
        Self {
            host: &attempt.host,
            name: attempt.name.as_deref(),
            port: attempt.port,
            allowed: attempt.allowed,
            rule: &attempt.rule,
            count: attempt.count,
            first_at: first_at(attempt),
        }
    }
}

/// In seconds since 1970, like a record's other times.
pub fn first_at(attempt: &Attempt) -> f64 {
    let since = attempt.at.duration_since(SystemTime::UNIX_EPOCH);
    since.unwrap_or_default().as_secs_f64()
}

fn whole_if_it_is<S: Serializer>(seconds: &Option<f64>, out: S) -> Result<S::Ok, S::Error> {
    match *seconds {
        Some(seconds) if seconds.fract() == 0.0 => out.serialize_u64(seconds as u64),
        other => other.serialize(out),
    }
}

impl Record {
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

    /// Older execs and calls of `sb.filesystem` that the record no longer lists.
    pub fn execs_omitted(&self) -> u64 {
        let listed = self.execs.len() as u64;
        self.history.exec_count.saturating_sub(listed)
    }

    pub fn denials(&self) -> impl Iterator<Item = &Attempt> {
        let attempts = self.history.connections.iter();
        attempts.filter(|attempt| !attempt.allowed)
    }

    /// Nothing here stopped it, but on Modal a crowded host might have.
    fn survived_over_its_request(&self) -> bool {
        use Reason::{MemoryContention, MemoryLimit, MemoryThrashing};
        let reason = self.status.result().map(|ending| ending.reason);
        self.history.usage.peak_memory_bytes > self.definition.resources.memory_reserved()
            && !matches!(
                reason,
                Some(MemoryLimit | MemoryContention | MemoryThrashing)
            )
    }
}
