//! The one place that decides where a sandbox may connect. Nothing here does I/O.

mod egress;
mod openings;
pub(crate) mod ranges;
mod routes;
#[cfg(test)]
mod tests;

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};

use ipnet::Ipv4Net;

pub(crate) use egress::Domain;
pub use egress::{Allowlist, Egress};
pub(crate) use openings::openings;
use ranges::{
    Class, ENDPOINTS, HOST_ALIAS, HOST_ALIAS_NAME, LOOPBACK, PLACEHOLDERS, RESOLVER, TUNNELS,
};
pub use routes::{HeaderReplacements, Route, Routes};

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
    pub mode: Mode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Mode {
    #[default]
    Live,
    Record,
    Replay,
}

impl Flags {
    /// A replay judges addresses as the recorded run did, and then dials none of them.
    fn refuses_outside(&self) -> bool {
        self.offline && self.mode != Mode::Replay
    }

    pub fn mirror_access(&self, egress: &Egress) -> MirrorAccess {
        match egress {
            Egress::Blocked => MirrorAccess::None,
            Egress::Build => MirrorAccess::Full,
            _ if self.share_mirrors => MirrorAccess::Full,
            Egress::RestrictedBuild => MirrorAccess::Anonymous,
            _ => MirrorAccess::None,
        }
    }
}

/// How much a container gets of the host's package mirrors.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MirrorAccess {
    None,
    /// Their addresses, and their settings without credentials.
    Anonymous,
    /// Their settings as they are, and every private address.
    Full,
}

/// Lets the functions of an app reach the tunnels of the sandboxes that they create.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum TunnelGroup {
    #[default]
    None,
    /// This container reaches the group's tunnels.
    Client(String),
    /// This container's tunnels are open to the group.
    Server(String),
}

