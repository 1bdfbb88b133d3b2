//! The state machine of a sandbox, and of each of its sidecars.
//!
//! ```text
//! Scheduled -> Starting -> Ready
//!     \___________\__________\___> Killing or Terminating -> Terminated
//! ```

use std::time::Duration;

use super::{Ending, Phase, Reason, Status};

#[derive(Debug, Clone)]
pub(crate) enum Event {
    /// Its delayed start is due.
    Due,
    /// Its main process runs. With a readiness probe, it is not ready yet.
    Started {
        has_probe: bool,
    },
    ProbePassed,
    /// A client, a timer, a fault rule or the kernel ends it. A rule may delay a graceful ending.
    Stop {
        ending: Ending,
        delay: Option<Duration>,
    },
    /// Its processes are gone and its volumes committed. The ending may have gained a detail.
    Finished(Ending),
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Stage {
    Scheduled,
    Starting,
    Ready,
}

#[derive(Debug, Clone, PartialEq)]
enum State {
    Alive(Stage),
    /// It is being killed. Clients see its stage until its result is complete.
    Killing(Stage, Ending),
    /// Its main process has had SIGINT, and has until the deadline to exit.
    Terminating {
        ending: Ending,
        deadline: f64,
        delay: Option<Duration>,
    },
    Terminated(Ending),
}

/// Times are seconds since 1970.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Lifecycle {
    state: State,
    /// When the phase that clients see last changed.
    since: f64,
    started_at: Option<f64>,
    ready_at: Option<f64>,
    /// For a container with code to run at its end, in place of the usual grace.
    exit_grace: Option<Duration>,
}

impl Lifecycle {
    /// From SIGINT to the kill. Modal takes far longer; a `delay_terminate` rule asks for that.
    pub const GRACE: Duration = Duration::from_secs(2);

    pub fn scheduled(now: f64) -> Self {
        Self {
            state: State::Alive(Stage::Scheduled),
            since: now,
            started_at: None,
            ready_at: None,
            exit_grace: None,
        }
    }

    pub fn starting(now: f64) -> Self {
        let mut lifecycle = Self::scheduled(now);
        lifecycle.apply(Event::Due, now);
        lifecycle
    }

    /// `None` unless the status has a result.
    pub fn terminated(status: &Status) -> Option<Self> {
        Some(Self {
            state: State::Terminated(status.result()?.clone()),
            since: status.since,
            started_at: status.started_at,
            ready_at: status.ready_at,
            exit_grace: None,
        })
    }

    pub fn with_exit_grace(self, exit_grace: Option<Duration>) -> Self {
        Self { exit_grace, ..self }
    }

    /// The time from SIGINT to the kill. `None` if this reason kills at once.
    pub fn grace(&self, reason: Reason) -> Option<Duration> {
        match reason {
            Reason::IdleTimeout | Reason::Preempted => self.exit_grace,
            _ => reason
                .is_graceful()
                .then(|| self.exit_grace.unwrap_or(Self::GRACE)),
        }
    }

    /// Returns whether the event changed anything. Only the first `Stop` does.
    pub fn apply(&mut self, event: Event, now: f64) -> bool {
        match (event, &self.state) {
            (_, State::Terminated(_)) => false,
            (Event::Due, State::Alive(Stage::Scheduled)) => {
                self.enter(State::Alive(Stage::Starting), now)
            }
            (Event::Started { has_probe }, _) if self.started_at.is_none() => {
                self.started_at = Some(now);
                if !has_probe {
                    self.become_ready(now);
                }
                true
            }
            (Event::ProbePassed, _) if self.started_at.is_some() => self.become_ready(now),
            (Event::Stop { ending, delay }, State::Alive(_))
                if self.grace(ending.reason).is_some() =>
            {
                let grace = delay.or(self.grace(ending.reason));
                let deadline = now + grace.unwrap_or_default().as_secs_f64();
                let terminating = State::Terminating {
                    ending,
                    deadline,
                    delay,
                };
                self.enter(terminating, now)
            }
            (Event::Stop { ending, .. }, State::Alive(stage)) => {
                self.state = State::Killing(*stage, ending);
                true
            }
            (Event::Finished(ending), State::Killing(..) | State::Terminating { .. }) => {
                self.enter(State::Terminated(ending), now)
            }
            _ => false,
        }
    }

    /// A main process can exit before its start is noted, and the sandbox was ready all the same.
    fn become_ready(&mut self, now: f64) -> bool {
        match &mut self.state {
            State::Alive(stage) | State::Killing(stage, _) if *stage == Stage::Starting => {
                (*stage, self.since, self.ready_at) = (Stage::Ready, now, Some(now));
                true
            }
            _ => false,
        }
    }

    fn enter(&mut self, state: State, now: f64) -> bool {
        (self.state, self.since) = (state, now);
        true
    }

    /// Whether it has started, and no ending has begun.
    pub fn takes_work(&self) -> bool {
        self.started_at.is_some() && matches!(self.state, State::Alive(_))
    }

    pub fn is_terminating(&self) -> bool {
        matches!(self.state, State::Terminating { .. })
    }

