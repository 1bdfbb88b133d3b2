//! One sandbox's network.

use std::io;
use std::sync::Arc;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;

use crate::inbound::Inbound;
use crate::outbound::Outbound;
use crate::policy::Policy;
use crate::{Attempt, ConnectToken, Egress, Error, PortSpec, Result, Tunnel};

/// Dropping it closes all of its sockets.
pub struct Link {
    outbound: Arc<Outbound>,
    inbound: Arc<Inbound>,
    /// Whether [`Self::set_routes`] was used. Held through each replacement, so they take turns.
    governed_by_routes: Mutex<bool>,
    closed: CancellationToken,
}

impl Link {
    pub(crate) fn new(
        outbound: Arc<Outbound>,
        inbound: Arc<Inbound>,
        closed: CancellationToken,
    ) -> Self {
        Self {
            outbound,
            inbound,
            governed_by_routes: Mutex::new(false),
            closed,
        }
    }

    /// Replaces the policy, and cuts the connections that the new one does not allow.
    pub async fn set_egress(&self, egress: Egress) -> Result<()> {
        let governed_by_routes = self.governed_by_routes.lock().await;
        if *governed_by_routes {
            return Err(Error::GovernedByRoutes);
        }
        self.replace(egress).await
    }

    /// The same for a policy made of routes, after which only routes can replace it, as on Modal.
    pub async fn set_routes(&self, egress: Egress) -> Result<()> {
        let mut governed_by_routes = self.governed_by_routes.lock().await;
        self.replace(egress).await?;
        *governed_by_routes = true;
        Ok(())
    }

    async fn replace(&self, egress: Egress) -> Result<()> {
        self.check_open()?;
        let policy = self.outbound.policy();
        if policy.egress == Egress::Blocked {
            return Err(Error::Blocked);
        }
        self.outbound
            .replace_policy(Policy {
                egress,
                ..Policy::clone(&policy)
            })
            .await
    }

    /// Every attempt so far, oldest first. Later calls keep the order and only add or count on.
    pub fn attempts(&self) -> Vec<Attempt> {
        self.outbound.attempts()
    }

    /// Connects to a port of the sandbox's loopback.
    pub async fn dial(&self, port: u16) -> io::Result<TcpStream> {
        self.inbound.dial(port).await
    }

    /// Listens on a free port of the sandbox's loopback.
    pub async fn listen_inside(&self) -> Result<TcpListener> {
        self.inbound
            .listen_inside()
            .await
            .map_err(Error::io("listen inside the sandbox"))
    }

    pub async fn open_tunnels(&self, specs: &[PortSpec]) -> Result<Vec<Tunnel>> {
        self.check_open()?;
        PortSpec::check_all(specs)?;
        let mut tunnels = Vec::new();
        for spec in specs {
            tunnels.push(self.inbound.open_tunnel(*spec).await?);
        }
        Ok(tunnels)
    }

    pub async fn connect_token(&self, port: u16, metadata: &str) -> Result<ConnectToken> {
        self.check_open()?;
        self.inbound.connect_token(port, metadata).await
    }

    /// The number of open inbound connections.
    pub fn open_connections(&self) -> watch::Receiver<usize> {
        self.inbound.open_connections()
    }

    /// Stops listening. Open connections get a moment to deliver the sandbox's last bytes.
    pub fn close(&self) {
        if !self.closed.is_cancelled() {
            self.outbound.catch_up();
            self.closed.cancel();
        }
    }

    fn check_open(&self) -> Result<()> {
        if self.closed.is_cancelled() {
            Err(Error::Closed)
        } else {
            Ok(())
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.close();
    }
}
