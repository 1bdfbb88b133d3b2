//! The sandbox's one interface, `lo`.

use std::io;

use super::netlink::{Netlink, Request};
use crate::policy::ranges::SANDBOX;

const LOOPBACK_INDEX: u32 = 1;
const CREATE: i32 = libc::NLM_F_CREATE | libc::NLM_F_EXCL;
const INET: u8 = libc::AF_INET as u8;

pub(crate) fn raise_loopback(socket: &Netlink) -> io::Result<()> {
    let up = libc::IFF_UP as u32;
    // struct ifinfomsg: family and type, index, flags, mask of the flags to change.
    let link = [0, LOOPBACK_INDEX, up, up].map(u32::to_ne_bytes).concat();
    let mut request = Request::default();
    request.message(libc::RTM_NEWLINK, 0, &link, |_| {});
    socket.execute(&request)
}

/// Routes everything into `lo`. Without a route no packet is made, and no firewall rule sees it.
pub(crate) fn add_default_route(socket: &Netlink) -> io::Result<()> {
    let mut request = Request::default();
    // struct ifaddrmsg: family, prefix length, flags, scope, index.
    let address = [
        [INET, 32, 0, libc::RT_SCOPE_UNIVERSE],
        LOOPBACK_INDEX.to_ne_bytes(),
    ]
    .concat();
    request.message(libc::RTM_NEWADDR, CREATE, &address, |request| {
        request.bytes(libc::IFA_LOCAL, &SANDBOX.octets());
    });
    // struct rtmsg: family, two prefix lengths, TOS; table, protocol, scope, type; flags.
    let kind = [
        libc::RT_TABLE_MAIN,
        libc::RTPROT_STATIC,
        libc::RT_SCOPE_LINK,
        libc::RTN_UNICAST,
    ];
    request.message(
        libc::RTM_NEWROUTE,
        CREATE,
        &[[INET, 0, 0, 0], kind, [0; 4]].concat(),
        |request| {
            request.bytes(libc::RTA_OIF, &LOOPBACK_INDEX.to_ne_bytes());
            request.bytes(libc::RTA_PREFSRC, &SANDBOX.octets());
        },
    );
    socket.execute(&request)
}
