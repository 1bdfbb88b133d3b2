//! Measures a running sandbox, ever more seldom while it is quiet, and keeps its stored record fresh.

use std::time::Duration;

use tokio::time::Instant;

use super::{Live, Sandbox};
use crate::clock::unix_time;
use crate::record::{Sample, Usage};

const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const BUSY_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const SAVE_PAUSE: Duration = Duration::from_secs(1);
/// Less CPU time than this between two samples is quiet.
const QUIET_CPU_SECONDS: f64 = 0.01;
const MAX_SAMPLES: usize = 240;

pub(super) async fn run(sandbox: &Sandbox, live: &Live) {
    let (mut pause, mut next) = (SHORTEST_PAUSE, Instant::now() + SHORTEST_PAUSE);
    let (mut is_behind, mut saved, mut cpu_seconds) = (true, Instant::now(), 0.0);
    loop {
        tokio::select! {
            () = sandbox.changed.notified() => {
                (is_behind, pause) = (true, SHORTEST_PAUSE);
                next = next.min(Instant::now() + pause);
                continue;
            }
            () = tokio::time::sleep_until(next) => {}
        }
        if is_behind || live.runtime.may_have_run() {
            sandbox.measure();
        }
        let before = std::mem::replace(&mut cpu_seconds, sandbox.add_sample().cpu_seconds);
        let is_busy = cpu_seconds - before > QUIET_CPU_SECONDS;
        pause = (pause * 2).min(if is_busy { BUSY_PAUSE } else { LONGEST_PAUSE });
        sandbox.data.lock().execs.tidy();
        is_behind |= is_busy;
        if is_behind && saved.elapsed() >= SAVE_PAUSE {
            Box::pin(sandbox.save(sandbox.record_with(sandbox.status()))).await;
            (is_behind, saved) = (false, Instant::now());
        }
        next = Instant::now() + in_step(pause);
    }
}

/// Ends a long pause on a whole second, so that one wake-up serves many idle sandboxes.
fn in_step(pause: Duration) -> Duration {
    if pause <= 2 * BUSY_PAUSE {
        return pause;
    }
    let excess = (unix_time() + pause.as_secs_f64()).rem_euclid(1.0);
    pause - Duration::from_secs_f64(excess)
}

impl Sandbox {
    /// Brings its usage and its connections up to date.
    pub(super) fn measure(&self) {
        let Some(live) = self.state.borrow().live.clone() else {
            return;
        };
        let (now, connections) = (live.runtime.usage(), live.link.attempts());
        let history = &mut self.data.lock().history;
        history.connections = connections;
        history.usage = Usage {
            memory_bytes: now.memory_bytes,
            peak_memory_bytes: now
                .peak_memory_bytes
                .max(now.memory_bytes)
                .max(history.usage.peak_memory_bytes),
            cpu_seconds: now.cpu.as_secs_f64().max(history.usage.cpu_seconds),
            throttled_seconds: now
                .throttled
                .as_secs_f64()
                .max(history.usage.throttled_seconds),
            pids_refused: now.pids_refused.max(history.usage.pids_refused),
        };
    }

    /// Adds the last measurement to its chart.
    pub(super) fn add_sample(&self) -> Sample {
        let history = &mut self.data.lock().history;
        let Usage {
            memory_bytes,
            cpu_seconds,
            ..
        } = history.usage;
        let sample = Sample {
            at: unix_time(),
            memory_bytes,
            cpu_seconds,
        };
        add(&mut history.samples, sample);
        sample
    }
}

/// Makes room by dropping the sample whose neighbours are closest, so the rest cover the whole life.
fn add(samples: &mut Vec<Sample>, sample: Sample) {
    samples.push(sample);
    if samples.len() > MAX_SAMPLES {
        let gap = |place: &usize| samples[place + 1].at - samples[place - 1].at;
        if let Some(place) = (1..MAX_SAMPLES).min_by(|a, b| gap(a).total_cmp(&gap(b))) {
            samples.remove(place);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_life_stays_evenly_covered() {
        let mut samples = Vec::new();
        for second in 0..5000 {
            add(
                &mut samples,
                Sample {
                    at: second.into(),
                    memory_bytes: 0,
                    cpu_seconds: 0.0,
                },
            );
        }
        assert_eq!(
            (samples.len(), samples[0].at, samples[MAX_SAMPLES - 1].at),
            (MAX_SAMPLES, 0.0, 4999.0)
        );
        assert!(
            samples
                .windows(2)
                .all(|pair| pair[1].at - pair[0].at <= 64.0)
        );
    }
}
