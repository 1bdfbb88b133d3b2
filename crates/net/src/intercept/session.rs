//! One intercepted connection: finds out what it speaks, and ends TLS.

use std::future::pending;
use std::io;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, copy_bidirectional};
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;

use super::upstream::{Layer, Upstream};
use super::{OpenRecording, requests};
use crate::hello;
use crate::outbound::Proxy;
use crate::policy::TLS_PORT;
use crate::stream::{BoxStream, unread};

const HTTP_PORT: u16 = 80;
const TLS_HANDSHAKE: u8 = 0x16;
const HTTP_PROTOCOLS: [&[u8]; 3] = [b"h2", b"http/1.1", b"http/1.0"];
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0";
const MAX_REQUEST_LINE: usize = 64 << 10;
/// A client that is silent for so long may be waiting for the server to speak first.
const SILENCE: Duration = Duration::from_millis(200);

pub(crate) struct Session {
    pub(super) proxy: Arc<Proxy>,
    /// What the container dialled.
    pub(super) target: SocketAddrV4,
    /// The server, as well as it is known before a request names it.
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) layer: SessionLayer,
    /// `None` if only a mock or the recording can answer.
    pub(super) upstream: Option<Upstream>,
}

/// What the session's bytes are wrapped in.
#[derive(Clone, PartialEq)]
pub(super) enum SessionLayer {
    Tcp,
    /// With the server name of the handshake.
    Tls(Option<String>),
    /// Opened by a `CONNECT` request.
    Tunnel,
}

impl Session {
    pub fn new(
        proxy: Arc<Proxy>,
        target: SocketAddrV4,
        host: String,
        dial: Option<SocketAddrV4>,
    ) -> Self {
        Self {
            proxy,
            target,
            host,
            port: target.port(),
            layer: SessionLayer::Tcp,
            upstream: dial.map(Upstream::new),
        }
    }

