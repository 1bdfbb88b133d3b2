//! What to change, given how a sandbox fared.

use super::words::{brief, cores, peer, quoted, size, span};
use crate::model::{Ending, LIFETIME_SECONDS, Outcome, Reason, Resources};
use crate::record::{ProcessRecord, Record, Waiting};

const LONGEST_LIFETIME: f64 = *LIFETIME_SECONDS.end() as f64;

/// Sentences, the most important first.
pub fn advice(record: &Record) -> Vec<String> {
    let (usage, resources) = (record.history.usage, record.definition.resources);
    let mut advice = Vec::new();
    let ending = record.status.result();
    let timed_out = record
        .commands()
        .rfind(|exec| exec.outcome == Some(Outcome::TimedOut));
    let is_unfinished = |exec: &&ProcessRecord| exec.outcome.is_none() || was_cut_off(exec);
    // At a memory kill, what the others were waiting for is beside the point.
    let is_memory_kill = ending.is_some_and(|ending| ending.reason.is_for_memory());
    let stuck = (record
        .commands()
        .rev()
        .filter(is_unfinished)
        .chain([&record.main]))
    .find_map(|process| for_wait(record, process))
    .filter(|_| !is_memory_kill);
    let guilty = record
        .processes()
        .find(|(_, process)| process.ran_out_of_memory);
    advice
        .extend(guilty.map(|(_, it)| format!("Look at {}, which ran out of memory.", quoted(it))));
    let explains_timeout = stuck.is_some() && ending.is_some_and(|it| it.reason == Reason::Timeout);
    advice.extend(stuck);
    advice.extend(
        ending
            .filter(|_| !explains_timeout)
            .and_then(|it| for_ending(record, it)),
    );
    advice.extend(timed_out.and_then(|exec| for_timeout(record, exec)));
    if let Some(exec) = record.commands().rfind(|exec| exec.has_held_stream()) {
        advice.push(format!(
            "Redirect the output of what {} leaves running, as in `server >server.log 2>&1 &`: \
             it holds the pipe, so read() does not return.",
            quoted(exec)
        ));
    }
    if record.survived_over_its_request() {
        advice.push(format!(
            "Request memory={}: Modal may evict a sandbox that is over its request.",
            mebibytes(usage.peak_memory_bytes).next_multiple_of(64)
        ));
    }
    if let Some(limit) = resources.cpu_limit
        && record.is_throttled()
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
    if record.denials().next().is_some() {
        advice.push(for_denials(record).into());
    }
    advice
}

fn for_timeout(record: &Record, exec: &ProcessRecord) -> Option<String> {
    let is_computing = exec.tree.iter().any(|it| it.waiting == Some(Waiting::Cpu));
    for_wait(record, exec).or_else(|| {
        // The advice on the CPU limit says what to do then.
        (!(is_computing && record.is_throttled()))
            .then(|| format!("Give {} a longer timeout= in exec().", quoted(exec)))
    })
}

/// For a command that more time would not help.
fn for_wait(record: &Record, process: &ProcessRecord) -> Option<String> {
    let waits = || {
        process
            .tree
            .iter()
            .filter_map(|entry| entry.waiting.as_ref())
    };
    // A shell that is the main process is meant to wait for its input.
    let is_main = process.number.is_none();
    if waits().any(|it| *it == Waiting::Cpu) || (is_main && record.history.exec_count > 0) {
        return None;
    }
    let name = quoted(process);
    Some(match waits().min()? {
        Waiting::Stdin => format!(
            "{name} waits for input: write its answer to stdin, end that with stdin.write_eof(), \
             or give it an option such as --yes."
        ),
        Waiting::Connection(address) => format!(
            "{name} waits for {}: check that server, and give the request a timeout.",
            peer(record, address)
        ),
        // An ordinary pipeline waits for its own members.
        Waiting::Pipe(pid) => {
            let holder = process
                .tree
                .iter()
                .skip(1)
                .find(|it| it.pid == *pid && it.depth == 0)?;
            format!(
                "{name} reads a pipe that `{}` holds open in the background: redirect that one's output.",
                brief(&holder.command, 50)
            )
        }
        Waiting::Client(port) if !is_main && process.outcome == Some(Outcome::TimedOut) => format!(
            "{name} is a server on port {port}, which never exits: start it without timeout=, and do not wait for it."
        ),
        _ => return None,
    })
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
        Reason::StartFailed if ending.is_host_failure => {
            "The host failed here, and not the command. If it is out of open files, raise `ulimit -n` \
             or run fewer sandboxes at once. `sandlot doctor` checks the rest."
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
