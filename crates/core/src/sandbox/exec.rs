//! Commands in a running sandbox.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::process::Signal;
use sandlot_runtime::{Exit, ProcessSpec, SpawnError};

use super::container::{Container, complaint};
use super::{Ending, ExecSpec, Live, Sandbox};
use crate::clock::{Hold, fired, unix_time};
use crate::faults::Operation;
use crate::mask::Mask;
use crate::process::{Outcome, Outlets, Process};
use crate::record::ProcessRecord;
use crate::{Error, Result};

const FILESYSTEM_TOOL: &str = "/__modal/.bin/modal-sandbox-fs-tools";
/// The Python SDK runs its own clock for the timeout. A punctual kill would race with it.
const KILL_DELAY: Duration = Duration::from_millis(100);
/// The SDK promises that a process can be found for this long after its exit.
const KEPT_SECONDS: f64 = 600.0;
/// What `sb.filesystem` has read is not asked for again, except by a retry.
const FILE_CONTENTS_KEPT_SECONDS: f64 = 15.0;
const RECORDED: usize = 1000;
const RECORDED_WITH_OUTPUT: usize = 50;
const MOST_KEPT: usize = 10_000;

pub fn is_filesystem_call(argv: &[String]) -> bool {
    argv.first()
        .is_some_and(|program| program == FILESYSTEM_TOOL)
}

#[derive(Default)]
pub(super) struct Execs {
    by_id: HashMap<String, Arc<Process>>,
    in_order: Vec<Arc<Process>>,
    /// Without the calls of `sb.filesystem`.
    commands: u64,
}

impl FromIterator<Arc<Process>> for Execs {
    fn from_iter<I: IntoIterator<Item = Arc<Process>>>(processes: I) -> Self {
        let mut execs = Self::default();
        processes.into_iter().for_each(|process| execs.add(process));
        execs
    }
}

impl Execs {
    fn add(&mut self, process: Arc<Process>) {
        self.by_id.insert(process.id.clone(), process.clone());
        self.in_order.push(process);
    }

    pub fn records(&self) -> Vec<ProcessRecord> {
        let latest = self.in_order.iter().rev().take(RECORDED).enumerate();
        latest
            .map(|(age, process)| process.record(age < RECORDED_WITH_OUTPUT))
            .rev()
            .collect()
    }

    pub fn are_spent(&self, records: &[ProcessRecord]) -> bool {
        self.in_order
            .iter()
            .rev()
            .zip(records.iter().rev())
            .all(|(process, record)| process.is_spent(record))
    }

    /// Frees the output that has been read, and forgets the oldest of many.
    pub fn tidy(&mut self) {
        self.tidy_at(unix_time());
    }

    fn tidy_at(&mut self, now: f64) {
        let mut left = self.in_order.len();
        self.in_order.retain(|process| {
            let Some(age) = process.finished_at().map(|at| now - at) else {
                return true;
            };
            let output_kept_seconds = match process.is_filesystem_call() {
                true => FILE_CONTENTS_KEPT_SECONDS,
                false => KEPT_SECONDS,
            };
            if age > output_kept_seconds {
                process.release_read_output();
            }
            let is_kept = left <= RECORDED || (left <= MOST_KEPT && age <= KEPT_SECONDS);
            if !is_kept {
                self.by_id.remove(&process.id);
                left -= 1;
            }
            is_kept
        });
    }
}

impl Sandbox {
    /// Returns once the command is on record. A failure to start it shows as exit code 128.
    pub async fn exec(self: &Arc<Self>, spec: ExecSpec) -> Result<Arc<Process>> {
        spec.check()?;
        if let Ok(repeated) = self.process(&spec.id) {
            return Ok(repeated);
        }
        let is_command = !is_filesystem_call(&spec.argv);
        self.fail_call(if is_command {
            Operation::Exec
        } else {
            Operation::Filesystem
        })?;
        let variables = self.core.secrets.resolve(spec.variables).await?;
        let (follower, live) = self.join_live().await?;
        let container = self.container(&live, &spec.container_id)?;
        let mut mask = container.blueprint.mask.clone();
        if !variables.mask.is_empty() {
            Arc::<Mask>::make_mut(&mut mask).extend(variables.mask);
        }
        let process = Arc::new(Process::new(
            spec.id,
            &spec.argv,
            container.name.clone(),
            mask,
        ));
        let number = {
            let mut data = self.data.lock();
            if let Some(repeated) = data.execs.by_id.get(&process.id) {
                return Ok(repeated.clone());
            }
            data.execs.add(process.clone());
            data.execs.commands += u64::from(is_command);
            data.history.exec_count += 1;
            data.activity.running += 1;
            data.execs.commands
        };
        let fault = is_command
            .then(|| {
                self.core
                    .faults
                    .at_exec(&self.fault_target(), number, &spec.argv)
            })
            .flatten();
        let run = Run {
            spec: container.process(
                spec.argv,
                spec.workdir,
                spec.terminal.as_ref(),
                variables.values,
            ),
            outlets: Outlets {
                space: self.space.clone(),
                stdout: spec.stdout,
                stderr: spec.stderr,
                logs: None,
            },
            timeout: spec.timeout,
            hold: self.core.clock.hold(),
        };
        if let Some(reason) = fault {
            self.end(Ending::injected(reason));
        }
        let (sandbox, followed) = (self.clone(), process.clone());
        tokio::spawn(async move {
            sandbox.run(&live, &container, &followed, run).await;
            drop(follower);
        });
        self.changed.notify_one();
        Ok(process)
    }

