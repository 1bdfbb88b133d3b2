//! Interfaces, addresses and routes. Every function here blocks.
//!
//! Each device is made with an index of our choice, which saves asking the kernel for it.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicUsize, Ordering};

use ipnet::Ipv4Net;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{
    AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoData, InfoKind, InfoVeth, LinkAttribute,
    LinkFlags, LinkInfo, LinkMessage,
};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};

use super::netlink::{Batch, Netlink};
use crate::policy::ranges::{HOST_ALIAS, MAIN, RESOLVER, SIDECARS, SUBNET};

pub(super) const LOOPBACK_INDEX: u32 = 1;
const CREATE: u16 = NLM_F_CREATE | NLM_F_EXCL;
/// TCP takes its segment size from the interface, though no packet reaches a wire.
const MTU: u32 = 65520;

#[derive(Clone, Copy)]
struct Device {
    /// Above those of the tunnel devices that some hosts put in every new namespace.
    index: u32,
    name: &'static str,
}

const ETH0: Device = Device {
    index: 77,
    name: "eth0",
};
/// The main container's way to its sidecars. Docker inside may have used many indexes by then.
const ETH1: Device = Device {
    index: 77_000,
    name: "eth1",
};
const BRIDGE: Device = Device {
    index: 77,
    name: "bridge",
};

/// Devices that lead nowhere, of which a kernel may have any or none. A bridge is last, since
/// removing one holds a lock that every other sandbox's start needs.
const UNCONNECTED_KINDS: [InfoKind; 3] = [InfoKind::Dummy, InfoKind::Ifb, InfoKind::Bridge];

/// Gives a container without neighbours its address and default route: on `eth0`, or on `lo`
/// where the kernel has no device for it.
pub(crate) fn set_up_lone(socket: &Netlink) -> io::Result<()> {
    let mut batch = Batch::default();
    raise(&mut batch, LOOPBACK_INDEX);
    if add_unconnected_device(socket) {
        disable_ipv6_address(socket, ETH0.index);
        configure_eth0(&mut batch, MAIN);
    } else {
        add_address(&mut batch, LOOPBACK_INDEX, MAIN.into());
        add_route(&mut batch, Ipv4Net::default(), LOOPBACK_INDEX, MAIN);
    }
    socket.execute(&batch)
}

fn add_unconnected_device(socket: &Netlink) -> bool {
    // Asking for a kind that the kernel lacks runs modprobe, so each is asked for only once.
    static FIRST_CANDIDATE: AtomicUsize = AtomicUsize::new(0);
    let first = FIRST_CANDIDATE.load(Ordering::Relaxed);
    for (position, kind) in UNCONNECTED_KINDS.into_iter().enumerate().skip(first) {
        match add_device(socket, ETH0, kind) {
            Ok(()) => return true,
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                FIRST_CANDIDATE.fetch_max(position + 1, Ordering::Relaxed);
            }
            Err(error) => tracing::debug!("could not make eth0: {error}"),
        }
    }
    false
}

/// Without a route no packet is made, so a connection fails at once even with no firewall.
pub(crate) fn remove_default_route(socket: &Netlink) -> io::Result<()> {
    let mut route = RouteMessage::default();
    route.header.address_family = AddressFamily::Inet;
    route.header.table = libc::RT_TABLE_MAIN;
    route.header.scope = RouteScope::NoWhere;
    let mut batch = Batch::default();
    batch.push(RouteNetlinkMessage::DelRoute(route), 0);
    socket.execute(&batch)
}

/// Joins the workload's namespace to the `outer` one, which has the rules and the proxy.
pub(crate) fn set_up_nested(outer: &Netlink, inner: &Netlink) -> io::Result<()> {
    add_veth(outer, link(ETH0.index), inner, ETH0, MAIN)?;
    disable_ipv6_address(outer, ETH0.index);
    let mut batch = Batch::default();
    raise(&mut batch, LOOPBACK_INDEX);
    raise(&mut batch, ETH0.index);
    // A redirect leads to the first address.
    for address in [HOST_ALIAS, RESOLVER] {
        add_address(&mut batch, ETH0.index, in_subnet(address));
    }
    outer.execute(&batch)?;

    let mut batch = Batch::default();
    raise(&mut batch, LOOPBACK_INDEX);
    configure_eth0(&mut batch, MAIN);
    inner.execute(&batch)
}