/// What one of the daemon's listeners is to the containers that dial it.
#[derive(Clone)]
pub(crate) enum Publication {
    /// Open to the clients of this group, and else to none.
    Tunnel { open_to: Option<String> },
    /// Open to every container. `name` stands for the host name that it would have on Modal.
    Endpoint { name: String },
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Policy {
    pub flags: Flags,
    pub egress: Egress,
    /// The host's mirrors and proxies, as a sandbox dials them.
    pub mirrors: Vec<SocketAddrV4>,
    pub tunnel_group: TunnelGroup,
    /// Whether the container has neighbours, whose names it may always look up.
    pub is_on_bridge: bool,
    /// Whether the daemon had any mock when the container started.
    pub has_mocks: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Verdict {
    Allow {
        dial: SocketAddrV4,
        rule: Rule,
    },
    /// The daemon reads its HTTP. With no `dial`, only a mock or the recording can answer.
    Intercept {
        dial: Option<SocketAddrV4>,
        rule: Rule,
    },
    /// It goes to port 443 of the sidecar of this name.
    Sidecar(String),
    Deny(Rule),
    /// Only a domain can allow it: read the name from the TLS handshake, resolve it and ask again.
    NeedsName,
    /// A tunnel or a web endpoint may be there: see [`Policy::decide_published`].
    NeedsPublication,
    /// The sandbox's own resolver, which the daemon answers for.
    Resolver,
}

impl Verdict {
    /// Whether it allows the connection, and why. `None` if that is not settled.
    pub fn outcome(&self) -> Option<(bool, Rule)> {
        match self {
            Self::Allow { rule, .. } | Self::Intercept { rule, .. } => Some((true, rule.clone())),
            Self::Sidecar(_) => Some((true, Rule::Fixed("proxy_traffic_via_sidecar"))),
            Self::Deny(rule) => Some((false, rule.clone())),
            Self::NeedsName | Self::NeedsPublication | Self::Resolver => None,
        }
    }
}

/// Who answers for a name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Lookup {
    Host,
    /// The daemon, with one of [`PLACEHOLDERS`].
    Placeholder,
}

/// Why, in the words of the record.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Rule {
    Fixed(&'static str),
    AllowHost(u16),
    AllowNet(Ipv4Net),
    ListedRange(Ipv4Net),
    ListedDomain(Domain),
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
        if self.is_on_bridge && target == (RESOLVER, DNS_PORT).into() {
            return Verdict::Resolver;
        }
        if self.egress == Egress::Blocked {
            return Verdict::Deny(Rule::BLOCKED);
        }
        let IpAddr::V4(address) = target.ip().to_canonical() else {
            return Verdict::Deny(Rule::Fixed("no IPv6 route"));
        };
        let target = SocketAddrV4::new(address, target.port());
        if target == SocketAddrV4::new(RESOLVER, DNS_PORT) {
            return if self.is_isolated() {
                Verdict::Deny(Rule::OFFLINE)
            } else {
                Verdict::Resolver
            };
        }
        let reaches_tunnels = matches!(self.tunnel_group, TunnelGroup::Client(_));
        let is_published =
            ENDPOINTS.contains(&address) || (reaches_tunnels && TUNNELS.contains(&address));
        // A name that resolves to loopback is no way to a listener of the daemon's.
        if is_published && name.is_none() {
            return Verdict::NeedsPublication;
        }
        if let Egress::ViaSidecar { name, .. } = &self.egress
            && target.port() == TLS_PORT
            && !LOOPBACK.contains(&address)
        {
            return Verdict::Sidecar(name.clone());
        }
        let (dial, rule) = match self.opened_by_daemon(target, own) {
            Ok(opened) => opened,
            Err(rule) => return Verdict::Deny(rule),
        };
        // A service that the operator opened is on this machine, in a replay too.
        let is_local = matches!(rule, Rule::AllowHost(_)) && !self.mirrors.contains(&target);
        let allow = |rule| match self.flags.mode {
            _ if PLACEHOLDERS.contains(&address) => Verdict::Intercept { dial: None, rule },
            Mode::Replay if !is_local => Verdict::Intercept { dial: None, rule },
            Mode::Record if !is_local => Verdict::Intercept {
                dial: Some(dial),
                rule,
            },
            _ => Verdict::Allow { dial, rule },
        };
        let Some(list) = self.egress.allowlist() else {
            return allow(rule);
        };
        if let Some(range) = list.range_of(address).or_else(|| list.range_of(*dial.ip())) {
            return allow(Rule::ListedRange(range));
        }
        if target.port() != TLS_PORT || list.domains.is_empty() {
            return Verdict::Deny(Rule::UNLISTED);
        }
        match name.map(|name| list.domain_of(name)) {
            None => Verdict::NeedsName,
            Some(None) => Verdict::Deny(Rule::UNLISTED),
            Some(Some(domain)) => allow(Rule::ListedDomain(domain.clone())),
        }
    }

    /// Whether an allowed connection to `target` may belong to an `https` route, by its name.
    pub fn may_decrypt(&self, target: SocketAddrV4) -> bool {
        let has_route = matches!(&self.egress, Egress::Decrypting(routes) if routes.has_https());
        has_route && target.port() == TLS_PORT && !LOOPBACK.contains(target.ip())
    }

    /// The headers to set, if a connection with this name in its handshake is to be decrypted.
    pub fn https_route(&self, target: SocketAddrV4, name: &str) -> Option<&HeaderReplacements> {
        match &self.egress {
            Egress::Decrypting(routes) if self.may_decrypt(target) => {
                routes.https_route(*target.ip(), name)
            }
            _ => None,
        }
    }

