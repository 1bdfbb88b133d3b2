//! Decides which container of a function runs which input, and when one starts or ends.
//!
//! It does nothing itself: an event changes its state, and [`Schedule::settle`] says what follows.

mod queue;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::watch;

use self::queue::Queue;
use super::{Call, Function, Input, Outcome};
use crate::clock::Moment;
use crate::model::{Ending, Reason};
use crate::{Error, Result, ids};

/// At starting a container, and at an input whose container dies.
const ATTEMPTS: u32 = 3;
/// Containers beyond the cap, for calls that the others wait for.
const MAX_NESTED: usize = 32;
/// Threads that a function leaves behind can keep its interpreter from exiting.
const TIME_TO_LEAVE: Duration = Duration::from_secs(30);

pub(super) struct Schedule {
    function: Arc<Function>,
    queue: Queue,
    /// Oldest first, which is also who gets an input first, so that the surplus idles out.
    workers: Vec<Worker>,
    /// Since the queue was last empty, with how the last one failed.
    failed_starts: Option<(u32, Outcome)>,
    new_pauses: Vec<Moment>,
    is_closed: bool,
}

/// A container, as the schedule sees it.
pub(super) struct Worker {
    pub sandbox_id: String,
    pub state: State,
    pub deadline: Option<Moment>,
    /// Marked at each change.
    pub news: watch::Sender<()>,
    /// It leaves after its present input.
    is_retiring: bool,
}

pub(super) enum State {
    Starting,
    Idle,
    Busy(Job),
    Leaving,
}

pub(super) struct Job {
    pub input: Input,
    /// The caller has its answer, and the container has yet to stop.
    pub is_cancelled: bool,
    /// It has asked for the result of another call.
    is_waiting: bool,
}

/// What the schedule wants done.
#[derive(Default)]
pub(super) struct Orders {
    /// The sandbox ids of containers to start.
    pub start: Vec<String>,
    /// When to settle again.
    pub alarms: Vec<Moment>,
}

impl Worker {
    pub fn job(&self) -> Option<&Job> {
        match &self.state {
            State::Busy(job) => Some(job),
            _ => None,
        }
    }

    /// Returns the input that it held, if that still needs an answer.
    fn enter(&mut self, state: State, deadline: Moment) -> Option<Input> {
        self.deadline = Some(deadline);
        self.news.send_replace(());
        match std::mem::replace(&mut self.state, state) {
            State::Busy(job) if !job.is_cancelled => Some(job.input),
            _ => None,
        }
    }

    fn leave(&mut self, now: Moment) -> Option<Input> {
        self.enter(State::Leaving, now.saturating_add(TIME_TO_LEAVE))
    }

    pub fn retire(&mut self, now: Moment) {
        self.is_retiring = true;
        if matches!(self.state, State::Starting | State::Idle) {
            self.leave(now);
        }
    }

    pub fn begin_to_wait(&mut self) {
        if let State::Busy(job) = &mut self.state {
            job.is_waiting = true;
        }
    }
}

impl Schedule {
    pub fn new(function: Arc<Function>) -> Self {
        Self {
            function,
            queue: Queue::default(),
            workers: Vec::new(),
            failed_starts: None,
            new_pauses: Vec::new(),
            is_closed: false,
        }
    }

    pub fn function(&self) -> &Arc<Function> {
        &self.function
    }

    pub fn worker(&mut self, id: &str) -> Option<&mut Worker> {
        self.workers.iter_mut().find(|each| each.sandbox_id == id)
    }

    pub fn admit(&mut self, call: &Arc<Call>, inputs: Vec<(i32, Bytes)>) -> Result<Vec<String>> {
        if self.is_closed {
            return Err(Error::Conflict(format!(
                "Function {} has been stopped with its app.",
                self.function.name
            )));
        }
        self.queue.admit(call, inputs)
    }

    /// Inputs that are running finish on the old definition.
    pub fn replace(&mut self, function: Arc<Function>, now: Moment) {
        (self.function, self.failed_starts) = (function, None);
        self.workers.iter_mut().for_each(|each| each.retire(now));
    }

    pub fn close(&mut self, why: &str, now: Moment) {
        self.is_closed = true;
        self.cancel(|_| true, why);
        self.workers.iter_mut().for_each(|each| each.retire(now));
    }

