//! Ephemeral objects, which last for as long as their client sends heartbeats and their daemon runs.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::is_alive;

/// When each of this daemon's ephemeral objects of one kind was last heard of, in real time.
pub struct Heartbeats {
    silence_limit: Duration,
    heard: Mutex<HashMap<String, Instant>>,
}

impl Heartbeats {
    pub fn new(silence_limit: Duration) -> Self {
        Self {
            silence_limit,
            heard: Mutex::default(),
        }
    }

    pub fn track(&self, id: &str) {
        self.heard.lock().insert(id.to_owned(), Instant::now());
    }

    /// Does nothing for an object that is not tracked.
    pub fn beat(&self, id: &str) {
        if let Some(heard) = self.heard.lock().get_mut(id) {
            *heard = Instant::now();
        }
    }

    pub fn forget(&self, id: &str) {
        self.heard.lock().remove(id);
    }

    /// Forgets every object, and returns their ids.
    pub fn take_all(&self) -> Vec<String> {
        self.heard.lock().drain().map(|(id, _)| id).collect()
    }

    /// How much more silence the object outlasts. `None` if it is not tracked.
    pub fn time_left(&self, id: &str) -> Option<Duration> {
        let silence = self.heard.lock().get(id)?.elapsed();
        Some(self.silence_limit.saturating_sub(silence))
    }

    /// Whether the client of an object that `daemon` made has gone silent, or that daemon has died.
    pub fn is_abandoned(&self, id: &str, daemon: &str, home: &Path) -> bool {
        match self.time_left(id) {
            Some(left) => left.is_zero(),
            None => !is_alive(home, daemon),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DaemonDir;

    #[test]
    fn an_object_is_abandoned_after_a_silence_or_with_its_daemon() {
        let home = tempfile::tempdir().unwrap();
        let living = DaemonDir::create(home.path()).unwrap();
        for (limit, is_silent) in [(Duration::ZERO, true), (Duration::from_secs(900), false)] {
            let heartbeats = Heartbeats::new(limit);
            heartbeats.track("ours");
            heartbeats.beat("theirs");
            let is_abandoned = |id, daemon| heartbeats.is_abandoned(id, daemon, home.path());
            assert_eq!(is_abandoned("ours", &living.id), is_silent);
            assert!(!is_abandoned("theirs", &living.id));
            assert!(is_abandoned("theirs", "dead"));
            assert_eq!(heartbeats.take_all(), ["ours"]);
        }
    }
}
