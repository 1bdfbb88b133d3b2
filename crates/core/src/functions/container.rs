//! A function's container: a sandbox that runs the SDK's entrypoint, and takes inputs from a pool.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::pool::Pool;
use super::scheduler::{Phase, Scheduler, Worker};
use super::{Call, Function, Input, Origin, Outcome};
use crate::clock::{Moment, fired};
use crate::ids::SandboxId;
use crate::model::{Ending, Parent, Reason};
use crate::sandbox::Sandbox;

/// What keeps a sandbox from being made, such as a full daemon, often passes.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(300);
const STDERR_LINES: usize = 10;

#[derive(Clone)]
pub struct Container {
    pub sandbox_id: SandboxId,
    /// The definition that it was started from.
    pub function: Arc<Function>,
    /// Cancelled once its sandbox has ended.
    pub ended: CancellationToken,
    sandbox: Arc<OnceLock<Arc<Sandbox>>>,
    pool: Arc<Pool>,
}

impl Container {
    pub(super) fn new(sandbox_id: SandboxId, function: Arc<Function>, pool: Arc<Pool>) -> Self {
        Self {
            sandbox_id,
            function,
            ended: CancellationToken::new(),
            sandbox: Arc::default(),
            pool,
        }
    }

    /// What the sandboxes that it creates record of it.
    pub fn as_parent(&self) -> Parent {
        Parent {
            sandbox_id: self.sandbox_id.clone(),
            block_network: self.function.settings.template.block_network,
        }
    }

    /// Waits for one input, or one batch. `None` tells it to exit.
    pub async fn next_inputs(&self, slots: usize) -> Option<Vec<Input>> {
        self.tell(|scheduler, id, now| scheduler.asked(id, slots, now));
        let next = |worker: &mut Worker| match worker.phase {
            Phase::Leaving => Some(None),
            _ => worker.deliver().map(Some),
        };
        self.until(next).await.flatten()
    }

    /// The first input that it holds and that `is_meant`.
    pub fn input(&self, is_meant: impl Fn(&Input) -> bool) -> Option<Input> {
        let find = |worker: &mut Worker| worker.inputs().find(|each| is_meant(each)).cloned();
        self.pool.with_worker(&self.sandbox_id, find).flatten()
    }

    /// The origin of a call that its code makes, while it runs the input that the SDK names.
    pub fn origin(&self, parent_input_id: String) -> Origin {
        let parent = self.input(|input| input.id == parent_input_id);
        let parent = parent.or_else(|| self.input(|_| true));
        Origin {
            depth: parent
                .map_or(0, |input| input.call.origin.depth)
                .saturating_add(1),
            parent_input_id,
            ..Origin::default()
        }
    }

    /// Waits until it holds inputs that nobody wants any more, and gives their ids.
    pub async fn inputs_to_interrupt(&self) -> Option<Vec<String>> {
        self.until(|worker| Some(worker.unwanted_ids()).filter(|ids| !ids.is_empty()))
            .await
    }

    pub fn answer(&self, input_id: &str, outcome: Outcome) {
        if let (Outcome::Raised(_), Some(sandbox)) = (&outcome, self.sandbox.get()) {
            sandbox.note_raised_input();
        }
        self.tell(|scheduler, id, now| scheduler.answered(id, input_id, outcome, now));
    }

    pub fn import_failed(&self, outcome: Outcome) {
        self.tell(|scheduler, id, now| scheduler.import_failed(id, outcome, now));
    }

    /// It has asked for the result of a call, which may need a container of this same function.
    pub fn begin_to_wait(&self, call: &Call) {
        let input_id = &call.origin.parent_input_id;
        self.tell(|scheduler, id, _| scheduler.worker(id).map(|own| own.begin_to_wait(input_id)));
    }

    /// It finishes its inputs, and takes no more.
    pub fn retire(&self) {
        self.tell(|scheduler, id, now| scheduler.worker(id).map(|worker| worker.retire(now)));
    }

    fn tell<T>(&self, event: impl FnOnce(&mut Scheduler, &str, Moment) -> T) -> T {
        self.pool
            .change(|scheduler, now| event(scheduler, &self.sandbox_id, now))
    }

    /// `None` once the container is gone.
    async fn until<T>(&self, pick: impl Fn(&mut Worker) -> Option<T>) -> Option<T> {
        loop {
            let look = |worker: &mut Worker| pick(worker).ok_or_else(|| worker.changed.subscribe());
            match self.pool.with_worker(&self.sandbox_id, look)? {
                Ok(found) => return Some(found),
                Err(mut changes) => changes.changed().await.ok()?,
            }
        }
    }

    /// Starts its sandbox, and returns once that has ended.
    pub(super) async fn run(self) {
        let cause = match Box::pin(self.pool.starter.start(&self)).await {
            Ok(sandbox) => {
                let sandbox = self.sandbox.get_or_init(|| sandbox);
                self.tell(Scheduler::launched);
                self.enforce_deadlines(sandbox).await;
                self.tell(|scheduler, id, _| scheduler.worker(id).map(Worker::take_no_more));
                cause_of(sandbox, &sandbox.ended().await)
            }
            Err(error) => {
                tokio::time::sleep(PAUSE_AFTER_REFUSAL).await;
                error.to_string()
            }
        };
        self.ended.cancel();
        self.tell(|scheduler, id, now| scheduler.gone(id, &cause, now));
    }

    /// Returns once the sandbox has begun to end.
    async fn enforce_deadlines(&self, sandbox: &Sandbox) {
        let mut deadline = None;
        let mut hold = None;
        loop {
            let timer = deadline.map(|deadline| self.pool.starter.clock.at(deadline));
            drop(hold.take());
            let moved =
                self.until(move |worker| Some(worker.deadline()).filter(|new| *new != deadline));
            tokio::select! {
                biased;
                _ = sandbox.ending() => return,
                Some(new) = moved => deadline = new,
                fired = fired(timer) => {
                    hold = Some(fired);
                    if let Some(ending) = self.tell(Scheduler::expire) {
                        sandbox.end(ending);
                    }
                    let current = self.pool.with_worker(&self.sandbox_id, |own| own.deadline());
                    deadline = current.flatten();
                }
            }
        }
    }
}

fn cause_of(sandbox: &Sandbox, ending: &Ending) -> String {
    let mut cause = format!("{ending} See `sandlot explain {}`.", sandbox.id);
    let stderr = sandbox.record().main.stderr.end;
    let lines: Vec<_> = stderr.lines().collect();
    if ending.reason == Reason::Failed && !lines.is_empty() {
        cause += " Its last output:\n";
        cause += &lines[lines.len().saturating_sub(STDERR_LINES)..].join("\n");
    }
    cause
}
