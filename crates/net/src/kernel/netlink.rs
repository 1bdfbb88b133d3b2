//! Netlink framing. No crate covers nftables without linking a C library, and the three route
//! messages need nothing more.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send, sockopt};

const HEADER_LENGTH: usize = 16;
const ATTRIBUTE_HEADER_LENGTH: usize = 4;
const ALIGNMENT: usize = 4;

/// Messages that go to the kernel in one write.
#[derive(Default)]
pub(super) struct Request(Vec<u8>);

impl Request {
    /// `header` is the family's own fixed header.
    pub fn message(&mut self, kind: u16, flags: i32, header: &[u8], fill: impl FnOnce(&mut Self)) {
        let start = self.0.len();
        self.0.extend([0; 4]);
        self.0.extend(kind.to_ne_bytes());
        self.0
            .extend(((libc::NLM_F_REQUEST | flags) as u16).to_ne_bytes());
        self.0.extend([0; 8]);
        self.0.extend(header);
        fill(self);
        let length = (self.0.len() - start) as u32;
        self.0[start..start + 4].copy_from_slice(&length.to_ne_bytes());
    }

    pub fn bytes(&mut self, kind: u16, value: &[u8]) {
        self.attribute(kind, |request| request.0.extend(value));
    }

    pub fn text(&mut self, kind: u16, value: &str) {
        self.attribute(kind, |request| request.0.extend(value.bytes().chain([0])));
    }

    /// Netfilter's numbers are big-endian.
    pub fn number(&mut self, kind: u16, value: i32) {
        self.bytes(kind, &value.to_be_bytes());
    }

    pub fn nested(&mut self, kind: u16, fill: impl FnOnce(&mut Self)) {
        self.attribute(kind | libc::NLA_F_NESTED as u16, fill);
    }

    fn attribute(&mut self, kind: u16, fill: impl FnOnce(&mut Self)) {
        let start = self.0.len();
        self.0.extend([0; 2]);
        self.0.extend(kind.to_ne_bytes());
        fill(self);
        let length = (self.0.len() - start) as u16;
        self.0[start..start + 2].copy_from_slice(&length.to_ne_bytes());
        self.0.resize(self.0.len().next_multiple_of(ALIGNMENT), 0);
    }
}

/// The type of a netfilter message.
pub(super) fn netfilter_kind(subsystem: i32, message: i32) -> u16 {
    (subsystem << 8 | message) as u16
}

/// `struct nfgenmsg`
pub(super) fn netfilter_header(family: i32, resource: u16) -> [u8; 4] {
    let [high, low] = resource.to_be_bytes();
    [family as u8, 0, high, low]
}

/// The type and body of each message in a datagram.
pub(super) fn messages(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let length = u32::from_ne_bytes(*bytes.first_chunk()?) as usize;
        let body = bytes.get(HEADER_LENGTH..length)?;
        let kind = u16::from_ne_bytes([bytes[4], bytes[5]]);
        bytes = bytes
            .get(length.next_multiple_of(ALIGNMENT)..)
            .unwrap_or_default();
        Some((kind, body))
    })
}

pub(super) fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let length = usize::from(u16::from_ne_bytes(*bytes.first_chunk()?));
        let value = bytes.get(ATTRIBUTE_HEADER_LENGTH..length)?;
        let kind = u16::from_ne_bytes([bytes[2], bytes[3]]);
        bytes = bytes
            .get(length.next_multiple_of(ALIGNMENT)..)
            .unwrap_or_default();
        Some((kind, value))
    })
}

pub(crate) struct Netlink(OwnedFd);

impl From<OwnedFd> for Netlink {
    fn from(socket: OwnedFd) -> Self {
        Self(socket)
    }
}

impl Netlink {
    /// The kernel does the work inside the write, which can wait for its locks. By then any
    /// complaint is queued, so silence is success.
    pub(super) fn execute(&self, request: &Request) -> io::Result<()> {
        sockopt::set_socket_send_buffer_size(self, request.0.len() + 4096)?;
        send(self, &request.0, SendFlags::empty())?;

        let mut outcome = Ok(());
        let mut reply = [0; HEADER_LENGTH + 4];
        loop {
            match recv(self, &mut reply, RecvFlags::DONTWAIT) {
                Ok(_) => {
                    let [.., a, b, c, d] = reply;
                    let errno = i32::from_ne_bytes([a, b, c, d]).saturating_neg();
                    outcome = outcome.and(Err(io::Error::from_raw_os_error(errno)));
                }
                Err(Errno::AGAIN) => return outcome,
                // More complaints than the socket holds. The first ones are still queued.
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
