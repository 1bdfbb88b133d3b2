//! A container's netfilter socket, which changes its rules and receives their log.

use std::io;
use std::os::fd::OwnedFd;

use ipnet::Ipv4Net;
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv, sockopt};
use tokio::io::unix::AsyncFd;

use super::netlink::{Netlink, error_in};
use super::refusals::{self, Refusal};
use super::rules::{self, Origin};
use super::watch_readable;
use crate::policy::Policy;

/// The kernel grants what its own limit allows.
const QUEUE_BYTES: usize = 1 << 20;

/// Dropping it soon after a change waits for an RCU grace period.
pub(crate) struct Firewall {
    socket: AsyncFd<OwnedFd>,
    origin: Origin,
    /// The kernel's answer to the last change, which arrives among the refusals.
    error: Mutex<Option<io::Error>>,
}

impl Firewall {
    /// Blocks. `own` holds the host's addresses.
    pub fn load(
        socket: Netlink,
        origin: Origin,
        policy: &Policy,
        own: &[Ipv4Net],
    ) -> io::Result<Self> {
        socket.execute(&rules::transaction(origin, policy, own))?;
        socket.execute(&refusals::subscription())?;
        sockopt::set_socket_recv_buffer_size(&socket, QUEUE_BYTES)?;
        Self::from_parts(socket.into(), origin)
    }

    pub fn from_parts(socket: OwnedFd, origin: Origin) -> io::Result<Self> {
        Ok(Self {
            socket: watch_readable(socket)?,
            origin,
            error: Mutex::default(),
        })
    }

    pub fn into_parts(self) -> (OwnedFd, Origin) {
        (self.socket.into_inner(), self.origin)
    }

    /// Blocks. `read_all` must call [`Self::read`] until the queue is empty.
    pub fn replace(&self, policy: &Policy, own: &[Ipv4Net], read_all: impl Fn()) -> io::Result<()> {
        read_all();
        rules::transaction(self.origin, policy, own).send(&self.socket)?;
        read_all();
        self.error.lock().take().map_or(Ok(()), Err)
    }

    /// Waits for new refusals. The caller must then read all that are queued.
    pub async fn arrival(&self) -> io::Result<()> {
        self.socket.readable().await?.clear_ready();
        Ok(())
    }

    /// Takes one datagram off the queue, and reports the refusals in it. False when there is none.
    pub fn read(&self, mut report: impl FnMut(Refusal<'_>)) -> bool {
        let mut error = self.error.lock();
        let mut datagram = [0; 2048];
        match recv(&self.socket, &mut datagram, RecvFlags::DONTWAIT) {
            Ok((length, _)) => match error_in(&datagram[..length]) {
                Some(cause) => *error = error.take().or(Some(cause)),
                None => refusals::parse(&datagram[..length], report),
            },
            Err(Errno::NOBUFS) => report(Refusal::Lost),
            Err(_) => return false,
        }
        true
    }
}
