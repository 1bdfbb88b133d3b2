//! Small charts made of block characters.

use sandlot_core::record::Sample;

const WIDTH: usize = 32;
const LEVELS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub fn bar(value: u64, most: u64) -> String {
    "█".repeat(share(value, most, WIDTH))
}

/// Memory over time: in each column the highest sample, or else the last one before it.
pub fn sparkline(samples: &[Sample], most: u64) -> Option<String> {
    let [first, _, .., last] = samples else {
        return None;
    };
    let column = |sample: &Sample| {
        let place = (sample.at - first.at) / (last.at - first.at);
        ((place * WIDTH as f64) as usize).min(WIDTH - 1)
    };
    let mut latest = first.memory_bytes;
    let level = |place| {
        let mut highest = None;
        for sample in samples.iter().filter(|sample| column(sample) == place) {
            latest = sample.memory_bytes;
            highest = highest.max(Some(latest));
        }
        LEVELS[share(highest.unwrap_or(latest), most, LEVELS.len()).saturating_sub(1)]
    };
    Some((0..WIDTH).map(level).collect())
}

/// Rounded up, so that anything above nothing shows.
fn share(value: u64, most: u64, steps: usize) -> usize {
    let share = (value as f64 / most.max(1) as f64).min(1.0);
    (share * steps as f64).ceil() as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_spike_shows_and_a_quiet_stretch_holds_its_level() {
        let samples = [(0.0, 10), (16.0, 80), (16.1, 40), (32.0, 40)].map(|(at, bytes)| Sample {
            at,
            memory_bytes: bytes,
            cpu_seconds: 0.0,
        });
        let expected = format!("{}█{}", "▁".repeat(16), "▄".repeat(15));
        assert_eq!(sparkline(&samples, 80), Some(expected));
    }
}
