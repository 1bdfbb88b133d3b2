//! One sandbox's way in: tunnels, and the HTTP proxy behind connect tokens.

mod authority;
mod connect;
mod endpoint;
mod listeners;
mod pool;
mod token;
mod tunnel;

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use sandlot_sys::{SocketKind, SocketSource};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::policy::Publication;
use crate::relay::{Pipes, prepare};
use crate::{DRAIN_TIME, MAX_CONNECTIONS};
pub(crate) use authority::Authority;
pub use connect::ConnectToken;
pub(crate) use connect::TokenProxy;
pub use endpoint::EndpointListener;
pub(crate) use listeners::HostListeners;
use listeners::Listener;
pub(crate) use pool::AddressPool;
pub(crate) use tunnel::open_tunnel;
pub use tunnel::{PortKind, PortSpec, Tunnel};

pub(crate) struct Inbound {
    pub sockets: Arc<dyn SocketSource>,
    pub listeners: Arc<HostListeners>,
    pub publication: Publication,
    pub pipes: Pipes,
    /// The number of open connections.
    pub open: watch::Sender<usize>,
    pub closed: CancellationToken,
}

/// One of a sandbox's open connections.
struct Slot(watch::Sender<usize>);

impl Slot {
    fn take(open: &watch::Sender<usize>) -> Option<Self> {
        let taken = open.send_if_modified(|count| {
            let has_room = *count < MAX_CONNECTIONS;
            *count += usize::from(has_room);
            has_room
        });
        taken.then(|| Self(open.clone()))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

/// A new TCP socket in a container's namespace.
pub(crate) async fn socket_inside(source: &dyn SocketSource) -> io::Result<TcpSocket> {
    let socket = source.open_socket(SocketKind::Tcp).await?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    Ok(TcpSocket::from_std_stream(socket.into()))
}

impl Inbound {
    pub async fn dial(&self, port: u16) -> io::Result<TcpStream> {
        let stream = socket_inside(&*self.sockets)
            .await?
            .connect((Ipv4Addr::LOCALHOST, port).into())
            .await?;
        // With nothing listening, a socket that draws the same port for itself connects to itself.
        if stream.local_addr()?.port() == port {
            prepare(&stream)?;
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    pub async fn listen_inside(&self) -> io::Result<TcpListener> {
        let socket = socket_inside(&*self.sockets).await?;
        socket.bind(SocketAddr::from((Ipv4Addr::LOCALHOST, 0)))?;
        socket.listen(MAX_CONNECTIONS as u32)
    }

    /// Hands each of `listener`'s connections to `carry`, until the sandbox ends.
    fn serve<F>(
        self: &Arc<Self>,
        listener: Listener,
        carry: impl Fn(Arc<Self>, TcpStream) -> F + Send + 'static,
    ) where
        F: Future<Output = io::Result<()>> + Send + 'static,
    {
        let this = self.clone();
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(async move {
            loop {
                let client = listener.accept().await;
                let Some(slot) = Slot::take(&this.open) else {
                    continue;
                };
                let (carried, closed) = (carry(this.clone(), client), this.closed.clone());
                tokio::spawn(async move {
                    let _slot = slot;
                    tokio::select! {
                        _ = carried => {}
                        () = async { closed.cancelled().await; sleep(DRAIN_TIME).await } => {}
                    }
                });
            }
        }));
    }
}
