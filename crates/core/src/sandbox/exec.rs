//! One command in a running sandbox, from its request to its exit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::process::Signal;
use sandlot_parity::Difference;
use sandlot_runtime::{Exit, ProcessSpec, SpawnError};
use tracing::Instrument;

use super::container::{Container, Live, spawn_failure};
use super::supervisor::{end_if_output_is_lost, outcome_of};
use super::{ExecSpec, Sandbox, diagnosis};
use crate::Result;
use crate::clock::{Hold, fired};
use crate::faults::{CommandFault, Operation};
use crate::model::{Ending, Outcome, is_filesystem_call};
use crate::process::{Process, Sinks};

/// The Python SDK runs its own clock for the timeout. A punctual kill would race with it.
const KILL_DELAY: Duration = Duration::from_millis(100);
/// A stream that is still open this long after its command's exit is held by another process.
const DRAIN_TIME: Duration = Duration::from_millis(500);

pub(super) async fn start(sandbox: &Arc<Sandbox>, spec: ExecSpec) -> Result<Arc<Process>> {
    spec.check()?;
    if let Some(repeated) = sandbox.recorder.exec(&spec.id) {
        return Ok(repeated);
    }
    let context = &sandbox.context;
    sandbox.fail_call(match is_filesystem_call(&spec.argv) {
        true => Operation::Filesystem,
        false => Operation::Exec,
    })?;
    let variables = context.secrets.resolve(spec.variables).await?;
    let (live, token) = sandbox.live_with_token().await?;
    let container = sandbox.container(&live, &spec.container)?;
    if container.config.volume_layout.would_show_link(&spec.argv) {
        sandbox.note_difference(Difference::VolumeIsLink);
    }
    container.network.hide_secrets(&variables.secrets);
    let mask = container.mask_with(variables.mask);
    let process = Process::new(spec.id, &spec.argv, container.sidecar_name(), mask);
    let process = match sandbox.recorder.add_exec(process) {
        Ok(added) => added,
        Err(repeated) => return Ok(repeated),
    };
    sandbox.activity.exec_began();
    let hold = context.clock.hold();
    let at_exec = |number| (context.faults).at_exec(&sandbox.fault_target(), number, &spec.argv);
    let mut fault = process.number.and_then(at_exec);
    if let Some(fault) = fault.take_if(|fault| fault.is_immediate()) {
        inject(sandbox, fault);
    }
    let terminal = spec.terminal.as_ref();
    let command = container.process(spec.argv, spec.workdir, terminal, variables.values);
    let sinks = Sinks {
        space: sandbox.space.clone(),
        stdout: spec.stdout,
        stderr: spec.stderr,
        taps: None,
    };
    let exec = Exec {
        sandbox: sandbox.clone(),
        live,
        container,
        process: process.clone(),
        fault,
    };
    let run = async move {
        exec.run(command, sinks, spec.timeout, hold).await;
        drop(token);
    };
    let span = tracing::debug_span!("exec", sandbox = %sandbox.id, id = ?&*process.id);
    tokio::spawn(run.instrument(span));
    Ok(process)
}

/// Says whether the fault has ended the sandbox.
fn inject(sandbox: &Sandbox, fault: CommandFault) -> bool {
    !sandbox.is_ending()
        && sandbox.context.faults.confirm(fault)
        && sandbox.end(Ending::injected(fault.reason))
}

struct Exec {
    sandbox: Arc<Sandbox>,
    live: Arc<Live>,
    container: Arc<Container>,
    process: Arc<Process>,
    fault: Option<CommandFault>,
}

