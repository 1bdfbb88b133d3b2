//! The files and variables that make programs use this network, inside a sandbox and on the host.

mod client;
mod container;
mod host_mirrors;
mod ini;
mod mirrors;
mod roots;

use std::collections::BTreeMap;

pub(crate) use client::client_env;
pub use container::ContainerSettings;
pub(crate) use host_mirrors::HostMirrors;
pub(crate) use mirrors::Mirrors;

use crate::inbound::AddressPool;
use crate::policy::ranges::ENDPOINTS;

/// The daemon's own environment, without the variables that are empty or not text.
pub(crate) struct Environment(BTreeMap<String, String>);

impl Environment {
    pub fn current() -> Self {
        let text = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        Self(text.filter(|(_, value)| !value.is_empty()).collect())
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// For the variables that programs read in either case.
    fn in_any_case(&self, name: &str) -> Option<&str> {
        self.get(&name.to_lowercase())
            .or_else(|| self.get(&name.to_uppercase()))
    }

    pub fn has_proxy(&self) -> bool {
        PROXY_VARIABLES
            .iter()
            .any(|name| self.in_any_case(name).is_some())
    }

    /// Both spellings of `no_proxy`, each with loopback and `more` added to what it meant before.
    fn no_proxy(&self, more: &[String]) -> [(String, String); 2] {
        ["no_proxy", "NO_PROXY"].map(|name| {
            let before = self
                .get(name)
                .or_else(|| self.in_any_case(name))
                .unwrap_or_default();
            let mut hosts: Vec<&str> = before
                .split(',')
                .map(str::trim)
                .filter(|host| !host.is_empty())
                .collect();
            // A `*` means everything only while it stands alone.
            if hosts != ["*"] {
                for host in ["127.0.0.1", "localhost"]
                    .into_iter()
                    .chain(more.iter().map(String::as_str))
                {
                    if !hosts.contains(&host) {
                        hosts.push(host);
                    }
                }
            }
            (name.to_owned(), hosts.join(","))
        })
    }

    #[cfg(test)]
    fn of(variables: &[(&str, &str)]) -> Self {
        Self(
            variables
                .iter()
                .map(|(name, value)| (name.to_string(), value.to_string()))
                .collect(),
        )
    }
}

const PROXY_VARIABLES: [&str; 3] = ["http_proxy", "https_proxy", "all_proxy"];

/// Where tunnels and web endpoints listen behind a proxy. urllib reads no ranges in `no_proxy`.
fn listener_addresses() -> impl Iterator<Item = String> {
    let all = AddressPool::new(true).addresses().chain(ENDPOINTS.hosts());
    all.map(|address| address.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn no_proxy(variables: &[(&str, &str)]) -> [String; 2] {
        Environment::of(variables)
            .no_proxy(&["extra".to_owned()])
            .map(|(_, value)| value)
    }

    #[test]
    fn no_proxy_keeps_what_either_spelling_said() {
        assert_eq!(no_proxy(&[]), ["127.0.0.1,localhost,extra"; 2]);
        assert_eq!(
            no_proxy(&[("NO_PROXY", ".corp, localhost,")]),
            [".corp,localhost,127.0.0.1,extra"; 2]
        );
        assert_eq!(
            no_proxy(&[("no_proxy", "*"), ("NO_PROXY", "a")]),
            ["*", "a,127.0.0.1,localhost,extra"]
        );
    }
}
