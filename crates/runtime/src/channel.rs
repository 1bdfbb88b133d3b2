//! The daemon's end of a channel to an agent.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::RecvFlags;
use sandlot_agent::channel::{self, Packet, Received};
use sandlot_agent::protocol::Reply;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::error::{Error, Result, Step};

/// Makes a descriptor non-blocking, and registers it with the async runtime.
pub fn watch<T>(descriptor: T, interest: Interest) -> io::Result<AsyncFd<T>>
where
    T: AsFd + AsRawFd + Into<OwnedFd>,
{
    rustix::io::ioctl_fionbio(&descriptor, true)?;
    #[allow(
        deprecated,
        reason = "unsound only for a value that does not own its descriptor"
    )]
    AsyncFd::with_interest(descriptor, interest)
}

pub struct Channel(AsyncFd<OwnedFd>);

impl Channel {
    /// Our end, and the agent's.
    pub fn pair() -> Result<(Self, OwnedFd)> {
        let (ours, theirs) = channel::pair().step("opening a channel to an agent")?;
        let ours = watch(ours, Interest::READABLE | Interest::WRITABLE);
        Ok((Self(ours.step("opening a channel to an agent")?), theirs))
    }

    pub async fn send(
        &self,
        message: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<()> {
        let packet = Packet::new(message).step("encoding a message to an agent")?;
        // A new socket has room, and the reactor would take a turn to say so.
        let sent = match packet.send(&self.0, descriptors) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let send = |socket: &OwnedFd| packet.send(socket, descriptors);
                self.0.async_io(Interest::WRITABLE, send).await
            }
            sent => sent,
        };
        match sent {
            Err(error) if channel::has_hung_up(&error) => Err(Error::Gone),
            sent => sent.step("writing to an agent"),
        }
    }

    /// The next message, or `None` once the agent has gone.
    pub async fn receive<T: DeserializeOwned>(&self) -> Result<Received<T>> {
        let receive = |socket: &OwnedFd| channel::receive(socket);
        match self.0.async_io(Interest::READABLE, receive).await {
            Err(error) if channel::has_hung_up(&error) => Ok(None),
            received => received.step("reading from an agent"),
        }
    }

    pub async fn reply<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        let (reply, descriptors) = self.receive::<Reply<T>>().await?.ok_or(Error::Gone)?;
        Ok((reply?, descriptors))
    }

    /// Whether the agent is still there, and has sent nothing.
    pub fn is_silent(&self) -> bool {
        let peeked = rustix::net::recv(&self.0, &mut [0; 1], RecvFlags::PEEK);
        peeked == Err(rustix::io::Errno::AGAIN)
    }

    /// The agent reads the end of its input, and leaves.
    pub fn hang_up(&self) {
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Write);
    }
}
