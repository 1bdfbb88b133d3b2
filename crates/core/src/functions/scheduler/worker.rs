//! A container and its jobs, as the scheduler sees them.

use std::time::Duration;

use tokio::sync::watch;

use crate::clock::Moment;
use crate::functions::Input;
use crate::ids::SandboxId;

/// Threads that a function leaves behind can keep its interpreter from exiting.
const TIME_TO_LEAVE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub(in crate::functions) enum Phase {
    Starting,
    Ready,
    Leaving,
}

pub(in crate::functions) struct Worker {
    pub sandbox_id: SandboxId,
    pub phase: Phase,
    /// Marked at each change.
    pub changed: watch::Sender<()>,
    pub(super) jobs: Vec<Job>,
    /// How many jobs it has said that it runs at once.
    pub(super) slots: usize,
    /// The end of its phase, or of its time without a job.
    timer: Option<Moment>,
    /// It leaves after its present jobs.
    pub(super) is_retiring: bool,
}

/// One input, or one batch of them.
pub(super) struct Job {
    /// Those that the container has yet to answer and whose callers still wait.
    pub wanted: Vec<Input>,
    /// Those that it has yet to answer, though they were cancelled or timed out.
    unwanted: Vec<Input>,
    deadline: Moment,
    pub is_delivered: bool,
    /// It has asked for the result of another call.
    pub is_waiting: bool,
}

impl Job {
    pub fn inputs(&self) -> impl Iterator<Item = &Input> {
        self.wanted.iter().chain(&self.unwanted)
    }

    pub fn undo_delivery(&mut self) {
        self.is_delivered = false;
        self.unwanted.clear();
    }

    /// Returns those that were wanted until now.
    fn abandon(&mut self, is_meant: impl Fn(&Input) -> bool) -> Vec<Input> {
        let meant: Vec<_> = self.wanted.extract_if(.., |each| is_meant(each)).collect();
        if self.is_delivered {
            self.unwanted.extend(meant.iter().cloned());
        }
        meant
    }
}

impl Worker {
    pub(super) fn new() -> Self {
        Self {
            sandbox_id: SandboxId::random(),
            phase: Phase::Starting,
            changed: watch::Sender::default(),
            jobs: Vec::new(),
            slots: 1,
            timer: None,
            is_retiring: false,
        }
    }

    /// Whether it will take more jobs.
    pub(super) fn is_serving(&self) -> bool {
        self.phase != Phase::Leaving && !self.is_retiring
    }

    pub fn deadline(&self) -> Option<Moment> {
        let of_jobs = self.jobs.iter().map(|job| job.deadline).min();
        of_jobs.or(self.timer)
    }

    pub fn inputs(&self) -> impl Iterator<Item = &Input> {
        self.jobs.iter().flat_map(Job::inputs)
    }

    /// The ids of the inputs to interrupt. A batch runs on while any of it is wanted.
    pub fn unwanted_ids(&self) -> Vec<String> {
        let jobs = self.jobs.iter().filter(|job| job.wanted.is_empty());
        let inputs = jobs.flat_map(Job::inputs);
        inputs.map(|input| input.id.clone()).collect()
    }

    /// The inputs of a job that the container has not been given yet.
    pub fn deliver(&mut self) -> Option<Vec<Input>> {
        let mut wanted = self.jobs.iter_mut().filter(|job| !job.wanted.is_empty());
        let job = wanted.find(|job| !job.is_delivered)?;
        job.is_delivered = true;
        Some(job.wanted.clone())
    }

    /// Marks the job that has this input, or all of them if none has.
    pub fn begin_to_wait(&mut self, input_id: &str) {
        let has_it = |job: &Job| job.inputs().any(|input| input.id == input_id);
        let is_known = self.jobs.iter().any(has_it);
        for job in &mut self.jobs {
            job.is_waiting |= !is_known || has_it(job);
        }
    }

    /// Its sandbox is ending. One that is still starting counts until it has failed.
    pub fn take_no_more(&mut self) {
        self.is_retiring |= self.phase != Phase::Starting;
    }

    pub fn retire(&mut self, now: Moment) {
        self.is_retiring = true;
        if self.jobs.is_empty() && self.phase != Phase::Leaving {
            self.leave(now);
        }
    }

    pub(super) fn enter(&mut self, phase: Phase, timer: Option<Moment>) {
        (self.phase, self.timer) = (phase, timer);
        self.changed.send_replace(());
    }

    pub(super) fn leave(&mut self, now: Moment) {
        self.enter(Phase::Leaving, Some(now.saturating_add(TIME_TO_LEAVE)));
    }

    pub(super) fn assign(&mut self, inputs: Vec<Input>, deadline: Moment) {
        self.jobs.push(Job {
            wanted: inputs,
            unwanted: Vec::new(),
            deadline,
            is_delivered: false,
            is_waiting: false,
        });
        self.changed.send_replace(());
    }

    /// Takes an input that was answered, and returns it if its caller still waits.
    pub(super) fn take(&mut self, input_id: &str) -> Option<Input> {
        self.jobs.iter_mut().find_map(|job| {
            job.unwanted.retain(|input| input.id != input_id);
            let place = job.wanted.iter().position(|input| input.id == input_id)?;
            Some(job.wanted.remove(place))
        })
    }

    /// Stops waiting for those inputs, and returns them.
    pub(super) fn abandon(&mut self, is_meant: impl Fn(&Input) -> bool) -> Vec<Input> {
        let jobs = self.jobs.iter_mut();
        jobs.flat_map(|job| job.abandon(&is_meant)).collect()
    }

    /// Stops waiting for the jobs that are past their deadline, and returns their inputs.
    pub(super) fn abandon_late_jobs(&mut self, now: Moment) -> Vec<Input> {
        let mut late = Vec::new();
        for job in self.jobs.iter_mut().filter(|job| job.deadline <= now) {
            job.deadline = now.saturating_add(TIME_TO_LEAVE);
            late.extend(job.abandon(|_| true));
        }
        late
    }

    /// Call it after inputs were taken or abandoned. With no job left, it idles until `idle_until`.
    pub(super) fn drop_finished_jobs(&mut self, now: Moment, idle_until: Moment) {
        let had_jobs = !self.jobs.is_empty();
        self.jobs.retain(|job| job.inputs().next().is_some());
        match (had_jobs && self.jobs.is_empty(), self.is_retiring) {
            (true, true) => self.leave(now),
            (true, false) => self.enter(Phase::Ready, Some(idle_until)),
            (false, _) => self.changed.send_replace(()),
        }
    }
}
