//! One sandbox, as its callers have it.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use sandlot_net::{ContainerNetwork, Tunnel};
use sandlot_parity::Difference;
use tokio::sync::watch;
use tokio_util::task::task_tracker::{TaskTracker, TaskTrackerToken};

use super::container::{Container, Live};
use super::idle::Activity;
use super::recorder::Recorder;
use super::{Context, ExecSpec, Files, Sidecars, exec, until};
use crate::clock::{Hold, unix_time};
use crate::faults::{Operation, Target};
use crate::ids::{ContainerId, SandboxId};
use crate::model::{Definition, Ending, Event, Labels, Lifecycle, Outcome, Phase, Reason, Status};
use crate::process::{Process, SpoolSpace};
use crate::record::Record;
use crate::tags::{self, Tags};
use crate::{Error, Result};

const DEFAULT_OUTPUT_LIMIT: u64 = 16 << 30;

pub struct Sandbox {
    pub id: SandboxId,
    pub created_at: f64,
    pub main: Arc<Process>,
    /// See [`Target::number`].
    pub(super) number: Option<u64>,
    pub(super) context: Arc<Context>,
    pub(super) recorder: Recorder,
    pub(super) state: watch::Sender<State>,
    pub(super) space: Arc<SpoolSpace>,
    pub(super) activity: Activity,
    /// Changes when a sample shows that its processes may have used the CPU.
    pub(super) has_run: watch::Sender<()>,
    pub(super) tunnels: OnceLock<Vec<Tunnel>>,
    /// The tasks that follow its processes. Its result waits for them.
    pub(super) tasks: TaskTracker,
    last_stdin_write: Mutex<NumberedWrite>,
}

pub(super) struct State {
    pub lifecycle: Lifecycle,
    /// Keeps the clock from moving on until an ending that has begun is complete.
    pub hold: Option<Hold>,
    pub live: Option<Arc<Live>>,
    /// It has ended, and whatever is to be kept of its files is in place.
    pub has_kept_its_files: bool,
}

/// Where a numbered write lies in the main process's stdin.
#[derive(Default)]
struct NumberedWrite {
    number: u32,
    offset: u64,
    length: usize,
}

impl Sandbox {
    pub(super) fn new(context: &Arc<Context>, recorder: Recorder, lifecycle: Lifecycle) -> Self {
        let limit = context.config.output_limit.unwrap_or(DEFAULT_OUTPUT_LIMIT);
        Self {
            id: recorder.identity.id.clone(),
            created_at: recorder.identity.created_at,
            main: recorder.main.clone(),
            number: None,
            context: context.clone(),
            space: SpoolSpace::new(context.spool_folder.clone(), limit, recorder.dirty.clone()),
            recorder,
            state: watch::Sender::new(State {
                has_kept_its_files: lifecycle.result().is_some(),
                lifecycle,
                hold: None,
                live: None,
            }),
            activity: Activity::new(context.clock.clone()),
            has_run: watch::Sender::default(),
            tunnels: OnceLock::new(),
            tasks: TaskTracker::new(),
            last_stdin_write: Mutex::default(),
        }
    }

    pub fn definition(&self) -> &Definition {
        &self.recorder.identity.definition
    }

    pub fn status(&self) -> Status {
        self.state.borrow().lifecycle.status()
    }

    pub fn labels(&self) -> Labels {
        self.recorder.labels()
    }

    pub fn set_tags(&self, tags: Tags) -> Result<()> {
        tags::check(&tags)?;
        if self.status().result().is_some() {
            return Err(Error::Conflict(format!(
                "Sandbox {} has terminated, so its tags cannot change.",
                self.id
            )));
        }
        self.recorder.relabel(|labels| labels.tags = tags);
        Ok(())
    }

    /// Its record, with its usage as last measured.
    pub fn record(&self) -> Record {
        self.recorder.record(self.status())
    }

    /// Its record, with its usage measured now.
    pub async fn fresh_record(&self) -> Record {
        let live = self.state.borrow().live.clone();
        if let Some(live) = live {
            self.measure(&live).await;
        }
        self.record()
    }

    pub(super) async fn measure(&self, live: &Arc<Live>) {
        if let Some(usage) = self.context.meter.read(live).await {
            self.recorder.measured(usage, live.attempts());
        }
    }

