//! The containers of one function: carries out what its scheduler plans.

use std::sync::Arc;

use parking_lot::Mutex;

use super::scheduler::{Scheduler, Worker};
use super::starter::Starter;
use super::{Arguments, Call, Container, Function, Origin};
use crate::Result;
use crate::clock::Moment;

pub(super) struct Pool {
    scheduler: Mutex<Scheduler>,
    pub starter: Arc<Starter>,
}

impl Pool {
    pub fn new(function: Arc<Function>, starter: Arc<Starter>) -> Arc<Self> {
        let scheduler = Mutex::new(Scheduler::new(function));
        Arc::new(Self { scheduler, starter })
    }

    /// The one container of a pool of its own, which the caller starts, and the call that it takes.
    pub fn for_one_call(
        function: Arc<Function>,
        starter: Arc<Starter>,
        arguments: Arguments,
    ) -> Result<(Container, Arc<Call>)> {
        let (call, now) = (Call::new(&function, Origin::default()), starter.clock.now());
        let pool = Self::new(function.clone(), starter);
        let mut scheduler = pool.scheduler.lock();
        scheduler.admit(&call, vec![arguments], now)?;
        let sandbox_id = scheduler.plan(now).start.pop().unwrap_or_default();
        Ok((Container::new(sandbox_id, function, pool.clone()), call))
    }

    pub fn function(&self) -> Arc<Function> {
        self.scheduler.lock().function().clone()
    }

    /// Starts a call with its first inputs, and returns their ids too.
    pub fn call(
        self: &Arc<Self>,
        origin: Origin,
        inputs: Vec<Arguments>,
    ) -> Result<(Arc<Call>, Vec<String>)> {
        self.change(|scheduler, now| {
            let call = Call::new(scheduler.function(), origin);
            let ids = scheduler.admit(&call, inputs, now)?;
            Ok((call, ids))
        })
    }

    /// Applies an event, and then starts the containers and timers that follow from it.
    pub fn change<T>(self: &Arc<Self>, event: impl FnOnce(&mut Scheduler, Moment) -> T) -> T {
        let mut scheduler = self.scheduler.lock();
        let now = self.starter.clock.now();
        let answer = event(&mut scheduler, now);
        self.carry_out(&mut scheduler, now);
        answer
    }

    fn carry_out(self: &Arc<Self>, scheduler: &mut Scheduler, now: Moment) {
        if self.starter.stopping.is_cancelled() {
            scheduler.close("The sandlot daemon stopped.", now);
        }
        let plan = scheduler.plan(now);
        for sandbox_id in plan.start {
            let container = Container::new(sandbox_id, scheduler.function().clone(), self.clone());
            tokio::spawn(container.run());
        }
        for moment in plan.alarms {
            let (pool, timer) = (self.clone(), self.starter.clock.at(moment));
            tokio::spawn(async move {
                let _hold = pool
                    .starter
                    .stopping
                    .run_until_cancelled(timer.fired())
                    .await;
                pool.carry_out(&mut pool.scheduler.lock(), pool.starter.clock.now());
            });
        }
    }

    /// For what the scheduler's plan does not depend on. `None` once the container is gone.
    pub fn with_worker<T>(&self, id: &str, work: impl FnOnce(&mut Worker) -> T) -> Option<T> {
        self.scheduler.lock().worker(id).map(work)
    }
}
