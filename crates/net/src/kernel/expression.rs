//! The parts of an nftables rule.

use std::ops::RangeInclusive;

use ipnet::Ipv4Net;
use netlink_packet_core::{DefaultNla, Emitable, NLA_F_NESTED};
use netlink_packet_netfilter::nftables::{
    Cmp, DataAttribute, Expressions, Immediate, Meta, MetaKey, Operator, Payload, Register,
    Verdict, VerdictAttribute,
};

use super::interface::LOOPBACK_INDEX;

const REGISTER: Register = Register::Reg1;

// The crate has no types for these four expressions. See linux/netfilter/nf_tables.h.
const RANGE_REGISTER: u16 = 1;
const RANGE_OPERATION: u16 = 2;
const RANGE_FIRST: u16 = 3;
const RANGE_LAST: u16 = 4;
const LOG_GROUP: u16 = 1;
const REJECT_TYPE: u16 = 1;
const REJECT_ICMP_CODE: u16 = 2;
const REDIRECT_PORT_REGISTER: u16 = 1;

const DESTINATION_ADDRESS_OFFSET: u32 = 16;
const DESTINATION_PORT_OFFSET: u32 = 2;
const TCP_FLAGS_OFFSET: u32 = 13;
const TCP_ACK: u8 = 0x10;
const ICMP_PORT_UNREACHABLE: u8 = 3;

/// A match or an action. A rule runs its terms in order, and stops at a match that fails.
#[derive(Clone)]
pub(super) enum Term {
    Protocol(i32),
    NotProtocol(i32),
    Addresses(RangeInclusive<u32>),
    NotAddresses(RangeInclusive<u32>),
    Ports(RangeInclusive<u16>),
    FromLoopback,
    /// A TCP segment with ACK and no ECN flag: nearly all of an open connection, and never a SYN
    /// that opens one.
    Acknowledges,
    Log {
        group: u16,
    },
    Redirect {
        port: u16,
    },
    Reset,
    PortUnreachable,
    Accept,
    Drop,
}

impl Term {
    pub fn within(range: Ipv4Net) -> Self {
        Self::Addresses(range.network().into()..=range.broadcast().into())
    }

    pub fn expressions(&self) -> Vec<Expressions> {
        let transport = libc::NFT_PAYLOAD_TRANSPORT_HEADER;
        match self {
            Self::Protocol(number) => meta(MetaKey::L4Proto, Operator::Equal, &[*number as u8]),
            Self::NotProtocol(number) => {
                meta(MetaKey::L4Proto, Operator::NotEqual, &[*number as u8])
            }
            Self::FromLoopback => {
                meta(MetaKey::Iif, Operator::Equal, &LOOPBACK_INDEX.to_ne_bytes())
            }
            Self::Addresses(addresses) => destination(libc::NFT_RANGE_EQ, addresses),
            Self::NotAddresses(addresses) => destination(libc::NFT_RANGE_NEQ, addresses),
            Self::Ports(ports) => vec![
                load(transport, DESTINATION_PORT_OFFSET, 2),
                range(
                    libc::NFT_RANGE_EQ,
                    &ports.start().to_be_bytes(),
                    &ports.end().to_be_bytes(),
                ),
            ],
            Self::Acknowledges => vec![
                load(transport, TCP_FLAGS_OFFSET, 1),
                range(libc::NFT_RANGE_EQ, &[TCP_ACK], &[TCP_ACK | 0x0f]),
            ],
            Self::Log { group } => {
                let group = DefaultNla::new(LOG_GROUP, group.to_be_bytes().into());
                vec![named("log", vec![group])]
            }
            Self::Redirect { port } => vec![
                immediate(REGISTER, DataAttribute::Value(port.to_be_bytes().into())),
                named(
                    "redir",
                    vec![number(REDIRECT_PORT_REGISTER, libc::NFT_REG_1)],
                ),
            ],
            Self::Reset => {
                let kind = number(REJECT_TYPE, libc::NFT_REJECT_TCP_RST);
                vec![named("reject", vec![kind])]
            }
            Self::PortUnreachable => {
                let kind = number(REJECT_TYPE, libc::NFT_REJECT_ICMP_UNREACH);
                let code = DefaultNla::new(REJECT_ICMP_CODE, vec![ICMP_PORT_UNREACHABLE]);
                vec![named("reject", vec![kind, code])]
            }
            Self::Accept => vec![verdict(libc::NF_ACCEPT)],
            Self::Drop => vec![verdict(libc::NF_DROP)],
        }
    }
}

fn meta(key: MetaKey, operator: Operator, value: &[u8]) -> Vec<Expressions> {
    vec![
        Expressions::Meta(vec![Meta::DestinationRegister(REGISTER), Meta::Key(key)]),
        Expressions::Cmp(vec![
            Cmp::SourceRegister(REGISTER),
            Cmp::Op(operator),
            Cmp::Data(DataAttribute::Value(value.into())),
        ]),
    ]
}

fn destination(operation: i32, addresses: &RangeInclusive<u32>) -> Vec<Expressions> {
    let header = libc::NFT_PAYLOAD_NETWORK_HEADER;
    let (first, last) = (addresses.start(), addresses.end());
    vec![
        load(header, DESTINATION_ADDRESS_OFFSET, 4),
        range(operation, &first.to_be_bytes(), &last.to_be_bytes()),
    ]
}

fn load(header: i32, offset: u32, length: u32) -> Expressions {
    Expressions::Payload(vec![
        Payload::DestinationRegister(REGISTER),
        Payload::Base(header as u32),
        Payload::Offset(offset),
        Payload::Len(length),
    ])
}

fn range(operation: i32, first: &[u8], last: &[u8]) -> Expressions {
    let bound = |kind, value: &[u8]| {
        let data = DataAttribute::Value(value.into());
        let mut bytes = vec![0; data.buffer_len()];
        data.emit(&mut bytes);
        DefaultNla::new(kind | NLA_F_NESTED, bytes)
    };
    let attributes = vec![
        number(RANGE_REGISTER, libc::NFT_REG_1),
        number(RANGE_OPERATION, operation),
        bound(RANGE_FIRST, first),
        bound(RANGE_LAST, last),
    ];
    named("range", attributes)
}

fn immediate(register: Register, data: DataAttribute) -> Expressions {
    Expressions::Immediate(vec![
        Immediate::DestinationRegister(register),
        Immediate::Data(data),
    ])
}

fn verdict(code: i32) -> Expressions {
    let code = VerdictAttribute::Code(Verdict::from(code as u32));
    immediate(Register::Verdict, DataAttribute::Verdict(vec![code]))
}

fn named(name: &str, attributes: Vec<DefaultNla>) -> Expressions {
    Expressions::Other {
        expression_type: name.to_owned(),
        attributes,
    }
}

fn number(kind: u16, value: i32) -> DefaultNla {
    DefaultNla::new(kind, value.to_be_bytes().into())
}
