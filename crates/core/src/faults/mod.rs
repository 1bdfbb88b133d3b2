//! Fault rules. Every decision to inject a fault is made here.

mod rule;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use self::rule::Rule;
pub use self::rule::{Imposed, MAX_FILE_BYTES, Operation};
use crate::model::{Labels, Reason};
use crate::report::words;
use crate::{Error, Result};

const MAX_RULES: usize = 10_000;

/// What a rule's `match` is compared with. A call that concerns no sandbox has only an app, or nothing.
#[derive(Debug, Default)]
pub struct Target {
    pub app: Option<String>,
    pub labels: Labels,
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
    /// A phrase for each fault that applies at once.
    pub notes: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct Listed {
    /// As an inline TOML table.
    pub rule: String,
    pub fired: u64,
}

struct Loaded {
    rule: Rule,
    shown: String,
    /// Its file's seed, and its place in that file.
    seed: (i64, usize),
    chances: u64,
    fired: u64,
}

impl Loaded {
    fn is_armed(&self) -> bool {
        self.rule.times.is_none_or(|times| self.fired < times)
    }

    fn fires(&mut self) -> bool {
        self.chances += 1;
        // A hash gives the same draws in every release, which no library's generator promises.
        let digest = Sha256::digest(format!("{} {} {}", self.seed.0, self.seed.1, self.chances));
        let draw = f64::from(u32::from_be_bytes([
            digest[0], digest[1], digest[2], digest[3],
        ])) / 2f64.powi(32);
        let fires = self.is_armed() && self.rule.probability.is_none_or(|chance| draw < chance);
        self.fired += u64::from(fires);
        fires
    }
}

#[derive(Default)]
pub struct Faults(Mutex<Vec<Loaded>>);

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
        let (seed, rules) = rule::parse(text)?;
        let (count, mut loaded) = (rules.len(), self.0.lock());
        if loaded.len() + count > MAX_RULES {
            return Err(Error::Exhausted(format!(
                "a daemon holds at most {MAX_RULES} fault rules; clear them first"
            )));
        }
        let load = |(place, (rule, shown))| Loaded {
            rule,
            shown,
            seed: (seed, place),
            chances: 0,
            fired: 0,
        };
        loaded.extend(rules.into_iter().enumerate().map(load));
        Ok(count)
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn list(&self) -> Vec<Listed> {
        self.0
            .lock()
            .iter()
            .map(|loaded| Listed {
                rule: loaded.shown.clone(),
                fired: loaded.fired,
            })
            .collect()
    }

    /// What `pick` finds in the first rule that matches and fires.
    fn first<T>(&self, target: &Target, pick: impl Fn(&Rule) -> Option<T>) -> Option<T> {
        let mut rules = self.0.lock();
        rules.iter_mut().find_map(|loaded| {
            pick(&loaded.rule).filter(|_| loaded.rule.matching.holds(target) && loaded.fires())
        })
    }

