//! Sends netlink requests, and reads the kernel's errors.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use netlink_packet_core::{
    NLM_F_REQUEST, NLMSG_ERROR, NetlinkBuffer, NetlinkHeader, NetlinkMessage, NetlinkPayload,
    NetlinkSerializable,
};
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{RecvFlags, SendFlags, recv, sendto, sockopt};

/// A message's header, and the error number that follows it in an error.
const ERROR_PREFIX_LENGTH: usize = 20;

/// Messages that go to the kernel in one write.
#[derive(Default)]
pub(super) struct Batch(Vec<u8>);

impl Batch {
    pub fn push(&mut self, message: impl NetlinkSerializable, flags: u16) {
        let mut header = NetlinkHeader::default();
        header.flags = NLM_F_REQUEST | flags;
        let mut message = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(message));
        message.finalize();
        let start = self.0.len();
        self.0.resize(start + message.buffer_len(), 0);
        message.serialize(&mut self.0[start..]);
    }

    /// Blocks, since the kernel does the work inside the write.
    pub fn send(&self, socket: impl AsFd) -> io::Result<()> {
        sockopt::set_socket_send_buffer_size(&socket, self.0.len() + 4096)?;
        // With an explicit address the kernel checks our capabilities alone, and not also those of
        // the socket's opener: a running container's init has dropped its own.
        let kernel = SocketAddrNetlink::new(0, 0);
        sendto(&socket, &self.0, SendFlags::empty(), &kernel)?;
        Ok(())
    }
}

/// The error that a datagram reports. It may be cut off, as an error repeats the whole request.
pub(super) fn error_in(datagram: &[u8]) -> Option<io::Error> {
    let prefix: &[u8; ERROR_PREFIX_LENGTH] = datagram.first_chunk()?;
    let errno = i32::from_ne_bytes(*prefix.last_chunk()?).saturating_neg();
    let is_error = NetlinkBuffer::new(prefix).message_type() == NLMSG_ERROR;
    is_error.then(|| io::Error::from_raw_os_error(errno))
}

/// The messages in a datagram, each with its header.
pub(super) fn messages(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = NetlinkBuffer::new_checked(bytes).ok()?.length() as usize;
        let message = bytes.get(..length)?;
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

/// A netlink socket. It acts on the network namespace in which it was opened.
pub(crate) struct Netlink(OwnedFd);

impl From<OwnedFd> for Netlink {
    fn from(socket: OwnedFd) -> Self {
        Self(socket)
    }
}

impl Netlink {
    /// Blocks. Any error is queued by the time that the batch is sent, so no reply means success.
    pub(super) fn execute(&self, batch: &Batch) -> io::Result<()> {
        batch.send(self)?;
        let mut first_error = None;
        let mut reply = [0; ERROR_PREFIX_LENGTH];
        loop {
            match recv(self, &mut reply, RecvFlags::DONTWAIT) {
                Ok(_) => first_error = first_error.or(error_in(&reply)),
                Err(Errno::AGAIN) => return first_error.map_or(Ok(()), Err),
                // More errors than the socket holds. The first ones are still queued.
                Err(Errno::NOBUFS) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<Netlink> for OwnedFd {
    fn from(socket: Netlink) -> Self {
        socket.0
    }
}
