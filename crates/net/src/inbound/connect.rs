//! The HTTPS proxy that lets a connect token's bearer reach a server in the sandbox.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{
    AUTHORIZATION, CONNECTION, COOKIE, SET_COOKIE, TRAILER, UPGRADE, WWW_AUTHENTICATE,
};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::net::TcpStream;

use super::Inbound;
use super::listeners::Tls;
use super::token::{Grant, Signer};
use crate::Result;

/// The name of both the query parameter and the cookie, with its `=`.
const TOKEN_PREFIX: &str = "_modal_connect_token=";
const VERIFIED_DATA: &str = "x-verified-user-data";

type Reply = Response<Either<Incoming, Full<Bytes>>>;
/// Both ends of a WebSocket, once the server has agreed to one.
type Upgrade = Mutex<Option<(OnUpgrade, OnUpgrade)>>;

#[derive(Clone, Debug)]
pub struct ConnectToken {
    pub url: String,
    pub token: String,
}

/// A sandbox's listener for all of its tokens.
pub(crate) struct TokenProxy {
    url: String,
    signer: Signer,
    tls: Arc<Tls>,
    inbound: Arc<Inbound>,
}

impl TokenProxy {
    pub async fn open(inbound: &Arc<Inbound>) -> Result<Arc<Self>> {
        let listener = inbound.listeners.listen(inbound.publication.clone())?;
        let proxy = Arc::new(Self {
            url: format!("https://{}", listener.address),
            signer: Signer::new(),
            tls: inbound.listeners.tls(&listener, &["http/1.1"]).await?,
            inbound: inbound.clone(),
        });
        let served = proxy.clone();
        inbound.serve(listener, move |_, client| served.clone().carry(client));
        Ok(proxy)
    }

    pub fn token(&self, port: u16, metadata: &str) -> Result<ConnectToken> {
        Ok(ConnectToken {
            url: self.url.clone(),
            token: self.signer.sign(&Grant::new(port, metadata)?),
        })
    }

    async fn carry(self: Arc<Self>, client: TcpStream) -> io::Result<()> {
        let client = TokioIo::new(self.tls.clone().accept(client).await?);
        let upgrade = Arc::new(Upgrade::default());
        let service = service_fn(|request| {
            let (this, upgrade) = (self.clone(), upgrade.clone());
            async move { Ok::<_, Infallible>(this.respond(request, &upgrade).await) }
        });
        let mut server = hyper::server::conn::http1::Builder::new();
        server
            .timer(TokioTimer::new())
            .title_case_headers(true)
            .preserve_header_case(true);
        server
            .serve_connection(client, service)
            .with_upgrades()
            .await
            .map_err(io::Error::other)?;

        let Some((client, server)) = upgrade.lock().take() else {
            return Ok(());
        };
        let (client, server) = tokio::try_join!(client, server).map_err(io::Error::other)?;
        tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server))
            .await
            .map(drop)
    }

    async fn respond(&self, mut request: Request<Incoming>, upgrade: &Upgrade) -> Reply {
        let Some((grant, cookie)) = take_token(&self.signer, &mut request) else {
            let mut reply = plain(
                StatusCode::UNAUTHORIZED,
                "A valid connect token is required.\n".to_owned(),
            );
            reply
                .headers_mut()
                .insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            return reply;
        };
        if request.method() == Method::CONNECT {
            return plain(
                StatusCode::METHOD_NOT_ALLOWED,
                "Only HTTP and WebSocket are carried.\n".to_owned(),
            );
        }
        let is_websocket = set_verified_data(request.headers_mut(), grant.metadata);
        let client = hyper::upgrade::on(&mut request);
        let mut reply = match self.forward(grant.port, request).await {
            Ok(mut reply) if reply.status() == StatusCode::SWITCHING_PROTOCOLS && is_websocket => {
                *upgrade.lock() = Some((client, hyper::upgrade::on(&mut reply)));
                reply.map(Either::Left)
            }
            Ok(reply) => reply.map(Either::Left),
            Err(cause) => {
                let text = format!(
                    "No answer from port {} of the sandbox: {cause}.\n",
                    grant.port
                );
                plain(StatusCode::BAD_GATEWAY, text)
            }
        };
        if let Some(cookie) = cookie {
            reply.headers_mut().append(SET_COOKIE, cookie);
        }
        reply
    }

    async fn forward(
        &self,
        port: u16,
        request: Request<Incoming>,
    ) -> io::Result<Response<Incoming>> {
        let server = TokioIo::new(self.inbound.dial(port).await?);
        let mut client = hyper::client::conn::http1::Builder::new();
        client.title_case_headers(true).preserve_header_case(true);
        let (mut sender, connection) = client.handshake(server).await.map_err(io::Error::other)?;
        // It ends when the reply's body is finished or dropped.
        tokio::spawn(connection.with_upgrades());
        sender.send_request(request).await.map_err(io::Error::other)
    }
}