    /// Decides a connection to `target`, where the daemon has `publication`.
    pub fn decide_published(
        &self,
        target: SocketAddrV4,
        publication: Option<&Publication>,
    ) -> Verdict {
        let (name, rule) = match (publication, &self.tunnel_group) {
            (Some(Publication::Endpoint { name }), _) => (Some(name), "a web endpoint"),
            (Some(Publication::Tunnel { open_to }), TunnelGroup::Client(group))
                if open_to.as_ref() == Some(group) =>
            {
                (None, "a tunnel of a sandbox that its app created")
            }
            _ => return Verdict::Deny(Rule::Fixed("loopback address")),
        };
        let is_listed = |list: &Allowlist| {
            list.range_of(*target.ip()).is_some()
                || name.is_some_and(|name| list.domain_of(name).is_some())
        };
        if self.egress == Egress::Blocked {
            Verdict::Deny(Rule::BLOCKED)
        } else if self.egress.allowlist().is_none_or(is_listed) {
            let (dial, rule) = (target, Rule::Fixed(rule));
            Verdict::Allow { dial, rule }
        } else {
            Verdict::Deny(Rule::UNLISTED)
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
        if PLACEHOLDERS.contains(&address) && !self.is_isolated() {
            let flag = if self.flags.mode == Mode::Replay {
                "--replay"
            } else {
                "--mock"
            };
            return Ok((target, Rule::Fixed(flag)));
        }
        let class = ranges::classify(address);
        if let Some(Class::Closed(what)) = class {
            return Err(Rule::Fixed(what));
        }
        if own.iter().any(|range| range.contains(&address)) {
            return Ok((target, self.opened_on_host(target)?));
        }
        if self.flags.refuses_outside() {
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
            self.mirror_rule(target)
                .ok_or(Rule::Fixed("private address, not opened by --allow-net"))?
        };
        Ok((target, rule))
    }

    fn opened_on_host(&self, target: SocketAddrV4) -> Result<Rule, Rule> {
        if target.port() == self.flags.daemon_port {
            Err(Rule::Fixed("the daemon's own port"))
        } else if *target.ip() == HOST_ALIAS && self.flags.allow_host.contains(&target.port()) {
            Ok(Rule::AllowHost(target.port()))
        } else if self.flags.refuses_outside() {
            // A proxy on the host would lead off the machine.
            Err(Rule::OFFLINE)
        } else {
            self.mirror_rule(target)
                .filter(|_| self.mirrors.contains(&target))
                .ok_or(Rule::Fixed("the host itself, not opened by --allow-host"))
        }
    }

    fn mirror_rule(&self, target: SocketAddrV4) -> Option<Rule> {
        let rule = match self.flags.mirror_access(&self.egress) {
            MirrorAccess::Full if self.egress == Egress::Build => "build step",
            MirrorAccess::Full => "--share-mirrors",
            MirrorAccess::Anonymous if self.mirrors.contains(&target) => "a package mirror",
            MirrorAccess::Anonymous | MirrorAccess::None => return None,
        };
        Some(Rule::Fixed(rule))
    }

    /// Whether the sandbox may look `name` up, and who answers. A query leaves the machine too.
    pub fn lookup(&self, name: &str, is_mocked: bool) -> Result<Lookup, Rule> {
        let is_answered_here = is_mocked || self.flags.mode == Mode::Replay;
        let is_unlisted = |list: &Allowlist| list.is_from_routes && list.domain_of(name).is_none();
        if self.egress == Egress::Blocked {
            Err(Rule::BLOCKED)
        } else if name == HOST_ALIAS_NAME {
            Ok(Lookup::Host)
        } else if self.flags.offline && !is_answered_here {
            Err(Rule::OFFLINE)
        } else if self.egress.allowlist().is_some_and(is_unlisted) {
            Err(Rule::UNLISTED)
        } else if is_answered_here {
            Ok(Lookup::Placeholder)
        } else {
            Ok(Lookup::Host)
        }
    }

    /// Whether the name in a TLS handshake is worth resolving.
    pub fn may_dial_by_name(&self, name: &str) -> Result<(), Rule> {
        match self.egress.allowlist() {
            Some(list) if list.domain_of(name).is_none() => Err(Rule::UNLISTED),
            _ => Ok(()),
        }
    }

    /// Offline, with nothing to answer in the network's place.
    fn is_isolated(&self) -> bool {
        self.flags.refuses_outside() && !self.has_mocks
    }

    /// Whether no packet is to reach the proxy.
    pub fn is_sealed(&self) -> bool {
        self.egress == Egress::Blocked && !self.is_on_bridge
    }

    /// Whether the container can do without the proxy, on a host that has no nftables.
    pub fn keeps_everything_in(&self) -> bool {
        self.egress == Egress::Blocked || (self.is_isolated() && self.flags.allow_host.is_empty())
    }
}
