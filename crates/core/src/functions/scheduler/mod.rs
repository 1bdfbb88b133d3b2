//! Decides which container of a function runs which input, and when one starts or ends.
//!
//! It does no I/O: an event changes its state, and [`Scheduler::plan`] says what to do next.

mod queue;
#[cfg(test)]
mod tests;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use self::queue::Queue;
use self::worker::Job;
pub(super) use self::worker::{Phase, Worker};
use super::{Arguments, Call, Function, Input, Limits, Outcome, Scaling};
use crate::clock::Moment;
use crate::ids::SandboxId;
use crate::model::{Ending, Reason};
use crate::{Error, Result};

/// At starting a container, and at an input whose container dies.
const ATTEMPTS: u32 = 3;
/// Jobs beyond the cap, for calls that the others wait for.
const MAX_NESTED: usize = 32;
/// After a failed start, no container starts for this long unless an input needs it.
const WARM_START_PAUSE: Duration = Duration::from_secs(60);

pub(super) struct Scheduler {
    function: Arc<Function>,
    scaling: Scaling,
    /// From when it starts containers ahead of inputs. `None` until the function is in use here.
    warm_from: Option<Moment>,
    queue: Queue,
    /// Oldest first, which is also who gets an input first, so that the surplus idles out.
    workers: Vec<Worker>,
    /// Since the queue was last empty, with how the last one failed.
    failed_starts: Option<(u32, Outcome)>,
    new_alarms: Vec<Moment>,
    batch_alarm: Option<Moment>,
    is_closed: bool,
}

/// What the scheduler wants done.
pub(super) struct Plan {
    pub start: Vec<SandboxId>,
    /// When to plan again.
    pub alarms: Vec<Moment>,
}

/// What a function's containers are doing now.
pub struct Stats {
    pub scaling: Scaling,
    pub backlog: usize,
    pub containers: usize,
    pub running_inputs: usize,
    pub free_slots: usize,
}

impl Scheduler {
    pub fn new(function: Arc<Function>) -> Self {
        Self {
            scaling: function.settings.scaling,
            function,
            warm_from: None,
            queue: Queue::default(),
            workers: Vec::new(),
            failed_starts: None,
            new_alarms: Vec::new(),
            batch_alarm: None,
            is_closed: false,
        }
    }

    pub fn function(&self) -> &Arc<Function> {
        &self.function
    }

    pub fn worker(&mut self, id: &str) -> Option<&mut Worker> {
        self.workers.iter_mut().find(|each| each.sandbox_id == *id)
    }

    pub fn stats(&self) -> Stats {
        let free = |worker: &Worker| worker.slots.saturating_sub(worker.jobs.len());
        let ready = self.serving().filter(|each| each.phase == Phase::Ready);
        Stats {
            scaling: self.scaling,
            backlog: self.queue.backlog(),
            containers: self.workers.len(),
            running_inputs: self.jobs().map(|job| job.wanted.len()).sum(),
            free_slots: ready.map(free).sum(),
        }
    }

    pub fn admit(
        &mut self,
        call: &Arc<Call>,
        inputs: Vec<Arguments>,
        now: Moment,
    ) -> Result<Vec<String>> {
        if self.is_closed {
            return Err(Error::Conflict(format!(
                "Function {} has been stopped with its app.",
                self.function.name()
            )));
        }
        self.keep_warm(now);
        self.queue.admit(call, inputs, now)
    }

    /// From now on `min_containers` applies.
    pub fn keep_warm(&mut self, now: Moment) {
        self.warm_from.get_or_insert(now);
    }

    /// It lasts until the function is replaced.
    pub fn rescale(&mut self, change: impl FnOnce(&mut Scaling), now: Moment) {
        change(&mut self.scaling);
        self.keep_warm(now);
        let idle_until = self.idle_until(now);
        let ready = self
            .workers
            .iter_mut()
            .filter(|each| each.phase == Phase::Ready);
        ready.for_each(|worker| worker.enter(Phase::Ready, Some(idle_until)));
    }

    /// Inputs that are running finish on the old definition.
    pub fn replace(&mut self, function: Arc<Function>, now: Moment) {
        self.scaling = function.settings.scaling;
        self.warm_from = self.warm_from.map(|_| now);
        (self.function, self.failed_starts) = (function, None);
        self.workers.iter_mut().for_each(|each| each.retire(now));
    }

