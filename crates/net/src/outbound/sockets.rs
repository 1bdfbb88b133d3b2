//! Turns the bare sockets of a new network namespace into a working network.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Once};

use rustix::io::ioctl_fionbio;
use rustix::net::{bind, listen};
use sandlot_runtime::{SocketKind, watch};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UdpSocket;

use crate::host::Host;
use crate::kernel::{Firewall, Netlink, PROXY_PORT, RefusalLog, add_default_route, raise_loopback};
use crate::policy::Policy;
use crate::{Error, MAX_CONNECTIONS, Result, relay};

pub(crate) const SOCKET_KINDS: [SocketKind; 5] = [
    SocketKind::NetlinkRoute,
    SocketKind::NetlinkNetfilter,
    SocketKind::NetlinkNetfilter,
    SocketKind::Tcp,
    SocketKind::Udp,
];

#[derive(Default)]
pub(crate) struct Sockets {
    pub(super) firewall: Option<Firewall>,
    pub(super) refusals: Option<RefusalLog>,
    pub(super) proxy: Option<Proxy>,
}

pub(super) struct Proxy {
    pub listener: AsyncFd<OwnedFd>,
    pub resolver: Arc<UdpSocket>,
}

impl Sockets {
    /// Blocks. `sockets` are those of [`SOCKET_KINDS`].
    pub fn set_up(sockets: Vec<OwnedFd>, policy: &Policy, host: &Host) -> Result<Self> {
        let [routes, rules, log, tcp, udp] = sockets.try_into().map_err(|_| {
            Error::io("set up the sandbox's network")(io::Error::other("its sockets are missing"))
        })?;
        let routes = Netlink::from(routes);
        raise_loopback(&routes).map_err(Error::io("bring the sandbox's loopback up"))?;

        let view = if policy.is_sealed() {
            host.last_view()
        } else {
            host.view_blocking()?
        };
        let firewall = Firewall(rules.into());
        let installed = RefusalLog::subscribe(log.into())
            .and_then(|refusals| firewall.install(policy, &view.addresses).map(|()| refusals));
        let refusals = match installed {
            Ok(refusals) => refusals,
            // With no route at all the sandbox is just as sealed.
            Err(cause) if policy.is_sealed() => {
                static WARNING: Once = Once::new();
                WARNING.call_once(|| {
                    tracing::warn!("blocked connections go unrecorded without nftables: {cause}")
                });
                return Ok(Self::default());
            }
            Err(cause) => return Err(Error::Firewall(cause)),
        };
        add_default_route(&routes).map_err(Error::io("add the sandbox's default route"))?;

        let proxy = (!policy.is_sealed())
            .then(|| Proxy::bind(tcp, udp))
            .transpose();
        Ok(Self {
            firewall: Some(firewall),
            refusals: Some(refusals),
            proxy: proxy.map_err(Error::io("listen for the sandbox's connections"))?,
        })
    }
}

impl Proxy {
    fn bind(tcp: OwnedFd, udp: OwnedFd) -> io::Result<Self> {
        for socket in [&tcp, &udp] {
            ioctl_fionbio(socket, true)?;
            bind(socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, PROXY_PORT))?;
        }
        relay::prepare(&tcp)?;
        listen(&tcp, MAX_CONNECTIONS as i32)?;
        Ok(Self {
            listener: watch(tcp, Interest::READABLE)?,
            resolver: Arc::new(UdpSocket::from_std(udp.into())?),
        })
    }
}