    /// Brings its stored record up to date.
    pub(super) async fn save(&self) {
        let mut saver = self.recorder.saver(&self.context).await;
        saver.save(self.status()).await;
    }

    /// Also waits for a save that is under way.
    pub(super) async fn save_if_changed(&self) {
        let mut saver = self.recorder.saver(&self.context).await;
        if self.recorder.dirty.is_set() {
            saver.save(self.status()).await;
        }
    }

    pub fn fault_target(&self) -> Target {
        Target {
            app: Some(self.definition().app_name.clone()),
            labels: self.labels(),
            number: self.number,
        }
    }

    /// Fails if a fault rule says so.
    pub fn fail_call(&self, operation: Operation) -> Result<()> {
        let faults = &self.context.faults;
        let decision = faults.fail_call(operation, &self.fault_target());
        decision.inspect_err(|error| self.note_fault(error.to_string()))
    }

    /// Records an injected fault, once. The phrase must hold no user's text, which bounds their number.
    pub fn note_fault(&self, phrase: String) {
        self.recorder.update(|history| {
            if !history.injected.contains(&phrase) {
                history.injected.push(phrase);
            }
        });
    }

    /// Adds a `differs_on_modal` finding.
    pub fn note_difference(&self, difference: Difference) {
        (self.recorder).update(|history| history.differences.insert(difference));
    }

    /// Records that the function in this container has raised on an input.
    pub fn note_raised_input(&self) {
        self.recorder.update(|history| history.raised_inputs += 1);
    }

    /// Gives the state machine an event, and returns whether that changed it.
    pub(super) fn apply(&self, event: Event) -> bool {
        tracing::debug!(id = %self.id, ?event);
        self.recorder.dirty.set();
        let is_stop = matches!(event, Event::Stop { .. });
        self.state.send_if_modified(|state| {
            let has_changed = state.lifecycle.apply(event, unix_time());
            if has_changed && is_stop {
                state.hold = Some(self.context.clock.hold());
            }
            has_changed
        })
    }

    pub(super) fn is_ending(&self) -> bool {
        self.state.borrow().lifecycle.ending().is_some()
    }

    /// Begins its ending, and returns at once. It returns false if another ending had begun.
    pub fn end(&self, ending: Ending) -> bool {
        if self.is_ending() {
            return false;
        }
        let may_be_delayed = ending.reason.is_graceful() && !self.definition().role.is_internal();
        let delay = may_be_delayed
            .then(|| self.context.faults.terminate_delay(&self.fault_target()))
            .flatten();
        if let Some(stated) = delay.map(|delay| humantime::format_duration(delay.0)) {
            self.note_fault(format!("ending drawn out for {stated}"));
        }
        let delay = delay.map(|delay| delay.1);
        self.apply(Event::Stop { ending, delay })
    }

    /// Ends it as the platform might, and waits until it has ended.
    pub async fn inject(&self, reason: Reason) -> Result<()> {
        let (id, status) = (&self.id, self.status());
        let refusal = if let Some(ending) = status.result() {
            format!("{id} has already ended. {ending}")
        } else if reason.precedes_start() && status.phase != Phase::Scheduled {
            format!(
                "{id} has started, so it cannot end with {reason}. \
                 Load a fault rule with terminate = \"{reason}\" before creating it."
            )
        } else if !self.end(Ending::injected(reason)) {
            format!("{id} is already shutting down.")
        } else {
            self.ended().await;
            return Ok(());
        };
        Err(Error::Conflict(refusal))
    }

    /// Waits until its ending has begun.
    pub async fn ending(&self) -> Ending {
        until(&self.state, |state| state.lifecycle.ending().cloned()).await
    }

    pub async fn ended(&self) -> Ending {
        until(&self.state, |state| state.lifecycle.result().cloned()).await
    }

    /// Waits until it is ready, and gives the time at which it became so.
    pub async fn ready(&self) -> Result<f64> {
        until(&self.state, |state| match state.lifecycle.ready_at() {
            Some(at) => Some(Ok(at)),
            None => Some(Err(Error::Conflict(format!(
                "The Sandbox ended before it was ready. {}",
                state.lifecycle.result()?
            )))),
        })
        .await
    }

