//! The bridge between a sandbox's main container and its sidecars.
//!
//! It has a namespace to itself, so the traffic between two containers passes through no third. It
//! leads nowhere else: each container still has its own rules and proxy for the way out.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::attempts::AttemptLog;
use crate::error::unblock;
use crate::kernel::{Netlink, interface};
use crate::outbound::Outbound;
use crate::policy::ranges::{MAIN, SIDECARS};
use crate::{Error, Result};

const MAIN_NAME: &str = "main";

pub struct Bridge {
    /// The only thing that keeps the bridge's namespace alive.
    socket: Netlink,
    ports: Mutex<Ports>,
    /// The main container's, to which sidecars add.
    pub(crate) attempts: Arc<Mutex<AttemptLog>>,
}

#[derive(Default)]
struct Ports {
    sidecars: HashMap<u32, Sidecar>,
    last_number: u32,
}

struct Sidecar {
    name: String,
    address: Ipv4Addr,
    outbound: Weak<Outbound>,
}

/// A sidecar's place on the bridge. Dropping it frees the name and the address.
pub(crate) struct Port {
    pub bridge: Arc<Bridge>,
    number: u32,
    pub address: Ipv4Addr,
}

impl Bridge {
    /// `socket` is a `NETLINK_ROUTE` socket in a new, empty network namespace.
    pub(crate) async fn create(
        socket: OwnedFd,
        in_main: Netlink,
        attempts: Arc<Mutex<AttemptLog>>,
    ) -> Result<Arc<Self>> {
        let socket = unblock(move || {
            let socket = Netlink::from(socket);
            interface::add_bridge(&socket)
                .and_then(|()| interface::connect_main(&socket, &in_main))
                .map_err(Error::Veth)?;
            Ok(socket)
        });
        Ok(Arc::new(Self {
            socket: socket.await?,
            ports: Mutex::default(),
            attempts,
        }))
    }

    pub(crate) fn reserve(self: &Arc<Self>, name: String) -> Result<Port> {
        let mut ports = self.ports.lock();
        let number = ports.last_number + 1;
        // Addresses are used in rotation, so that an ended sidecar's does not lead straight to the next.
        let (all, count) = (SIDECARS.hosts(), SIDECARS.hosts().count());
        let mut candidates = all.cycle().skip((number as usize - 1) % count).take(count);
        let is_free = |address: &_| ports.sidecars.values().all(|used| used.address != *address);
        let address = candidates.find(is_free).ok_or(Error::TooMany {
            what: "sidecars",
            count: count + 1,
            limit: count,
        })?;
        ports.last_number = number;
        ports.sidecars.insert(
            number,
            Sidecar {
                name,
                address,
                outbound: Weak::new(),
            },
        );
        Ok(Port {
            bridge: self.clone(),
            number,
            address,
        })
    }

    pub(crate) fn sidecars(&self) -> Vec<Arc<Outbound>> {
        let ports = self.ports.lock();
        ports
            .sidecars
            .values()
            .filter_map(|it| it.outbound.upgrade())
            .collect()
    }

    /// The address of the running container called `name`. DNS ignores letter case, so of names
    /// that differ only in case the oldest wins.
    pub(crate) fn address_of(&self, name: &str) -> Option<Ipv4Addr> {
        if name == MAIN_NAME {
            return Some(MAIN);
        }
        let ports = self.ports.lock();
        let named = (ports.sidecars.iter()).filter(|(_, it)| it.name.eq_ignore_ascii_case(name));
        let (_, oldest) = named.min_by_key(|(number, _)| **number)?;
        Some(oldest.address)
    }
}

impl Port {
    /// Lets a reader of the sandbox's attempts take in those that are queued for this sidecar.
    pub fn register(&self, outbound: &Arc<Outbound>) {
        if let Some(sidecar) = self.bridge.ports.lock().sidecars.get_mut(&self.number) {
            sidecar.outbound = Arc::downgrade(outbound);
        }
    }

    /// Blocks. `sidecar` is a `NETLINK_ROUTE` socket in the sidecar's namespace.
    pub fn connect(&self, sidecar: &Netlink) -> Result<()> {
        interface::connect_sidecar(&self.bridge.socket, self.number, sidecar, self.address)
            .map_err(Error::Veth)
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.bridge.ports.lock().sidecars.remove(&self.number);
        let (bridge, number) = (self.bridge.clone(), self.number);
        // A socket that lingers would keep the sidecar's namespace, and its address, on the bridge.
        if let Ok(tasks) = tokio::runtime::Handle::try_current() {
            tasks.spawn_blocking(move || interface::remove_port(&bridge.socket, number));
        }
    }
}
