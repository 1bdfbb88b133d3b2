//! Fault rules. Every decision to inject a fault is made here.

mod rule;
pub mod sweep;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use self::rule::Rule;
pub use self::rule::{Imposed, MAX_FILE_BYTES, Operation};
use self::sweep::{Journal, Trace};
use crate::ids::SandboxId;
use crate::model::{Labels, Reason};
use crate::record::{ProcessRecord, Record};
use crate::report::words;
use crate::{Error, Result};

const MAX_RULES: usize = 10_000;
/// What is left of a wait under `skip_waits`: enough for a client to see it. Only the fault's own
/// deadline moves, since moving the whole clock would time healthy commands out.
const SKIPPED_WAIT: Duration = Duration::from_millis(200);

/// What a rule's `match` is compared with. A call that concerns no sandbox has only an app, or nothing.
#[derive(Debug, Default, Clone)]
pub struct Target {
    pub app: Option<String>,
    pub labels: Labels,
    /// Counts the daemon's sandboxes from 1, without the containers of functions and builds.
    pub number: Option<u64>,
}

/// What the rules have in store for a new sandbox.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    pub limits: Imposed,
    pub delay_start: Duration,
    /// Counted from create.
    pub failed_start: Option<(Duration, Reason)>,
    /// Counted from the start.
    pub ending: Option<(Duration, Reason)>,
    /// Takes the place of the main process's exit.
    pub at_main_exit: Option<Reason>,
    /// See [`Target::number`].
    pub number: Option<u64>,
    /// A phrase for each fault that applies at once.
    pub notes: Vec<String>,
}

/// An ending that a rule has in store for one command. [`Faults::confirm`] says whether it comes.
#[derive(Clone, Copy)]
pub(crate) struct CommandFault {
    pub reason: Reason,
    /// Counted from the command's start.
    pub after: Option<Duration>,
    pub at_exit: bool,
    rule: u64,
}

impl CommandFault {
    /// Whether it comes in place of the command.
    pub fn is_immediate(&self) -> bool {
        self.after.is_none() && !self.at_exit
    }
}

pub(crate) enum NetworkFault {
    Refuse,
    Delay(Duration),
    CutAfter(u64),
}

#[derive(Debug, Clone)]
pub struct Listed {
    /// As an inline TOML table.
    pub rule: String,
    pub fired: u64,
}

struct Loaded {
    /// Unique among all that the daemon has loaded.
    id: u64,
    rule: Rule,
    shown: String,
    /// Its file's seed, and its place in that file.
    seed: (i64, usize),
    skips_waits: bool,
    /// How many sandboxes there had been when it was loaded.
    earlier_sandboxes: u64,
    chances: u64,
    fired: u64,
}

impl Loaded {
    fn is_armed(&self) -> bool {
        self.rule.times.is_none_or(|times| self.fired < times)
    }

    fn matches(&self, target: &Target) -> bool {
        self.rule.matching.holds(target, self.earlier_sandboxes)
    }

    fn wait(&self, wait: Duration) -> Duration {
        if self.skips_waits {
            wait.min(SKIPPED_WAIT)
        } else {
            wait
        }
    }

    fn fires(&mut self) -> bool {
        let fires = self.is_chosen();
        self.fired += u64::from(fires);
        fires
    }

    /// Counts an occasion, and says whether the rule is to fire on it.
    fn is_chosen(&mut self) -> bool {
        self.chances += 1;
        // A hash gives the same draws in every release, which no library's generator promises.
        let digest = Sha256::digest(format!("{} {} {}", self.seed.0, self.seed.1, self.chances));
        let draw = f64::from(u32::from_be_bytes([
            digest[0], digest[1], digest[2], digest[3],
        ])) / 2f64.powi(32);
        self.is_armed()
            && self.rule.nth.is_none_or(|nth| nth.get() == self.chances)
            && self.rule.probability.is_none_or(|chance| draw < chance)
    }
}

#[derive(Default)]
pub struct Faults {
    rules: Mutex<Vec<Loaded>>,
    rules_loaded: AtomicU64,
    sandboxes: AtomicU64,
    /// Only a sweep keeps one.
    journal: Mutex<Option<Journal>>,
}

/// The text of a file of rules. It reads just enough of a larger one to have it refused.
pub fn read(source: impl Read) -> io::Result<String> {
    io::read_to_string(source.take(MAX_FILE_BYTES as u64 + 1))
}

pub fn read_file(path: &Path) -> Result<String> {
    File::open(path).and_then(read).map_err(|error| {
        Error::Invalid(format!(
            "cannot read the fault rules in {}: {error}",
            path.display()
        ))
    })
}

