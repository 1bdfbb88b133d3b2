//! The loopback addresses of tunnels.

use std::collections::VecDeque;
use std::net::Ipv4Addr;

use crate::policy::ranges::TUNNELS;

/// Last octets from 1 to 254.
const PER_BLOCK: u32 = 254;

/// Hands out the address that has been idle longest, so that an ended sandbox's URL does not lead
/// to another sandbox.
pub(crate) struct AddressPool {
    size: u32,
    /// Random, since other daemons use the same addresses.
    first: u32,
    never_used: u32,
    idle: VecDeque<Ipv4Addr>,
}

impl AddressPool {
    /// Behind a proxy the pool is smaller: `no_proxy` must list each address for some clients.
    pub fn new(has_proxy: bool) -> Self {
        let size = PER_BLOCK * if has_proxy { 4 } else { 256 };
        Self {
            size,
            first: rand::random_range(0..size),
            never_used: size,
            idle: VecDeque::new(),
        }
    }

    pub fn addresses(&self) -> impl Iterator<Item = Ipv4Addr> + use<> {
        (0..self.size).map(address)
    }

    /// `None` when every address is in use.
    pub fn take(&mut self) -> Option<Ipv4Addr> {
        if self.never_used == 0 {
            return self.idle.pop_front();
        }
        self.never_used -= 1;
        Some(address((self.first + self.never_used) % self.size))
    }

    pub fn give_back(&mut self, address: Ipv4Addr) {
        self.idle.push_back(address);
    }

    /// An address to share with another tunnel, on a different port.
    pub fn any(&self) -> Ipv4Addr {
        address(rand::random_range(0..self.size))
    }
}

fn address(index: u32) -> Ipv4Addr {
    let offset = index / PER_BLOCK * 256 + index % PER_BLOCK + 1;
    (u32::from(TUNNELS.network()) + offset).into()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_address_is_used_once_and_then_the_longest_idle_comes_first() {
        for (has_proxy, size) in [(false, 65_024), (true, 1016)] {
            let mut pool = AddressPool::new(has_proxy);
            let (first, second) = (pool.take().unwrap(), pool.take().unwrap());
            pool.give_back(second);
            pool.give_back(first);
            let taken: Vec<_> = std::iter::from_fn(|| pool.take()).collect();
            assert_eq!(taken[size - 2..], [second, first]);
            let taken: HashSet<_> = taken.into_iter().collect();
            assert_eq!(taken, pool.addresses().collect());
            assert!(taken.iter().all(|address| TUNNELS.contains(address)));
        }
    }
}