fn plain(status: StatusCode, text: String) -> Reply {
    let mut reply = Response::new(Either::Right(text.into()));
    *reply.status_mut() = status;
    reply
}

/// Finds a valid token, and removes ours from the request: the server inside is not to learn them.
/// A token in the query also yields the cookie to set.
fn take_token<B>(
    signer: &Signer,
    request: &mut Request<B>,
) -> Option<(Grant, Option<HeaderValue>)> {
    let (query_tokens, query) = split_tokens(request.uri().query().unwrap_or_default().split('&'));
    if !query_tokens.is_empty() {
        let separator = if query.is_empty() { "" } else { "?" };
        *request.uri_mut() = [request.uri().path(), separator, &query.join("&")]
            .concat()
            .parse()
            .ok()?;
    }

    let headers = request.headers_mut();
    let lines: Vec<_> = headers
        .get_all(COOKIE)
        .iter()
        .map(|line| String::from_utf8_lossy(line.as_bytes()))
        .collect();
    let (cookie_tokens, cookies) =
        split_tokens(lines.iter().flat_map(|line| line.split(';')).map(str::trim));
    if !cookie_tokens.is_empty() {
        headers.remove(COOKIE);
        if !cookies.is_empty() {
            headers.insert(COOKIE, cookies.join("; ").try_into().ok()?);
        }
    }

    let bearer = headers.get(AUTHORIZATION).and_then(|value| {
        let (scheme, token) = value.to_str().ok()?.split_once(' ')?;
        scheme
            .eq_ignore_ascii_case("bearer")
            .then(|| signer.verify(token.trim()))?
    });
    if let Some(grant) = bearer {
        headers.remove(AUTHORIZATION);
        return Some((grant, None));
    }
    let from_query = query_tokens.iter().find_map(|token| {
        let grant = signer.verify(token)?;
        Some((
            grant,
            format!("{TOKEN_PREFIX}{token}; Path=/; Secure; HttpOnly")
                .try_into()
                .ok(),
        ))
    });
    from_query.or_else(|| {
        cookie_tokens
            .iter()
            .find_map(|token| Some((signer.verify(token)?, None)))
    })
}

/// The tokens among `name=value` pairs, and the other pairs.
fn split_tokens<'a>(pairs: impl Iterator<Item = &'a str>) -> (Vec<String>, Vec<String>) {
    let (mut tokens, mut others) = (Vec::new(), Vec::new());
    for pair in pairs {
        match pair.strip_prefix(TOKEN_PREFIX) {
            Some(token) => tokens.push(token.to_owned()),
            None => others.push(pair.to_owned()),
        }
    }
    (tokens, others)
}

/// Makes `metadata` the only verified data that the server can see. True for a WebSocket request.
fn set_verified_data(headers: &mut HeaderMap, metadata: Option<HeaderValue>) -> bool {
    // CGI and WSGI servers read `_` as `-`.
    let lookalikes: Vec<_> = headers
        .keys()
        .filter(|name| name.as_str().replace('_', "-") == VERIFIED_DATA)
        .cloned()
        .collect();
    for name in lookalikes {
        headers.remove(name);
    }
    // Undeclared trailers are not forwarded.
    headers.remove(TRAILER);
    // After any other upgrade, such as h2c, the caller could send requests that nobody checks.
    let is_websocket = headers
        .remove(UPGRADE)
        .is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"));
    headers.remove(CONNECTION);
    if is_websocket {
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    }
    if let Some(metadata) = metadata {
        headers.insert(VERIFIED_DATA, metadata);
    }
    is_websocket
}