impl Exec {
    /// Returns once the command has exited and its streams have closed. `hold` stops the clock
    /// until the command has started.
    async fn run(self, command: ProcessSpec, sinks: Sinks, timeout: Option<Duration>, hold: Hold) {
        let (sandbox, process) = (&self.sandbox, &self.process);
        let clock = &sandbox.context.clock;
        let deadline = timeout.map(|timeout| clock.after(timeout.saturating_add(KILL_DELAY)));
        let mut deadline = std::pin::pin!(fired(deadline));
        let mut spawning = Box::pin(self.container.runtime.spawn(command.clone()));
        let spawned = match sandbox.is_ending() {
            true => Err(SpawnError::Gone),
            false => tokio::select! {
                biased;
                spawned = &mut spawning => spawned,
                // Under a small CPU quota, a start can take longer than the timeout.
                due = &mut deadline => {
                    self.note_exit(Outcome::TimedOut);
                    process.never_ran(Outcome::TimedOut, "", &sandbox.space).await;
                    drop((hold, due));
                    if let Ok(late) = spawning.await {
                        late.handle.signal_group(Signal::KILL.as_raw()).await;
                    }
                    return;
                }
            },
        };
        drop(spawning);
        let spawned = match spawned {
            Ok(spawned) => spawned,
            Err(error) => return self.fail_to_start(&command, error).await,
        };
        tracing::debug!("started");
        let handle = spawned.handle.clone();
        let fault_timer = self.fault.and_then(|fault| Some(clock.after(fault.after?)));
        drop((hold, command));
        let drained = process.connect(spawned, sinks);
        let (timed_out, lost_output) = (AtomicBool::new(false), AtomicBool::new(false));
        let exited = async {
            let outcome = match self.outcome_of(handle.wait().await) {
                Outcome::Interrupted => Outcome::Interrupted,
                // Its pipe was closed, so it may die of SIGPIPE before its sandbox is killed.
                _ if lost_output.load(Ordering::Relaxed) => Outcome::Interrupted,
                _ if timed_out.load(Ordering::Relaxed) => Outcome::TimedOut,
                _ if self
                    .fault
                    .is_some_and(|it| it.at_exit && inject(sandbox, it)) =>
                {
                    Outcome::Interrupted
                }
                outcome => outcome,
            };
            self.note_exit(outcome);
            process.finish(outcome);
        };
        let drained = async {
            let mut held_at = None;
            tokio::select! {
                biased;
                drained = drained => {
                    lost_output.store(drained.is_err(), Ordering::Relaxed);
                    end_if_output_is_lost(sandbox, drained);
                }
                () = self.watch_for_held_streams(&mut held_at) => {}
            }
            // The child's only write may have come together with the end of the stream.
            if held_at.is_some_and(|bytes| bytes < self.written()) {
                sandbox.note_difference(Difference::StreamEndsWithCommand);
            }
        };
        let watchdog = async {
            let hold = deadline.await;
            if process.outcome().is_none() {
                diagnosis::note_tree(&self.container, process, diagnosis::BEFORE_KILL).await;
            }
            if process.outcome().is_none() {
                timed_out.store(true, Ordering::Relaxed);
                handle.signal_group(Signal::KILL.as_raw()).await;
                process.finished().await;
            }
            process.cut_streams();
            drop(hold);
            std::future::pending().await
        };
        let timed_fault = async {
            let hold = fired(fault_timer).await;
            if let Some(fault) = self.fault.filter(|_| process.outcome().is_none()) {
                inject(sandbox, fault);
            }
            drop(hold);
            std::future::pending().await
        };
        tokio::select! {
            _ = async { tokio::join!(exited, drained) } => {}
            () = timed_fault => {}
            () = watchdog => {}
        }
    }

    async fn fail_to_start(&self, command: &ProcessSpec, error: SpawnError) {
        let (exit, message) = match error {
            SpawnError::Gone => (Exit::ContainerGone, String::new()),
            _ => (Exit::Code(128), spawn_failure(command, &error) + "\n"),
        };
        let outcome = self.outcome_of(exit);
        self.note_exit(outcome);
        let space = &self.sandbox.space;
        self.process.never_ran(outcome, &message, space).await;
    }

    fn outcome_of(&self, exit: Exit) -> Outcome {
        let is_in_sidecar = self.container.sidecar.is_some();
        match outcome_of(&self.sandbox, &self.live, exit) {
            // A sidecar can go while its sandbox lives on, and then its commands were simply killed.
            Outcome::Interrupted if is_in_sidecar && !self.sandbox.is_ending() => {
                Outcome::Signal(Signal::KILL.as_raw())
            }
            outcome => outcome,
        }
    }

    fn written(&self) -> u64 {
        self.process.stdout.bytes() + self.process.stderr.bytes()
    }

    fn note_exit(&self, outcome: Outcome) {
        tracing::debug!(?outcome, "exited");
        let has_failed = self.process.number.is_some() && outcome.is_failure();
        (self.sandbox.context.faults).note_exit(self.sandbox.number, || self.process.record());
        self.sandbox.activity.exec_ended();
        let recorder = &self.sandbox.recorder;
        recorder.update(|history| history.failed_commands += u64::from(has_failed));
    }

    /// Deals with a child that keeps the command's streams open after its exit. Never returns.
    ///
    /// `held_at` gets the length that the output had by then.
    async fn watch_for_held_streams(&self, held_at: &mut Option<u64>) {
        let (sandbox, process) = (&self.sandbox, &self.process);
        process.finished().await;
        if sandbox.context.config.strict {
            process.cut_streams();
        }
        tokio::time::sleep(DRAIN_TIME).await;
        if !sandbox.is_ending() && process.mark_streams_held() {
            *held_at = Some(self.written());
            let grown = process.more_output();
            diagnosis::note_tree(&self.container, process, diagnosis::WITHOUT_DEADLINE).await;
            sandbox.recorder.dirty.set();
            grown.await;
            sandbox.note_difference(Difference::StreamEndsWithCommand);
        }
        std::future::pending().await
    }
}
