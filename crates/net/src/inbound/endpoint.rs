//! The addresses of web endpoints, which the host and every container can dial.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::Range;
use std::sync::Arc;

use ring::digest::{SHA256, digest};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;

use super::listeners::{HostListeners, Listener, Tls};
use crate::policy::Publication;
use crate::policy::ranges::ENDPOINTS;
use crate::{Error, Result};

/// Above the ports that browsers refuse, and below the ephemeral ones.
const PORTS: Range<u16> = 11_000..32_000;

/// Accepts HTTPS for one web endpoint, until it is dropped.
pub struct EndpointListener {
    listener: Listener,
    tls: Arc<Tls>,
    usual: SocketAddrV4,
}

impl EndpointListener {
    pub(crate) async fn open(listeners: &Arc<HostListeners>, label: &str) -> Result<Self> {
        let name = format!("{}.modal.run", label.to_ascii_lowercase());
        let usual = usual_address(label);
        let publication = Publication::Endpoint { name };
        let listener = listeners
            .listen_at(usual, publication.clone())
            .or_else(|_| listeners.listen_at(SocketAddrV4::new(*usual.ip(), 0), publication))
            .map_err(Error::io("listen for a web endpoint"))?;
        let tls = listeners.tls(&listener, &["http/1.1"]).await?;
        Ok(Self {
            listener,
            tls,
            usual,
        })
    }

    /// False if something else had the address that its label leads to.
    pub fn is_at_usual_address(&self) -> bool {
        self.listener.address == self.usual
    }

    /// With no final slash.
    pub fn url(&self) -> String {
        format!("https://{}", self.listener.address)
    }

    /// Waits for a client, and gives its TLS handshake. Run that in a task of its own.
    pub async fn accept(
        &self,
    ) -> impl Future<Output = io::Result<TlsStream<TcpStream>>> + Send + use<> {
        self.tls.clone().accept(self.listener.accept().await)
    }
}

/// It depends on the label alone, so that an endpoint keeps its URL across restarts.
fn usual_address(label: &str) -> SocketAddrV4 {
    let hash = digest(&SHA256, label.as_bytes());
    let hash = hash.as_ref();
    let host = u32::from(ENDPOINTS.network()) + 1 + u32::from(hash[0]) % 254;
    let port = PORTS.start + u16::from_be_bytes([hash[1], hash[2]]) % (PORTS.end - PORTS.start);
    SocketAddrV4::new(Ipv4Addr::from(host), port)
}
