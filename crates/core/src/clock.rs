//! The clock behind every deadline. It runs with real time, and can be moved forward.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use tokio::time::Instant;

/// How long a move waits for one timer's consequences before it goes on.
const PATIENCE: Duration = Duration::from_secs(30);

/// Real time, in seconds since 1970. No two calls give the same value, so it can serve as a cursor.
pub fn unix_time() -> f64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    let now = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_micros() as u64;
    let next = |last: u64| now.max(last + 1);
    // `update` would do, but the toolchain for arm64 lacks it.
    let last = LAST.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |last| {
        Some(next(last))
    });
    next(last.unwrap_or_default()) as f64 / 1e6
}

/// A reading of a [`Clock`]: the time since it started, moves included.
pub type Moment = Duration;

#[derive(Clone)]
pub struct Clock(Arc<Shared>);

struct Shared {
    origin: Instant,
    moved: watch::Sender<Duration>,
    holds: watch::Sender<usize>,
    timers: Mutex<BTreeMap<(Moment, u64), oneshot::Sender<Hold>>>,
    next_timer: AtomicU64,
    moving: tokio::sync::Mutex<()>,
}

impl Default for Clock {
    fn default() -> Self {
        Self(Arc::new(Shared {
            origin: Instant::now(),
            moved: watch::Sender::default(),
            holds: watch::Sender::default(),
            timers: Mutex::default(),
            next_timer: AtomicU64::new(0),
            moving: tokio::sync::Mutex::default(),
        }))
    }
}

impl Clock {
    pub fn now(&self) -> Moment {
        self.0
            .origin
            .elapsed()
            .saturating_add(*self.0.moved.borrow())
    }

    /// Seconds since 1970, moves included.
    pub fn unix_time(&self) -> f64 {
        self.date().as_duration().as_secs_f64().max(0.0)
    }

    /// The date and time, moves included.
    pub fn date(&self) -> jiff::Timestamp {
        let moved = jiff::Timestamp::now().checked_add(*self.0.moved.borrow());
        moved.unwrap_or(jiff::Timestamp::MAX)
    }

    pub fn at(&self, deadline: Moment) -> Timer {
        let (fire, fired) = oneshot::channel();
        let key = (deadline, self.0.next_timer.fetch_add(1, Ordering::Relaxed));
        self.0.timers.lock().insert(key, fire);
        Timer {
            clock: self.clone(),
            key,
            fired,
        }
    }

    pub fn after(&self, delay: Duration) -> Timer {
        self.at(self.now().saturating_add(delay))
    }

    /// Keeps [`Clock::advance`] from going on, for work that is about to set timers.
    pub fn hold(&self) -> Hold {
        self.0.holds.send_modify(|holds| *holds += 1);
        Hold(self.clone())
    }

    /// Fires the timers on the way one at a time, earliest first, as if the time had passed.
    pub async fn advance(&self, by: Duration) {
        let _moving = self.0.moving.lock().await;
        self.settle().await;
        let target = self.now().saturating_add(by);
        while let Some((deadline, fire)) = self.take_timer_due_by(target) {
            self.move_to(deadline, false);
            drop(fire.send(self.hold()));
            self.settle().await;
        }
        self.move_to(target, true);
    }

    async fn settle(&self) {
        let mut holds = self.0.holds.subscribe();
        drop(tokio::time::timeout(PATIENCE, holds.wait_for(|holds| *holds == 0)).await);
    }

    fn take_timer_due_by(&self, target: Moment) -> Option<(Moment, oneshot::Sender<Hold>)> {
        let mut timers = self.0.timers.lock();
        let first = timers
            .first_entry()
            .filter(|first| first.key().0 <= target)?;
        Some((first.key().0, first.remove()))
    }

    fn move_to(&self, moment: Moment, wake_timers: bool) {
        let step = moment.saturating_sub(self.now());
        self.0.moved.send_if_modified(|moved| {
            *moved = moved.saturating_add(step);
            wake_timers
        });
    }
}

pub struct Hold(Clock);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.0.holds.send_modify(|holds| *holds -= 1);
    }
}

pub struct Timer {
    clock: Clock,
    key: (Moment, u64),
    fired: oneshot::Receiver<Hold>,
}

impl Timer {
    /// Keep the hold until the timer's consequences have happened.
    pub async fn fired(mut self) -> Hold {
        let mut moved = self.clock.0.moved.subscribe();
        loop {
            let left = self.key.0.saturating_sub(self.clock.now());
            tokio::select! {
                biased;
                hold = &mut self.fired => return hold.unwrap_or_else(|_| self.clock.hold()),
                () = tokio::time::sleep(left) => return self.clock.hold(),
                _ = moved.changed() => {}
            }
        }
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.clock.0.timers.lock().remove(&self.key);
    }
}

/// Never, without a timer.
pub async fn fired(timer: Option<Timer>) -> Hold {
    match timer {
        Some(timer) => timer.fired().await,
        None => std::future::pending().await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[tokio::test]
    async fn a_move_fires_timers_in_order_with_those_that_they_set() {
        let clock = Clock::default();
        let order = Arc::new(Mutex::new(Vec::new()));
        for hours in [5, 1, 9, 3] {
            let (timer, clock, order) = (clock.after(HOUR * hours), clock.clone(), order.clone());
            tokio::spawn(async move {
                let hold = timer.fired().await;
                tokio::task::yield_now().await;
                order.lock().push(hours * 10);
                let next = clock.after(HOUR / 2);
                drop(hold);
                let _hold = next.fired().await;
                order.lock().push(hours * 10 + 5);
            });
        }
        clock.advance(HOUR * 6).await;
        assert_eq!(*order.lock(), [10, 15, 30, 35, 50, 55]);
    }

    #[tokio::test]
    async fn a_timer_just_past_the_move_waits_only_for_the_rest() {
        let clock = Clock::default();
        let waiting = tokio::spawn(clock.after(HOUR + Duration::from_millis(50)).fired());
        tokio::task::yield_now().await;
        clock.advance(HOUR).await;
        assert!(
            tokio::time::timeout(Duration::from_secs(60), waiting)
                .await
                .is_ok()
        );
    }

    #[test]
    fn timestamps_never_repeat() {
        let times: Vec<f64> = (0..1000).map(|_| unix_time()).collect();
        assert!(times.is_sorted_by(|a, b| a < b));
    }
}
