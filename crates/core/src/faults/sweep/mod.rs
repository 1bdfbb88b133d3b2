//! Turns what a clean run did into the faults that Modal could have dealt it, one for each case.

mod alike;
mod trace;

use std::collections::HashMap;

use glob::Pattern;
use toml::{Table, toml};

pub(super) use trace::Journal;
pub use trace::Trace;

use super::Operation;
use crate::model::Reason;
use crate::report::words;
use crate::{Error, Result};
use alike::{distinct, first_rounds, pattern_of, program_of, purpose_of};
use trace::{TracedCommand, TracedSandbox};

/// Modal's own delays are of this order. A case skips most of it.
const DELAY: &str = "30s";
const RATE_LIMITED: &str = "resource_exhausted";
/// In a shorter command no moment can be hit twice, so the fault comes as the command exits.
const SHORTEST_WITH_A_MIDDLE: f64 = 0.2;

pub struct Case {
    /// The fault in words.
    pub fault: String,
    /// The kind of fault, as part of a file's name.
    pub kind: String,
    /// Cases at one point share it.
    point: String,
    rule: Table,
}

impl Case {
    /// A file of fault rules: those of `standing`, and then this case's.
    pub fn to_toml(&self, standing: &str) -> Result<String> {
        let mut file: Table =
            toml::from_str(standing).map_err(|it| Error::Invalid(it.to_string()))?;
        let rules = file.remove("rule").and_then(|rules| rules.try_into().ok());
        let mut rules: Vec<Table> = rules.unwrap_or_default();
        rules.push(self.rule.clone());
        file.extend(toml! { skip_waits = true  rule = rules });
        Ok(format!("# {}\n{file}", self.fault))
    }
}

/// The most different cases come first. `again` is of a second clean run, and shows which commands
/// are the same each time.
pub fn cases(trace: &Trace, again: &Trace) -> Vec<Case> {
    let mut cases = Vec::new();
    let sandboxes = distinct(&trace.sandboxes, |it| {
        [String::new(), it.app.clone(), it.kind.clone()]
    });
    // Each sandbox, and the number of the one that stands for it.
    let by_number = HashMap::<_, _>::from_iter(trace.sandboxes.iter().map(|sandbox| {
        let same_kind = sandboxes
            .iter()
            .find(|it| it.app == sandbox.app && it.kind == sandbox.kind);
        let alike = same_kind.or_else(|| sandboxes.iter().find(|it| it.app == sandbox.app));
        (sandbox.number, (sandbox, alike.map(|it| it.number)))
    }));
    let class_of = |command: &TracedCommand| by_number.get(&command.sandbox).and_then(|it| it.1);
    let commands = first_rounds(&trace.commands, |it| {
        (class_of(it), it.number, program_of(&it.argv))
    });
    let commands = distinct(&commands, |it| {
        let variant = format!("{} {:?}", pattern_of(&it.argv), class_of(it));
        [program_of(&it.argv), purpose_of(&it.argv), variant]
    });
    for command in commands {
        if let Some((sandbox, _)) = by_number.get(&command.sandbox) {
            command_cases(command, sandbox, [trace, again], &mut cases);
        }
    }
    for sandbox in sandboxes {
        sandbox_cases(sandbox, trace, &mut cases);
    }
    // Each command's exec is a case already.
    for operation in trace.operations.iter().filter(|&&it| it != Operation::Exec) {
        // The SDKs repeat a call that is unavailable. A refused create is a case already, and no
        // program could clean up after a refused terminate.
        let (error, how) = match operation {
            Operation::Create | Operation::Terminate => ("unavailable", "as unavailable"),
            _ => (RATE_LIMITED, "for a rate limit"),
        };
        let name = operation.name();
        let fault = format!("the first {} call fails, {how}", name.replace('_', " "));
        let rule = toml! { call = (name.as_str())  error = error  nth = 1 };
        cases.push(Case::new(fault, "call-fails", name, rule));
    }
    if trace.has_streams {
        let rule = toml! { drop_stream_after = "1B"  times = 1 };
        cases.push(Case::new(
            "a stream of output drops once".into(),
            "stream-drops",
            "stream".into(),
            rule,
        ));
    }
    most_different_first(cases)
}

impl Case {
    fn new(fault: String, kind: &str, point: String, rule: Table) -> Self {
        let kind = kind.to_owned();
        Self {
            fault,
            kind,
            point,
            rule,
        }
    }
}

/// Each with its words and its name. Only a sandbox with a limit can be killed for passing it.
fn kills(sandbox: &TracedSandbox) -> [(String, &'static str, &'static str); 2] {
    let memory = match sandbox.has_memory_limit {
        true => Reason::MemoryLimit,
        false => Reason::MemoryContention,
    };
    [
        (Reason::Preempted.to_string(), "is preempted", "preempted"),
        (memory.to_string(), "is killed for memory", "memory-kill"),
    ]
}

/// The keys that make a `terminate` wait until a command of this length is under way.
fn in_the_middle(seconds: f64) -> Table {
    let mut keys = toml! { at_exit = true };
    if seconds >= SHORTEST_WITH_A_MIDDLE {
        keys.insert("after".into(), format!("{:.0}ms", seconds * 500.0).into());
    }
    keys
}