pub(crate) fn add_bridge(bridge: &Netlink) -> io::Result<()> {
    add_device(bridge, BRIDGE, InfoKind::Bridge)?;
    disable_ipv6_address(bridge, BRIDGE.index);
    let mut batch = Batch::default();
    raise(&mut batch, BRIDGE.index);
    bridge.execute(&batch)
}

/// Adds `eth1` to the running main container. It keeps its address, which stays on `eth0`.
pub(crate) fn connect_main(bridge: &Netlink, main: &Netlink) -> io::Result<()> {
    add_port(bridge, 0, main, ETH1, MAIN)?;
    let mut batch = Batch::default();
    raise(&mut batch, ETH1.index);
    add_route(&mut batch, SIDECARS, ETH1.index, MAIN);
    main.execute(&batch)
}

/// Gives a new sidecar an `eth0` that leads to the bridge. No two ports have the same number.
pub(crate) fn connect_sidecar(
    bridge: &Netlink,
    port: u32,
    sidecar: &Netlink,
    address: Ipv4Addr,
) -> io::Result<()> {
    add_port(bridge, port, sidecar, ETH0, address)?;
    let mut batch = Batch::default();
    raise(&mut batch, LOOPBACK_INDEX);
    configure_eth0(&mut batch, address);
    // With the host's `arp_ignore`, the main container would not answer for `eth0` on `eth1`.
    let mut main = NeighbourMessage::default();
    main.header.family = AddressFamily::Inet;
    main.header.ifindex = ETH0.index;
    main.header.state = NeighbourState::Permanent;
    main.attributes = vec![
        NeighbourAttribute::Destination(NeighbourAddress::Inet(MAIN)),
        NeighbourAttribute::LinkLayerAddress(hardware_address(MAIN)),
    ];
    batch.push(RouteNetlinkMessage::NewNeighbour(main), CREATE);
    sidecar.execute(&batch)
}

pub(crate) fn remove_port(bridge: &Netlink, port: u32) -> io::Result<()> {
    let mut batch = Batch::default();
    batch.push(RouteNetlinkMessage::DelLink(link(port_index(port))), 0);
    bridge.execute(&batch)
}

fn port_index(port: u32) -> u32 {
    BRIDGE.index + 1 + port
}

fn add_port(
    bridge: &Netlink,
    port: u32,
    container: &Netlink,
    device: Device,
    address: Ipv4Addr,
) -> io::Result<()> {
    let mut near = link(port_index(port));
    near.attributes
        .push(LinkAttribute::Controller(BRIDGE.index));
    add_veth(bridge, near, container, device, address)?;
    let mut batch = Batch::default();
    raise(&mut batch, port_index(port));
    bridge.execute(&batch)
}

/// Makes a veth with the end `near` in the namespace of `here`, and `far` in that of `there`.
fn add_veth(
    here: &Netlink,
    mut near: LinkMessage,
    there: &Netlink,
    far: Device,
    far_address: Ipv4Addr,
) -> io::Result<()> {
    let namespace = sandlot_sys::network_namespace_of(there)?;
    let mut peer = new_link(far);
    peer.attributes.extend([
        LinkAttribute::Address(hardware_address(far_address)),
        LinkAttribute::NetNsFd(namespace.as_raw_fd()),
    ]);
    near.attributes.extend([
        LinkAttribute::Mtu(MTU),
        LinkAttribute::LinkInfo(vec![
            LinkInfo::Kind(InfoKind::Veth),
            LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(peer))),
        ]),
    ]);
    let mut batch = Batch::default();
    batch.push(RouteNetlinkMessage::NewLink(near), CREATE);
    here.execute(&batch)?;
    disable_ipv6_address(there, far.index);
    Ok(())
}

