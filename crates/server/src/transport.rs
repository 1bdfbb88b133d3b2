//! One port for TLS, cleartext HTTP/2 and HTTP/1.1, told apart by the first bytes.

use std::convert::Infallible;
use std::error::Error;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::body::Body;
use http::Request;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use crate::grpc::{self, Caller};
use crate::tokens::header;
use crate::{Server, routes};

const TLS_HANDSHAKE: u8 = 0x16;
const GREETING_TIME: Duration = Duration::from_secs(60);
/// A failed `accept` would otherwise spin while descriptors are short.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);
/// Each takes a descriptor of the daemon, which a function's code must not use up.
const MAX_CONTAINER_CONNECTIONS: usize = 1024;
/// Every sandbox can have a wait and two reads open on one connection.
const MAX_STREAMS: u32 = 20_000;
const STREAM_WINDOW: u32 = 2 << 20;
/// Far above a stream's, so that a command which reads no input stalls only its own.
const CONNECTION_WINDOW: u32 = 256 << 20;
/// The SDK uploads a volume's blocks on 128 connections at once, and each fills its buffer.
const HTTP1_BUFFER: usize = 64 << 10;

type BoxError = Box<dyn Error + Send + Sync>;

/// Serves everyone who connects as `caller`, until `closed`.
pub(crate) async fn serve(
    listener: TcpListener,
    server: Arc<Server>,
    caller: Caller,
    closed: CancellationToken,
) {
    let routes = routes::all(server.clone(), &caller);
    let permits = Arc::new(Semaphore::new(match caller {
        Caller::Owner => Semaphore::MAX_PERMITS,
        Caller::Container(_) => MAX_CONTAINER_CONNECTIONS,
    }));
    while let Some(accepted) = closed.run_until_cancelled(listener.accept()).await {
        let Ok((socket, _)) = accepted else {
            tokio::time::sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        let Ok(permit) = permits.clone().try_acquire_owned() else {
            continue;
        };
        let connection = connection(socket, server.clone(), caller.clone(), routes.clone());
        let closed = closed.clone();
        tokio::spawn(async move {
            if let Some(Err(error)) = closed.run_until_cancelled(connection).await {
                tracing::debug!("a connection ended: {error}");
            }
            drop(permit);
        });
    }
}

async fn connection(
    socket: TcpStream,
    server: Arc<Server>,
    caller: Caller,
    routes: axum::Router,
) -> Result<(), BoxError> {
    socket.set_nodelay(true)?;
    let (address, mut first) = (socket.local_addr()?, [0]);
    timeout(GREETING_TIME, socket.peek(&mut first)).await??;
    let stream = match first {
        [TLS_HANDSHAKE] => {
            let acceptor = TLS.as_ref().map_err(ToString::to_string)?;
            Either::Left(Box::new(
                timeout(GREETING_TIME, acceptor.accept(socket)).await??,
            ))
        }
        _ => Either::Right(socket),
    };
    let warned = grpc::Warned::default();
    let service = hyper::service::service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(warned.clone());
        let (server, caller, routes) = (server.clone(), caller.clone(), routes.clone());
        async move {
            if header(request.headers(), "content-type")
                .is_some_and(|kind| kind.starts_with("application/grpc"))
            {
                Ok::<_, Infallible>(
                    grpc::handle(server, caller, address, request)
                        .await
                        .map(Body::new),
                )
            } else {
                routes.oneshot(request).await
            }
        }
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .max_buf_size(HTTP1_BUFFER);
    builder
        .http2()
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(STREAM_WINDOW / 4);
    builder
        .serve_connection(TokioIo::new(stream), service)
        .await
}

/// Older SDKs insist on TLS for the router, and take any certificate from a local one.
static TLS: LazyLock<Result<TlsAcceptor, BoxError>> = LazyLock::new(|| {
    let made =
        rcgen::generate_simple_self_signed(["localhost".to_owned(), "127.0.0.1".to_owned()])?;
    let key = rustls::pki_types::PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let mut config =
        rustls::ServerConfig::builder_with_provider(Arc::new(sandlot_net::crypto_provider()))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![made.cert.der().clone()], key.into())?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(TlsAcceptor::from(Arc::new(config)))
});
