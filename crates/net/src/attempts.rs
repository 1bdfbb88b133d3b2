//! The bounded record of where a sandbox tried to connect.

use std::collections::{HashMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::policy::ranges::{HOST_ALIAS, HOST_ALIAS_NAME};

/// Entries per verdict, so that allowed traffic never crowds a denial out.
const MAX_ENTRIES: usize = 500;
const MAX_REMEMBERED_NAMES: usize = 128;
/// Begins the `rule` of what `--record` could not keep, or `--replay` could not answer.
pub(crate) const NOT_RECORDED: &str = "not recorded: ";

/// All attempts at one destination that met one verdict.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    /// The time of the first.
    pub at: SystemTime,
    /// The name of the sidecar that made them, unless the main container did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sidecar: Option<String>,
    /// An address; a name where the name decided; `*` for the attempts past the record's limit.
    pub host: String,
    /// The name that the sandbox had looked up to get this address.
    pub name: Option<String>,
    /// 0 for a protocol without ports.
    pub port: u16,
    pub allowed: bool,
    /// The rule or flag that decided.
    pub rule: String,
    pub count: u64,
}

impl Attempt {
    /// What the recording lacks, if that is what this entry is about.
    pub fn not_recorded(&self) -> Option<&str> {
        self.rule.strip_prefix(NOT_RECORDED)
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    sidecar: Option<String>,
    host: String,
    port: u16,
    allowed: bool,
    rule: String,
}

/// One for a sandbox and its sidecars. Entries keep their place, so a reader can follow it by index.
#[derive(Default)]
pub(crate) struct AttemptLog {
    entries: Vec<Attempt>,
    positions: HashMap<Key, usize>,
    entries_by_verdict: [usize; 2],
}

impl AttemptLog {
    /// True for the first attempt of an entry.
    fn add(&mut self, key: Key, name: Option<String>) -> bool {
        let is_full = self.entries_by_verdict[usize::from(key.allowed)] >= MAX_ENTRIES;
        if is_full && !self.positions.contains_key(&key) {
            self.add_unlisted(key.allowed);
            return false;
        }
        self.count(key, name) == 1
    }

    fn add_unlisted(&mut self, allowed: bool) {
        let key = Key {
            sidecar: None,
            host: "*".to_owned(),
            port: 0,
            allowed,
            rule: "too many attempts to list".to_owned(),
        };
        self.count(key, None);
    }

    fn count(&mut self, key: Key, name: Option<String>) -> u64 {
        let position = *self.positions.entry(key).or_insert_with_key(|key| {
            self.entries_by_verdict[usize::from(key.allowed)] += 1;
            self.entries.push(Attempt {
                at: SystemTime::now(),
                sidecar: key.sidecar.clone(),
                host: key.host.clone(),
                name,
                port: key.port,
                allowed: key.allowed,
                rule: key.rule.clone(),
                count: 0,
            });
            self.entries.len() - 1
        });
        self.entries[position].count += 1;
        self.entries[position].count
    }
}

/// One container's way into the log.
#[derive(Default)]
pub(crate) struct Attempts {
    pub log: Arc<Mutex<AttemptLog>>,
    sidecar: Option<String>,
    names: VecDeque<(Ipv4Addr, String)>,
}

impl Attempts {
    pub fn of_sidecar(name: String, log: Arc<Mutex<AttemptLog>>) -> Self {
        Self {
            log,
            sidecar: Some(name),
            names: VecDeque::new(),
        }
    }

    pub fn entries(&self) -> Vec<Attempt> {
        self.log.lock().entries.clone()
    }

    pub fn remember_name(&mut self, address: Ipv4Addr, name: &str) {
        self.names.retain(|(known, _)| *known != address);
        self.names.truncate(MAX_REMEMBERED_NAMES - 1);
        self.names.push_front((address, name.to_owned()));
    }

    /// The name that the container last looked up to get `address`.
    pub fn name_of(&self, address: Ipv4Addr) -> Option<String> {
        let looked_up = self.names.iter().find(|(known, _)| *known == address);
        (looked_up.map(|(_, name)| name.clone()))
            // /etc/hosts answers for this one, so no look-up is seen.
            .or_else(|| (address == HOST_ALIAS).then(|| HOST_ALIAS_NAME.to_owned()))
    }

    pub fn by_address(&self, target: SocketAddrV4, allowed: bool, rule: impl ToString) {
        let key = self.key(target.ip().to_string(), target.port(), allowed, rule);
        self.log.lock().add(key, self.name_of(*target.ip()));
    }

    /// True for the first attempt of its kind.
    pub fn by_name(&self, name: &str, port: u16, allowed: bool, rule: impl ToString) -> bool {
        let key = self.key(name.to_owned(), port, allowed, rule);
        self.log.lock().add(key, None)
    }

    /// Counts a denied attempt whose destination is not known.
    pub fn lost(&self) {
        self.log.lock().add_unlisted(false);
    }

    fn key(&self, host: String, port: u16, allowed: bool, rule: impl ToString) -> Key {
        Key {
            sidecar: self.sidecar.clone(),
            host,
            port,
            allowed,
            rule: rule.to_string(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 10);

    #[test]
    fn repeats_are_counted_in_one_entry_that_carries_the_name() {
        let mut attempts = Attempts::default();
        attempts.remember_name(ADDRESS, "old.example");
        attempts.remember_name(ADDRESS, "new.example");
        for _ in 0..3 {
            attempts.by_address(SocketAddrV4::new(ADDRESS, 80), true, "public address");
        }
        let [entry] = &attempts.entries()[..] else {
            panic!("expected one entry")
        };
        assert_eq!(
            (entry.host.as_str(), entry.name.as_deref(), entry.count),
            ("192.0.2.10", Some("new.example"), 3)
        );
    }

    #[test]
    fn past_the_limit_attempts_are_only_counted_and_denials_still_have_room() {
        let attempts = Attempts::default();
        for port in 1..=600 {
            attempts.by_address(SocketAddrV4::new(ADDRESS, port), true, "public address");
        }
        attempts.by_address(SocketAddrV4::new(ADDRESS, 1), true, "public address");
        attempts.by_name("secret.example", 53, false, "block_network");

        let entries = attempts.entries();
        assert_eq!(entries.len(), 502);
        assert_eq!(entries[0].count, 2);
        assert_eq!((entries[500].host.as_str(), entries[500].count), ("*", 100));
        assert_eq!(
            (entries[501].host.as_str(), entries[501].allowed),
            ("secret.example", false)
        );
    }
}
