//! Sets up a container's network namespace from outside, over netlink sockets opened inside it.

mod expression;
mod firewall;
pub(crate) mod interface;
mod netlink;
mod refusals;
mod rules;

use std::io;
use std::os::fd::OwnedFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub(crate) use firewall::Firewall;
pub(crate) use netlink::Netlink;
pub(crate) use refusals::Refusal;
pub(crate) use rules::{Origin, PROXY_PORT};

/// Makes `socket` non-blocking, and lets a task wait until it is readable.
pub(crate) fn watch_readable(socket: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    rustix::io::ioctl_fionbio(&socket, true)?;
    #[allow(
        deprecated,
        reason = "unsound only for a value that does not own its descriptor"
    )]
    AsyncFd::with_interest(socket, Interest::READABLE)
}