    /// Returns the containers that were running those inputs.
    pub fn cancel(&mut self, is_meant: impl Fn(&Input) -> bool, why: &str) -> Vec<String> {
        let outcome = Outcome::Cancelled(why.to_owned());
        for input in self.queue.remove(&is_meant) {
            input.finish(outcome.clone());
        }
        let mut running = Vec::new();
        for worker in &mut self.workers {
            if let State::Busy(job) = &mut worker.state
                && is_meant(&job.input)
            {
                if !std::mem::replace(&mut job.is_cancelled, true) {
                    job.input.finish(outcome.clone());
                }
                worker.news.send_replace(());
                running.push(worker.sandbox_id.clone());
            }
        }
        running
    }

    /// Its sandbox exists, so the time for its start-up begins.
    pub fn launched(&mut self, id: &str, now: Moment) {
        let deadline = now.saturating_add(self.function.limits.startup_timeout);
        if let Some(worker) = self.worker(id)
            && matches!(worker.state, State::Starting)
        {
            worker.enter(State::Starting, deadline);
        }
    }

    /// It has asked for an input.
    pub fn ready(&mut self, id: &str, now: Moment) {
        let deadline = now.saturating_add(self.function.limits.idle_timeout);
        if let Some(worker) = self.worker(id)
            && matches!(worker.state, State::Starting)
        {
            worker.enter(State::Idle, deadline);
        }
    }

    /// Its import raised, which another try would not change.
    pub fn import_failed(&mut self, id: &str, outcome: Outcome, now: Moment) {
        if let Some(worker) = self.worker(id)
            && matches!(worker.state, State::Starting)
        {
            worker.leave(now);
            self.failed_starts = Some((ATTEMPTS, outcome));
        }
    }

    /// An answer for an input that the container does not hold is dropped.
    pub fn answered(&mut self, id: &str, input_id: &str, outcome: Outcome, now: Moment) {
        let idle_until = now.saturating_add(self.function.limits.idle_timeout);
        let holds = |worker: &&mut Worker| worker.job().is_some_and(|job| job.input.id == input_id);
        let input = match self.worker(id).filter(holds) {
            Some(worker) if worker.is_retiring => worker.leave(now),
            Some(worker) => worker.enter(State::Idle, idle_until),
            None => None,
        };
        match (input, outcome) {
            (Some(input), outcome @ Outcome::Raised(_)) => self.retry(input, outcome, now),
            (Some(input), outcome) => input.finish(outcome),
            (None, _) => {}
        }
    }

    fn retry(&mut self, mut input: Input, outcome: Outcome, now: Moment) {
        input.failures += 1;
        match self.function.retries.delay_after(input.failures) {
            Some(delay) => {
                let until = now.saturating_add(delay);
                self.queue.pause(input, until);
                self.new_pauses.push(until);
            }
            None => input.finish(outcome),
        }
    }

    /// How its sandbox must end, if its deadline has passed.
    pub fn expire(&mut self, id: &str, now: Moment) -> Option<Ending> {
        let limits = self.function.limits;
        let worker = self.worker(id)?;
        worker.deadline.filter(|deadline| *deadline <= now)?;
        let (was_starting, limit) = match worker.state {
            State::Starting => (true, limits.startup_timeout.as_secs()),
            _ => (false, limits.timeout.as_secs()),
        };
        let ending = match &worker.state {
            State::Starting => Ending::new(Reason::Timeout)
                .because(format!("its function did not start within {limit}s")),
            State::Idle => Ending::new(Reason::IdleTimeout),
            State::Busy(_) => Ending::new(Reason::Timeout)
                .because(format!("an input ran past its timeout of {limit}s")),
            State::Leaving => Ending::new(Reason::IdleTimeout)
                .because("its work was done, and its interpreter did not exit"),
        };
        let input = worker.leave(now);
        worker.deadline = None;
        if let Some(input) = input {
            let text = format!(
                "Task's current input {} hit its timeout of {limit}s",
                input.id
            );
            self.retry(input, Outcome::TimedOut(text), now);
        } else if was_starting {
            let name = &self.function.name;
            let text =
                format!("Function {name} did not start within its startup_timeout of {limit}s");
            self.failed_starts = Some((ATTEMPTS, Outcome::TimedOut(text)));
        }
        Some(ending)
    }

