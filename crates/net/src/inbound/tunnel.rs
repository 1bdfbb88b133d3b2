//! Tunnels from the host's loopback to a sandbox's ports.

use std::io;
use std::sync::Arc;

use tokio::io::{AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;

use super::Inbound;
use super::front::Tls;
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

impl Inbound {
    pub async fn open_tunnel(
        self: &Arc<Self>,
        PortSpec { port, kind }: PortSpec,
    ) -> Result<Tunnel> {
        let tls = self
            .front
            .tls(if kind == PortKind::H2 {
                &["h2", "http/1.1"]
            } else {
                &[]
            })
            .await?;
        let secure = self.front.listen_for_tls()?;
        self.serve(secure.socket, move |this, client| {
            this.carry_tls(tls.clone(), client, port)
        });
        let mut tcp = None;
        if kind == PortKind::Unencrypted {
            let raw = self.front.listen()?;
            self.serve(raw.socket, move |this, client| this.carry_raw(client, port));
            tcp = Some((raw.address.ip().to_string(), raw.address.port()));
        }
        Ok(Tunnel {
            container_port: port,
            host: secure.address.ip().to_string(),
            port: secure.address.port(),
            tcp,
        })
    }

    async fn carry_raw(self: Arc<Self>, client: TcpStream, port: u16) -> io::Result<()> {
        let server = self
            .dial(port)
            .await
            .inspect_err(|_| close_gently(&client))?;
        prepare(&server)?;
        relay(&client, &server, &self.pipes).await;
        Ok(())
    }

    async fn carry_tls(self: Arc<Self>, tls: Tls, client: TcpStream, port: u16) -> io::Result<()> {
        let mut client = tls.accept(client).await?;
        let Ok(mut server) = self.dial(port).await else {
            return client.shutdown().await;
        };
        copy_bidirectional_with_sizes(&mut client, &mut server, BUFFER_BYTES, BUFFER_BYTES)
            .await
            .map(drop)
    }
}
