//! One sandbox. Its `owner` task starts it, watches it and ends it; everyone else asks and waits.

mod container;
mod create;
mod ending;
mod exec;
mod files;
mod idle;
mod limits;
mod owner;
mod probe;
mod sampler;
mod sidecars;
mod spec;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sandlot_net::{ContainerNetwork, Tunnel};
use tokio::sync::{Notify, RwLock, watch};
use tokio_util::task::task_tracker::{TaskTracker, TaskTrackerToken};

pub use self::create::Created;
pub use self::ending::{Ending, Reason};
pub(crate) use self::exec::is_filesystem_call;
pub use self::files::SNAPSHOT_TTL;
pub use self::sidecars::Sidecar;
pub use self::spec::{
    BeforeStart, CORES, Check, ContainerSpec, DEFAULT_LIFETIME, ExecSpec, LIFETIME_SECONDS, Probe,
    SandboxSpec, Terminal,
};
use crate::clock::{Hold, unix_time};
use crate::faults::{Operation, Target};
use crate::process::{Process, SpoolSpace};
use crate::record::{Definition, History, Labels, Phase, Record, Status};
use crate::tags::{self, Tags};
use crate::{Core, Error, Result, ids};

/// From SIGINT to the kill. Modal takes far longer; a `delay_terminate` rule asks for that.
const GRACE: Duration = Duration::from_secs(2);

pub struct Sandbox {
    pub id: String,
    pub created_at: f64,
    pub main: Arc<Process>,
    core: Arc<Core>,
    daemon: String,
    definition: Definition,
    space: Arc<SpoolSpace>,
    state: watch::Sender<State>,
    data: Mutex<Data>,
    /// Whatever follows one of its processes. The result waits for these.
    followers: TaskTracker,
    /// Tells the sampler that the stored record is behind.
    changed: Notify,
}

struct State {
    status: Status,
    /// Why it is ending. The first reason stands.
    ending: Option<Ending>,
    /// How long a rule draws a graceful ending out.
    delay: Option<Duration>,
    /// Keeps the clock from moving on until the ending is complete.
    hold: Option<Hold>,
    live: Option<Arc<Live>>,
}

#[derive(Default)]
struct Data {
    labels: Labels,
    history: History,
    execs: exec::Execs,
    sidecars: Vec<Arc<Sidecar>>,
    tunnels: Vec<Tunnel>,
    activity: idle::Activity,
    last_stdin_write: NumberedWrite,
}

/// Where a numbered write lies in the main process's stdin.
#[derive(Default)]
struct NumberedWrite {
    number: u32,
    offset: u64,
    length: usize,
}

/// What exists only while it runs.
struct Live {
    runtime: sandlot_runtime::Sandbox,
    link: Arc<ContainerNetwork>,
    main: Arc<container::Container>,
    /// Shared by work on its files, which must outlast that work.
    file_work: RwLock<()>,
}

impl Sandbox {
    fn new(
        core: &Arc<Core>,
        id: String,
        definition: Definition,
        main: Process,
        status: Status,
        data: Data,
    ) -> Self {
        let ending = status.result().cloned();
        Self {
            id,
            created_at: unix_time(),
            main: Arc::new(main),
            core: core.clone(),
            daemon: core.dir.id.clone(),
            definition,
            space: core.spool_space(),
            state: watch::Sender::new(State {
                status,
                ending,
                delay: None,
                hold: None,
                live: None,
            }),
            data: Mutex::new(data),
            followers: TaskTracker::new(),
            changed: Notify::new(),
        }
    }

    /// One that has ended, and left the daemon's memory.
    pub(crate) fn from_record(core: &Arc<Core>, record: Record) -> Self {
        let execs = record
            .execs
            .iter()
            .map(|exec| Arc::new(Process::from_record(exec)))
            .collect();
        let data = Data {
            labels: record.labels,
            history: record.history,
            execs,
            ..Data::default()
        };
        let main = Process::from_record(&record.main);
        let sandbox = Self::new(
            core,
            record.id,
            record.definition,
            main,
            record.status,
            data,
        );
        Self {
            created_at: record.created_at,
            daemon: record.daemon,
            ..sandbox
        }
    }

