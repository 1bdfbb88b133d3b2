//! What to change, given how a sandbox fared.

use super::words::{brief, command, cores, size, span};
use crate::model::{Ending, LIFETIME_SECONDS, Outcome, Reason, Resources};
use crate::record::{ProcessRecord, Record};

/// Less throttling than this is not worth a change.
const NOTABLE_THROTTLING: f64 = 0.5;
const LONGEST_LIFETIME: f64 = *LIFETIME_SECONDS.end() as f64;

/// Sentences, the most important first.
pub fn advice(record: &Record) -> Vec<String> {
    let (usage, resources) = (record.history.usage, record.definition.resources);
    let mut advice = Vec::new();
    let ending = record.status.result();
    advice.extend(ending.and_then(|ending| for_ending(record, ending)));
    if record.survived_over_its_request() {
        advice.push(format!(
            "Request memory={}: Modal may evict a sandbox that is over its request.",
            mebibytes(usage.peak_memory_bytes).next_multiple_of(64)
        ));
    }
    if let Some(limit) = resources.cpu_limit
        && usage.throttled_seconds >= NOTABLE_THROTTLING
    {
        advice.push(format!(
            "Raise the CPU limit of {}, which held it back for {}.",
            cores(limit),
            span(usage.throttled_seconds)
        ));
    }
    if usage.pids_refused > 0 {
        advice.push("Start fewer processes and threads, or raise --pids-limit.".into());
    }
    let mut commands = record.commands();
    if let Some(slow) = commands.rfind(|exec| exec.outcome == Some(Outcome::TimedOut)) {
        let slow = brief(&command(slow), 50);
        advice.push(format!("Give `{slow}` a longer timeout= in exec()."));
    }
    if record.denials().next().is_some() {
        advice.push(for_denials(record).into());
    }
    advice
}

fn for_ending(record: &Record, ending: &Ending) -> Option<String> {
    let definition = &record.definition;
    let limit = definition.resources.memory_limit;
    // `sandlot kill` can give the same reason to a sandbox that used next to nothing.
    let came_near_limit =
        limit.is_some_and(|limit| record.history.usage.peak_memory_bytes > limit / 2);
    let advice = match ending.reason {
        _ if record.history.leaked => {
            "Call terminate() when done: on Modal it would have run until its timeout."
        }
        Reason::UserTerminated | Reason::AppStopped => return None,
        Reason::Preempted | Reason::PlatformError | Reason::SchedulingTimeout
            if ending.injected =>
        {
            "Modal can do this to any sandbox: retry the work in a new one."
        }
        Reason::MemoryLimit if ending.injected && came_near_limit => {
            "Use less memory, or raise the limit in the fault rule."
        }
        _ if ending.injected => {
            "A fault rule or `sandlot kill` caused this: handle it in the caller, or remove the fault."
        }
        Reason::MemoryLimit => return Some(more_memory(&definition.resources, limit?)),
        Reason::MemoryContention | Reason::MemoryThrashing => {
            "Run fewer sandboxes at once, or limit each with memory=(request, limit)."
        }
        Reason::Timeout if definition.timeout >= Some(LONGEST_LIFETIME) => {
            "Modal allows no longer lifetime: go on in a new sandbox, from snapshot_filesystem()."
        }
        Reason::Timeout => {
            return Some(format!(
                "Pass a timeout= above {} to Sandbox.create, or terminate it sooner.",
                definition.timeout?
            ));
        }
        Reason::IdleTimeout => {
            "Raise idle_timeout=. Only execs, writes to stdin and tunnel connections count as activity."
        }
        Reason::StartFailed => "Check the command and workdir=, and the image's ENTRYPOINT.",
        Reason::Exited | Reason::Failed if record.commands().any(was_cut_off) => {
            "Keep the main process alive for as long as execs run: the sandbox ends with it."
        }
        Reason::Failed => "Fix the main process. Its stderr may say what went wrong.",
        _ => return None,
    };
    Some(advice.into())
}

fn was_cut_off(exec: &ProcessRecord) -> bool {
    exec.outcome == Some(Outcome::Interrupted)
}

fn more_memory(resources: &Resources, limit: u64) -> String {
    format!(
        "Use less than {}, or raise the limit, as in memory=({}, {}).",
        size(limit),
        mebibytes(resources.memory_reserved().min(limit)),
        mebibytes(limit) * 2
    )
}

fn for_denials(record: &Record) -> &'static str {
    if record.definition.block_network {
        "If it needs the denied connections, replace block_network=True with an allowlist."
    } else {
        "If it needs the denied connections, add them to its allowlist. \
         The host's ports need --allow-host, and private ranges --allow-net."
    }
}

fn mebibytes(bytes: u64) -> u64 {
    bytes.div_ceil(1 << 20)
}
