//! Sets up a sandbox's network namespace from outside, over netlink sockets opened inside it.

mod expression;
mod firewall;
mod interface;
mod netlink;
mod refusals;

pub(crate) use firewall::{Firewall, PROXY_PORT};
pub(crate) use interface::{add_default_route, raise_loopback};
pub(crate) use netlink::Netlink;
pub(crate) use refusals::{Refusal, RefusalLog};