    pub fn close(&mut self, why: &str, now: Moment) {
        self.is_closed = true;
        self.cancel(|_| true, why, now);
        self.workers.iter_mut().for_each(|each| each.retire(now));
    }

    /// Cancels those inputs, if they have no container yet.
    pub fn dequeue(&mut self, is_meant: impl Fn(&Input) -> bool, why: &str) {
        for input in self.queue.remove(is_meant) {
            input.finish(Outcome::Cancelled(why.to_owned()));
        }
    }

    /// Returns the containers that were running those inputs.
    pub fn cancel(
        &mut self,
        is_meant: impl Fn(&Input) -> bool,
        why: &str,
        now: Moment,
    ) -> Vec<SandboxId> {
        self.dequeue(&is_meant, why);
        let (idle_until, mut running) = (self.idle_until(now), Vec::new());
        for worker in &mut self.workers {
            if worker.inputs().any(&is_meant) {
                for input in worker.abandon(&is_meant) {
                    input.finish(Outcome::Cancelled(why.to_owned()));
                }
                worker.drop_finished_jobs(now, idle_until);
                running.push(worker.sandbox_id.clone());
            }
        }
        running
    }

    /// Its sandbox exists, so the time for its start-up begins.
    pub fn launched(&mut self, id: &str, now: Moment) {
        let deadline = now.saturating_add(self.limits().startup_timeout);
        if let Some(worker) = self.worker(id).filter(|each| each.phase == Phase::Starting) {
            worker.enter(Phase::Starting, Some(deadline));
        }
    }

    /// It has asked for a job, and says that it runs `slots` at once.
    pub fn asked(&mut self, id: &str, slots: usize, now: Moment) {
        let (idle_until, most) = (self.idle_until(now), self.limits().max_jobs);
        let Some(worker) = self.worker(id) else {
            return;
        };
        if worker.phase == Phase::Starting {
            worker.enter(Phase::Ready, Some(idle_until));
        }
        worker.slots = slots.clamp(1, most);
        // With one slot it asks only when it has no job, so the last reply was lost.
        if most == 1 {
            worker.jobs.iter_mut().for_each(Job::undo_delivery);
            worker.drop_finished_jobs(now, idle_until);
        }
    }

    /// Its import raised, which another try would not change.
    pub fn import_failed(&mut self, id: &str, outcome: Outcome, now: Moment) {
        if let Some(worker) = self.worker(id).filter(|each| each.phase == Phase::Starting) {
            worker.leave(now);
            self.start_failed(ATTEMPTS, outcome, now);
        }
    }

    /// An answer for an input that the container does not hold is dropped.
    pub fn answered(&mut self, id: &str, input_id: &str, outcome: Outcome, now: Moment) {
        let idle_until = self.idle_until(now);
        let Some(worker) = self.worker(id) else {
            return;
        };
        let input = worker.take(input_id);
        worker.drop_finished_jobs(now, idle_until);
        match (input, outcome) {
            (Some(input), outcome @ Outcome::Raised(_)) => self.retry(input, outcome, now),
            (Some(input), outcome) => input.finish(outcome),
            (None, _) => {}
        }
    }

    /// How its sandbox must end, if a deadline has passed and that calls for it.
    pub fn expire(&mut self, id: &str, now: Moment) -> Option<Ending> {
        let worker = self.worker(id)?;
        worker.deadline().filter(|deadline| *deadline <= now)?;
        let ending = match (worker.phase, worker.jobs.is_empty()) {
            (Phase::Starting, _) => self.start_timed_out(now),
            (Phase::Ready, true) => self.idled_out(id, now)?,
            (Phase::Ready, false) => self.job_timed_out(id, now)?,
            (Phase::Leaving, _) => Ending::new(Reason::IdleTimeout)
                .because("its work was done, and its interpreter did not exit"),
        };
        let worker = self.worker(id)?;
        worker.jobs.clear();
        worker.enter(Phase::Leaving, None);
        Some(ending)
    }