    /// Waits for the start. An error comes only once the result that explains it can be polled.
    pub(super) async fn live(&self) -> Result<Arc<Live>> {
        until(
            &self.state,
            |State {
                 lifecycle, live, ..
             }| {
                if let Some(ending) = lifecycle.result() {
                    Some(Err(self.has_shut_down(ending)))
                } else if lifecycle.is_terminating() {
                    Some(Err(Error::Conflict(
                        "Modal Sandbox is shutting down.".into(),
                    )))
                } else {
                    live.clone().filter(|_| lifecycle.takes_work()).map(Ok)
                }
            },
        )
        .await
    }

    /// Waits for the start, for a caller that then starts a process. The sandbox's result waits
    /// until the token is dropped.
    pub(super) async fn live_with_token(&self) -> Result<(Arc<Live>, TaskTrackerToken)> {
        loop {
            let (live, token) = (self.live().await?, self.tasks.token());
            if !self.is_ending() {
                return Ok((live, token));
            }
        }
    }

    pub(super) fn has_shut_down(&self, ending: &Ending) -> Error {
        Error::NotFound(format!(
            "Modal Sandbox with container ID {} not found. This means this Sandbox has already shut down. {ending}",
            self.id.task_id()
        ))
    }

    pub(super) fn container(&self, live: &Live, id: &ContainerId) -> Result<Arc<Container>> {
        match id {
            ContainerId::Main => Ok(live.main.clone()),
            ContainerId::Sidecar(id) => self.recorder.sidecar(id)?.container(),
        }
    }

    /// The network of its main container. Waits for the start.
    pub async fn network(&self) -> Result<Arc<ContainerNetwork>> {
        Ok(self.live().await?.network.clone())
    }

    /// Waits until they are open. A sandbox that never started has none.
    pub async fn tunnels(&self) -> Vec<Tunnel> {
        until(&self.state, |state| {
            (state.live.is_some() || state.lifecycle.result().is_some()).then_some(())
        })
        .await;
        self.tunnels.get().cloned().unwrap_or_default()
    }

    pub fn files(&self, container: ContainerId) -> Files<'_> {
        Files::new(self, container)
    }

    pub fn sidecars(self: &Arc<Self>) -> Sidecars<'_> {
        Sidecars::new(self)
    }

    /// Returns once the command is on record. A failure to start it shows as exit code 128.
    pub async fn exec(self: &Arc<Self>, spec: ExecSpec) -> Result<Arc<Process>> {
        exec::start(self, spec).await
    }

    pub fn process(&self, exec_id: &str) -> Result<Arc<Process>> {
        self.recorder.exec(exec_id).ok_or_else(|| {
            Error::NotFound(format!(
                "Process with exec ID '{exec_id:.80}' not found in Sandbox {}.",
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

    /// Writes to the main process. `offset` counts the bytes that came before `data`.
    pub async fn write_stdin(&self, offset: u64, data: &[u8]) -> Result<()> {
        self.activity.touch();
        self.main.write_stdin(offset, data).await
    }

    /// Writes to the main process, for clients that number their writes from 1. A repeated number
    /// adds nothing twice.
    pub async fn write_stdin_numbered(&self, number: u32, data: &[u8]) -> Result<()> {
        let offset = {
            let mut last = self.last_stdin_write.lock();
            if (number, data.len()) != (last.number, last.length) {
                *last = NumberedWrite {
                    number,
                    offset: self.main.stdin_status().0,
                    length: data.len(),
                };
            }
            last.offset
        };
        self.write_stdin(offset, data).await
    }

    /// Waits for the id of the image that it left, or for why there is none.
    pub async fn exit_snapshot(&self) -> Result<Result<String, String>> {
        if !self.definition().exit_snapshot {
            return Err(Error::Invalid(
                "This Sandbox has no exit snapshot. Create it with experimental_options={\"enable_exit_snapshot\": True}.".into(),
            ));
        }
        let is_orphan = self.recorder.identity.daemon != self.context.daemon;
        let taken = until(&self.state, |_| {
            let taken = self.recorder.read(|history| history.exit_snapshot.clone());
            taken.or_else(|| is_orphan.then(|| Err("Its daemon died first.".into())))
        });
        Ok(taken.await)
    }
}
