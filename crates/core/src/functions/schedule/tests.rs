use futures::FutureExt;
use proptest::prelude::*;

use super::*;
use crate::functions::{Limits, Retries, Wanted};

const NOW: Moment = Duration::ZERO;
const MINUTE: Duration = Duration::from_secs(60);

fn schedule(max_containers: usize, retries: u32) -> Schedule {
    Schedule::new(Arc::new(Function {
        limits: Limits {
            timeout: MINUTE,
            startup_timeout: MINUTE,
            idle_timeout: MINUTE,
            max_containers: Some(max_containers),
            is_single_use: false,
        },
        retries: Retries {
            count: retries,
            ..Retries::default()
        },
        ..Function::default()
    }))
}

fn done() -> Outcome {
    Outcome::Returned(Bytes::new())
}

fn outcomes(call: &Call) -> Vec<Outcome> {
    let outputs = call
        .outputs(Wanted::After(0))
        .now_or_never()
        .unwrap_or_default();
    outputs.into_iter().map(|output| output.outcome).collect()
}

impl Schedule {
    fn call(&mut self, depth: u32, inputs: i32) -> Arc<Call> {
        let call = Call::new(&self.function, 0, depth);
        self.admit(
            &call,
            (0..inputs).map(|index| (index, Bytes::new())).collect(),
        )
        .unwrap();
        call
    }

    /// Starts the containers that it asks for, and returns them.
    fn run(&mut self) -> Vec<String> {
        let started = self.settle(NOW).start;
        started.iter().for_each(|id| self.ready(id, NOW));
        assert!(self.settle(NOW).start.is_empty());
        started
    }

    fn answer(&mut self, id: &str, outcome: Outcome) {
        if let Some(job) = self.worker(id).and_then(|worker| worker.job()) {
            let input_id = job.input.id.clone();
            self.answered(id, &input_id, outcome, NOW);
        }
    }
}

#[test]
fn the_cap_gives_way_only_to_a_call_that_every_container_may_be_waiting_for() {
    let mut schedule = schedule(1, 0);
    let _outer = schedule.call(0, 2);
    let [first] = &schedule.run()[..] else {
        panic!()
    };
    let inner = schedule.call(1, 1);
    assert!(schedule.run().is_empty());

    schedule.worker(first).unwrap().begin_to_wait();
    let [second] = &schedule.run()[..] else {
        panic!()
    };
    schedule.answer(second, done());
    assert_eq!(outcomes(&inner), [done()]);
    assert!(schedule.run().is_empty());
    assert_eq!(schedule.jobs().count(), 1);
}

#[test]
fn recursion_without_end_fails() {
    let mut schedule = schedule(1, 0);
    for depth in 0..=MAX_NESTED as u32 {
        schedule.call(depth, 1);
        let started = schedule.run();
        schedule.worker(&started[0]).unwrap().begin_to_wait();
    }
    let deepest = schedule.call(99, 1);
    assert!(schedule.run().is_empty());
    assert!(
        matches!(&outcomes(&deepest)[..], [Outcome::Crashed(text)] if text.contains("nested too deeply"))
    );
}

#[test]
fn a_container_cannot_answer_for_another() {
    let mut schedule = schedule(2, 0);
    let call = schedule.call(0, 2);
    let started = schedule.run();
    let foreign = schedule
        .worker(&started[1])
        .unwrap()
        .job()
        .unwrap()
        .input
        .id
        .clone();
    schedule.answered(&started[0], &foreign, done(), NOW);
    assert_eq!((call.unfinished(), schedule.jobs().count()), (2, 2));
}

#[test]
fn failed_starts_fail_the_queue_only_if_no_container_can_take_it() {
    let mut schedule = schedule(2, 0);
    let first = schedule.call(0, 1);
    let survivor = schedule.run().remove(0);
    let second = schedule.call(0, 1);
    for _ in 0..ATTEMPTS {
        let doomed = schedule.settle(NOW).start;
        schedule.gone(&doomed[0], "No room.");
    }
    assert!(schedule.run().is_empty());
    for _ in 0..2 {
        schedule.answer(&survivor, done());
        schedule.run();
    }
    assert_eq!([outcomes(&first), outcomes(&second)], [[done()], [done()]]);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn whatever_containers_do_each_input_is_answered_once(
        cap in 1..4usize,
        events in prop::collection::vec((0..9u8, 0..8usize), 0..200),
    ) {
        let (mut schedule, mut calls, mut now) = (schedule(cap, 1), Vec::new(), NOW);
        for (event, pick) in events {
            let worker = schedule.workers.get(pick % schedule.workers.len().max(1));
            let id = &worker.map(|worker| worker.sandbox_id.clone()).unwrap_or_default();
            match event {
                0 => calls.push(schedule.call(0, 1 + pick as i32 % 3)),
                1 => schedule.ready(id, now),
                2 => schedule.answer(id, done()),
                3 => schedule.answer(id, Outcome::Raised(Bytes::new())),
                4 => schedule.gone(id, ""),
                5 => schedule.import_failed(id, done(), now),
                6 => drop(schedule.cancel(|input| input.turn % 8 == pick as u64, "")),
                7 => schedule.replace(schedule.function.clone(), now),
                _ => {
                    now += MINUTE;
                    schedule.expire(id, now);
                }
            }
            schedule.settle(now);
            prop_assert!(schedule.jobs().count() <= cap);
        }
        // From here on every container dies, which must not go on for ever.
        for _ in 0..100 {
            let Some(id) = schedule.workers.first().map(|worker| worker.sandbox_id.clone()) else { break };
            schedule.gone(&id, "");
            schedule.settle(now);
        }
        prop_assert!(schedule.workers.is_empty());
        for call in calls {
            prop_assert_eq!(outcomes(&call).len() as u64, call.inputs());
        }
    }
}