    /// Its sandbox has ended, or could not be made. `cause` is one or more sentences.
    pub fn gone(&mut self, id: &str, cause: &str, now: Moment) {
        let Some(place) = self.workers.iter().position(|each| each.sandbox_id == *id) else {
            return;
        };
        let (worker, name) = (self.workers.remove(place), self.function.name().to_owned());
        if worker.phase == Phase::Starting {
            let text = format!("Function {name} failed to start {ATTEMPTS} times. {cause}");
            self.start_failed(1, Outcome::Crashed(text), now);
        }
        for job in worker.jobs {
            for mut input in job.wanted {
                input.crashes += 1;
                if input.call.origin.is_web_request && job.is_delivered {
                    let text = format!("The container of function {name} died. {cause}");
                    input.finish(Outcome::Crashed(text));
                } else if input.crashes < ATTEMPTS {
                    self.queue.push(input);
                } else {
                    input.finish(Outcome::Crashed(format!(
                        "The container of function {name} died in each of {ATTEMPTS} attempts at this input. {cause}"
                    )));
                }
            }
        }
    }

    /// Call it after every event.
    pub fn plan(&mut self, now: Moment) -> Plan {
        self.queue.end_pauses(now);
        self.assign_jobs(now);
        let mut start = Vec::new();
        match self.failed_starts.clone() {
            Some((count, outcome)) if count >= ATTEMPTS => self.give_up(&outcome),
            _ => start = self.add_workers(now),
        }
        if self.queue.len() == 0 {
            self.failed_starts = None;
        }
        let alarms = std::mem::take(&mut self.new_alarms);
        Plan { start, alarms }
    }

    fn limits(&self) -> Limits {
        self.function.settings.limits
    }

    fn idle_until(&self, now: Moment) -> Moment {
        now.saturating_add(self.scaling.idle_timeout)
    }

    fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.workers.iter().flat_map(|worker| &worker.jobs)
    }

    fn serving(&self) -> impl Iterator<Item = &Worker> {
        self.workers.iter().filter(|worker| worker.is_serving())
    }

    fn retry(&mut self, mut input: Input, outcome: Outcome, now: Moment) {
        input.failures += 1;
        let delay = self.function.settings.retries.delay_after(input.failures);
        match delay.filter(|_| !input.call.origin.is_web_request) {
            Some(delay) => {
                let until = now.saturating_add(delay);
                self.queue.pause(input, until);
                self.new_alarms.push(until);
            }
            None => input.finish(outcome),
        }
    }

    fn start_failed(&mut self, attempts: u32, outcome: Outcome, now: Moment) {
        let before = self.failed_starts.as_ref().map_or(0, |failed| failed.0);
        if before < ATTEMPTS || attempts == ATTEMPTS {
            self.failed_starts = Some((before + attempts, outcome));
        }
        let until = now.saturating_add(WARM_START_PAUSE);
        self.warm_from = Some(until);
        if self.scaling.min_containers > 0 {
            self.new_alarms.push(until);
        }
    }

    fn start_timed_out(&mut self, now: Moment) -> Ending {
        let (name, limit) = (
            self.function.name(),
            self.limits().startup_timeout.as_secs(),
        );
        let text = format!("Function {name} did not start within its startup_timeout of {limit}s");
        self.start_failed(ATTEMPTS, Outcome::TimedOut(text), now);
        Ending::new(Reason::Timeout).because(format!("its function did not start within {limit}s"))
    }

    fn idled_out(&mut self, id: &str, now: Moment) -> Option<Ending> {
        let serving = self.serving().count();
        if serving > self.wanted_workers(true) {
            return Some(Ending::new(Reason::IdleTimeout));
        }
        let again = (serving > self.scaling.min_containers).then(|| self.idle_until(now));
        self.worker(id)?.enter(Phase::Ready, again);
        None
    }

    /// The container lives on while it has other jobs that are wanted.
    fn job_timed_out(&mut self, id: &str, now: Moment) -> Option<Ending> {
        let limit = self.limits().timeout.as_secs();
        let worker = self.worker(id)?;
        worker.is_retiring = true;
        let late = worker.abandon_late_jobs(now);
        worker.drop_finished_jobs(now, now);
        let is_spent = worker.jobs.iter().all(|job| job.wanted.is_empty());
        for input in late {
            let text = format!(
                "Task's current input {} hit its timeout of {limit}s",
                input.id
            );
            self.retry(input, Outcome::TimedOut(text), now);
        }
        let cause = format!("an input ran past its timeout of {limit}s");
        is_spent.then(|| Ending::new(Reason::Timeout).because(cause))
    }

    fn max_jobs(&self) -> usize {
        self.scaling.cap().saturating_mul(self.limits().max_jobs)
    }

    /// How many more jobs may run now.
    ///
    /// At the cap, one more may if every job is waiting for some call, and the input is nested
    /// more deeply than all of theirs. So the deepest call of all can always run.
    fn room(&self) -> usize {
        let Some(depth) = self.queue.next().map(|input| input.call.origin.depth) else {
            return 0;
        };
        let is_outer = |input: &Input| input.call.origin.depth < depth;
        let is_stuck = |job: &Job| job.is_waiting && job.inputs().all(is_outer);
        match self.max_jobs().saturating_sub(self.jobs().count()) {
            0 => usize::from(self.jobs().all(is_stuck)),
            free => free.min(self.queue.len().div_ceil(self.limits().batch_size)),
        }
    }

    /// Sets an alarm if the next batch is still to wait for more inputs.
    fn is_batch_due(&mut self, now: Moment) -> bool {
        let limits = self.limits();
        let queued_at = self.queue.next().map_or(now, |input| input.queued_at);
        let due = queued_at.saturating_add(limits.batch_wait);
        let is_due = self.queue.len() >= limits.batch_size || due <= now;
        if !is_due && self.batch_alarm.replace(due) != Some(due) {
            self.new_alarms.push(due);
        }
        is_due
    }

    fn assign_jobs(&mut self, now: Moment) {
        let limits = self.limits();
        while self.room() > 0 && self.is_batch_due(now) {
            let is_too_deep = self.jobs().count() >= self.max_jobs().saturating_add(MAX_NESTED);
            let has_room = |each: &&mut Worker| {
                each.phase == Phase::Ready && each.is_serving() && each.jobs.len() < each.slots
            };
            // The oldest that is below its target, or else the least busy.
            let free = self.workers.iter_mut().filter(has_room);
            match free.min_by_key(|each| each.jobs.len().max(limits.target_jobs - 1)) {
                Some(worker) => {
                    worker.is_retiring |= limits.is_single_use;
                    let inputs = self.queue.pop_batch(limits.batch_size);
                    worker.assign(inputs, now.saturating_add(limits.timeout));
                }
                None if is_too_deep => self.refuse_nested_call(),
                None => return,
            }
        }
    }

    fn refuse_nested_call(&mut self) {
        if let Some(input) = self.queue.pop() {
            input.finish(Outcome::Crashed(format!(
                "Calls of function {} are nested too deeply: sandlot starts at most {MAX_NESTED} \
                 containers beyond max_containers for calls that wait for each other.",
                self.function.name()
            )));
        }
    }

    /// How many containers should be serving, with or without those that no input needs yet.
    fn wanted_workers(&self, with_spares: bool) -> usize {
        let (limits, scaling) = (self.limits(), self.scaling);
        let jobs = self.room() + self.serving().map(|each| each.jobs.len()).sum::<usize>();
        let mut wanted = jobs.div_ceil(limits.target_jobs);
        if with_spares {
            let buffer = if jobs > 0 {
                scaling.buffer_containers
            } else {
                0
            };
            wanted = wanted.saturating_add(buffer).max(scaling.min_containers);
        }
        wanted.min(scaling.cap().max(jobs.div_ceil(limits.max_jobs)))
    }

    fn add_workers(&mut self, now: Moment) -> Vec<SandboxId> {
        let is_warm = !self.is_closed && self.warm_from.is_some_and(|from| from <= now);
        let missing = self
            .wanted_workers(is_warm)
            .saturating_sub(self.serving().count());
        let new: Vec<_> = std::iter::repeat_with(Worker::new).take(missing).collect();
        let ids = new.iter().map(|each| each.sandbox_id.clone()).collect();
        self.workers.extend(new);
        ids
    }

    /// No more containers can be had. The queue fails, unless one that exists will get to it.
    fn give_up(&mut self, outcome: &Outcome) {
        let is_of_use = |worker: &Worker| {
            let is_stuck =
                worker.jobs.len() >= worker.slots && worker.jobs.iter().all(|job| job.is_waiting);
            worker.phase != Phase::Leaving && !is_stuck
        };
        if !self.workers.iter().any(is_of_use) {
            while let Some(input) = self.queue.pop() {
                input.finish(outcome.clone());
            }
        }
    }
}
