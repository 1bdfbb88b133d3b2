use futures::FutureExt;
use proptest::prelude::*;

use super::*;
use crate::functions::{Origin, Payload, Settings, Wanted};

const NOW: Moment = Duration::ZERO;
const MINUTE: Duration = Duration::from_secs(60);

fn scheduler_with(change: impl FnOnce(&mut Settings)) -> Scheduler {
    let mut settings = Settings::default();
    (settings.limits.timeout, settings.limits.startup_timeout) = (MINUTE, MINUTE);
    change(&mut settings);
    Scheduler::new(Arc::new(Function {
        settings,
        ..Function::default()
    }))
}

fn scheduler(max_containers: usize) -> Scheduler {
    scheduler_with(|settings| settings.scaling.max_containers = Some(max_containers))
}

fn done() -> Outcome {
    Outcome::Returned(Payload::default())
}

fn outcomes(call: &Call) -> Vec<Outcome> {
    let outputs = call
        .outputs(Wanted::After(0))
        .now_or_never()
        .unwrap_or_default();
    outputs.into_iter().map(|output| output.outcome).collect()
}

impl Scheduler {
    fn call(&mut self, depth: u32, inputs: i32) -> Arc<Call> {
        let origin = Origin {
            depth,
            ..Origin::default()
        };
        let call = Call::new(&self.function, origin);
        let input = |index| Arguments {
            index,
            ..Arguments::default()
        };
        self.admit(&call, (0..inputs).map(input).collect(), NOW)
            .unwrap();
        call
    }

    /// Starts the containers that it asks for, and returns them.
    fn run(&mut self) -> Vec<SandboxId> {
        let started = self.plan(NOW).start;
        started.iter().for_each(|id| self.ask(id, NOW));
        assert!(self.plan(NOW).start.is_empty());
        for worker in &mut self.workers {
            while worker.deliver().is_some() {}
        }
        started
    }

    fn ask(&mut self, id: &str, now: Moment) {
        self.asked(id, self.limits().max_jobs, now);
    }

    fn first_input(&mut self, id: &str) -> Option<String> {
        Some(self.worker(id)?.inputs().next()?.id.clone())
    }

    fn answer(&mut self, id: &str, outcome: Outcome) {
        if let Some(input_id) = self.first_input(id) {
            self.answered(id, &input_id, outcome, NOW);
        }
    }

    fn loads(&self) -> Vec<usize> {
        Vec::from_iter(self.workers.iter().map(|each| each.inputs().count()))
    }
}

#[test]
fn the_cap_gives_way_only_to_a_call_that_every_container_may_be_waiting_for() {
    let mut scheduler = scheduler(1);
    let _outer = scheduler.call(0, 2);
    let [first] = &scheduler.run()[..] else {
        panic!()
    };
    let inner = scheduler.call(1, 1);
    assert!(scheduler.run().is_empty());

    scheduler.worker(first).unwrap().begin_to_wait("");
    let [second] = &scheduler.run()[..] else {
        panic!()
    };
    scheduler.answer(second, done());
    assert_eq!(outcomes(&inner), [done()]);
    assert!(scheduler.run().is_empty());
    assert_eq!(scheduler.jobs().count(), 1);
}

#[test]
fn recursion_without_end_fails() {
    let mut scheduler = scheduler(1);
    for depth in 0..=MAX_NESTED as u32 {
        scheduler.call(depth, 1);
        let started = scheduler.run();
        scheduler.worker(&started[0]).unwrap().begin_to_wait("");
    }
    let deepest = scheduler.call(99, 1);
    assert!(scheduler.run().is_empty());
    assert!(
        matches!(&outcomes(&deepest)[..], [Outcome::Crashed(text)] if text.contains("nested too deeply"))
    );
}

#[test]
fn a_container_cannot_answer_for_another() {
    let mut scheduler = scheduler(2);
    let call = scheduler.call(0, 2);
    let started = scheduler.run();
    let foreign = scheduler.first_input(&started[1]).unwrap();
    scheduler.answered(&started[0], &foreign, done(), NOW);
    assert_eq!((call.unfinished(), scheduler.jobs().count()), (2, 2));
}

#[test]
fn failed_starts_fail_the_queue_only_if_no_container_can_take_it() {
    let mut scheduler = scheduler(2);
    let first = scheduler.call(0, 1);
    let survivor = scheduler.run().remove(0);
    let second = scheduler.call(0, 1);
    for _ in 0..ATTEMPTS {
        let doomed = scheduler.plan(NOW).start;
        scheduler.gone(&doomed[0], "No room.", NOW);
    }
    assert!(scheduler.run().is_empty());
    for _ in 0..2 {
        scheduler.answer(&survivor, done());
        scheduler.run();
    }
    assert_eq!([outcomes(&first), outcomes(&second)], [[done()], [done()]]);
}

#[test]
fn containers_fill_to_their_target_and_pass_it_only_at_the_cap() {
    let mut scheduler = scheduler_with(|settings| {
        (settings.limits.target_jobs, settings.limits.max_jobs) = (2, 4);
        settings.scaling.max_containers = Some(2);
    });
    for (more, loads) in [(3, [2, 1]), (3, [3, 3]), (9, [4, 4])] {
        scheduler.call(0, more);
        scheduler.run();
        assert_eq!(scheduler.loads(), loads);
    }
}