    /// Why it is ending, or has ended.
    pub fn ending(&self) -> Option<&Ending> {
        match &self.state {
            State::Alive(_) => None,
            State::Killing(_, ending)
            | State::Terminating { ending, .. }
            | State::Terminated(ending) => Some(ending),
        }
    }

    /// Its ending, once that is complete.
    pub fn result(&self) -> Option<&Ending> {
        match &self.state {
            State::Terminated(ending) => Some(ending),
            _ => None,
        }
    }

    pub fn ready_at(&self) -> Option<f64> {
        self.ready_at
    }

    /// How long a fault rule draws its graceful ending out.
    pub fn injected_delay(&self) -> Option<Duration> {
        match self.state {
            State::Terminating { delay, .. } => delay,
            _ => None,
        }
    }

    pub fn status(&self) -> Status {
        let phase = match &self.state {
            State::Alive(stage) | State::Killing(stage, _) => match stage {
                Stage::Scheduled => Phase::Scheduled,
                Stage::Starting => Phase::Starting,
                Stage::Ready => Phase::Ready,
            },
            State::Terminating {
                ending, deadline, ..
            } => Phase::Terminating {
                deadline: *deadline,
                reason: ending.reason,
            },
            State::Terminated(ending) => Phase::Terminated(ending.clone()),
        };
        Status {
            phase,
            since: self.since,
            started_at: self.started_at,
            ready_at: self.ready_at,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const STARTED: Event = Event::Started { has_probe: false };

    fn stop(reason: Reason) -> Event {
        Event::Stop {
            ending: Ending::new(reason),
            delay: None,
        }
    }

    /// The phase that clients see after each event.
    fn phases<const N: usize>(events: [Event; N]) -> [&'static str; N] {
        let mut lifecycle = Lifecycle::scheduled(0.0);
        events.map(|event| {
            lifecycle.apply(event, 1.0);
            lifecycle.status().phase.name()
        })
    }

    #[test]
    fn a_graceful_ending_passes_through_terminating() {
        let finished = Event::Finished(Ending::new(Reason::UserTerminated));
        assert_eq!(
            phases([Event::Due, STARTED, stop(Reason::UserTerminated), finished]),
            ["starting", "ready", "terminating", "terminated"]
        );
    }

    #[test]
    fn a_kill_shows_only_once_it_is_complete() {
        let finished = Event::Finished(Ending::new(Reason::Preempted));
        assert_eq!(
            phases([Event::Due, STARTED, stop(Reason::Preempted), finished]),
            ["starting", "ready", "ready", "terminated"]
        );
    }

    #[test]
    fn a_probe_holds_readiness_back() {
        let started = Event::Started { has_probe: true };
        assert_eq!(
            phases([Event::Due, Event::ProbePassed, started, Event::ProbePassed]),
            ["starting", "starting", "starting", "ready"]
        );
    }

    #[test]
    fn a_main_process_that_exits_at_once_was_still_ready() {
        assert_eq!(
            phases([Event::Due, stop(Reason::Exited), STARTED]),
            ["starting", "starting", "ready"]
        );
    }

    #[test]
    fn one_that_is_ended_while_it_waits_never_starts() {
        assert_eq!(
            phases([stop(Reason::SchedulingTimeout), Event::Due]),
            ["scheduled", "scheduled"]
        );
    }

    #[test]
    fn a_rule_moves_the_deadline_of_a_graceful_ending() {
        let mut lifecycle = Lifecycle::starting(0.0);
        let (ending, delay) = (Ending::new(Reason::AppStopped), Some(Lifecycle::GRACE * 15));
        lifecycle.apply(Event::Stop { ending, delay }, 10.0);
        let (deadline, reason) = (40.0, Reason::AppStopped);
        assert_eq!(
            lifecycle.status().phase,
            Phase::Terminating { deadline, reason }
        );
        assert_eq!(lifecycle.injected_delay(), delay);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn in_any_order_the_first_ending_wins_and_the_result_is_final(picks: Vec<u8>) {
            let (mut lifecycle, mut first) = (Lifecycle::scheduled(0.0), None);
            for (now, pick) in picks.into_iter().enumerate() {
                let event = match pick % 7 {
                    0 => Event::Due,
                    1 => Event::Started { has_probe: pick > 127 },
                    2 => Event::ProbePassed,
                    3 => stop(Reason::UserTerminated),
                    4 => stop(Reason::MemoryLimit),
                    5 => stop(Reason::Timeout),
                    _ => Event::Finished(Ending::new(first.unwrap_or(Reason::Exited))),
                };
                if let Event::Stop { ending, .. } = &event {
                    first.get_or_insert(ending.reason);
                }
                let before = lifecycle.clone();
                let changed = lifecycle.apply(event, now as f64);
                prop_assert_eq!(changed, lifecycle != before);
                prop_assert!(!(changed && before.result().is_some()));
                prop_assert_eq!(lifecycle.ending().map(|ending| ending.reason), first);
                prop_assert!(!(lifecycle.takes_work() && first.is_some()));
            }
        }
    }
}
