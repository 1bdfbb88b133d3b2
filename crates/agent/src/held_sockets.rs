//! The sockets of an idle network, which init keeps so that the daemon need not.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use crate::channel;
use crate::protocol::Event;

#[derive(Default)]
pub struct HeldSockets {
    /// They stay after a release, in case the daemon had no room for them and asks again.
    sockets: Vec<OwnedFd>,
    is_watching: bool,
}

impl HeldSockets {
    pub fn new(sockets: Vec<OwnedFd>) -> Self {
        Self {
            sockets,
            is_watching: true,
        }
    }

    pub fn watched(&self) -> &[OwnedFd] {
        if self.is_watching { &self.sockets } else { &[] }
    }

    pub fn release(&mut self, daemon: &OwnedFd) -> io::Result<()> {
        self.is_watching = false;
        let sockets: Vec<_> = self.sockets.iter().map(OwnedFd::as_fd).collect();
        channel::send(daemon, &Event::SocketsReleased, &sockets)
    }
}