impl Faults {
    /// Adds a file's rules, all or none, and gives their number.
    pub fn load(&self, text: &str) -> Result<usize> {
        let rule::File {
            seed,
            skip_waits,
            rule: rules,
        } = rule::parse(text)?;
        let (count, mut loaded) = (rules.len(), self.rules.lock());
        if loaded.len() + count > MAX_RULES {
            return Err(Error::Exhausted(format!(
                "a daemon holds at most {MAX_RULES} fault rules; clear them first"
            )));
        }
        let load = |(place, (rule, shown))| Loaded {
            id: self.rules_loaded.fetch_add(1, Ordering::Relaxed),
            rule,
            shown,
            skips_waits: skip_waits,
            earlier_sandboxes: self.sandboxes.load(Ordering::Relaxed),
            seed: (seed, place),
            chances: 0,
            fired: 0,
        };
        loaded.extend(rules.into_iter().enumerate().map(load));
        Ok(count)
    }

    pub fn clear(&self) {
        self.rules.lock().clear();
    }

    /// Whether calls need not be shown to it.
    pub fn is_empty(&self) -> bool {
        self.rules.lock().is_empty() && self.journal.lock().is_none()
    }

    /// Begins to note the points at which a fault could come.
    pub fn start_journal(&self) {
        *self.journal.lock() = Some(Journal::default());
    }

    /// `records` are those of the daemon's sandboxes, which have ended.
    pub fn take_trace(&self, records: &[Record]) -> Trace {
        self.journal
            .lock()
            .take()
            .unwrap_or_default()
            .into_trace(records)
    }

    pub(crate) fn note_exit(&self, sandbox: Option<u64>, command: impl FnOnce() -> ProcessRecord) {
        if let (Some(journal), Some(sandbox)) = (&mut *self.journal.lock(), sandbox) {
            journal.note_command(sandbox, command());
        }
    }

    pub fn list(&self) -> Vec<Listed> {
        self.rules
            .lock()
            .iter()
            .map(|loaded| Listed {
                rule: loaded.shown.clone(),
                fired: loaded.fired,
            })
            .collect()
    }

    /// What `pick` finds in the first rule that matches and fires.
    fn first<T>(&self, target: &Target, pick: impl Fn(&Loaded) -> Option<T>) -> Option<T> {
        let mut rules = self.rules.lock();
        rules
            .iter_mut()
            .find_map(|loaded| pick(loaded).filter(|_| loaded.matches(target) && loaded.fires()))
    }

    pub fn fail_call(&self, operation: Operation, target: &Target) -> Result<()> {
        if let Some(journal) = &mut *self.journal.lock() {
            journal.note_call(operation);
        }
        match self.first(target, |Loaded { rule, .. }| {
            rule.error.filter(|_| rule.call == Some(operation))
        }) {
            None => Ok(()),
            Some(code) => {
                let operation = serde_json::to_value(operation)?;
                let name = serde_json::to_value(code)?;
                Err(Error::Injected(
                    code,
                    format!("A fault rule failed this {operation} call with {name} (injected)."),
                ))
            }
        }
    }

    /// `users_sandbox` is the new sandbox's id, unless it is a function's container or a build's.
    pub(crate) fn at_create(&self, target: &Target, users_sandbox: Option<&SandboxId>) -> Plan {
        let number = users_sandbox.map(|id| {
            let number = self.sandboxes.fetch_add(1, Ordering::Relaxed) + 1;
            if let Some(journal) = &mut *self.journal.lock() {
                journal.note_sandbox(id, number);
            }
            number
        });
        let target = &Target {
            number,
            ..target.clone()
        };
        let (mut plan, mut stated_delay) = (
            Plan {
                number,
                ..Plan::default()
            },
            Duration::ZERO,
        );
        for loaded in self.rules.lock().iter_mut() {
            let rule = &loaded.rule;
            let reason = rule.terminate.filter(|_| !rule.waits_for_exec());
            let after = rule.after.or((!rule.at_exit).then_some(Duration::ZERO));
            let (ending, at_exit) = (after.zip(reason), reason.filter(|_| rule.at_exit));
            let (limits, delay) = (rule.limits, rule.delay_start);
            let applies = reason.is_some() || limits.is_some() || delay.is_some();
            if !(applies && loaded.matches(target) && loaded.fires()) {
                continue;
            }
            plan.at_main_exit = plan.at_main_exit.or(at_exit);
            if let Some(mut ending) = ending {
                let slot = if ending.1.precedes_start() {
                    ending.0 = loaded.wait(ending.0);
                    &mut plan.failed_start
                } else {
                    &mut plan.ending
                };
                *slot = slot
                    .iter()
                    .copied()
                    .chain([ending])
                    .min_by_key(|(after, _)| *after);
            }
            if let Some(limits) = limits {
                plan.limits = Imposed {
                    memory: plan.limits.memory.into_iter().chain(limits.memory).min(),
                    cpu: plan
                        .limits
                        .cpu
                        .into_iter()
                        .chain(limits.cpu)
                        .reduce(f64::min),
                    timeout: plan.limits.timeout.into_iter().chain(limits.timeout).min(),
                };
            }
            stated_delay = stated_delay.max(delay.unwrap_or_default());
            plan.delay_start = plan.delay_start.max(loaded.wait(delay.unwrap_or_default()));
        }
        plan.notes = notes(plan.limits, stated_delay);
        plan
    }