    async fn run(&self, live: &Live, container: &Container, process: &Process, run: Run) {
        let is_ending = self.state.borrow().ending.is_some();
        let spawned = if is_ending {
            Err(SpawnError::Gone)
        } else {
            container.runtime.spawn(run.spec.clone()).await
        };
        // A sidecar can go while its sandbox lives on, and then its commands were simply killed.
        let outcome_of = |exit| match self.outcome_of(live, exit) {
            Outcome::Interrupted
                if container.name.is_some() && self.state.borrow().ending.is_none() =>
            {
                Outcome::Signal(Signal::KILL.as_raw())
            }
            outcome => outcome,
        };
        let spawned = match spawned {
            Ok(spawned) => spawned,
            Err(error) => {
                let (outcome, complaint) = match error {
                    SpawnError::Gone => (outcome_of(Exit::ContainerGone), String::new()),
                    _ => (
                        outcome_of(Exit::Code(128)),
                        complaint(&run.spec, &error) + "\n",
                    ),
                };
                self.exec_ended();
                return process.never_ran(outcome, &complaint, &self.space).await;
            }
        };
        let Run {
            outlets,
            timeout,
            hold,
            ..
        } = run;
        let handle = spawned.handle.clone();
        let deadline =
            timeout.map(|timeout| self.core.clock.after(timeout.saturating_add(KILL_DELAY)));
        drop(hold);
        let drained = process.connect(spawned, outlets);
        let timed_out = AtomicBool::new(false);
        let exited = async {
            let outcome = outcome_of(handle.wait().await);
            self.exec_ended();
            let was_killed = timed_out.load(Ordering::Relaxed) && outcome != Outcome::Interrupted;
            process.finish(if was_killed {
                Outcome::TimedOut
            } else {
                outcome
            });
        };
        let watchdog = async {
            let hold = fired(deadline).await;
            if process.outcome().is_none() {
                timed_out.store(true, Ordering::Relaxed);
                handle.signal_group(Signal::KILL.as_raw()).await;
                process.finished().await;
            }
            process.cut_streams();
            drop(hold);
            std::future::pending().await
        };
        tokio::select! {
            _ = async { tokio::join!(exited, async { self.check_drained(drained.await) }) } => {}
            () = watchdog => {}
        }
    }

    fn exec_ended(&self) {
        self.touch();
        self.data.lock().activity.running -= 1;
        self.changed.notify_one();
    }

    pub fn process(&self, id: &str) -> Result<Arc<Process>> {
        let found = self.data.lock().execs.by_id.get(id).cloned();
        found.ok_or_else(|| {
            Error::NotFound(format!(
                "Process with exec ID '{id:.80}' not found in Sandbox {}.",
                self.id
            ))
        })
    }

    /// How a command ended, as its caller learns it. One that the sandbox's death cut off is an
    /// error, which comes only once the sandbox's result can be polled.
    pub async fn wait_for(&self, process: &Process) -> Result<Outcome> {
        process.mark_waited();
        let outcome = process.finished().await;
        if outcome == Outcome::Interrupted {
            let ending = self.ended().await;
            if ending.reason.fails_waits() {
                return Err(Error::Conflict(format!(
                    "Modal Sandbox is shutting down. {ending}"
                )));
            }
        }
        Ok(outcome)
    }
}

struct Run {
    spec: ProcessSpec,
    outlets: Outlets,
    timeout: Option<Duration>,
    /// Until its deadline is set.
    hold: Hold,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::SpoolSpace;

    fn process(id: impl ToString) -> Arc<Process> {
        Arc::new(Process::new(id.to_string(), &[], None, Arc::default()))
    }

    async fn read_stderr(process: &Process) -> Result<usize> {
        let (mut reader, mut length) = (process.stderr.reader(0), 0);
        while let Some(chunk) = reader.next().await? {
            length += chunk.len();
        }
        Ok(length)
    }

    #[test]
    fn the_oldest_ended_commands_are_forgotten_by_count_and_then_by_age() {
        let began = unix_time();
        let mut execs: Execs = (0..=10_000).map(process).collect();
        for process in &execs.in_order[1..] {
            process.finish(Outcome::Code(0));
        }
        let mut kept_at = |now| {
            execs.tidy_at(now);
            assert_eq!(execs.in_order[0].id, "0", "it still runs");
            (execs.by_id.len(), execs.in_order[1].id.clone())
        };
        assert_eq!(kept_at(began + 599.0), (10_000, "2".into()));
        assert_eq!(kept_at(unix_time() + 601.0), (1000, "9002".into()));
    }

    #[tokio::test]
    async fn output_is_freed_only_if_it_has_been_read_and_is_ten_minutes_old() {
        let folder = tempfile::tempdir().unwrap();
        let space = SpoolSpace::new(folder.path().into(), u64::MAX);
        let (began, output) = (unix_time(), "x".repeat(20_000));
        let (read, unread) = (process("read"), process("unread"));
        let mut execs = Execs::from_iter([read.clone(), unread.clone()]);
        for process in [&read, &unread] {
            process.never_ran(Outcome::Code(0), &output, &space).await;
        }
        for _ in 0..2 {
            assert_eq!(read_stderr(&read).await.unwrap(), output.len());
            execs.tidy_at(began + 599.0);
        }
        execs.tidy_at(unix_time() + 601.0);
        assert!(matches!(read_stderr(&read).await, Err(Error::NotFound(_))));
        assert_eq!(read_stderr(&unread).await.unwrap(), output.len());
    }
}
