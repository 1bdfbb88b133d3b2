//! The daemon's own connections to the server that a container meant.

use std::io;
use std::net::SocketAddrV4;
use std::sync::Arc;

use http::header::{COOKIE, HOST};
use http::uri::PathAndQuery;
use http::{HeaderMap, Method, Request, Response, Uri, Version};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::message::{Body, boxed, remove_hop_headers};
use crate::stream::{BoxStream, allow_unannounced_end};

pub(super) struct Upstream {
    address: SocketAddrV4,
    /// What the container has put between itself and the server, outermost first.
    layers: Vec<Layer>,
    /// The last connection, for the next request.
    kept: Mutex<Option<Sender>>,
}

#[derive(Clone)]
pub(super) enum Layer {
    Tls(ServerName<'static>, Arc<RootCertStore>),
    /// A `CONNECT` request to a proxy.
    Tunnel(Uri, HeaderMap),
}

/// How the container spoke, which the server is then spoken to as well.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Dialect {
    #[default]
    Http1,
    /// With the whole URL in the request line.
    Proxy,
    Http2,
}

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

impl Upstream {
    pub fn new(address: SocketAddrV4) -> Self {
        Self {
            address,
            layers: Vec::new(),
            kept: Mutex::default(),
        }
    }

    pub fn with(&self, layer: Layer) -> Self {
        Self {
            layers: [&self.layers[..], &[layer]].concat(),
            ..Self::new(self.address)
        }
    }

    /// Also tells whether to speak HTTP/2: if that is wanted, and TLS did not settle on another.
    pub async fn connect(&self, wants_http2: bool) -> io::Result<(BoxStream, bool)> {
        let tcp = TcpStream::connect(self.address).await?;
        tcp.set_nodelay(true)?;
        let (mut stream, mut is_http2): (BoxStream, _) = (Box::new(tcp), wants_http2);
        for (position, layer) in self.layers.iter().enumerate() {
            let offers_http2 = wants_http2 && position + 1 == self.layers.len();
            (stream, is_http2) = match layer {
                Layer::Tls(name, roots) => start_tls(stream, name, roots, offers_http2).await?,
                Layer::Tunnel(to, headers) => {
                    (open_tunnel(stream, to, headers).await?, wants_http2)
                }
            };
        }
        Ok((stream, is_http2))
    }

    /// The request's URI is absolute.
    pub async fn send(
        &self,
        mut request: Request<Body>,
        dialect: Dialect,
    ) -> io::Result<Response<Body>> {
        let sender = match self.take_kept() {
            Some(sender) => sender,
            None => self.handshake(dialect == Dialect::Http2).await?,
        };
        let response = match sender {
            Sender::Http1(mut sender) => {
                write_as_http1(&mut request, dialect);
                let response = sender.send_request(request).await;
                *self.kept.lock() = Some(Sender::Http1(sender));
                response
            }
            Sender::Http2(mut sender) => {
                *self.kept.lock() = Some(Sender::Http2(sender.clone()));
                request.headers_mut().remove(HOST);
                sender.send_request(request).await
            }
        };
        let mut response = response.map_err(io::Error::other)?.map(boxed);
        remove_hop_headers(response.headers_mut());
        // Under HTTP/1.0 a body of unknown length could not be told from a cut one.
        *response.version_mut() = Version::HTTP_11;
        Ok(response)
    }

    fn take_kept(&self) -> Option<Sender> {
        let mut kept = self.kept.lock();
        match &*kept {
            Some(Sender::Http2(sender)) if sender.is_ready() => Some(Sender::Http2(sender.clone())),
            Some(Sender::Http1(sender)) if sender.is_ready() => kept.take(),
            _ => None,
        }
    }

    /// The connection's task ends once its senders and responses are dropped.
    async fn handshake(&self, wants_http2: bool) -> io::Result<Sender> {
        let (stream, is_http2) = self.connect(wants_http2).await?;
        if !is_http2 {
            return http1_sender(stream).await.map(Sender::Http1);
        }
        let handshake = http2::handshake(TokioExecutor::new(), TokioIo::new(stream));
        let (sender, connection) = handshake.await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        Ok(Sender::Http2(sender))
    }
}

async fn http1_sender(stream: BoxStream) -> io::Result<http1::SendRequest<Body>> {
    let mut client = http1::Builder::new();
    client.title_case_headers(true).preserve_header_case(true);
    let handshake = client.handshake(TokioIo::new(stream));
    let (sender, connection) = handshake.await.map_err(io::Error::other)?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

fn write_as_http1(request: &mut Request<Body>, dialect: Dialect) {
    let (uri, headers) = (request.uri().clone(), request.headers_mut());
    let host_and_port = uri
        .authority()
        .and_then(|it| it.as_str().rsplit('@').next());
    if let Some(Ok(host)) = host_and_port.map(TryInto::try_into) {
        headers.entry(HOST).or_insert(host);
    }
    // HTTP/2 may split the one header that HTTP/1 allows.
    let cookies: Vec<_> = headers
        .get_all(COOKIE)
        .iter()
        .map(|it| it.as_bytes())
        .collect();
    if cookies.len() > 1
        && let Ok(joined) = cookies.join(&b"; "[..]).try_into()
    {
        headers.insert(COOKIE, joined);
    }
    *request.version_mut() = Version::HTTP_11;
    if dialect != Dialect::Proxy {
        let path = uri.path_and_query().cloned();
        *request.uri_mut() = path.unwrap_or(PathAndQuery::from_static("/")).into();
    }
}

async fn start_tls(
    stream: BoxStream,
    name: &ServerName<'static>,
    roots: &Arc<RootCertStore>,
    offers_http2: bool,
) -> io::Result<(BoxStream, bool)> {
    let mut config = ClientConfig::builder_with_provider(Arc::new(crate::crypto_provider()))
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_root_certificates(roots.clone())
        .with_no_client_auth();
    if offers_http2 {
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    }
    let connector = TlsConnector::from(Arc::new(config));
    let stream = connector.connect(name.clone(), stream).await?;
    let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    Ok((allow_unannounced_end(stream), is_http2))
}

async fn open_tunnel(stream: BoxStream, to: &Uri, headers: &HeaderMap) -> io::Result<BoxStream> {
    let mut request = Request::default();
    *request.method_mut() = Method::CONNECT;
    (*request.uri_mut(), *request.headers_mut()) = (to.clone(), headers.clone());
    let mut sender = http1_sender(stream).await?;
    let response = sender
        .send_request(request)
        .await
        .map_err(io::Error::other)?;
    if !response.status().is_success() {
        return Err(io::Error::other(format!(
            "the proxy answered {}",
            response.status()
        )));
    }
    let tunnel = hyper::upgrade::on(response)
        .await
        .map_err(io::Error::other)?;
    Ok(Box::new(TokioIo::new(tunnel)))
}
