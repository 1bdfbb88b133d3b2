//! The policy as a list of address and port ranges, for the kernel.
//!
//! The list is found by asking [`Policy::decide`], so the kernel's rules cannot disagree with it.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;

use ipnet::Ipv4Net;

use super::ranges::{ENDPOINTS, HOST_ALIAS, PLACEHOLDERS, RESERVED, RESOLVER, TUNNELS};
use super::{DNS_PORT, Policy, TLS_PORT, Verdict};

/// TCP destinations that must reach the proxy. To all others `connect()` fails.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Opening {
    pub addresses: RangeInclusive<u32>,
    /// `None` is every port.
    pub ports: Option<RangeInclusive<u16>>,
}

pub(crate) fn openings(policy: &Policy, own: &[Ipv4Net]) -> Vec<Opening> {
    if policy.is_sealed() {
        return Vec::new();
    }
    let addresses = address_spans(policy, own);
    let ports = port_spans(policy);
    // The verdict is the same all over a span, so its first address and port speak for it.
    let passes = |address: u32, port: u16| {
        let target = SocketAddr::from((Ipv4Addr::from(address), port));
        !matches!(policy.decide(target, None, own), Verdict::Deny(_))
    };
    let table: Vec<Vec<bool>> = addresses
        .iter()
        .map(|span| {
            ports
                .iter()
                .map(|ports| passes(*span.start(), *ports.start()))
                .collect()
        })
        .collect();
    let all_ports = |row: &Vec<bool>| !row.contains(&false);

    let rows: Vec<_> = addresses.iter().zip(&table).collect();
    let mut openings = Vec::new();
    for run in rows.split(|(_, row)| !all_ports(row)) {
        openings.extend(Opening::over(run, None));
    }
    for (column, span) in ports.iter().enumerate() {
        for run in rows.split(|(_, row)| !row[column]) {
            if !run.iter().all(|(_, row)| all_ports(row)) {
                openings.extend(Opening::over(run, Some(span.clone())));
            }
        }
    }
    openings
}

fn address_spans(policy: &Policy, own: &[Ipv4Net]) -> Vec<RangeInclusive<u32>> {
    let listed = policy
        .egress
        .allowlist()
        .map_or(&[][..], |list| &list.ranges);
    let singles = [HOST_ALIAS, RESOLVER]
        .into_iter()
        .chain(policy.mirrors.iter().map(|mirror| *mirror.ip()));
    let ranges = RESERVED
        .iter()
        .map(|(range, _)| *range)
        .chain(
            [
                own,
                listed,
                &policy.flags.allow_net,
                &[TUNNELS, ENDPOINTS, PLACEHOLDERS],
            ]
            .concat(),
        )
        .chain(singles.map(Ipv4Net::from));
    cut(
        ranges.map(|range| (range.network().into(), range.broadcast().into())),
        u32::MAX,
    )
}

fn port_spans(policy: &Policy) -> Vec<RangeInclusive<u16>> {
    let ports = [DNS_PORT, TLS_PORT, policy.flags.daemon_port]
        .into_iter()
        .chain(policy.flags.allow_host.iter().copied())
        .chain(policy.mirrors.iter().map(|mirror| mirror.port()));
    cut(
        ports.map(|port| (port.into(), port.into())),
        u16::MAX.into(),
    )
    .into_iter()
    .map(|span| *span.start() as u16..=*span.end() as u16)
    .collect()
}

impl Opening {
    fn over<T>(
        run: &[(&RangeInclusive<u32>, T)],
        ports: Option<RangeInclusive<u16>>,
    ) -> Option<Self> {
        Some(Self {
            addresses: *run.first()?.0.start()..=*run.last()?.0.end(),
            ports,
        })
    }
}

/// Cuts `0..=max` at both edges of each `(first, last)` range.
fn cut(ranges: impl Iterator<Item = (u32, u32)>, max: u32) -> Vec<RangeInclusive<u32>> {
    let mut starts = vec![0];
    for (first, last) in ranges {
        starts.push(first);
        starts.extend((last < max).then(|| last + 1));
    }
    starts.sort_unstable();
    starts.dedup();
    let ends = starts.iter().skip(1).map(|next| next - 1).chain([max]);
    starts
        .iter()
        .zip(ends)
        .map(|(start, end)| *start..=end)
        .collect()
}
