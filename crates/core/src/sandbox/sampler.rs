//! Measures a running sandbox, ever more seldom while it is quiet, and keeps its stored record fresh.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::container::Live;
use super::{Sandbox, diagnosis};
use crate::clock::unix_time;

const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const BUSY_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// While volumes wait to hear that it has run, so that they are committed soon after.
const LONGEST_WATCHED_PAUSE: Duration = Duration::from_secs(5);
const SAVE_PAUSE: Duration = Duration::from_secs(1);
/// Less CPU time than this between two samples is quiet.
const QUIET_CPU_SECONDS: f64 = 0.01;

/// Runs until it is dropped.
pub(super) async fn run(sandbox: &Sandbox, live: &Arc<Live>) {
    let (recorder, meter) = (&sandbox.recorder, &sandbox.context.meter);
    let (mut pause, mut next) = (SHORTEST_PAUSE, Instant::now() + SHORTEST_PAUSE);
    let (mut is_behind, mut saved, mut cpu_seconds) = (true, Instant::now(), 0.0);
    loop {
        tokio::select! {
            () = recorder.dirty.wait() => {
                (is_behind, pause) = (true, SHORTEST_PAUSE);
                next = next.min(Instant::now() + pause);
                continue;
            }
            () = tokio::time::sleep_until(next) => {}
        }
        let usage = match is_behind {
            true => meter.read(live).await,
            false => meter.read_if_active(live).await,
        };
        if let Some(usage) = usage {
            recorder.measured(usage, live.attempts());
            sandbox.has_run.send_replace(());
        }
        let sample = recorder.add_sample();
        let before = std::mem::replace(&mut cpu_seconds, sample.cpu_seconds);
        let is_busy = cpu_seconds - before > QUIET_CPU_SECONDS;
        let limit = sandbox.definition().resources.memory_limit;
        if is_busy && limit.is_some_and(|limit| sample.memory_bytes > limit / 2) {
            Box::pin(diagnosis::note_largest(sandbox, live)).await;
        }
        pause = (pause * 2).min(match sandbox.has_run.receiver_count() {
            _ if is_busy => BUSY_PAUSE,
            0 => LONGEST_PAUSE,
            _ if cpu_seconds > before => BUSY_PAUSE,
            _ => LONGEST_WATCHED_PAUSE,
        });
        is_behind |= is_busy;
        if is_behind && saved.elapsed() >= SAVE_PAUSE {
            Box::pin(sandbox.save()).await;
            (is_behind, saved) = (false, Instant::now());
        }
        recorder.evict_old_execs();
        next = Instant::now() + aligned(pause);
    }
}

/// Ends a long pause on a whole second, so that one wake-up serves many idle sandboxes.
fn aligned(pause: Duration) -> Duration {
    if pause <= 2 * BUSY_PAUSE {
        return pause;
    }
    let excess = (unix_time() + pause.as_secs_f64()).rem_euclid(1.0);
    pause - Duration::from_secs_f64(excess)
}