    pub fn task_id(&self) -> String {
        ids::task_of(&self.id)
    }

    pub fn definition(&self) -> &Definition {
        &self.definition
    }

    pub fn status(&self) -> Status {
        self.state.borrow().status.clone()
    }

    pub fn labels(&self) -> Labels {
        self.data.lock().labels.clone()
    }

    pub(crate) fn set_name(&self, name: String) {
        self.data.lock().labels.name = Some(name);
        self.changed.notify_one();
    }

    pub fn set_tags(&self, tags: Tags) -> Result<()> {
        tags::check(&tags)?;
        if self.status().result().is_some() {
            return Err(Error::Conflict(format!(
                "Sandbox {} has terminated, so its tags cannot change.",
                self.id
            )));
        }
        self.data.lock().labels.tags = tags;
        self.changed.notify_one();
        Ok(())
    }

    /// Its record as of now, with fresh measurements.
    pub fn record(&self) -> Record {
        self.measure();
        self.record_with(self.status())
    }

    fn record_with(&self, status: Status) -> Record {
        let data = self.data.lock();
        Record {
            id: self.id.clone(),
            daemon: self.daemon.clone(),
            created_at: self.created_at,
            definition: self.definition.clone(),
            labels: data.labels.clone(),
            status,
            history: data.history.clone(),
            main: self.main.record(true),
            execs: data.execs.records(),
        }
    }

    pub(crate) async fn save(&self, record: Record) {
        if let Err(error) = self.core.records.save(record).await {
            tracing::warn!("saving the record of {}: {error}", self.id);
        }
    }

    /// Whether `record` holds all that a client has yet to learn.
    pub(crate) fn is_spent(&self, record: &Record) -> bool {
        let data = self.data.lock();
        self.main.is_spent(&record.main)
            && data.sidecars.is_empty()
            && self.definition.exit_snapshot == record.history.exit_snapshot.is_some()
            && data.execs.are_spent(&record.execs)
    }

    pub fn fault_target(&self) -> Target {
        Target {
            app: Some(self.definition.app_name.clone()),
            labels: self.labels(),
        }
    }

    /// Fails if a rule says so.
    pub fn fail_call(&self, operation: Operation) -> Result<()> {
        let decision = self.core.faults.fail_call(operation, &self.fault_target());
        decision.inspect_err(|error| self.note_fault(error.to_string()))
    }

    /// A phrase is kept once. There are only so many, since none may hold a user's text.
    pub fn note_fault(&self, phrase: String) {
        let injected = &mut self.data.lock().history.injected;
        if !injected.contains(&phrase) {
            injected.push(phrase);
        }
        self.changed.notify_one();
    }

    /// Adds a `differs_on_modal` finding.
    pub fn note_difference(&self, difference: sandlot_parity::Difference) {
        self.data.lock().history.differences.insert(difference);
        self.changed.notify_one();
    }

    /// Begins its ending, unless one has begun. Returns at once, with whether this one stands.
    pub fn end(&self, ending: Ending) -> bool {
        if self.state.borrow().ending.is_some() {
            return false;
        }
        let is_graceful = ending.reason.is_graceful();
        let delay = is_graceful
            .then(|| self.core.faults.terminate_delay(&self.fault_target()))
            .flatten();
        if let Some(delay) = delay {
            self.note_fault(format!(
                "ending drawn out for {}",
                humantime::format_duration(delay)
            ));
        }
        self.state.send_if_modified(|state| {
            if state.ending.is_some() {
                return false;
            }
            if is_graceful {
                let deadline = unix_time() + delay.unwrap_or(GRACE).as_secs_f64();
                let reason = ending.reason;
                state.status.enter(Phase::Terminating { deadline, reason });
            }
            (state.ending, state.delay, state.hold) =
                (Some(ending), delay, Some(self.core.clock.hold()));
            true
        })
    }

