//! The idle timeout. A running exec, a write to stdin and an open tunnel connection are activity.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use sandlot_net::ContainerNetwork;

use crate::clock::{Clock, Hold, Moment};

pub(super) struct Activity {
    clock: Clock,
    running_execs: AtomicUsize,
    last: Mutex<Moment>,
}

impl Activity {
    pub fn new(clock: Clock) -> Self {
        Self {
            clock,
            running_execs: AtomicUsize::new(0),
            last: Mutex::default(),
        }
    }

    pub fn touch(&self) {
        *self.last.lock() = self.clock.now();
    }

    pub fn exec_began(&self) {
        self.running_execs.fetch_add(1, Ordering::SeqCst);
    }

    pub fn has_running_execs(&self) -> bool {
        self.running_execs.load(Ordering::SeqCst) > 0
    }

    pub fn exec_ended(&self) {
        self.touch();
        self.running_execs.fetch_sub(1, Ordering::SeqCst);
    }

    /// Resolves after `limit` without activity. A timer is set from this call on, so a move of the
    /// clock never misses it.
    pub fn idle_for(
        &self,
        limit: Duration,
        network: &ContainerNetwork,
    ) -> impl Future<Output = Hold> + use<'_> {
        let (clock, mut connections) = (&self.clock, network.open_connections());
        let mut timer = clock.after(limit);
        async move {
            loop {
                let mut fired = std::pin::pin!(timer.fired());
                let hold = loop {
                    tokio::select! {
                        biased;
                        Ok(()) = connections.changed() => self.touch(),
                        hold = &mut fired => break hold,
                    }
                };
                let is_busy = *connections.borrow() > 0 || self.has_running_execs();
                if is_busy {
                    self.touch();
                }
                let deadline = self.last.lock().saturating_add(limit);
                if !is_busy && deadline <= clock.now() {
                    return hold;
                }
                timer = clock.at(deadline);
            }
        }
    }
}
