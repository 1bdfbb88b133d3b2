//! The host's side of all tunnels and web endpoints: their addresses and their TLS.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::OnceCell;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::Authority;
use super::pool::AddressPool;
use crate::error::unblock;
use crate::policy::{Publication, TLS_PORT};
use crate::relay::{close_gently, prepare};
use crate::{ACCEPT_BACKOFF, Error, MAX_CONNECTIONS, Result};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// Another daemon may have port 443 of an address. A server on 0.0.0.0 has it on all of them.
const TRIES_FOR_TLS_PORT: usize = 4;

pub(crate) struct HostListeners {
    authority_folder: PathBuf,
    authority: OnceCell<Arc<Authority>>,
    pool: Mutex<AddressPool>,
    published: Mutex<HashMap<SocketAddrV4, Publication>>,
}

/// Dropping it withdraws the address from containers, and returns it to the pool.
pub(super) struct Listener {
    socket: TcpListener,
    pub address: SocketAddrV4,
    owner: Arc<HostListeners>,
    is_from_pool: bool,
}

impl HostListeners {
    pub fn new(authority_folder: PathBuf, has_proxy: bool) -> Self {
        Self {
            authority_folder,
            authority: OnceCell::new(),
            pool: Mutex::new(AddressPool::new(has_proxy)),
            published: Mutex::default(),
        }
    }

    pub fn publication(&self, address: SocketAddrV4) -> Option<Publication> {
        self.published.lock().get(&address).cloned()
    }

    pub fn has_endpoints(&self) -> bool {
        let is_endpoint = |it: &Publication| matches!(it, Publication::Endpoint { .. });
        self.published.lock().values().any(is_endpoint)
    }

    pub async fn authority(&self) -> Result<&Arc<Authority>> {
        let folder = self.authority_folder.clone();
        let open = || unblock(move || Authority::open(&folder).map(Arc::new));
        self.authority.get_or_try_init(open).await
    }

    pub(super) async fn tls(
        &self,
        listener: &Listener,
        protocols: &'static [&'static str],
    ) -> Result<Arc<Tls>> {
        Ok(Arc::new(Tls {
            authority: self.authority().await?.clone(),
            address: *listener.address.ip(),
            protocols,
            acceptor: OnceCell::new(),
        }))
    }

    /// Takes port 443 if it can, for clients that drop the port from a tunnel's address.
    pub(super) fn listen_for_tls(self: &Arc<Self>, publication: Publication) -> Result<Listener> {
        for _ in 0..TRIES_FOR_TLS_PORT {
            match self.listen_in_pool(TLS_PORT, publication.clone()) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                Err(_) => break,
                Ok(listener) => return Ok(listener),
            }
        }
        self.listen(publication)
    }

    pub(super) fn listen(self: &Arc<Self>, publication: Publication) -> Result<Listener> {
        self.listen_in_pool(0, publication)
            .map_err(Error::io("listen for a tunnel"))
    }

    fn listen_in_pool(
        self: &Arc<Self>,
        port: u16,
        publication: Publication,
    ) -> io::Result<Listener> {
        let taken = self.pool.lock().take();
        let address = taken.unwrap_or_else(|| self.pool.lock().any());
        let listener = self.listen_at(SocketAddrV4::new(address, port), publication);
        let mut listener = listener.inspect_err(|_| {
            if let Some(address) = taken {
                self.pool.lock().give_back(address);
            }
        })?;
        listener.is_from_pool = taken.is_some();
        Ok(listener)
    }

    pub(super) fn listen_at(
        self: &Arc<Self>,
        mut address: SocketAddrV4,
        publication: Publication,
    ) -> io::Result<Listener> {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        prepare(&socket)?;
        socket.bind(address.into())?;
        address.set_port(socket.local_addr()?.port());
        let socket = socket.listen(MAX_CONNECTIONS as u32)?;
        self.published.lock().insert(address, publication);
        Ok(Listener {
            socket,
            address,
            owner: self.clone(),
            is_from_pool: false,
        })
    }
}

impl Listener {
    pub async fn accept(&self) -> TcpStream {
        loop {
            match self.socket.accept().await {
                Ok((client, _)) => return client,
                Err(_) => tokio::time::sleep(ACCEPT_BACKOFF).await,
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.owner.published.lock().remove(&self.address);
        if self.is_from_pool {
            self.owner.pool.lock().give_back(*self.address.ip());
        }
    }
}

/// The server's side of TLS for one listener. Its certificate is made at the first connection.
pub(super) struct Tls {
    authority: Arc<Authority>,
    address: Ipv4Addr,
    protocols: &'static [&'static str],
    acceptor: OnceCell<TlsAcceptor>,
}

impl Tls {
    pub async fn accept(self: Arc<Self>, client: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        // TLS marks its own clean end.
        close_gently(&client);
        let issue = async || {
            let mut config = self.authority.server_config(self.address)?;
            config.alpn_protocols = self.protocols.iter().map(|&name| name.into()).collect();
            Ok::<_, Error>(Arc::new(config).into())
        };
        let acceptor = self.acceptor.get_or_try_init(issue).await;
        let acceptor = acceptor
            .inspect_err(|error| tracing::warn!("{error}"))
            .map_err(io::Error::other)?;
        timeout(HANDSHAKE_TIMEOUT, acceptor.accept(client)).await?
    }
}