    /// `number` counts a sandbox's commands from 1.
    pub(crate) fn at_exec(
        &self,
        target: &Target,
        number: u64,
        argv: &[String],
    ) -> Option<CommandFault> {
        self.rules.lock().iter_mut().find_map(|loaded| {
            let rule = &loaded.rule;
            let is_due = rule.at_exec.is_some_and(|at| at.get() == number)
                || (rule.on_command.as_ref()).is_some_and(|glob| glob.0.matches(&argv.join(" ")));
            let fault = CommandFault {
                reason: rule.terminate.filter(|_| is_due)?,
                after: rule.after,
                at_exit: rule.at_exit,
                rule: loaded.id,
            };
            (loaded.matches(target) && loaded.is_chosen()).then_some(fault)
        })
    }

    /// Fires a fault whose moment has come, unless its rule has been used up or cleared since.
    pub(crate) fn confirm(&self, fault: CommandFault) -> bool {
        let mut rules = self.rules.lock();
        let loaded = rules
            .iter_mut()
            .find(|it| it.id == fault.rule && it.is_armed());
        loaded.map(|loaded| loaded.fired += 1).is_some()
    }

    /// The delay that the rule states, and the one to wait for.
    pub(crate) fn terminate_delay(&self, target: &Target) -> Option<(Duration, Duration)> {
        self.first(target, |it| {
            it.rule.delay_terminate.map(|delay| (delay, it.wait(delay)))
        })
    }

    /// `host` is a name in lower case, or an address.
    pub(crate) fn at_connection(
        &self,
        target: &Target,
        host: &str,
        port: u16,
    ) -> Option<NetworkFault> {
        let options = glob::MatchOptions::default();
        self.first(target, |loaded| {
            let (rule, pattern) = (&loaded.rule, &loaded.rule.host.as_ref()?.0);
            let is_named = |name: &str| pattern.matches_with(name, options);
            (is_named(host) || is_named(&format!("{host}:{port}"))).then(|| {
                let delay = (rule.delay_connection).map(|it| NetworkFault::Delay(loaded.wait(it)));
                (delay.or(rule.cut_connection_after.map(NetworkFault::CutAfter)))
                    .unwrap_or(NetworkFault::Refuse)
            })
        })
    }

    /// After how many bytes a stream of output that has just been opened may break.
    pub fn stream_limit(&self, target: &Target) -> Option<u64> {
        let rules = self.rules.lock();
        let armed = rules
            .iter()
            .filter(|loaded| loaded.is_armed() && loaded.matches(target));
        armed
            .filter_map(|loaded| loaded.rule.drop_stream_after)
            .min()
    }

    /// Whether it does break, once it has come that far. A shorter stream uses no rule up.
    pub fn drops_stream(&self, target: &Target, limit: u64) -> bool {
        self.first(target, |Loaded { rule, .. }| {
            rule.drop_stream_after.filter(|after| *after == limit)
        })
        .is_some()
    }
}

fn notes(limits: Imposed, delay: Duration) -> Vec<String> {
    let Imposed {
        memory,
        cpu,
        timeout,
    } = limits;
    let delay = Some(delay).filter(|delay| !delay.is_zero());
    let notes = [
        memory.map(|bytes| format!("memory limited to {}", words::size(bytes))),
        cpu.map(|cores| format!("CPU limited to {}", words::cores(cores))),
        timeout.map(|time| format!("lifetime limited to {}", humantime::format_duration(time))),
        delay.map(|time| format!("start delayed by {}", humantime::format_duration(time))),
    ];
    notes.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests;
