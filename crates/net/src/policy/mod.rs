//! The one place that decides where a sandbox may connect. Nothing here does I/O.

mod egress;
mod openings;
pub(crate) mod ranges;
#[cfg(test)]
mod tests;

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};

use ipnet::Ipv4Net;

pub use egress::{Allowlist, Egress};
use ranges::{Class, HOST_ALIAS, HOST_ALIAS_NAME, RESOLVER};

pub(crate) const DNS_PORT: u16 = 53;
pub(crate) const TLS_PORT: u16 = 443;

/// What the daemon's operator has opened or closed for all sandboxes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Flags {
    pub daemon_port: u16,
    pub allow_host: Vec<u16>,
    pub allow_net: Vec<Ipv4Net>,
    pub share_mirrors: bool,
    pub offline: bool,
}

impl Flags {
    pub fn shares_mirrors_with(&self, egress: &Egress) -> bool {
        match egress {
            Egress::Blocked => false,
            Egress::Build => true,
            Egress::Open | Egress::Only(_) => self.share_mirrors,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Policy {
    pub flags: Flags,
    pub egress: Egress,
    /// Mirrors and proxies that the host's settings name by address, as a sandbox dials them.
    pub mirrors: Vec<SocketAddrV4>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Verdict {
    Allow {
        dial: SocketAddrV4,
        rule: Rule,
    },
    Deny(Rule),
    /// Only a domain can allow it: read the name from the TLS handshake, resolve it and ask again.
    NeedsName,
    /// The sandbox's own resolver, which the daemon answers for.
    Resolver,
}

/// Why, in the words of the record.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Rule {
    Fixed(&'static str),
    AllowHost(u16),
    AllowNet(Ipv4Net),
    ListedRange(Ipv4Net),
    ListedDomain(egress::Domain),
}

impl Rule {
    const BLOCKED: Self = Self::Fixed("block_network");
    const OFFLINE: Self = Self::Fixed("--offline");
    const UNLISTED: Self = Self::Fixed("not in the sandbox's allowlist");
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(text) => text.fmt(formatter),
            Self::AllowHost(port) => write!(formatter, "--allow-host {port}"),
            Self::AllowNet(range) => write!(formatter, "--allow-net {range}"),
            Self::ListedRange(range) => write!(formatter, "allowlist entry {range}"),
            Self::ListedDomain(domain) => write!(formatter, "allowlist entry {domain}"),
        }
    }
}

impl Policy {
    /// Decides a connection to `target`, the address that would be dialled. `name` is given when
    /// the daemon itself resolved it to that address. `own` holds the host's addresses.
    pub fn decide(&self, target: SocketAddr, name: Option<&str>, own: &[Ipv4Net]) -> Verdict {
        if self.egress == Egress::Blocked {
            return Verdict::Deny(Rule::BLOCKED);
        }
        let IpAddr::V4(address) = target.ip().to_canonical() else {
            return Verdict::Deny(Rule::Fixed("no IPv6 route"));
        };
        let target = SocketAddrV4::new(address, target.port());
        if target == SocketAddrV4::new(RESOLVER, DNS_PORT) {
            return if self.flags.offline {
                Verdict::Deny(Rule::OFFLINE)
            } else {
                Verdict::Resolver
            };
        }
        let (dial, rule) = match self.opened_by_daemon(target, own) {
            Ok(opened) => opened,
            Err(rule) => return Verdict::Deny(rule),
        };
        let Egress::Only(list) = &self.egress else {
            return Verdict::Allow { dial, rule };
        };
        if let Some(range) = list.range_of(address).or_else(|| list.range_of(*dial.ip())) {
            return Verdict::Allow {
                dial,
                rule: Rule::ListedRange(range),
            };
        }
        if target.port() != TLS_PORT || list.domains.is_empty() {
            return Verdict::Deny(Rule::UNLISTED);
        }
        match name.map(|name| list.domain_of(name)) {
            None => Verdict::NeedsName,
            Some(None) => Verdict::Deny(Rule::UNLISTED),
            Some(Some(domain)) => Verdict::Allow {
                dial,
                rule: Rule::ListedDomain(domain.clone()),
            },
        }
    }

    /// The daemon's side of the decision, which a sandbox's allowlist can only narrow.
    fn opened_by_daemon(
        &self,
        target: SocketAddrV4,
        own: &[Ipv4Net],
    ) -> Result<(SocketAddrV4, Rule), Rule> {
        let address = *target.ip();
        if address == HOST_ALIAS {
            let dial = SocketAddrV4::new(Ipv4Addr::LOCALHOST, target.port());
            return Ok((dial, self.opened_on_host(target)?));
        }
        let class = ranges::classify(address);
        if let Some(Class::Closed(what)) = class {
            return Err(Rule::Fixed(what));
        }
        if own.iter().any(|range| range.contains(&address)) {
            return Ok((target, self.opened_on_host(target)?));
        }
        if self.flags.offline {
            return Err(Rule::OFFLINE);
        }
        let rule = if class.is_none() {
            Rule::Fixed("public address")
        } else if let Some(range) = self
            .flags
            .allow_net
            .iter()
            .find(|range| range.contains(&address))
        {
            Rule::AllowNet(*range)
        } else {
            self.mirror_rule()
                .ok_or(Rule::Fixed("private address, not opened by --allow-net"))?
        };
        Ok((target, rule))
    }

    fn opened_on_host(&self, target: SocketAddrV4) -> Result<Rule, Rule> {
        if target.port() == self.flags.daemon_port {
            Err(Rule::Fixed("the daemon's own port"))
        } else if *target.ip() == HOST_ALIAS && self.flags.allow_host.contains(&target.port()) {
            Ok(Rule::AllowHost(target.port()))
        } else if self.flags.offline {
            // A proxy on the host would lead off the machine.
            Err(Rule::OFFLINE)
        } else {
            self.mirror_rule()
                .filter(|_| self.mirrors.contains(&target))
                .ok_or(Rule::Fixed("the host itself, not opened by --allow-host"))
        }
    }

    fn mirror_rule(&self) -> Option<Rule> {
        let rule = if self.egress == Egress::Build {
            "build step"
        } else {
            "--share-mirrors"
        };
        self.flags
            .shares_mirrors_with(&self.egress)
            .then_some(Rule::Fixed(rule))
    }

    /// Whether the sandbox may look `name` up. A query leaves the machine too.
    pub fn may_resolve(&self, name: &str) -> Result<(), Rule> {
        match &self.egress {
            Egress::Blocked => Err(Rule::BLOCKED),
            _ if name == HOST_ALIAS_NAME => Ok(()),
            _ if self.flags.offline => Err(Rule::OFFLINE),
            Egress::Only(list) if list.filters_dns && list.domain_of(name).is_none() => {
                Err(Rule::UNLISTED)
            }
            _ => Ok(()),
        }
    }

    /// Whether the name in a TLS handshake is worth resolving.
    pub fn may_dial_by_name(&self, name: &str) -> Result<(), Rule> {
        match &self.egress {
            Egress::Only(list) if list.domain_of(name).is_none() => Err(Rule::UNLISTED),
            _ => self.may_resolve(name),
        }
    }

    /// Whether nothing is allowed, now or after any replacement, so that no proxy is needed.
    pub fn is_sealed(&self) -> bool {
        self.egress == Egress::Blocked || (self.flags.offline && self.flags.allow_host.is_empty())
    }
}
