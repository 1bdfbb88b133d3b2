//! Tunnels from the host's loopback to a sandbox's ports.

use std::io;
use std::sync::Arc;

use tokio::io::{AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;

use super::Inbound;
use super::listeners::Tls;
use crate::relay::{close_gently, prepare, relay};
use crate::{Error, Result};

const MAX_TUNNELS: usize = 100;
/// One TLS record.
const BUFFER_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortKind {
    /// TLS ends at the daemon; the server inside speaks plain text.
    Tls,
    /// The same, offering HTTP/2.
    H2,
    /// Raw TCP, with a TLS tunnel beside it.
    Unencrypted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortSpec {
    pub port: u16,
    pub kind: PortKind,
}

impl PortSpec {
    pub fn parse_port(port: u32) -> Result<u16> {
        u16::try_from(port)
            .ok()
            .filter(|port| *port != 0)
            .ok_or(Error::InvalidPort(port))
    }

    /// Whether one sandbox can have all of `specs`.
    pub fn check_all(specs: &[Self]) -> Result<()> {
        if specs.len() > MAX_TUNNELS {
            return Err(Error::TooMany {
                what: "open ports",
                count: specs.len(),
                limit: MAX_TUNNELS,
            });
        }
        let is_repeated =
            |spec: &&Self| specs.iter().filter(|other| other.port == spec.port).count() > 1;
        specs
            .iter()
            .find(is_repeated)
            .map_or(Ok(()), |spec| Err(Error::DuplicatePort(spec.port)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tunnel {
    pub container_port: u16,
    /// With `port`, where TLS is served.
    pub host: String,
    pub port: u16,
    /// Where raw TCP is served.
    pub tcp: Option<(String, u16)>,
}

pub(crate) async fn open_tunnel(inbound: &Arc<Inbound>, spec: PortSpec) -> Result<Tunnel> {
    let (PortSpec { port, kind }, listeners) = (spec, &inbound.listeners);
    let protocols: &[&str] = match kind {
        PortKind::H2 => &["h2", "http/1.1"],
        PortKind::Tls | PortKind::Unencrypted => &[],
    };
    let secure = listeners.listen_for_tls(inbound.publication.clone())?;
    let tls = listeners.tls(&secure, protocols).await?;
    let mut tunnel = Tunnel {
        container_port: port,
        host: secure.address.ip().to_string(),
        port: secure.address.port(),
        tcp: None,
    };
    inbound.serve(secure, move |inbound, client| {
        carry_tls(inbound, tls.clone(), client, port)
    });
    if kind == PortKind::Unencrypted {
        let raw = listeners.listen(inbound.publication.clone())?;
        tunnel.tcp = Some((raw.address.ip().to_string(), raw.address.port()));
        inbound.serve(raw, move |inbound, client| carry_raw(inbound, client, port));
    }
    Ok(tunnel)
}

async fn carry_raw(inbound: Arc<Inbound>, client: TcpStream, port: u16) -> io::Result<()> {
    let server = inbound.dial(port).await;
    let server = server.inspect_err(|_| close_gently(&client))?;
    prepare(&server)?;
    relay(&client, &server, &inbound.pipes).await;
    Ok(())
}

async fn carry_tls(
    inbound: Arc<Inbound>,
    tls: Arc<Tls>,
    client: TcpStream,
    port: u16,
) -> io::Result<()> {
    let mut client = tls.accept(client).await?;
    let Ok(mut server) = inbound.dial(port).await else {
        return client.shutdown().await;
    };
    copy_bidirectional_with_sizes(&mut client, &mut server, BUFFER_BYTES, BUFFER_BYTES)
        .await
        .map(drop)
}
