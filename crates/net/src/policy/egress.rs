//! What a sandbox asks for.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use ipnet::{IpNet, Ipv4Net};

use super::Routes;
use crate::{Error, Result};

/// Each range can become an nftables rule, and all rules must fit in one netlink message.
const MAX_ENTRIES: usize = 1000;
const MAX_DOMAIN_LENGTH: usize = 253;
const MAX_LABEL_LENGTH: usize = 63;
const MAX_SIDECAR_NAME_LENGTH: usize = 64;

/// Where a sandbox may connect, within what the daemon's own flags allow.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Egress {
    #[default]
    Open,
    /// No connections and no DNS, for the sandbox's whole life.
    Blocked,
    /// Open, with private ranges and the host's mirror settings.
    Build,
    /// A build that a container asked for. Of private addresses it reaches only the host's mirrors,
    /// and it gets their settings without credentials.
    RestrictedBuild,
    Only(Allowlist),
    /// A policy with `allow_tls_decryption`. The container trusts the daemon's certificates.
    Decrypting(Arc<Routes>),
    /// TCP to port 443 goes to the sidecar of this name, whatever the allowlist says.
    ViaSidecar {
        name: String,
        allowlist: Option<Allowlist>,
    },
}

impl Egress {
    /// The same rules with `proxy_traffic_via_sidecar`.
    pub fn via_sidecar(self, name: &str) -> Result<Self> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        if !(1..=MAX_SIDECAR_NAME_LENGTH).contains(&name.len())
            || !name.bytes().all(is_plain)
            || name == "main"
        {
            return Err(Error::InvalidSidecarName);
        }
        let allowlist = match self {
            Self::Open => None,
            Self::Only(list) if list.domains.is_empty() && !list.is_from_routes => Some(list),
            _ => return Err(Error::SidecarConflict),
        };
        let name = name.to_owned();
        Ok(Self::ViaSidecar { name, allowlist })
    }

    pub(super) fn allowlist(&self) -> Option<&Allowlist> {
        match self {
            Self::Only(list) => Some(list),
            Self::Decrypting(routes) => routes.allowlist.as_ref(),
            Self::ViaSidecar { allowlist, .. } => allowlist.as_ref(),
            Self::Open | Self::Blocked | Self::Build | Self::RestrictedBuild => None,
        }
    }
}

/// Address ranges on any port, and domains for TLS on port 443. Empty, it allows nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct Allowlist {
    /// In order, and none inside another.
    pub(super) ranges: Vec<Ipv4Net>,
    pub(super) domains: Vec<Domain>,
    /// Made of `OutboundRoute`s: only listed domains resolve, and `*.example.com` leaves out
    /// `example.com`.
    pub(super) is_from_routes: bool,
}

impl Allowlist {
    pub fn parse(cidrs: &[impl AsRef<str>], domains: &[impl AsRef<str>]) -> Result<Self> {
        let count = cidrs.len() + domains.len();
        if count > MAX_ENTRIES {
            return Err(Error::TooMany {
                what: "CIDRs and domains",
                count,
                limit: MAX_ENTRIES,
            });
        }
        let ranges = cidrs.iter().map(|cidr| parse_range(cidr.as_ref()));
        let mut ranges = ranges.collect::<Result<Vec<_>>>()?;
        ranges.sort_unstable();
        ranges.dedup_by(|later, earlier| earlier.contains(&*later));
        Ok(Self {
            ranges,
            domains: domains
                .iter()
                .map(|name| Domain::parse(name.as_ref()))
                .collect::<Result<_>>()?,
            is_from_routes: false,
        })
    }

    /// Checks ranges of clients, which may be IPv6 as well.
    pub fn check_inbound(cidrs: &[String]) -> Result<()> {
        cidrs.iter().try_for_each(|cidr| match parse_range(cidr) {
            Ok(_) | Err(Error::Ipv6Cidr(_)) => Ok(()),
            Err(error) => Err(error),
        })
    }

    /// The same entries, read as `OutboundRoute`s that end in a block.
    pub fn into_routes(self) -> Self {
        Self {
            is_from_routes: true,
            ..self
        }
    }

    pub(super) fn range_of(&self, address: Ipv4Addr) -> Option<Ipv4Net> {
        let passed = (self.ranges).partition_point(|range| range.broadcast() < address);
        let next = self.ranges.get(passed).copied();
        next.filter(|range| range.contains(&address))
    }

    pub(super) fn domain_of(&self, name: &str) -> Option<&Domain> {
        let is_parent = |domain: &Domain| domain.0.strip_prefix("*.") == Some(name);
        (self.domains.iter())
            .find(|domain| domain.matches(name) || (!self.is_from_routes && is_parent(domain)))
    }
}

fn parse_range(text: &str) -> Result<Ipv4Net> {
    match text
        .parse()
        .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
    {
        Ok(IpNet::V4(range)) => Ok(range.trunc()),
        Ok(IpNet::V6(_)) => Err(Error::Ipv6Cidr(quote(text))),
        Err(_) => Err(Error::InvalidCidr(quote(text))),
    }
}

fn quote(entry: &str) -> String {
    entry.escape_debug().take(MAX_DOMAIN_LENGTH).collect()
}

/// `example.com`, `*.example.com` (any depth below it, but not itself) or `*`, in lower case.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Domain(String);

impl Domain {
    pub fn parse(text: &str) -> Result<Self> {
        let is_label = |label: &str| {
            (1..=MAX_LABEL_LENGTH).contains(&label.len())
                && label.trim_matches('-') == label
                && label
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        };
        let name = text.strip_prefix("*.").unwrap_or(text);
        let is_name =
            name.len() <= MAX_DOMAIN_LENGTH && name.contains('.') && name.split('.').all(is_label);
        if text == "*" || is_name {
            Ok(Self(text.to_ascii_lowercase()))
        } else {
            Err(Error::InvalidDomain(quote(text)))
        }
    }

    /// Without a wildcard's `*`.
    pub fn suffix(&self) -> &str {
        self.0.trim_start_matches('*')
    }

    /// `name` is in lower case, with no final dot.
    pub fn matches(&self, name: &str) -> bool {
        match self.0.strip_prefix('*') {
            Some(suffix) => name.len() > suffix.len() && name.ends_with(suffix),
            None => name == self.0,
        }
    }
}

impl fmt::Display for Domain {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
