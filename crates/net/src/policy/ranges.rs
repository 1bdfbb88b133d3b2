//! The addresses that are not public.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

/// The addresses that exist only inside a sandbox. They are link-local: no policy ever opens that
/// range, so they hide nothing that a sandbox could otherwise reach.
pub(crate) const SUBNET: Ipv4Net = range([169, 254, 77, 0], 24);
pub(crate) const MAIN: Ipv4Addr = Ipv4Addr::new(169, 254, 77, 1);
pub(crate) const HOST_ALIAS: Ipv4Addr = Ipv4Addr::new(169, 254, 77, 2);
pub(crate) const RESOLVER: Ipv4Addr = Ipv4Addr::new(169, 254, 77, 3);
pub(crate) const SIDECARS: Ipv4Net = range([169, 254, 77, 128], 25);

// On the host's loopback. 127.0.0.1 is in neither, so `--allow-host` never leads into a sandbox.
pub(crate) const TUNNELS: Ipv4Net = range([127, 77, 0, 0], 16);
pub(crate) const ENDPOINTS: Ipv4Net = range([127, 78, 0, 0], 24);

/// Given to the names that a mock or a recording answers for. They are reserved, so no real server
/// has one, and nothing ever dials them.
pub(crate) const PLACEHOLDERS: Ipv4Net = range([240, 77, 0, 0], 16);

pub(crate) const HOST_ALIAS_NAME: &str = "host.sandlot.internal";
pub(crate) const LOOPBACK: Ipv4Net = range([127, 0, 0, 0], 8);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Class {
    /// No flag opens it.
    Closed(&'static str),
    /// Open to builds, or by a flag.
    Private,
}

/// The first match decides.
pub(super) const RESERVED: [(Ipv4Net, Class); 12] = [
    (range([0, 0, 0, 0], 8), Class::Closed("unspecified address")),
    (LOOPBACK, Class::Closed("loopback address")),
    (
        range([169, 254, 0, 0], 16),
        Class::Closed("link-local address"),
    ),
    (range([224, 0, 0, 0], 4), Class::Closed("multicast address")),
    (
        range([255, 255, 255, 255], 32),
        Class::Closed("broadcast address"),
    ),
    // Alibaba's, Azure's and Oracle's services outside the link-local range.
    (range([100, 100, 100, 200], 32), METADATA),
    (range([168, 63, 129, 16], 32), METADATA),
    (range([192, 0, 0, 192], 32), METADATA),
    (range([10, 0, 0, 0], 8), Class::Private),
    (range([100, 64, 0, 0], 10), Class::Private),
    (range([172, 16, 0, 0], 12), Class::Private),
    (range([192, 168, 0, 0], 16), Class::Private),
];

const METADATA: Class = Class::Closed("cloud metadata address");

const fn range(octets: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::from_octets(octets), prefix)
}

/// `None` for a public address.
pub(super) fn classify(address: Ipv4Addr) -> Option<Class> {
    RESERVED
        .iter()
        .find(|(range, _)| range.contains(&address))
        .map(|(_, class)| *class)
}

/// Whether `range` holds any address that `--allow-net` can open.
pub(crate) fn can_be_opened(range: &Ipv4Net) -> bool {
    let overlaps = |other: &Ipv4Net| range.contains(other) || other.contains(range);
    let is_closed =
        |(other, class): &(Ipv4Net, Class)| *class != Class::Private && other.contains(range);
    !RESERVED.iter().any(is_closed)
        && RESERVED
            .iter()
            .any(|(other, class)| *class == Class::Private && overlaps(other))
}
