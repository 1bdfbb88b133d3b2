//! Turns the bare sockets of a new network namespace into a working network.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Once};

use rustix::io::ioctl_fionbio;
use rustix::net::{bind, listen};
use sandlot_sys::NetworkSockets;
use tokio::io::unix::AsyncFd;
use tokio::net::UdpSocket;

use crate::bridge::Port;
use crate::error::unblock;
use crate::host::Host;
use crate::kernel::{Firewall, Netlink, Origin, PROXY_PORT, interface, watch_readable};
use crate::policy::Policy;
use crate::policy::ranges::HOST_ALIAS;
use crate::{Error, MAX_CONNECTIONS, Result, relay};

/// What a namespace's `eth0` is to lead to.
pub(crate) enum Wiring {
    Lone,
    /// With a route socket of the workload's own namespace.
    Nested(Netlink),
    Sidecar(Arc<Port>),
}

/// The sockets through which the daemon steers, records and carries a container's traffic.
pub(crate) struct Sockets {
    pub(super) firewall: Firewall,
    pub(super) listener: AsyncFd<OwnedFd>,
    pub(super) resolver: Arc<UdpSocket>,
}

impl Sockets {
    /// `None` for a container that needs no way out, on a host without nftables.
    pub async fn set_up(
        sockets: NetworkSockets,
        wiring: Wiring,
        policy: Arc<Policy>,
        host: Host,
    ) -> Result<Option<Self>> {
        let (origin, proxy_address) = match wiring {
            Wiring::Nested(_) => (Origin::Veth, HOST_ALIAS),
            Wiring::Lone | Wiring::Sidecar(_) => (Origin::Local, Ipv4Addr::LOCALHOST),
        };
        let may_lack_rules = matches!(wiring, Wiring::Lone) && policy.keeps_everything_in();
        let route = Netlink::from(sockets.route);
        let netfilter = Netlink::from(sockets.netfilter);
        // Interfaces and rules take different locks in the kernel, so they are made side by side.
        let (route, rules) = tokio::join!(
            unblock(move || wiring.connect(&route).map(|()| route)),
            unblock(move || load_rules(netfilter, origin, &policy, &host)),
        );
        let route = route?;
        let firewall = match rules {
            Ok(loaded) => loaded,
            Err(Error::Firewall(cause)) if may_lack_rules => {
                static WARNING: Once = Once::new();
                WARNING.call_once(|| {
                    tracing::warn!("blocked connections go unrecorded without nftables: {cause}")
                });
                let step = Error::io("remove the sandbox's default route");
                unblock(move || interface::remove_default_route(&route).map_err(step)).await?;
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        let (listener, resolver) = bind_proxy(sockets.tcp, sockets.udp, proxy_address)
            .map_err(Error::io("listen for the sandbox's connections"))?;
        Ok(Some(Self {
            firewall,
            listener,
            resolver: Arc::new(resolver),
        }))
    }
}

impl Wiring {
    fn connect(self, route: &Netlink) -> Result<()> {
        match self {
            Self::Lone => interface::set_up_lone(route)
                .map_err(Error::io("give the sandbox its address and route")),
            Self::Nested(inner) => interface::set_up_nested(route, &inner).map_err(Error::Veth),
            Self::Sidecar(port) => port.connect(route),
        }
    }
}

fn load_rules(socket: Netlink, origin: Origin, policy: &Policy, host: &Host) -> Result<Firewall> {
    let view = if policy.keeps_everything_in() {
        host.last_view()
    } else {
        host.view_blocking()?
    };
    Firewall::load(socket, origin, policy, &view.addresses).map_err(Error::Firewall)
}

fn bind_proxy(
    tcp: OwnedFd,
    udp: OwnedFd,
    address: Ipv4Addr,
) -> io::Result<(AsyncFd<OwnedFd>, UdpSocket)> {
    for socket in [&tcp, &udp] {
        bind(socket, &SocketAddrV4::new(address, PROXY_PORT))?;
    }
    relay::prepare(&tcp)?;
    listen(&tcp, MAX_CONNECTIONS as i32)?;
    ioctl_fionbio(&udp, true)?;
    Ok((watch_readable(tcp)?, UdpSocket::from_std(udp.into())?))
}
