//! The host's addresses and name service, which change while a daemon runs.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipnet::Ipv4Net;
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::{InterfaceFlags, if_nametoindex};
use parking_lot::Mutex;

use crate::error::unblock;
use crate::policy::DNS_PORT;
use crate::{Error, Result};

const MAX_AGE: Duration = Duration::from_secs(1);
/// As many as the C library would ask.
const MAX_NAMESERVERS: usize = 3;

#[derive(Default)]
pub(crate) struct HostView {
    pub addresses: Vec<Ipv4Net>,
    pub nameservers: Vec<SocketAddr>,
    hosts_file: String,
    read_at: Option<Instant>,
}

impl HostView {
    fn read() -> Result<Self> {
        let interfaces =
            getifaddrs().map_err(|errno| Error::io("list the host's addresses")(errno.into()))?;
        let text = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        Ok(Self {
            addresses: interfaces
                .filter_map(|interface| own_range(&interface))
                .collect(),
            nameservers: nameservers(&text("/etc/resolv.conf")),
            hosts_file: text("/etc/hosts"),
            read_at: Some(Instant::now()),
        })
    }

    fn is_fresh(&self) -> bool {
        self.read_at.is_some_and(|time| time.elapsed() < MAX_AGE)
    }

    /// The addresses that the host's /etc/hosts gives `name`.
    pub fn listed(&self, name: &str) -> Vec<Ipv4Addr> {
        lines(&self.hosts_file)
            .filter_map(|mut words| {
                let address = words.next()?.parse().ok()?;
                words
                    .any(|word| word.eq_ignore_ascii_case(name))
                    .then_some(address)
            })
            .collect()
    }
}

/// An address on the loopback interface makes its whole range local.
fn own_range(interface: &InterfaceAddress) -> Option<Ipv4Net> {
    let address = interface.address?.as_sockaddr_in()?.ip();
    let whole_range =
        || Ipv4Net::with_netmask(address, interface.netmask?.as_sockaddr_in()?.ip()).ok();
    let is_loopback = interface.flags.contains(InterfaceFlags::IFF_LOOPBACK);
    Some(
        is_loopback
            .then(whole_range)
            .flatten()
            .unwrap_or(address.into()),
    )
}

fn nameservers(resolv_conf: &str) -> Vec<SocketAddr> {
    let listed: Vec<_> = lines(resolv_conf)
        .filter_map(|mut words| {
            (words.next()? == "nameserver").then(|| nameserver(words.next()?))?
        })
        .take(MAX_NAMESERVERS)
        .collect();
    if listed.is_empty() {
        vec![(Ipv4Addr::LOCALHOST, DNS_PORT).into()]
    } else {
        listed
    }
}

/// An address, or a link-local one with its interface's name or number: `fe80::1%eth0`.
fn nameserver(text: &str) -> Option<SocketAddr> {
    let Some((address, zone)) = text.split_once('%') else {
        return Some((text.parse::<IpAddr>().ok()?, DNS_PORT).into());
    };
    let index = if_nametoindex(zone).ok().or_else(|| zone.parse().ok())?;
    Some(SocketAddrV6::new(address.parse().ok()?, DNS_PORT, 0, index).into())
}

fn lines(text: &str) -> impl Iterator<Item = std::str::SplitWhitespace<'_>> {
    let lines = text.trim_start_matches('\u{feff}').lines();
    lines
        .filter_map(|line| line.split('#').next())
        .map(str::split_whitespace)
}

/// The newest [`HostView`], shared by all sandboxes.
#[derive(Clone, Default)]
pub(crate) struct Host(Arc<Mutex<Arc<HostView>>>);

impl Host {
    /// However old it is.
    pub fn last_view(&self) -> Arc<HostView> {
        self.0.lock().clone()
    }

    pub fn view_blocking(&self) -> Result<Arc<HostView>> {
        if !self.last_view().is_fresh() {
            let view = HostView::read()?;
            *self.0.lock() = Arc::new(view);
        }
        Ok(self.last_view())
    }

    pub async fn view(&self) -> Result<Arc<HostView>> {
        let view = self.last_view();
        if view.is_fresh() {
            return Ok(view);
        }
        let host = self.clone();
        unblock(move || host.view_blocking()).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resolv_conf_is_read_past_comments_and_carriage_returns() {
        let text = "\u{feff}nameserver 192.0.2.1 # office\r\n;nameserver 192.0.2.2\n\nsearch a\n nameserver\t::1\r\n";
        assert_eq!(
            nameservers(text),
            ["192.0.2.1:53", "[::1]:53"].map(|text| text.parse().unwrap())
        );
        assert_eq!(nameservers(""), ["127.0.0.1:53".parse().unwrap()]);
    }

    #[test]
    fn a_link_local_nameserver_keeps_its_interface() {
        let text = "nameserver fe80::1%lo\nnameserver fe80::2%no-such\nnameserver fe80::3%7";
        assert_eq!(
            nameservers(text),
            ["[fe80::1%1]:53", "[fe80::3%7]:53"].map(|text| text.parse().unwrap())
        );
    }

    #[test]
    fn hosts_file_matches_any_alias_in_any_case() {
        let hosts_file =
            "192.0.2.1 a Mirror.Example\r\n#192.0.2.2 mirror.example\n::1 mirror.example\n".into();
        let view = HostView {
            hosts_file,
            ..HostView::default()
        };
        assert_eq!(view.listed("mirror.example"), [Ipv4Addr::new(192, 0, 2, 1)]);
        assert!(view.listed("mirror").is_empty());
    }
}