fn with(mut rule: Table, more: &Table) -> Table {
    rule.extend(more.clone());
    rule
}

fn command_cases(
    command: &TracedCommand,
    sandbox: &TracedSandbox,
    traces: [&Trace; 2],
    cases: &mut Vec<Case>,
) {
    let trigger = trigger_for(command, traces);
    let shown = words::brief(&command.argv.join(" "), 60);
    let nth = traces[0]
        .commands
        .iter()
        .take_while(|it| !std::ptr::eq(*it, command))
        .count() as i64
        + 1;
    let rule = toml! { call = "exec"  error = RATE_LIMITED  nth = nth };
    let fault = format!("the exec call for `{shown}` fails, for a rate limit");
    cases.push(Case::new(fault, "exec-fails", trigger.to_string(), rule));
    for (reason, happens, kind) in kills(sandbox) {
        let rule = with(toml! { terminate = reason }, &trigger);
        let middle = with(rule.clone(), &in_the_middle(command.seconds));
        for (when, rule) in [("during", middle), ("before", rule)] {
            let fault = format!("sandbox {} {happens} {when} `{shown}`", sandbox.number);
            cases.push(Case::new(
                fault,
                &format!("{kind}-{when}"),
                trigger.to_string(),
                rule,
            ));
        }
    }
}

/// A pattern finds its command again in whichever order concurrent sandboxes come. A command that
/// differs from run to run can only be found by its place.
fn trigger_for(command: &TracedCommand, [trace, again]: [&Trace; 2]) -> Table {
    let text = pattern_of(&command.argv);
    let pattern = Pattern::new(&text).unwrap_or_default();
    let matches = |it: &&TracedCommand| pattern.matches(&it.argv.join(" "));
    if !again.commands.iter().any(|it| matches(&it)) {
        let (sandbox, number) = (command.sandbox as i64, command.number as i64);
        return toml! { match = { sandbox = sandbox }  at_exec = number };
    }
    let earlier = trace
        .commands
        .iter()
        .take_while(|it| !std::ptr::eq(*it, command));
    let nth = earlier.filter(matches).count() as i64 + 1;
    toml! { on_command = text  nth = nth }
}

fn sandbox_cases(sandbox: &TracedSandbox, trace: &Trace, cases: &mut Vec<Case>) {
    let (number, create_call) = (sandbox.number as i64, sandbox.create_call as i64);
    let this = toml! { match = { sandbox = number } };
    let mut add = |happens: &str, kind: &str, rule: Table| {
        cases.push(Case::new(
            format!("sandbox {number} {happens}"),
            kind,
            number.to_string(),
            rule,
        ));
    };
    let create = Operation::Create.name();
    add(
        "is refused for want of capacity",
        "refused",
        toml! { call = create  error = "resource_exhausted"  nth = create_call },
    );
    add(
        "fails to start",
        "start-failed",
        with(toml! { terminate = "start_failed" }, &this),
    );
    add(
        "starts late",
        "late-start",
        with(toml! { delay_start = DELAY }, &this),
    );
    if sandbox.was_terminated {
        add(
            "is slow to terminate",
            "slow-terminate",
            with(toml! { delay_terminate = DELAY }, &this),
        );
    }
    let mut last_work = this.clone();
    if let Some(seconds) = sandbox.main_seconds {
        last_work.extend(in_the_middle(seconds));
        for (reason, happens, kind) in kills(sandbox) {
            let rule = with(toml! { terminate = reason }, &last_work);
            add(
                &format!("{happens} during its main command"),
                &format!("{kind}-during"),
                rule,
            );
        }
    } else if let Some(last) = trace
        .commands
        .iter()
        .rfind(|it| it.sandbox == sandbox.number)
    {
        // Among concurrent sandboxes, another with fewer commands may take this one's number.
        let at_exec = last.number as i64;
        last_work = with(
            toml! { at_exec = at_exec  times = 1 },
            &in_the_middle(last.seconds),
        );
        if trace
            .commands
            .iter()
            .any(|it| it.sandbox < sandbox.number && it.number == last.number)
        {
            last_work.extend(this);
        }
    }
    add(
        "runs out of lifetime",
        "lifetime",
        with(toml! { terminate = "timeout" }, &last_work),
    );
}

/// Each next case is of the kind, and then at the point, that the earlier ones have had least.
fn most_different_first(mut rest: Vec<Case>) -> Vec<Case> {
    let (mut kinds, mut points) = (
        HashMap::<String, usize>::new(),
        HashMap::<String, usize>::new(),
    );
    let mut ordered = Vec::new();
    loop {
        let uses = |(_, case): &(usize, &Case)| {
            (
                kinds.get(&case.kind).copied(),
                points.get(&case.point).copied(),
            )
        };
        let Some((next, _)) = rest.iter().enumerate().min_by_key(uses) else {
            return ordered;
        };
        let case = rest.remove(next);
        *kinds.entry(case.kind.clone()).or_default() += 1;
        *points.entry(case.point.clone()).or_default() += 1;
        ordered.push(case);
    }
}