#[test]
fn a_timeout_spares_the_other_jobs_of_its_container() {
    let mut scheduler = scheduler_with(|settings| {
        (settings.limits.target_jobs, settings.limits.max_jobs) = (2, 2);
    });
    let slow = scheduler.call(0, 1);
    let id = scheduler.run().remove(0);
    let quick = scheduler.call(0, 1);
    scheduler.plan(MINUTE / 2);
    let input = scheduler.worker(&id).unwrap().deliver().unwrap().remove(0);

    assert_eq!(scheduler.expire(&id, MINUTE), None);
    assert!(matches!(outcomes(&slow)[..], [Outcome::TimedOut(_)]));
    assert_eq!(scheduler.worker(&id).unwrap().unwanted_ids().len(), 1);
    scheduler.answered(&id, &input.id, done(), MINUTE);
    assert_eq!(outcomes(&quick), [done()]);
    assert!(scheduler.expire(&id, MINUTE * 2).is_some());
}

#[test]
fn a_batch_leaves_when_it_is_full_or_has_waited() {
    let mut scheduler = scheduler_with(|settings| {
        (settings.limits.batch_size, settings.limits.batch_wait) = (3, MINUTE);
    });
    scheduler.call(0, 4);
    scheduler.run();
    assert_eq!(scheduler.loads(), [3, 0]);
    scheduler.plan(MINUTE);
    assert_eq!(scheduler.loads(), [3, 1]);
}

#[test]
fn a_batch_is_interrupted_only_once_none_of_it_is_wanted() {
    let mut scheduler = scheduler_with(|settings| settings.limits.batch_size = 2);
    let calls = [scheduler.call(0, 1), scheduler.call(0, 1)];
    let id = scheduler.run().remove(0);
    for (call, unwanted) in calls.iter().zip([0, 2]) {
        scheduler.cancel(|input| input.call.id == call.id, "", NOW);
        assert_eq!(
            scheduler.worker(&id).unwrap().unwanted_ids().len(),
            unwanted
        );
    }
}

#[test]
fn the_minimum_is_kept_and_a_failed_start_is_not_repeated_at_once() {
    let mut scheduler = scheduler_with(|settings| settings.scaling.min_containers = 1);
    assert!(scheduler.run().is_empty());
    scheduler.call(0, 2);
    let started = scheduler.run();
    started.iter().for_each(|id| scheduler.answer(id, done()));
    assert!(scheduler.expire(&started[0], MINUTE).is_some());
    assert!(scheduler.expire(&started[1], MINUTE).is_none());

    scheduler.gone(&started[1], "", MINUTE);
    let again = scheduler.plan(MINUTE).start;
    scheduler.gone(&again[0], "", MINUTE);
    let plan = scheduler.plan(MINUTE);
    assert!(plan.start.is_empty());
    assert_eq!(scheduler.plan(plan.alarms[0]).start.len(), 1);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn whatever_containers_do_each_input_is_answered_once(
        (cap, max_jobs, batch_size) in (1..4usize, 1..4usize, 1..4usize),
        events in prop::collection::vec((0..10u8, 0..8usize), 0..200),
    ) {
        let mut scheduler = scheduler_with(|settings| {
            (settings.scaling.max_containers, settings.retries.count) = (Some(cap), 1);
            (settings.limits.max_jobs, settings.limits.batch_size) = (max_jobs, batch_size);
        });
        let (mut calls, mut now) = (Vec::new(), NOW);
        for (event, pick) in events {
            let worker = scheduler.workers.get(pick % scheduler.workers.len().max(1));
            let id = &worker.map(|worker| worker.sandbox_id.clone()).unwrap_or_default();
            match event {
                0 => calls.push(scheduler.call(0, 1 + pick as i32 % 3)),
                1 => scheduler.ask(id, now),
                2 => scheduler.answer(id, done()),
                3 => scheduler.answer(id, Outcome::Raised(Payload::default())),
                4 => scheduler.gone(id, "", now),
                5 => scheduler.import_failed(id, done(), now),
                6 => drop(scheduler.cancel(|input| input.position % 8 == pick as u64, "", now)),
                7 => scheduler.replace(scheduler.function.clone(), now),
                8 => drop(scheduler.worker(id).map(Worker::deliver)),
                _ => {
                    now += MINUTE;
                    scheduler.expire(id, now);
                }
            }
            scheduler.plan(now);
            prop_assert!(scheduler.jobs().count() <= cap * max_jobs);
            prop_assert!(scheduler.serving().count() <= cap);
        }
        // From here on every container dies, which must not go on for ever.
        for _ in 0..200 {
            let Some(id) = scheduler.workers.first().map(|worker| worker.sandbox_id.clone()) else { break };
            scheduler.gone(&id, "", now);
            scheduler.plan(now);
        }
        prop_assert!(scheduler.workers.is_empty());
        for call in calls {
            prop_assert_eq!(outcomes(&call).len() as u64, call.inputs());
        }
    }
}
