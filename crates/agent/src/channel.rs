//! Messages with descriptors, over a sequenced-packet socket.
//!
//! A packet is a tag byte and JSON. JSON too long for a packet travels in a memory file, which is
//! then the packet's last descriptor.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg,
    sendmsg, socketpair,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::protocol::Reply;

const INLINE: u8 = b'i';
const SPILLED: u8 = b's';
const MAX_PACKET: usize = 8 << 10;
const MAX_MESSAGE: u64 = 1 << 30;
const MAX_DESCRIPTORS: usize = 16;

pub type Received<T> = Option<(T, Vec<OwnedFd>)>;

pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    Ok(socketpair(family, kind, SocketFlags::CLOEXEC, None)?)
}

/// An encoded message, which can be offered to a full socket again.
pub struct Packet {
    bytes: Vec<u8>,
    spill: Option<File>,
}

impl Packet {
    pub fn new(message: &impl Serialize) -> io::Result<Self> {
        let mut bytes = vec![INLINE];
        serde_json::to_writer(&mut bytes, message)?;
        if bytes.len() <= MAX_PACKET {
            return Ok(Self { bytes, spill: None });
        }
        let mut spill = File::from(memfd_create("message", MemfdFlags::CLOEXEC)?);
        spill.write_all(&bytes[1..])?;
        Ok(Self {
            bytes: vec![SPILLED],
            spill: Some(spill),
        })
    }

    pub fn send(&self, socket: impl AsFd, descriptors: &[BorrowedFd]) -> io::Result<()> {
        let mut descriptors = descriptors.to_vec();
        descriptors.extend(self.spill.as_ref().map(File::as_fd));
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(&descriptors)) {
            return Err(invalid("a message has too many descriptors"));
        }
        let data = [IoSlice::new(&self.bytes)];
        retry_on_intr(|| sendmsg(&socket, &data, &mut control, SendFlags::NOSIGNAL))?;
        Ok(())
    }
}

pub fn send(
    socket: impl AsFd,
    message: &impl Serialize,
    descriptors: &[BorrowedFd],
) -> io::Result<()> {
    Packet::new(message)?.send(socket, descriptors)
}

/// Sends the outcome of a step. Says whether it succeeded and the other end is still listening.
pub(crate) fn reply<T: Serialize>(socket: impl AsFd, outcome: Reply<T>) -> bool {
    reply_with(socket, outcome.map(|value| (value, Vec::new())))
}

/// The same for a step that gives descriptors too.
pub(crate) fn reply_with<T: Serialize>(
    socket: impl AsFd,
    outcome: Reply<(T, Vec<OwnedFd>)>,
) -> bool {
    let (outcome, descriptors) = match outcome {
        Ok((value, descriptors)) => (Ok(value), descriptors),
        Err(failure) => (Err(failure), Vec::new()),
    };
    let borrowed: Vec<_> = descriptors.iter().map(OwnedFd::as_fd).collect();
    send(socket, &outcome, &borrowed).is_ok() && outcome.is_ok()
}

/// The next message, or `None` once the other end has closed.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<Received<T>> {
    let mut packet = [0; MAX_PACKET];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut data = [IoSliceMut::new(&mut packet)];
    let received =
        retry_on_intr(|| recvmsg(&socket, &mut data, &mut control, RecvFlags::CMSG_CLOEXEC))?;
    let mut descriptors = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    if received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(rustix::io::Errno::MFILE.into());
    }
    if received.flags.contains(ReturnFlags::TRUNC) {
        return Err(invalid("a packet is too long"));
    }
    if received.bytes == 0 {
        return Ok(None);
    }
    let message = decode(&packet[..received.bytes], &mut descriptors)?;
    Ok(Some((message, descriptors)))
}

/// Decodes one packet, whoever wrote it.
pub fn decode<T: DeserializeOwned>(packet: &[u8], descriptors: &mut Vec<OwnedFd>) -> io::Result<T> {
    match packet {
        [INLINE, json @ ..] => Ok(serde_json::from_slice(json)?),
        [SPILLED] => {
            let spill = descriptors.pop().map(File::from);
            let spill = spill.ok_or_else(|| invalid("a long message lacks its file"))?;
            let length = spill.metadata()?.len();
            if length > MAX_MESSAGE {
                return Err(invalid("a message is longer than 1 GiB"));
            }
            let mut json = vec![0; length as usize];
            spill.read_exact_at(&mut json, 0)?;
            Ok(serde_json::from_slice(&json)?)
        }
        _ => Err(invalid("a packet has an unknown tag")),
    }
}

/// The descriptors of a message that must carry just `N`.
pub fn exactly<const N: usize>(descriptors: Vec<OwnedFd>) -> io::Result<[OwnedFd; N]> {
    let wrong = |_| invalid("a message has the wrong number of descriptors");
    descriptors.try_into().map_err(wrong)
}

/// Whether `error` only says that the other end has closed.
pub fn has_hung_up(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset};
    matches!(error.kind(), BrokenPipe | ConnectionReset)
}

fn invalid(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::protocol::{Exited, Progress};

    #[test]
    fn messages_of_any_length_arrive_with_their_descriptors() {
        let (ours, theirs) = pair().unwrap();
        for length in [0, MAX_PACKET - 3, MAX_PACKET - 2, 1 << 20] {
            let text = "x".repeat(length);
            send(&ours, &text, &[ours.as_fd(), theirs.as_fd()]).unwrap();
            let (received, descriptors) = receive::<String>(&theirs).unwrap().unwrap();
            assert_eq!((received, descriptors.len()), (text, 2));
        }
        drop(ours);
        assert!(receive::<String>(&theirs).unwrap().is_none());
    }

    #[test]
    fn a_long_message_is_refused_without_a_file_of_a_sane_size() {
        let huge = File::from(memfd_create("huge", MemfdFlags::CLOEXEC).unwrap());
        huge.set_len(MAX_MESSAGE + 1).unwrap();
        let (pipe, _writer) = rustix::pipe::pipe().unwrap();
        for mut descriptors in [vec![], vec![huge.into()], vec![pipe]] {
            assert!(decode::<String>(&[SPILLED], &mut descriptors).is_err());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn noise_is_an_error(noise in prop::collection::vec(any::<u8>(), 0..64)) {
            let packet = [&[INLINE], &noise[..]].concat();
            prop_assert!(decode::<Exited>(&packet, &mut Vec::new()).is_err());
            prop_assert!(decode::<Progress>(&noise, &mut Vec::new()).is_err());
        }
    }
}
