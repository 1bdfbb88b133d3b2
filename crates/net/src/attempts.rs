//! The bounded record of where a sandbox tried to connect.

use std::collections::{HashMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::policy::ranges::{HOST_ALIAS, HOST_ALIAS_NAME};

/// Entries per verdict, so that allowed traffic never crowds a denial out.
const MAX_ENTRIES: usize = 500;
const MAX_REMEMBERED_NAMES: usize = 128;

/// All attempts at one destination that met one verdict.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    /// The time of the first.
    pub at: SystemTime,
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

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    host: String,
    port: u16,
    allowed: bool,
    rule: String,
}

/// Entries keep their place, so a reader can follow the record by index.
#[derive(Default)]
pub(crate) struct Attempts {
    entries: Vec<Attempt>,
    positions: HashMap<Key, usize>,
    entries_by_verdict: [usize; 2],
    names: VecDeque<(Ipv4Addr, String)>,
}

impl Attempts {
    pub fn entries(&self) -> Vec<Attempt> {
        self.entries.clone()
    }

    pub fn remember_name(&mut self, address: Ipv4Addr, name: &str) {
        self.names.retain(|(known, _)| *known != address);
        self.names.truncate(MAX_REMEMBERED_NAMES - 1);
        self.names.push_front((address, name.to_owned()));
    }

    /// The name that the sandbox last looked up to get `address`.
    pub fn name_of(&self, address: Ipv4Addr) -> Option<String> {
        let looked_up = self.names.iter().find(|(known, _)| *known == address);
        (looked_up.map(|(_, name)| name.clone()))
            // /etc/hosts answers for this one, so no look-up is seen.
            .or_else(|| (address == HOST_ALIAS).then(|| HOST_ALIAS_NAME.to_owned()))
    }

    pub fn by_address(&mut self, target: SocketAddrV4, allowed: bool, rule: impl ToString) {
        let name = self.name_of(*target.ip());
        let host = target.ip().to_string();
        self.add(
            Key {
                host,
                port: target.port(),
                allowed,
                rule: rule.to_string(),
            },
            name,
        );
    }

    pub fn by_name(&mut self, name: &str, port: u16, allowed: bool, rule: impl ToString) {
        self.add(
            Key {
                host: name.to_owned(),
                port,
                allowed,
                rule: rule.to_string(),
            },
            None,
        );
    }

    /// Counts an attempt whose destination is not kept.
    pub fn unlisted(&mut self, allowed: bool) {
        let rule = "too many attempts to list".to_owned();
        self.count(
            Key {
                host: "*".to_owned(),
                port: 0,
                allowed,
                rule,
            },
            None,
        );
    }

    fn add(&mut self, key: Key, name: Option<String>) {
        let is_full = self.entries_by_verdict[usize::from(key.allowed)] >= MAX_ENTRIES;
        if is_full && !self.positions.contains_key(&key) {
            self.unlisted(key.allowed);
        } else {
            self.count(key, name);
        }
    }

    fn count(&mut self, key: Key, name: Option<String>) {
        let position = *self.positions.entry(key).or_insert_with_key(|key| {
            let Key {
                host,
                port,
                allowed,
                rule,
            } = key.clone();
            self.entries_by_verdict[usize::from(allowed)] += 1;
            self.entries.push(Attempt {
                at: SystemTime::now(),
                host,
                name,
                port,
                allowed,
                rule,
                count: 0,
            });
            self.entries.len() - 1
        });
        self.entries[position].count += 1;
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
        let mut attempts = Attempts::default();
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