    /// Ends it as the platform might, and waits until it has ended.
    pub async fn inject(&self, reason: Reason) -> Result<()> {
        let status = self.status();
        if let Some(ending) = status.result() {
            return Err(Error::Conflict(format!(
                "{} has already ended. {ending}",
                self.id
            )));
        }
        if reason.precedes_start() && status.phase != Phase::Scheduled {
            return Err(Error::Conflict(format!(
                "{} has started, so it cannot end with {reason}. \
                 Load a fault rule with terminate = \"{reason}\" before creating it.",
                self.id
            )));
        }
        if !self.end(Ending::injected(reason)) {
            return Err(Error::Conflict(format!(
                "{} is already shutting down.",
                self.id
            )));
        }
        self.ended().await;
        Ok(())
    }

    /// Ends it because its daemon stops.
    pub(crate) fn abandon(&self) {
        let is_leak = self.definition.function_id.is_none() && self.state.borrow().ending.is_none();
        self.data.lock().history.leaked |= is_leak;
        self.end(Ending::new(Reason::AppStopped).because("its daemon stopped"));
    }

    async fn until<T>(&self, mut pick: impl FnMut(&State) -> Option<T>) -> T {
        let mut updates = self.state.subscribe();
        loop {
            if let Some(found) = pick(&updates.borrow_and_update()) {
                return found;
            }
            // It cannot fail: `self` holds the sender.
            drop(updates.changed().await);
        }
    }

    pub async fn ended(&self) -> Ending {
        self.until(|state| state.status.result().cloned()).await
    }

    /// When it became ready.
    pub async fn ready(&self) -> Result<f64> {
        self.until(
            |state| match (state.status.ready_at, state.status.result()) {
                (Some(at), _) => Some(Ok(at)),
                (None, ending) => Some(Err(Error::Conflict(format!(
                    "The Sandbox ended before it was ready. {}",
                    ending?
                )))),
            },
        )
        .await
    }

    /// Waits for the start. An error comes only once the result that explains it can be polled.
    async fn live(&self) -> Result<Arc<Live>> {
        self.until(|state| match (&state.status.phase, &state.ending) {
            (Phase::Terminated(ending), _) => Some(Err(self.has_shut_down(ending))),
            (Phase::Terminating { .. }, _) => Some(Err(Error::Conflict(
                "Modal Sandbox is shutting down.".into(),
            ))),
            (_, None) if state.status.started_at.is_some() => state.live.clone().map(Ok),
            _ => None,
        })
        .await
    }

    /// The same for one who starts a process. The sandbox's result waits for the token.
    async fn join_live(&self) -> Result<(TaskTrackerToken, Arc<Live>)> {
        loop {
            let (live, follower) = (self.live().await?, self.followers.token());
            if self.state.borrow().ending.is_none() {
                return Ok((follower, live));
            }
        }
    }

    fn has_shut_down(&self, ending: &Ending) -> Error {
        Error::NotFound(format!(
            "Modal Sandbox with container ID {} not found. This means this Sandbox has already shut down. {ending}",
            self.task_id()
        ))
    }

    pub async fn link(&self) -> Result<Arc<ContainerNetwork>> {
        Ok(self.live().await?.link.clone())
    }

    /// Waits until they are open. A sandbox that never started has none.
    pub async fn tunnels(&self) -> Vec<Tunnel> {
        self.until(|state| (state.live.is_some() || state.status.result().is_some()).then_some(()))
            .await;
        self.data.lock().tunnels.clone()
    }

    /// `offset` counts the bytes that came before `data`.
    pub async fn write_stdin(&self, offset: u64, data: &[u8]) -> Result<()> {
        self.touch();
        self.main.write_stdin(offset, data).await
    }

    /// The same for writes that are numbered from 1. A repeated number adds nothing twice.
    pub async fn write_stdin_numbered(&self, number: u32, data: &[u8]) -> Result<()> {
        let offset = {
            let last = &mut self.data.lock().last_stdin_write;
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
}
