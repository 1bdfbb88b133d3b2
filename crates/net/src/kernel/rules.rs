//! A container's nftables rules.
//!
//! They make a denied `connect()` fail and steer the rest to the proxy. They are not what keeps
//! traffic in: without them a packet has nowhere to go, and the proxy asks the policy for itself.

use ipnet::Ipv4Net;
use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE};
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, Hook, HookNumber, InetHookNumber, NfTablesMessage, RuleAttribute,
    RuleMessage, TableAttribute, TableMessage,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};

use super::expression::Term;
use super::netlink::Batch;
use super::refusals::LOG_GROUP;
use crate::policy::ranges::{ENDPOINTS, LOOPBACK, MAIN, RESOLVER, SIDECARS, SUBNET, TUNNELS};
use crate::policy::{DNS_PORT, Policy, Verdict, openings};

/// The proxy's port for TCP and UDP. It lies above the ephemeral range.
pub(crate) const PROXY_PORT: u16 = 65053;

const TABLE: &str = "sandlot";

const TCP: Term = Term::Protocol(libc::IPPROTO_TCP);
const NOT_TCP: Term = Term::NotProtocol(libc::IPPROTO_TCP);
const UDP: Term = Term::Protocol(libc::IPPROTO_UDP);

/// Where the workload's packets come from, seen from the namespace that has the rules.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The workload runs in this namespace.
    Local,
    /// The workload has a namespace of its own, at the far end of a veth.
    Veth,
}

struct Chain {
    name: &'static str,
    kind: &'static str,
    priority: i32,
}

/// Ahead of connection tracking, so that it sees real destinations and a refusal leaves no state.
const FILTER: Chain = Chain {
    name: "filter",
    kind: "filter",
    priority: libc::NF_IP_PRI_RAW,
};
const NAT: Chain = Chain {
    name: "nat",
    kind: "nat",
    priority: libc::NF_IP_PRI_NAT_DST,
};
const FROM_BRIDGE: Chain = Chain {
    name: "from_bridge",
    ..FILTER
};

/// The messages that make the rules those of `policy`. `own` holds the host's addresses.
pub(super) fn transaction(origin: Origin, policy: &Policy, own: &[Ipv4Net]) -> Batch {
    let hook = match origin {
        Origin::Local => InetHookNumber::LocalOut,
        Origin::Veth => InetHookNumber::PreRouting,
    };
    let mut batch = Batch::default();
    push_control(&mut batch, ControlMessage::BatchBegin);
    let attributes = vec![TableAttribute::Name(TABLE.into())];
    let table = NfTablesMessage::NewTable(TableMessage { attributes });
    push_change(&mut batch, table, NLM_F_CREATE);
    FILTER.write(&mut batch, hook, filter_rules(origin, policy, own));
    if !policy.is_sealed() {
        NAT.write(&mut batch, hook, redirect_rules(policy));
    }
    if policy.is_on_bridge && origin == Origin::Local {
        FROM_BRIDGE.write(&mut batch, InetHookNumber::PreRouting, bridge_rules());
    }
    push_control(&mut batch, ControlMessage::BatchEnd);
    batch
}

fn filter_rules(origin: Origin, policy: &Policy, own: &[Ipv4Net]) -> Vec<Vec<Term>> {
    let mut rules = accept_unproxied(policy);
    rules.push(vec![TCP, Term::Acknowledges, Term::Accept]);
    if policy.decide((RESOLVER, DNS_PORT).into(), None, own) == Verdict::Resolver {
        let (address, port) = (Term::within(RESOLVER.into()), DNS_PORT..=DNS_PORT);
        rules.push(vec![UDP, address, Term::Ports(port), Term::Accept]);
    }
    let log = Term::Log { group: LOG_GROUP };
    let refuse = match origin {
        // A drop on the way out makes the sender's call fail with EPERM.
        Origin::Local => Term::Drop,
        Origin::Veth => Term::PortUnreachable,
    };
    rules.push(vec![NOT_TCP, log.clone(), refuse]);
    for opening in openings(policy, own) {
        let mut rule = vec![Term::Addresses(opening.addresses)];
        rule.extend(opening.ports.map(Term::Ports));
        rule.push(Term::Accept);
        rules.push(rule);
    }
    rules.push(vec![log, Term::Reset]);
    rules
}

/// Lets through what stays among the sandbox's own containers.
fn accept_unproxied(policy: &Policy) -> Vec<Vec<Term>> {
    let published = TUNNELS.network().into()..=ENDPOINTS.broadcast().into();
    let mut rules = vec![
        vec![
            Term::within(LOOPBACK),
            Term::NotAddresses(published),
            Term::Accept,
        ],
        vec![Term::within(MAIN.into()), Term::Accept],
    ];
    if policy.is_on_bridge {
        rules.push(vec![Term::within(SIDECARS), Term::Accept]);
    }
    rules
}

fn redirect_rules(policy: &Policy) -> Vec<Vec<Term>> {
    let redirect = |protocol| vec![protocol, Term::Redirect { port: PROXY_PORT }];
    let mut rules = accept_unproxied(policy);
    rules.extend([TCP, UDP].map(redirect));
    rules
}

/// A new namespace inherits the host's `route_localnet` and `ip_forward`. With those on, a
/// neighbour with a raw socket could reach this container's loopback.
fn bridge_rules() -> Vec<Vec<Term>> {
    vec![
        vec![Term::FromLoopback, Term::Accept],
        vec![Term::within(SUBNET), Term::Accept],
        vec![Term::Drop],
    ]
}

impl Chain {
    /// Makes the chain if it is missing, and replaces its rules.
    fn write(&self, batch: &mut Batch, hook: InetHookNumber, rules: Vec<Vec<Term>>) {
        let attributes = vec![
            ChainAttribute::Table(TABLE.into()),
            ChainAttribute::Name(self.name.into()),
            ChainAttribute::Type(self.kind.into()),
            ChainAttribute::Hook(vec![
                Hook::Number(HookNumber::Inet(hook)),
                Hook::Priority(self.priority as u32),
            ]),
        ];
        let chain = NfTablesMessage::NewChain(ChainMessage { attributes });
        push_change(batch, chain, NLM_F_CREATE);
        push_change(batch, NfTablesMessage::DeleteRule(self.rule()), 0);
        for terms in rules {
            let expressions = terms.iter().flat_map(Term::expressions).map(Into::into);
            let mut rule = self.rule();
            rule.attributes
                .push(RuleAttribute::Expressions(expressions.collect()));
            let rule = NfTablesMessage::NewRule(rule);
            push_change(batch, rule, NLM_F_CREATE | NLM_F_APPEND);
        }
    }

    fn rule(&self) -> RuleMessage {
        RuleMessage {
            attributes: vec![
                RuleAttribute::Table(TABLE.into()),
                RuleAttribute::Chain(self.name.into()),
            ],
        }
    }
}

fn push_control(batch: &mut Batch, message: ControlMessage) {
    let subsystem = libc::NFNL_SUBSYS_NFTABLES as u16;
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, subsystem);
    batch.push(NetfilterMessage::new(header, message), 0);
}

fn push_change(batch: &mut Batch, message: NfTablesMessage, flags: u16) {
    let header = NetfilterHeader::new(NetfilterProtoFamily::IPv4, 0, 0);
    batch.push(NetfilterMessage::new(header, message), flags);
}
