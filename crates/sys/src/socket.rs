//! Sockets of a container's network namespace, through which the daemon acts inside it.

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::pin::Pin;

use crate::checked;

/// From linux/sockios.h.
const SIOCGSKNS: libc::Ioctl = 0x894c;

/// New, unbound sockets of the namespace that is to have the firewall and the proxy.
pub struct NetworkSockets {
    /// `NETLINK_ROUTE`, for interfaces and routes.
    pub route: OwnedFd,
    /// `NETLINK_NETFILTER`, for the nftables rules and their log of refused packets.
    pub netfilter: OwnedFd,
    /// IPv4, for the proxy.
    pub tcp: OwnedFd,
    /// IPv4, for the resolver.
    pub udp: OwnedFd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketKind {
    /// `NETLINK_ROUTE`
    Route,
    /// IPv4
    Tcp,
}

/// Opens more sockets, in the namespace in which a container's processes run.
pub trait SocketSource: Send + Sync {
    fn open_socket(&self, kind: SocketKind) -> Boxed<'_, io::Result<OwnedFd>>;

    /// Has the container's init keep `sockets`, which spares the daemon their descriptors. They
    /// go to `back` as soon as one is readable, unless the container ends first.
    fn hold_sockets(&self, sockets: Vec<OwnedFd>, back: SocketsBack) -> Boxed<'_, ()>;

    /// Returns when init holds no sockets.
    fn release_sockets(&self) -> Boxed<'_, ()>;
}

pub type Boxed<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;
pub type SocketsBack = Box<dyn FnOnce(Vec<OwnedFd>) + Send>;

/// The namespace in which `socket` was opened. The caller needs `CAP_NET_ADMIN` over that namespace.
pub fn network_namespace_of(socket: impl AsFd) -> io::Result<OwnedFd> {
    // SAFETY: this request takes no argument, and the caller's borrow keeps the socket open.
    let namespace = checked(unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), SIOCGSKNS) })?;
    // SAFETY: the kernel has just opened this descriptor, and nothing else knows of it.
    Ok(unsafe { OwnedFd::from_raw_fd(namespace as RawFd) })
}