    pub fn fail_call(&self, operation: Operation, target: &Target) -> Result<()> {
        match self.first(target, |rule| {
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

    pub(crate) fn at_create(&self, target: &Target) -> Plan {
        let mut plan = Plan::default();
        for loaded in self.0.lock().iter_mut() {
            let rule = &loaded.rule;
            let ending = rule.terminate.filter(|_| !rule.waits_for_exec());
            let ending = ending.map(|reason| (rule.after.unwrap_or_default(), reason));
            let (limits, delay) = (rule.limits, rule.delay_start);
            let applies = ending.is_some() || limits.is_some() || delay.is_some();
            if !(applies && rule.matching.holds(target) && loaded.fires()) {
                continue;
            }
            if let Some(ending) = ending {
                let slot = if ending.1.precedes_start() {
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
            plan.delay_start = plan.delay_start.max(delay.unwrap_or_default());
        }
        plan.notes = notes(&plan);
        plan
    }

    /// `number` counts a sandbox's commands from 1.
    pub(crate) fn at_exec(&self, target: &Target, number: u64, argv: &[String]) -> Option<Reason> {
        self.first(target, |rule| {
            let is_due = rule.at_exec.is_some_and(|at| at.get() == number)
                || rule
                    .on_command
                    .as_ref()
                    .is_some_and(|glob| glob.0.matches(&argv.join(" ")));
            rule.terminate.filter(|_| is_due)
        })
    }

    pub(crate) fn terminate_delay(&self, target: &Target) -> Option<Duration> {
        self.first(target, |rule| rule.delay_terminate)
    }

    /// After how many bytes a stream of output that has just been opened may break.
    pub fn stream_limit(&self, target: &Target) -> Option<u64> {
        let rules = self.0.lock();
        let armed = rules
            .iter()
            .filter(|loaded| loaded.is_armed() && loaded.rule.matching.holds(target));
        armed
            .filter_map(|loaded| loaded.rule.drop_stream_after)
            .min()
    }

    /// Whether it does break, once it has come that far. A shorter stream uses no rule up.
    pub fn drops_stream(&self, target: &Target, limit: u64) -> bool {
        self.first(target, |rule| {
            rule.drop_stream_after.filter(|after| *after == limit)
        })
        .is_some()
    }
}

fn notes(plan: &Plan) -> Vec<String> {
    let Imposed {
        memory,
        cpu,
        timeout,
    } = plan.limits;
    let delay = Some(plan.delay_start).filter(|delay| !delay.is_zero());
    let notes = [
        memory.map(|bytes| format!("memory limited to {}", words::size(bytes))),
        cpu.map(|cores| format!("CPU limited to {}", words::cores(cores))),
        timeout.map(|time| format!("lifetime limited to {}", humantime::format_duration(time))),
        delay.map(|time| format!("start delayed by {}", humantime::format_duration(time))),
    ];
    notes.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn loaded(text: &str) -> Faults {
        let faults = Faults::default();
        faults.load(text).unwrap();
        faults
    }

    fn failures(text: &str) -> Vec<bool> {
        let faults = loaded(text);
        (0..200)
            .map(|_| {
                faults
                    .fail_call(Operation::Exec, &Target::default())
                    .is_err()
            })
            .collect()
    }

    #[test]
    fn a_seed_gives_the_same_draws_and_another_gives_others() {
        let with_seed = |seed| {
            failures(&format!(
                "seed={seed}\n[[rule]]\ncall='exec'\nerror='internal'\nprobability=0.3"
            ))
        };
        assert_eq!(with_seed(7), with_seed(7));
        assert_ne!(with_seed(7), with_seed(8));
        assert!((40..80).contains(&with_seed(7).iter().filter(|failed| **failed).count()));
    }

    #[test]
    fn a_counted_rule_runs_out() {
        assert_eq!(
            failures("[[rule]]\ncall='exec'\nerror='internal'\ntimes=2")[..4],
            [true, true, false, false]
        );
    }

    #[test]
    fn all_parts_of_a_match_must_hold() {
        let faults =
            loaded("[[rule]]\nmatch={app='ci-*',tags={kind='fl*'}}\nterminate='preempted'");
        let ends = |app: &str, kind: &str| {
            let labels = Labels {
                name: None,
                tags: [("kind".into(), kind.into())].into(),
            };
            faults
                .at_create(&Target {
                    app: Some(app.into()),
                    labels,
                })
                .ending
                .is_some()
        };
        assert_eq!(
            [
                ends("ci-1", "flaky"),
                ends("dev", "flaky"),
                ends("ci-1", "sound")
            ],
            [true, false, false]
        );
    }

    #[test]
    fn the_tightest_limit_and_the_earliest_ending_win() {
        let faults = loaded(
            "[[rule]]\nlimits={memory='2MiB',cpu=0.5}\nterminate='preempted'\nafter='9s'\n\
             [[rule]]\nlimits={memory='1MiB'}\nterminate='spend_limit'\nafter='3s'",
        );
        let plan = faults.at_create(&Target::default());
        assert_eq!(
            plan.limits,
            Imposed {
                memory: Some(1 << 20),
                cpu: Some(0.5),
                timeout: None
            }
        );
        assert_eq!(
            plan.ending,
            Some((Duration::from_secs(3), Reason::SpendLimit))
        );
    }
}
