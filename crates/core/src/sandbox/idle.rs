//! The idle timeout. A running exec, a write to stdin and an open tunnel connection are activity.

use std::time::Duration;

use sandlot_net::ContainerNetwork;

use super::Sandbox;
use crate::clock::{Hold, Moment};

#[derive(Default)]
pub(super) struct Activity {
    pub running: usize,
    last: Moment,
}

impl Sandbox {
    pub(super) fn touch(&self) {
        self.data.lock().activity.last = self.core.clock.now();
    }
}

/// Resolves after `limit` without activity. A timer is set at all times, so a move of the clock never misses it.
pub(super) fn watch<'a>(
    sandbox: &'a Sandbox,
    link: &ContainerNetwork,
    limit: Duration,
) -> impl Future<Output = Hold> + use<'a> {
    let (clock, mut connections) = (&sandbox.core.clock, link.open_connections());
    let mut timer = clock.after(limit);
    async move {
        loop {
            let mut fired = std::pin::pin!(timer.fired());
            let hold = loop {
                tokio::select! {
                    biased;
                    Ok(()) = connections.changed() => sandbox.touch(),
                    hold = &mut fired => break hold,
                }
            };
            let is_busy = *connections.borrow() > 0 || sandbox.data.lock().activity.running > 0;
            if is_busy {
                sandbox.touch();
            }
            let deadline = sandbox.data.lock().activity.last.saturating_add(limit);
            if !is_busy && deadline <= clock.now() {
                return hold;
            }
            timer = clock.at(deadline);
        }
    }
}
