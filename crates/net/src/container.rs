//! One container's network.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use sandlot_sys::SocketKind;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, OnceCell, watch};

use crate::bridge::Port;
use crate::inbound::{Inbound, TokenProxy, open_tunnel};
use crate::outbound::Outbound;
use crate::policy::Policy;
use crate::{
    Attempt, Bridge, ConnectToken, ConnectionFaults, Egress, Error, PortSpec, Result, Secret,
    Tunnel, TunnelGroup,
};

/// The network that a new container is to get.
#[derive(Default)]
pub struct Attachment {
    pub egress: Egress,
    pub layout: Layout,
    pub tunnel_group: TunnelGroup,
    pub faults: Option<ConnectionFaults>,
}

#[derive(Default)]
pub enum Layout {
    /// One namespace holds the workload, the firewall and the proxy.
    #[default]
    Lone,
    /// The workload has a namespace that it may change. A veth joins it to an outer one, which has
    /// the firewall and the proxy.
    Nested,
    /// Like `Lone`, with a port on the sandbox's bridge.
    Sidecar { bridge: Arc<Bridge>, name: String },
}

/// Dropping it closes all of its sockets.
pub struct ContainerNetwork {
    outbound: Arc<Outbound>,
    inbound: Arc<Inbound>,
    token_proxy: OnceCell<Arc<TokenProxy>>,
    /// A main container's, made for its first sidecar.
    bridge: OnceCell<Arc<Bridge>>,
    /// A sidecar's.
    port: parking_lot::Mutex<Option<Arc<Port>>>,
    /// Whether [`Self::set_routes`] was used. It is held through each change of the policy.
    governed_by_routes: Mutex<bool>,
    /// Whether it was created with `allow_tls_decryption`.
    allows_decryption: bool,
}

impl ContainerNetwork {
    pub(crate) fn new(outbound: Arc<Outbound>, inbound: Inbound, port: Option<Arc<Port>>) -> Self {
        port.iter().for_each(|port| port.register(&outbound));
        let allows_decryption = matches!(outbound.proxy.policy().egress, Egress::Decrypting(_));
        let network = Self {
            allows_decryption,
            outbound,
            inbound: Arc::new(inbound),
            token_proxy: OnceCell::new(),
            bridge: OnceCell::new(),
            port: port.into(),
            governed_by_routes: Mutex::new(false),
        };
        network.hide_secrets_of(&network.outbound.proxy.policy().egress);
        network
    }

    /// The bridge for this container's sidecars. The first call makes it, in the new, empty
    /// network namespace of the `NETLINK_ROUTE` socket that `socket` gives.
    pub async fn bridge(
        &self,
        socket: impl Future<Output = io::Result<OwnedFd>>,
    ) -> Result<Arc<Bridge>> {
        let create = async || {
            let in_main = self.inbound.sockets.open_socket(SocketKind::Route);
            let (socket, in_main) = tokio::try_join!(socket, in_main)
                .map_err(Error::io("open sockets for the sidecars' bridge"))?;
            let _changing = self.governed_by_routes.lock().await;
            let policy = Policy {
                is_on_bridge: true,
                ..Policy::clone(&self.outbound.proxy.policy())
            };
            self.outbound.replace_policy(policy).await?;
            let attempts = self.outbound.proxy.attempts.lock().log.clone();
            let bridge = Bridge::create(socket, in_main.into(), attempts).await?;
            Ok(self.outbound.proxy.bridge.get_or_init(|| bridge).clone())
        };
        self.bridge.get_or_try_init(create).await.cloned()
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
        if matches!(
            self.outbound.proxy.policy().egress,
            Egress::ViaSidecar { .. }
        ) {
            return Err(Error::SidecarConflict);
        }
        if matches!(egress, Egress::Decrypting(_)) != self.allows_decryption {
            return Err(Error::DecryptionIsFixed(self.allows_decryption));
        }
        let mut governed_by_routes = self.governed_by_routes.lock().await;
        self.replace(egress).await?;
        *governed_by_routes = true;
        Ok(())
    }

    async fn replace(&self, egress: Egress) -> Result<()> {
        self.check_open()?;
        let policy = self.outbound.proxy.policy();
        if policy.egress == Egress::Blocked {
            return Err(Error::Blocked);
        }
        let egress = match (&policy.egress, egress) {
            (Egress::ViaSidecar { name, .. }, egress) => egress.via_sidecar(name)?,
            (_, egress) => egress,
        };
        self.hide_secrets_of(&egress);
        self.outbound
            .replace_policy(Policy {
                egress,
                ..Policy::clone(&policy)
            })
            .await
    }

    /// Keeps these out of a recording. Call it before a process of the container gets them.
    pub fn hide_secrets(&self, secrets: &[Secret]) {
        let proxy = &self.outbound.proxy;
        if proxy.interceptor.recording.is_some() {
            proxy.secrets.add(secrets);
        }
    }

    fn hide_secrets_of(&self, egress: &Egress) {
        if let Egress::Decrypting(routes) = egress {
            self.hide_secrets(&routes.secrets());
        }
    }

    /// Every attempt so far, those of sidecars included, oldest first.
    /// Later calls keep the order and only add or count on.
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
            tunnels.push(open_tunnel(&self.inbound, *spec).await?);
        }
        Ok(tunnels)
    }

    pub async fn connect_token(&self, port: u16, metadata: &str) -> Result<ConnectToken> {
        self.check_open()?;
        let open = || TokenProxy::open(&self.inbound);
        let proxy = self.token_proxy.get_or_try_init(open).await?;
        proxy.token(port, metadata)
    }

    /// The number of open inbound connections.
    pub fn open_connections(&self) -> watch::Receiver<usize> {
        self.inbound.open.subscribe()
    }

    /// Stops listening. Open connections get a moment to deliver the sandbox's last bytes.
    pub fn close(&self) {
        if !self.inbound.closed.is_cancelled() {
            self.outbound.catch_up();
            self.inbound.closed.cancel();
            self.port.lock().take();
        }
    }

    fn check_open(&self) -> Result<()> {
        if self.inbound.closed.is_cancelled() {
            Err(Error::Closed)
        } else {
            Ok(())
        }
    }
}

impl Drop for ContainerNetwork {
    fn drop(&mut self) {
        self.close();
    }
}