    /// Boxed, since TLS and a tunnel each hold another session.
    pub fn serve(self, mut client: BoxStream) -> BoxFuture<'static, io::Result<()>> {
        Box::pin(async move {
            let mut read = Vec::with_capacity(4096);
            tokio::select! {
                biased;
                count = client.read_buf(&mut read) => drop(count?),
                server = self.greeting() => return self.relay_other(client, server?).await,
            }
            match read.first().copied() {
                None => Ok(()),
                Some(TLS_HANDSHAKE) if !matches!(self.layer, SessionLayer::Tls(_)) => {
                    self.serve_tls(client, read).await
                }
                Some(_) if starts_with_request(&mut client, &mut read).await? => {
                    let is_http2 = read.starts_with(HTTP2_PREFACE);
                    requests::serve(self, unread(read, client), is_http2).await
                }
                Some(_) => self.relay_other(unread(read, client), None).await,
            }
        })
    }

    async fn serve_tls(self, mut client: BoxStream, mut read: Vec<u8>) -> io::Result<()> {
        let hello = hello::read(&mut client, &mut read).await;
        let client = unread(read, client);
        let is_http = |protocol: &Vec<u8>| HTTP_PROTOCOLS.contains(&protocol.as_slice());
        let Some(hello) =
            hello.filter(|it| it.protocols.is_empty() || it.protocols.iter().any(is_http))
        else {
            return self.relay_other(client, None).await;
        };
        // A client names the server unless it was given an address.
        let host = hello.name.clone().unwrap_or_else(|| match self.layer {
            SessionLayer::Tunnel => self.host.clone(),
            _ => self.target.ip().to_string(),
        });
        let interceptor = &self.proxy.interceptor;
        let authority = interceptor.authority().await.map_err(io::Error::other)?;
        let mut config = authority.server_config(&host)?;
        config.alpn_protocols = HTTP_PROTOCOLS.map(Vec::from).into();
        let upstream = match &self.upstream {
            Some(upstream) => {
                let name = ServerName::try_from(host.clone()).map_err(io::Error::other)?;
                let roots = interceptor.roots().await.map_err(io::Error::other)?;
                Some(upstream.with(Layer::Tls(name, roots)))
            }
            None => None,
        };
        let inner = Self {
            host,
            layer: SessionLayer::Tls(hello.name),
            upstream,
            ..self
        };
        match TlsAcceptor::from(Arc::new(config)).accept(client).await {
            Ok(client) => inner.serve(Box::new(client)).await,
            Err(cause) => {
                inner.report(&format!(
                    "a client of {} broke off the TLS handshake. It may pin a certificate, or read \
                     none of the variables that name sandlot's authority",
                    inner.host
                ));
                Err(cause)
            }
        }
    }

    /// Resolves if the protocol is one in which the server speaks first, as in SMTP or MySQL. Gives
    /// the connection to that server, if there can be one.
    async fn greeting(&self) -> io::Result<Option<BoxStream>> {
        let expects_http = match &self.proxy.interceptor.recording {
            _ if [HTTP_PORT, TLS_PORT].contains(&self.port) => true,
            Some(OpenRecording::Recorder(_)) => self.upstream.is_none(),
            Some(OpenRecording::Replay(replay)) => replay.index.has_port(self.port),
            None => true,
        };
        if expects_http || self.proxy.interceptor.mocks.port_of(&self.host).is_some() {
            return pending().await;
        }
        sleep(SILENCE).await;
        let Some(upstream) = &self.upstream else {
            return Ok(None);
        };
        let (mut server, mut greeting) = (upstream.connect(false).await?.0, Vec::new());
        match server.read_buf(&mut greeting).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(Some(unread(greeting, server))),
        }
    }

    /// Another protocol than HTTP passes only where nothing but `--record` asked for interception.
    async fn relay_other(
        &self,
        mut client: BoxStream,
        server: Option<BoxStream>,
    ) -> io::Result<()> {
        let (host, port) = (&self.host, self.port);
        self.report(&format!(
            "the connection to {host}:{port} is neither HTTP nor HTTPS"
        ));
        let is_routed = self.proxy.policy().https_route(self.target, host).is_some();
        let mut server = match (server, &self.upstream) {
            (Some(server), _) => server,
            (None, Some(upstream)) if !is_routed => upstream.connect(false).await?.0,
            _ => return Ok(()),
        };
        copy_bidirectional(&mut client, &mut server).await.map(drop)
    }

    pub(super) fn report(&self, problem: &str) {
        self.proxy.report(&self.host, self.port, problem);
    }
}

/// Reads on until the first line is known to be, or not to be, that of an HTTP request.
async fn starts_with_request(client: &mut BoxStream, read: &mut Vec<u8>) -> io::Result<bool> {
    let mut checked = 0;
    loop {
        if let Some(end) = read[checked..].iter().position(u8::is_ascii_control) {
            let line = &read[..checked + end];
            return Ok([b" HTTP/1.0", b" HTTP/1.1", b" HTTP/2.0"]
                .iter()
                .any(|it| line.ends_with(*it)));
        }
        checked = read.len();
        let may_be = read[0].is_ascii_uppercase() && checked < MAX_REQUEST_LINE;
        if !may_be || client.read_buf(read).await? == 0 {
            return Ok(false);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn http_is_told_from_other_protocols_byte_by_byte() {
        for (opening, expected) in [
            (&b"GET /a HTTP/1.1\r\n"[..], true),
            (b"PRI * HTTP/2.0\r\n", true),
            (b"GET key\r\n", false),
            (b"SSH-2.0-x\r\n", false),
            (b"AMQP\0", false),
            (b"*1", false),
        ] {
            let (mut near, far) = tokio::io::duplex(1);
            tokio::spawn(async move { near.write_all(&opening[1..]).await });
            let (mut far, mut read): (BoxStream, _) = (Box::new(far), vec![opening[0]]);
            assert_eq!(
                starts_with_request(&mut far, &mut read).await.unwrap(),
                expected
            );
        }
    }
}
