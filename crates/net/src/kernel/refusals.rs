//! The packets that the firewall refused, as its log rule reports them.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{RecvFlags, recv, sockopt};
use sandlot_runtime::watch;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::netlink::{Netlink, Request, attributes, messages, netfilter_header, netfilter_kind};

pub(super) const LOG_GROUP: u16 = 0;

/// Enough for the headers and a DNS query with the longest name.
const COPIED_BYTES: u32 = 400;
/// The kernel grants what its own limit allows.
const QUEUE_BYTES: usize = 1 << 20;
const UDP_HEADER_LENGTH: usize = 8;

#[derive(Debug, PartialEq)]
pub(crate) enum Refusal<'a> {
    Tcp(SocketAddrV4),
    Udp(SocketAddrV4, &'a [u8]),
    Other(Ipv4Addr),
    /// The queue overflowed.
    Lost,
}

pub(crate) struct RefusalLog(AsyncFd<OwnedFd>);

impl RefusalLog {
    pub fn subscribe(socket: Netlink) -> io::Result<Self> {
        let kind = netfilter_kind(libc::NFNL_SUBSYS_ULOG, libc::NFULNL_MSG_CONFIG);
        let mut request = Request::default();
        request.message(
            kind,
            0,
            &netfilter_header(libc::AF_UNSPEC, LOG_GROUP),
            |config| {
                config.bytes(
                    libc::NFULA_CFG_CMD as u16,
                    &[libc::NFULNL_CFG_CMD_BIND as u8],
                );
                let mode = [
                    &COPIED_BYTES.to_be_bytes()[..],
                    &[libc::NFULNL_COPY_PACKET as u8, 0],
                ];
                config.bytes(libc::NFULA_CFG_MODE as u16, &mode.concat());
                // Unbatched, a report is queued before the refused call returns.
                config.number(libc::NFULA_CFG_QTHRESH as u16, 1);
            },
        );
        socket.execute(&request)?;
        sockopt::set_socket_recv_buffer_size(&socket, QUEUE_BYTES)?;
        Ok(Self(watch(socket.into(), Interest::READABLE)?))
    }

    /// Waits for new reports. The caller must then read all that are queued.
    pub async fn arrival(&self) -> io::Result<()> {
        self.0.readable().await?.clear_ready();
        Ok(())
    }

    /// Hands over one queued report. False when there is none.
    pub fn read(&self, mut report: impl FnMut(Refusal<'_>)) -> bool {
        let mut datagram = [0; 2048];
        match recv(&self.0, &mut datagram, RecvFlags::DONTWAIT) {
            Ok((length, _)) => packets(&datagram[..length])
                .filter_map(parse_packet)
                .for_each(report),
            Err(Errno::NOBUFS) => report(Refusal::Lost),
            Err(_) => return false,
        }
        true
    }
}

fn packets(datagram: &[u8]) -> impl Iterator<Item = &[u8]> {
    let packet_kind = netfilter_kind(libc::NFNL_SUBSYS_ULOG, libc::NFULNL_MSG_PACKET);
    messages(datagram)
        .filter(move |(kind, _)| *kind == packet_kind)
        .flat_map(|(_, body)| attributes(body.get(size_of::<u32>()..).unwrap_or_default()))
        .filter_map(|(kind, value)| (kind == libc::NFULA_PAYLOAD as u16).then_some(value))
}

/// A raw socket lets the sandbox choose every byte of `packet`.
fn parse_packet(packet: &[u8]) -> Option<Refusal<'_>> {
    let header: &[u8; 20] = packet.first_chunk()?;
    let address = Ipv4Addr::from_octets(*header.last_chunk()?);
    let transport = packet.get(usize::from(header[0] & 0x0f) * 4..)?;
    let target = || {
        Some(SocketAddrV4::new(
            address,
            u16::from_be_bytes(*transport.get(2..)?.first_chunk()?),
        ))
    };
    Some(match i32::from(header[9]) {
        libc::IPPROTO_TCP => Refusal::Tcp(target()?),
        libc::IPPROTO_UDP => Refusal::Udp(target()?, transport.get(UDP_HEADER_LENGTH..)?),
        _ => Refusal::Other(address),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn ip_options_do_not_shift_the_port() {
        let mut packet = vec![
            0x46, 0, 0, 0, 0, 0, 0, 0, 64, 17, 0, 0, 1, 1, 1, 1, 192, 0, 2, 9,
        ];
        packet.extend([1, 1, 1, 0]);
        packet.extend([9, 9, 0, 53, 0, 0, 0, 0, b'h', b'i']);
        assert_eq!(
            parse_packet(&packet),
            Some(Refusal::Udp("192.0.2.9:53".parse().unwrap(), b"hi"))
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn only_a_whole_ip_header_is_reported(bytes in prop::collection::vec(0u8..24, 0..64)) {
            prop_assert!(parse_packet(&bytes).is_none() || bytes.len() >= 20);
            prop_assert!(attributes(&bytes).count() <= bytes.len() / 4);
            prop_assert!(messages(&bytes).count() <= bytes.len() / 16);
        }
    }
}
