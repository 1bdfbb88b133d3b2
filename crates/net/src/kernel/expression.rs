//! The parts of an nftables rule, encoded as linux/netfilter/nf_tables.h lays down.

use std::ops::RangeInclusive;

use super::netlink::Request;

const REGISTER: i32 = libc::NFT_REG_1;

const LIST_ELEMENT: u16 = 1;
const EXPRESSION_NAME: u16 = 1;
const EXPRESSION_DATA: u16 = 2;
const DATA_VALUE: u16 = 1;
const DATA_VERDICT: u16 = 2;
const VERDICT_CODE: u16 = 1;
const META_REGISTER: u16 = 1;
const META_KEY: u16 = 2;
const PAYLOAD_REGISTER: u16 = 1;
const PAYLOAD_BASE: u16 = 2;
const PAYLOAD_OFFSET: u16 = 3;
const PAYLOAD_LENGTH: u16 = 4;
const RANGE_REGISTER: u16 = 1;
const RANGE_OPERATION: u16 = 2;
const RANGE_FIRST: u16 = 3;
const RANGE_LAST: u16 = 4;
const IMMEDIATE_REGISTER: u16 = 1;
const IMMEDIATE_DATA: u16 = 2;
const LOG_GROUP: u16 = 1;
const REJECT_TYPE: u16 = 1;
const REDIRECT_PORT_REGISTER: u16 = 1;

const DESTINATION_ADDRESS_OFFSET: i32 = 16;
const DESTINATION_PORT_OFFSET: i32 = 2;
const TCP_FLAGS_OFFSET: i32 = 13;
const TCP_ACK: u8 = 0x10;

/// A rule runs its steps in order, and stops at a match that fails.
#[derive(Clone)]
pub(super) enum Step {
    Protocol(i32),
    NotProtocol(i32),
    Addresses(RangeInclusive<u32>),
    Ports(RangeInclusive<u16>),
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
    Accept,
    Drop,
}

impl Step {
    pub fn encode(&self, request: &mut Request) {
        let transport = libc::NFT_PAYLOAD_TRANSPORT_HEADER;
        match self {
            Self::Protocol(protocol) => match_protocol(request, libc::NFT_RANGE_EQ, *protocol),
            Self::NotProtocol(protocol) => match_protocol(request, libc::NFT_RANGE_NEQ, *protocol),
            Self::Addresses(range) => {
                load(
                    request,
                    libc::NFT_PAYLOAD_NETWORK_HEADER,
                    DESTINATION_ADDRESS_OFFSET,
                    4,
                );
                within(
                    request,
                    &range.start().to_be_bytes(),
                    &range.end().to_be_bytes(),
                );
            }
            Self::Ports(range) => {
                load(request, transport, DESTINATION_PORT_OFFSET, 2);
                within(
                    request,
                    &range.start().to_be_bytes(),
                    &range.end().to_be_bytes(),
                );
            }
            Self::Acknowledges => {
                load(request, transport, TCP_FLAGS_OFFSET, 1);
                within(request, &[TCP_ACK], &[TCP_ACK | 0x0f]);
            }
            Self::Log { group } => {
                expression(request, "log", |log| {
                    log.bytes(LOG_GROUP, &group.to_be_bytes())
                });
            }
            Self::Redirect { port } => {
                immediate(request, REGISTER, |data| {
                    data.bytes(DATA_VALUE, &port.to_be_bytes())
                });
                expression(request, "redir", |redirect| {
                    redirect.number(REDIRECT_PORT_REGISTER, REGISTER)
                });
            }
            Self::Reset => {
                expression(request, "reject", |reject| {
                    reject.number(REJECT_TYPE, libc::NFT_REJECT_TCP_RST)
                });
            }
            Self::Accept => verdict(request, libc::NF_ACCEPT),
            Self::Drop => verdict(request, libc::NF_DROP),
        }
    }
}

fn expression(request: &mut Request, name: &str, fill: impl FnOnce(&mut Request)) {
    request.nested(LIST_ELEMENT, |element| {
        element.text(EXPRESSION_NAME, name);
        element.nested(EXPRESSION_DATA, fill);
    });
}

fn load(request: &mut Request, header: i32, offset: i32, length: i32) {
    expression(request, "payload", |payload| {
        payload.number(PAYLOAD_REGISTER, REGISTER);
        payload.number(PAYLOAD_BASE, header);
        payload.number(PAYLOAD_OFFSET, offset);
        payload.number(PAYLOAD_LENGTH, length);
    });
}

fn match_protocol(request: &mut Request, operation: i32, protocol: i32) {
    expression(request, "meta", |meta| {
        meta.number(META_REGISTER, REGISTER);
        meta.number(META_KEY, libc::NFT_META_L4PROTO);
    });
    compare(request, operation, &[protocol as u8], &[protocol as u8]);
}

fn within(request: &mut Request, first: &[u8], last: &[u8]) {
    compare(request, libc::NFT_RANGE_EQ, first, last);
}

fn compare(request: &mut Request, operation: i32, first: &[u8], last: &[u8]) {
    expression(request, "range", |range| {
        range.number(RANGE_REGISTER, REGISTER);
        range.number(RANGE_OPERATION, operation);
        range.nested(RANGE_FIRST, |data| data.bytes(DATA_VALUE, first));
        range.nested(RANGE_LAST, |data| data.bytes(DATA_VALUE, last));
    });
}

fn immediate(request: &mut Request, register: i32, data: impl FnOnce(&mut Request)) {
    expression(request, "immediate", |immediate| {
        immediate.number(IMMEDIATE_REGISTER, register);
        immediate.nested(IMMEDIATE_DATA, data);
    });
}

fn verdict(request: &mut Request, code: i32) {
    immediate(request, libc::NFT_REG_VERDICT, |data| {
        data.nested(DATA_VERDICT, |verdict| verdict.number(VERDICT_CODE, code));
    });
}