    /// Its sandbox has ended, or could not be made. `cause` is one or more sentences.
    pub fn gone(&mut self, id: &str, cause: &str) {
        let Some(place) = self.workers.iter().position(|each| each.sandbox_id == id) else {
            return;
        };
        let name = &self.function.name;
        match self.workers.remove(place).state {
            State::Starting => {
                let text = format!("Function {name} failed to start {ATTEMPTS} times. {cause}");
                match &mut self.failed_starts {
                    Some((count, _)) if *count >= ATTEMPTS => {}
                    Some(failed) => *failed = (failed.0 + 1, Outcome::Crashed(text)),
                    none => *none = Some((1, Outcome::Crashed(text))),
                }
            }
            State::Busy(Job {
                mut input,
                is_cancelled: false,
                ..
            }) => {
                input.crashes += 1;
                if input.crashes < ATTEMPTS {
                    return self.queue.push(input);
                }
                input.finish(Outcome::Crashed(format!(
                    "The container of function {name} died in each of {ATTEMPTS} attempts at this input. {cause}"
                )));
            }
            _ => {}
        }
    }

    /// Call it after every event.
    pub fn settle(&mut self, now: Moment) -> Orders {
        self.queue.end_pauses(now);
        self.hand_out(now);
        let mut orders = Orders {
            start: Vec::new(),
            alarms: std::mem::take(&mut self.new_pauses),
        };
        match self.failed_starts.clone() {
            Some((count, outcome)) if count >= ATTEMPTS => self.give_up(&outcome),
            _ => orders.start = self.add_workers(),
        }
        if self.queue.len() == 0 {
            self.failed_starts = None;
        }
        orders
    }

    fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.workers.iter().filter_map(Worker::job)
    }

    /// How many more inputs may run now.
    ///
    /// At the cap, one more may if every container is waiting for some call, and the input is nested
    /// more deeply than all of theirs. So the deepest call of all can always run.
    fn room(&self) -> usize {
        let Some(depth) = self.queue.next_depth() else {
            return 0;
        };
        let free = self
            .function
            .limits
            .containers()
            .saturating_sub(self.jobs().count());
        let is_stuck = || {
            self.jobs()
                .all(|job| job.is_waiting && job.input.call.depth < depth)
        };
        if free == 0 {
            usize::from(is_stuck())
        } else {
            free.min(self.queue.len())
        }
    }

    fn hand_out(&mut self, now: Moment) {
        let limits = self.function.limits;
        while self.room() > 0 {
            let is_too_deep = self.jobs().count() >= limits.containers() + MAX_NESTED;
            let idle = self
                .workers
                .iter_mut()
                .find(|each| matches!(each.state, State::Idle));
            if idle.is_none() && !is_too_deep {
                return;
            }
            let Some(input) = self.queue.pop() else {
                return;
            };
            let Some(worker) = idle else {
                input.finish(Outcome::Crashed(format!(
                    "Calls of function {} are nested too deeply: sandlot starts at most {MAX_NESTED} \
                     containers beyond max_containers for calls that wait for each other.",
                    self.function.name
                )));
                continue;
            };
            let job = Job {
                input,
                is_cancelled: false,
                is_waiting: false,
            };
            worker.is_retiring |= limits.is_single_use;
            worker.enter(State::Busy(job), now.saturating_add(limits.timeout));
        }
    }

    fn add_workers(&mut self) -> Vec<String> {
        let starting = self
            .workers
            .iter()
            .filter(|each| matches!(each.state, State::Starting));
        let needed = self.room().saturating_sub(starting.count());
        let new: Vec<_> = (0..needed).map(|_| ids::new("sb")).collect();
        self.workers.extend(new.iter().map(|id| Worker {
            sandbox_id: id.clone(),
            state: State::Starting,
            deadline: None,
            news: watch::Sender::default(),
            is_retiring: false,
        }));
        new
    }

    /// No more containers can be had. The queue fails, unless one that exists will get to it.
    fn give_up(&mut self, outcome: &Outcome) {
        let is_of_use = |worker: &Worker| match &worker.state {
            State::Starting | State::Idle => true,
            State::Busy(job) => !job.is_waiting,
            State::Leaving => false,
        };
        if self.workers.iter().any(is_of_use) {
            return;
        }
        while let Some(input) = self.queue.pop() {
            input.finish(outcome.clone());
        }
    }
}
