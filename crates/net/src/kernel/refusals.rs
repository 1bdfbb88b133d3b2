//! The packets that the firewall refused, as its log rule reports them.

use std::net::{Ipv4Addr, SocketAddrV4};

use netlink_packet_core::{NetlinkMessage, NetlinkPayload};
use netlink_packet_netfilter::nflog::{ConfigCmd, ConfigMode, ConfigNla, PacketNla, ULogMessage};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};

use super::netlink::{Batch, messages};

pub(super) const LOG_GROUP: u16 = 0;

/// Enough for the headers and a DNS query with the longest name.
const COPIED_BYTES: u32 = 400;
const UDP_HEADER_LENGTH: usize = 8;

#[derive(Debug, PartialEq)]
pub(crate) enum Refusal<'a> {
    Tcp(SocketAddrV4),
    Udp(SocketAddrV4, &'a [u8]),
    Other(Ipv4Addr),
    /// The queue overflowed.
    Lost,
}

/// The message that has the log sent to its socket.
pub(super) fn subscription() -> Batch {
    let config = ULogMessage::Config(vec![
        ConfigNla::Cmd(ConfigCmd::Bind),
        ConfigNla::Mode(ConfigMode::new_packet(COPIED_BYTES)),
        // Unbatched, a report is queued before the refused call returns.
        ConfigNla::QThresh(1),
    ]);
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, LOG_GROUP);
    let mut batch = Batch::default();
    batch.push(NetfilterMessage::new(header, config), 0);
    batch
}

pub(super) fn parse(datagram: &[u8], mut report: impl FnMut(Refusal<'_>)) {
    for packet in messages(datagram).filter_map(logged_packet) {
        parse_packet(&packet).map(&mut report);
    }
}

fn logged_packet(message: &[u8]) -> Option<Vec<u8>> {
    let message = NetlinkMessage::<NetfilterMessage>::deserialize(message).ok()?;
    let NetlinkPayload::InnerMessage(message) = message.payload else {
        return None;
    };
    let NetfilterMessageInner::ULog(ULogMessage::Packet(attributes)) = message.inner else {
        return None;
    };
    attributes
        .into_iter()
        .find_map(|attribute| match attribute {
            PacketNla::Payload(packet) => Some(packet),
            _ => None,
        })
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
            prop_assert!(messages(&bytes).count() <= bytes.len() / 16);
        }
    }
}
