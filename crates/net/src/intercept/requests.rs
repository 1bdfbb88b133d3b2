//! Serves the HTTP requests of one intercepted connection.

use std::io;
use std::sync::Arc;

use http::header::HOST;
use http::uri::PathAndQuery;
use http::{Method, Request, Response, StatusCode, Uri, Version};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::io::copy_bidirectional;

use super::Requester;
use super::message::{Body, boxed, host_of, own_reply, remove_hop_headers};
use super::session::{Session, SessionLayer};
use super::upstream::{Dialect, Layer};
use crate::stream::BoxStream;

const MAX_STREAMS: u32 = 100;

struct Handler {
    session: Session,
    /// It runs in the connection's own task, so that a new policy can cut it.
    sequel: Mutex<Option<(OnUpgrade, Sequel)>>,
}

/// What a connection carries after its last request.
enum Sequel {
    Tunnel(Session),
    /// A WebSocket, for one.
    Upgrade(OnUpgrade),
}

pub(super) async fn serve(session: Session, client: BoxStream, is_http2: bool) -> io::Result<()> {
    let handler = Arc::new(Handler {
        session,
        sequel: Mutex::default(),
    });
    let (client, shared) = (TokioIo::new(client), handler.clone());
    let service = service_fn(move |request| shared.clone().respond(request));
    let served = if is_http2 {
        let mut server = http2::Builder::new(TokioExecutor::new());
        server
            .max_concurrent_streams(MAX_STREAMS)
            .auto_date_header(false);
        server.serve_connection(client, service).await
    } else {
        let mut server = http1::Builder::new();
        server.title_case_headers(true).preserve_header_case(true);
        server.half_close(true).auto_date_header(false);
        server
            .serve_connection(client, service)
            .with_upgrades()
            .await
    };
    served.map_err(io::Error::other)?;

    let Some((client, sequel)) = handler.sequel.lock().take() else {
        return Ok(());
    };
    let mut client = TokioIo::new(client.await.map_err(io::Error::other)?);
    match sequel {
        Sequel::Tunnel(session) => session.serve(Box::new(client)).await,
        Sequel::Upgrade(server) => {
            let mut server = TokioIo::new(server.await.map_err(io::Error::other)?);
            copy_bidirectional(&mut client, &mut server).await.map(drop)
        }
    }
}

impl Handler {
    /// An error ends the connection, as a server that is down would.
    async fn respond(
        self: Arc<Self>,
        mut request: Request<Incoming>,
    ) -> io::Result<Response<Body>> {
        let (session, proxy) = (&self.session, &self.session.proxy);
        let client = hyper::upgrade::on(&mut request);
        if request.method() == Method::CONNECT {
            return Ok(self.open_tunnel(&request, client));
        }
        let dialect = match request.version() {
            Version::HTTP_2 => Dialect::Http2,
            _ if request.uri().scheme().is_some() => Dialect::Proxy,
            _ => Dialect::Http1,
        };
        let Some(uri) = self.absolute_uri(&request) else {
            return Ok(own_reply(
                StatusCode::BAD_REQUEST,
                "the Host header is not valid",
            ));
        };
        *request.uri_mut() = uri;
        remove_hop_headers(request.headers_mut());
        if let SessionLayer::Tls(Some(name)) = &session.layer {
            // The container's rules, and the secrets of a route, go by the handshake's name.
            if !names_only(&request, name) {
                let text =
                    format!("this connection is to {name}, and the request names another host");
                return Ok(own_reply(StatusCode::MISDIRECTED_REQUEST, &text));
            }
            if let Some(replacements) = proxy.policy().https_route(session.target, name) {
                replacements.apply(request.headers_mut());
            }
        }

        let slot = proxy.requests.clone().acquire_owned().await;
        let (host, port, reported) = (host_of(request.uri()), session.port, proxy.clone());
        let requester = Requester {
            secrets: proxy.secrets.current(),
            report: Arc::new(move |problem| reported.report(&host, port, problem)),
        };
        let live = |request| async move {
            match &session.upstream {
                Some(upstream) => upstream.send(request, dialect).await,
                None => Err(io::ErrorKind::HostUnreachable.into()),
            }
        };
        let answer = proxy
            .interceptor
            .exchange(request.map(boxed), requester, live);
        let mut response = answer.await.or_else(|cause| self.explain(cause))?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let server = hyper::upgrade::on(&mut response);
            *self.sequel.lock() = Some((client, Sequel::Upgrade(server)));
        }
        // The slot is held for as long as the body.
        let holding = move |cause| {
            let _ = &slot;
            cause
        };
        Ok(response.map(|body| body.map_err(holding).boxed_unsync()))
    }

    /// A proxy's client is told yes at once. The real proxy is asked when a request needs it.
    fn open_tunnel(&self, request: &Request<Incoming>, client: OnUpgrade) -> Response<Body> {
        let (session, to) = (&self.session, request.uri());
        let is_plain = session.layer == SessionLayer::Tcp && request.version() != Version::HTTP_2;
        let Some(port) = to.port_u16().filter(|_| is_plain) else {
            let text = "CONNECT is carried only to a proxy with an http:// address";
            session.report(text);
            return own_reply(StatusCode::METHOD_NOT_ALLOWED, text);
        };
        let layer = Layer::Tunnel(to.clone(), request.headers().clone());
        let inner = Session {
            proxy: session.proxy.clone(),
            target: session.target,
            host: host_of(to),
            port,
            layer: SessionLayer::Tunnel,
            upstream: session.upstream.as_ref().map(|it| it.with(layer)),
        };
        *self.sequel.lock() = Some((client, Sequel::Tunnel(inner)));
        Response::default()
    }

    fn absolute_uri(&self, request: &Request<Incoming>) -> Option<Uri> {
        let (session, uri) = (&self.session, request.uri());
        if uri.scheme().is_some() {
            return Some(uri.clone());
        }
        let host = match request.headers().get(HOST) {
            Some(host) => host.to_str().ok()?.to_owned(),
            None => format!("{}:{}", session.host, session.port),
        };
        let is_tls = matches!(session.layer, SessionLayer::Tls(_));
        let path = uri.path_and_query().cloned();
        let absolute = Uri::builder().scheme(if is_tls { "https" } else { "http" });
        let absolute = absolute.path_and_query(path.unwrap_or(PathAndQuery::from_static("/")));
        absolute.authority(host).build().ok()
    }

    /// The client cannot see the server's certificate, so a reply must tell it what was wrong.
    fn explain(&self, cause: io::Error) -> io::Result<Response<Body>> {
        let Some(tls) = cause
            .get_ref()
            .and_then(|it| it.downcast_ref::<rustls::Error>())
        else {
            return Err(cause);
        };
        let text = format!("TLS to {} failed: {tls}", self.session.host);
        self.session.report(&text);
        Ok(own_reply(StatusCode::BAD_GATEWAY, &text))
    }
}

fn names_only(request: &Request<Incoming>, name: &str) -> bool {
    let mut hosts = request.headers().get_all(HOST).iter();
    host_of(request.uri()) == name
        && hosts.all(|host| Uri::try_from(host.as_bytes()).is_ok_and(|uri| host_of(&uri) == name))
}
