//! The host's side of all tunnels: their addresses and their TLS.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::OnceCell;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::Authority;
use crate::error::unblock;
use crate::policy::TLS_PORT;
use crate::relay::{close_gently, prepare};
use crate::{Error, MAX_CONNECTIONS, Result};

const POOL_SIZE: u8 = 32;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Front {
    authority_folder: PathBuf,
    tls: OnceCell<ServerConfig>,
    /// Addresses take turns, so that an ended sandbox's URL does not lead straight to the next.
    turn: AtomicUsize,
}

pub(super) struct Listener {
    pub socket: TcpListener,
    pub address: SocketAddrV4,
}

impl Front {
    pub fn new(authority_folder: PathBuf) -> Self {
        Self {
            authority_folder,
            tls: OnceCell::new(),
            turn: AtomicUsize::new(0),
        }
    }

    /// 127.0.0.1 is not among them, so `--allow-host` never leads into another sandbox.
    pub fn addresses() -> impl Iterator<Item = Ipv4Addr> + Clone {
        (0..POOL_SIZE).map(Self::address)
    }

    fn address(index: u8) -> Ipv4Addr {
        Ipv4Addr::new(127, 77, 0, index + 1)
    }

    pub(super) async fn tls(&self, protocols: &[&str]) -> Result<Tls> {
        let issue = || {
            let folder = self.authority_folder.clone();
            unblock(move || Authority::open(&folder)?.server_config(Self::addresses()))
        };
        let mut config = self.tls.get_or_try_init(issue).await?.clone();
        config.alpn_protocols = protocols
            .iter()
            .map(|protocol| protocol.as_bytes().to_vec())
            .collect();
        Ok(Tls(Arc::new(config).into()))
    }

    /// Takes port 443 if it can, for clients that drop the port from a tunnel's address.
    pub(super) fn listen_for_tls(&self) -> Result<Listener> {
        for _ in 0..POOL_SIZE {
            match listen(self.next_address(), TLS_PORT) {
                Ok(listener) => return Ok(listener),
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                Err(_) => break,
            }
        }
        self.listen()
    }

    pub(super) fn listen(&self) -> Result<Listener> {
        listen(self.next_address(), 0).map_err(Error::io("listen for a tunnel"))
    }

    fn next_address(&self) -> Ipv4Addr {
        Self::address((self.turn.fetch_add(1, Ordering::Relaxed) % usize::from(POOL_SIZE)) as u8)
    }
}

fn listen(address: Ipv4Addr, port: u16) -> io::Result<Listener> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    prepare(&socket)?;
    socket.bind((address, port).into())?;
    let address = SocketAddrV4::new(address, socket.local_addr()?.port());
    Ok(Listener {
        socket: socket.listen(MAX_CONNECTIONS as u32)?,
        address,
    })
}

#[derive(Clone)]
pub(super) struct Tls(TlsAcceptor);

impl Tls {
    pub async fn accept(self, client: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        // TLS marks its own clean end.
        close_gently(&client);
        timeout(HANDSHAKE_TIMEOUT, self.0.accept(client)).await?
    }
}