fn add_device(socket: &Netlink, device: Device, kind: InfoKind) -> io::Result<()> {
    let mut message = new_link(device);
    let kind = LinkAttribute::LinkInfo(vec![LinkInfo::Kind(kind)]);
    message.attributes.push(kind);
    let mut batch = Batch::default();
    batch.push(RouteNetlinkMessage::NewLink(message), CREATE);
    socket.execute(&batch)
}

/// Programs take a link-local address as a sign that IPv6 works. Call it while the device is down.
fn disable_ipv6_address(socket: &Netlink, index: u32) {
    let mode = vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)];
    let mut message = link(index);
    message.attributes = vec![LinkAttribute::AfSpecUnspec(vec![AfSpecUnspec::Inet6(mode)])];
    let mut batch = Batch::default();
    batch.push(RouteNetlinkMessage::SetLink(message), 0);
    // It fails on a kernel without IPv6, where there is nothing to disable.
    let _ = socket.execute(&batch);
}

fn configure_eth0(batch: &mut Batch, address: Ipv4Addr) {
    raise(batch, ETH0.index);
    add_address(batch, ETH0.index, in_subnet(address));
    let mut route = route(Ipv4Net::default(), ETH0.index, address);
    route.header.scope = RouteScope::Universe;
    let gateway = RouteAttribute::Gateway(RouteAddress::Inet(HOST_ALIAS));
    route.attributes.push(gateway);
    batch.push(RouteNetlinkMessage::NewRoute(route), CREATE);
}

fn raise(batch: &mut Batch, index: u32) {
    let mut message = link(index);
    message.header.flags = LinkFlags::Up;
    message.header.change_mask = LinkFlags::Up;
    batch.push(RouteNetlinkMessage::SetLink(message), 0);
}

fn add_address(batch: &mut Batch, index: u32, address: Ipv4Net) {
    let mut message = AddressMessage::default();
    message.header.family = AddressFamily::Inet;
    message.header.prefix_len = address.prefix_len();
    message.header.index = index;
    message.attributes = vec![AddressAttribute::Local(address.addr().into())];
    batch.push(RouteNetlinkMessage::NewAddress(message), CREATE);
}

fn add_route(batch: &mut Batch, to: Ipv4Net, index: u32, source: Ipv4Addr) {
    let route = route(to, index, source);
    batch.push(RouteNetlinkMessage::NewRoute(route), CREATE);
}

fn route(to: Ipv4Net, index: u32, source: Ipv4Addr) -> RouteMessage {
    let mut route = RouteMessage::default();
    route.header.address_family = AddressFamily::Inet;
    route.header.destination_prefix_length = to.prefix_len();
    route.header.table = libc::RT_TABLE_MAIN;
    route.header.protocol = RouteProtocol::Static;
    route.header.scope = RouteScope::Link;
    route.header.kind = RouteType::Unicast;
    route.attributes = vec![
        RouteAttribute::Destination(RouteAddress::Inet(to.network())),
        RouteAttribute::Oif(index),
        RouteAttribute::PrefSource(RouteAddress::Inet(source)),
    ];
    route
}

fn link(index: u32) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message
}

fn new_link(device: Device) -> LinkMessage {
    let mut message = link(device.index);
    message.attributes = vec![
        LinkAttribute::IfName(device.name.into()),
        LinkAttribute::Mtu(MTU),
    ];
    message
}

fn in_subnet(address: Ipv4Addr) -> Ipv4Net {
    Ipv4Net::new_assert(address, SUBNET.prefix_len())
}

/// Made from the IP address, so that neighbours' ARP caches stay right when that is used again.
fn hardware_address(address: Ipv4Addr) -> Vec<u8> {
    [&[0x02, 0x00], &address.octets()[..]].concat()
}
