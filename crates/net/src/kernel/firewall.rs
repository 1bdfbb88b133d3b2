//! The sandbox's nftables rules.
//!
//! They make a denied `connect()` fail and steer the rest to the proxy. They are no barrier:
//! without them a packet has nowhere to go, and the proxy asks the policy for itself.

use std::io;

use ipnet::Ipv4Net;

use super::expression::Step;
use super::netlink::{Netlink, Request, netfilter_header, netfilter_kind};
use super::refusals::LOG_GROUP;
use crate::policy::ranges::{LOOPBACK, RESOLVER, SANDBOX};
use crate::policy::{DNS_PORT, Policy, Verdict};

/// Taken on the sandbox's loopback, for TCP and UDP. It lies above the ephemeral range.
pub(crate) const PROXY_PORT: u16 = 65053;

const TABLE: &str = "sandlot";
const TABLE_NAME: u16 = 1;
const CHAIN_TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_TYPE: u16 = 7;
const HOOK_NUMBER: u16 = 1;
const HOOK_PRIORITY: u16 = 2;
const RULE_TABLE: u16 = 1;
const RULE_CHAIN: u16 = 2;
const RULE_EXPRESSIONS: u16 = 4;

const TCP: Step = Step::Protocol(libc::IPPROTO_TCP);
const NOT_TCP: Step = Step::NotProtocol(libc::IPPROTO_TCP);
const UDP: Step = Step::Protocol(libc::IPPROTO_UDP);

struct Chain {
    /// Its type as well.
    name: &'static str,
    priority: i32,
}

/// Ahead of connection tracking, so that it sees real destinations and a refusal leaves no state.
const FILTER: Chain = Chain {
    name: "filter",
    priority: libc::NF_IP_PRI_RAW,
};
const NAT: Chain = Chain {
    name: "nat",
    priority: libc::NF_IP_PRI_NAT_DST,
};

/// Closing its socket soon after a change waits for an RCU grace period.
pub(crate) struct Firewall(pub Netlink);

impl Firewall {
    pub fn install(&self, policy: &Policy, own: &[Ipv4Net]) -> io::Result<()> {
        self.commit(|batch| {
            change(batch, libc::NFT_MSG_NEWTABLE, libc::NLM_F_CREATE, |table| {
                table.text(TABLE_NAME, TABLE)
            });
            FILTER.create(batch);
            filter_rules(batch, policy, own);
            if !policy.is_sealed() {
                NAT.create(batch);
                redirect_rules(batch);
            }
        })
    }

    /// Swaps the rules in one transaction.
    pub fn replace(&self, policy: &Policy, own: &[Ipv4Net]) -> io::Result<()> {
        self.commit(|batch| {
            FILTER.flush(batch);
            filter_rules(batch, policy, own);
        })
    }

    fn commit(&self, fill: impl FnOnce(&mut Request)) -> io::Result<()> {
        let header = netfilter_header(libc::AF_UNSPEC, libc::NFNL_SUBSYS_NFTABLES as u16);
        let mut batch = Request::default();
        batch.message(libc::NFNL_MSG_BATCH_BEGIN as u16, 0, &header, |_| {});
        fill(&mut batch);
        batch.message(libc::NFNL_MSG_BATCH_END as u16, 0, &header, |_| {});
        self.0.execute(&batch)
    }
}

fn filter_rules(batch: &mut Request, policy: &Policy, own: &[Ipv4Net]) {
    FILTER.accept_local(batch);
    FILTER.append(batch, &[TCP, Step::Acknowledges, Step::Accept]);
    if policy.decide((RESOLVER, DNS_PORT).into(), None, own) == Verdict::Resolver {
        FILTER.append(
            batch,
            &[
                UDP,
                addresses(RESOLVER.into()),
                Step::Ports(DNS_PORT..=DNS_PORT),
                Step::Accept,
            ],
        );
    }
    let log = Step::Log { group: LOG_GROUP };
    // A drop on the way out is no silence: the sender's call fails with EPERM.
    FILTER.append(batch, &[NOT_TCP, log.clone(), Step::Drop]);
    for opening in policy.openings(own) {
        let mut rule = vec![Step::Addresses(opening.addresses)];
        rule.extend(opening.ports.map(Step::Ports));
        rule.push(Step::Accept);
        FILTER.append(batch, &rule);
    }
    FILTER.append(batch, &[log, Step::Reset]);
}

fn redirect_rules(batch: &mut Request) {
    NAT.accept_local(batch);
    for protocol in [TCP, UDP] {
        NAT.append(batch, &[protocol, Step::Redirect { port: PROXY_PORT }]);
    }
}

fn addresses(range: Ipv4Net) -> Step {
    Step::Addresses(range.network().into()..=range.broadcast().into())
}

impl Chain {
    fn create(&self, batch: &mut Request) {
        change(batch, libc::NFT_MSG_NEWCHAIN, libc::NLM_F_CREATE, |chain| {
            chain.text(CHAIN_TABLE, TABLE);
            chain.text(CHAIN_NAME, self.name);
            chain.text(CHAIN_TYPE, self.name);
            chain.nested(CHAIN_HOOK, |hook| {
                hook.number(HOOK_NUMBER, libc::NF_INET_LOCAL_OUT);
                hook.number(HOOK_PRIORITY, self.priority);
            });
        });
    }

    fn flush(&self, batch: &mut Request) {
        change(batch, libc::NFT_MSG_DELRULE, 0, |rule| {
            rule.text(RULE_TABLE, TABLE);
            rule.text(RULE_CHAIN, self.name);
        });
    }

    fn append(&self, batch: &mut Request, steps: &[Step]) {
        change(
            batch,
            libc::NFT_MSG_NEWRULE,
            libc::NLM_F_CREATE | libc::NLM_F_APPEND,
            |rule| {
                rule.text(RULE_TABLE, TABLE);
                rule.text(RULE_CHAIN, self.name);
                rule.nested(RULE_EXPRESSIONS, |list| {
                    steps.iter().for_each(|step| step.encode(list))
                });
            },
        );
    }

    fn accept_local(&self, batch: &mut Request) {
        for range in [LOOPBACK, SANDBOX.into()] {
            self.append(batch, &[addresses(range), Step::Accept]);
        }
    }
}

fn change(batch: &mut Request, message: i32, flags: i32, fill: impl FnOnce(&mut Request)) {
    let kind = netfilter_kind(libc::NFNL_SUBSYS_NFTABLES, message);
    batch.message(kind, flags, &netfilter_header(libc::NFPROTO_IPV4, 0), fill);
}
