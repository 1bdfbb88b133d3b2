//! What users are told of a sandbox, worked out from its record.
//!
//! `SandboxReport` is a public format, described by `docs/report.schema.json`.

mod advice;
mod findings;
pub mod words;

use std::time::SystemTime;

use serde::{Serialize, Serializer};

pub use self::advice::advice;
pub use self::findings::{Finding, FindingKind, findings};
use crate::model::{Outcome, Reason};
use crate::record::{Attempt, ProcessRecord, Record, SidecarRecord};
use crate::tags::Tags;

#[derive(Serialize)]
pub struct SandboxReport<'a> {
    id: &'a str,
    app: &'a str,
    name: Option<&'a str>,
    tags: &'a Tags,
    image_id: &'a str,
    role: &'static str,
    runtime: &'a str,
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
    failed: bool,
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
    sidecars: Vec<Sidecar<'a>>,
    connections: Vec<Connection<'a>>,
}

impl<'a> From<&'a Record> for SandboxReport<'a> {
    fn from(record: &'a Record) -> Self {
        let (definition, history) = (&record.definition, &record.history);
        let (ending, usage) = (record.status.result(), history.usage);
        Self {
            id: &record.id,
            app: &definition.app_name,
            name: record.labels.name.as_deref(),
            tags: &record.labels.tags,
            image_id: &definition.image_id,
            role: definition.role.name(),
            runtime: &definition.runtime,
            function_id: definition.role.function_id().map(|id| &**id),
            parent_id: definition.parent.as_ref().map(|it| &*it.sandbox_id),
            timeout_s: definition.timeout,
            idle_timeout_s: definition.idle_timeout,
            block_network: definition.block_network,
            memory_request_bytes: definition.resources.memory_reserved(),
            memory_limit_bytes: definition.resources.memory_limit,
            cpu_request: definition.resources.cpu_reserved(),
            cpu_limit: definition.resources.cpu_limit,
            state: record.status.phase.name(),
            failed: record.has_failed(),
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
            sidecars: record.sidecars.iter().map(Sidecar::from).collect(),
            connections: history.connections.iter().map(Connection::from).collect(),
        }
    }
}

#[derive(Serialize)]
struct Sidecar<'a> {
    id: &'a str,
    name: &'a str,
    state: &'static str,
    termination_reason: Option<Reason>,
    exit_code: Option<i32>,
    main: Command<'a>,
}

impl<'a> From<&'a SidecarRecord> for Sidecar<'a> {
    fn from(sidecar: &'a SidecarRecord) -> Self {
        let ending = sidecar.status.result();
        Self {
            id: &sidecar.id,
            name: &sidecar.name,
            state: sidecar.status.phase.name(),
            termination_reason: ending.map(|ending| ending.reason),
            exit_code: ending.map(|ending| ending.exit_code),
            main: Command::from(&sidecar.main),
        }
    }
}

#[derive(Serialize)]
struct Command<'a> {
    number: Option<u64>,
    argv: &'a [String],
    sidecar: Option<&'a str>,
    started_at: Option<f64>,
    ended_at: Option<f64>,
    exit_code: Option<i32>,
    timed_out: bool,
    out_of_memory: bool,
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
            number: process.number,
            argv: &process.argv,
            sidecar: process.container.as_deref(),
            started_at: process.started_at,
            ended_at: process.finished_at,
            exit_code: process.outcome.map(Outcome::exit_code),
            timed_out: process.outcome == Some(Outcome::TimedOut),
            out_of_memory: process.ran_out_of_memory,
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
    sidecar: Option<&'a str>,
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
            sidecar: attempt.sidecar.as_deref(),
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
