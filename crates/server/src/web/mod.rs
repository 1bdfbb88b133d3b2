//! Web endpoints. Each request becomes a call, whose data streams carry its ASGI messages.

mod exchange;
mod http_request;
mod scope;
mod websocket;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequestParts, WebSocketUpgrade};
use axum::response::{IntoResponse, Response};
use http::request::Parts;
use http::{HeaderMap, Request, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use sandlot_core::functions::{Endpoint, Function};
use sandlot_core::{Core, Error};
use sandlot_net::EndpointListener;
use tokio::sync::Semaphore;

use self::exchange::Exchange;
use crate::rpc::functions::{decode_definition, parameters};
use crate::tokens::{bearer, header};

/// To one endpoint. Each takes a descriptor of the daemon, and sandboxes can open them.
const MAX_CONNECTIONS: usize = 2048;
const HANDSHAKE_TIME: Duration = Duration::from_secs(60);

/// An answer that comes from sandlot, and not from the user's code.
struct Refusal(StatusCode, String);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::NotFound(_) | Error::Conflict(_) => StatusCode::NOT_FOUND,
            Error::Exhausted(_) => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, error.to_string())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let headers = [(http::header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
        (self.0, headers, format!("sandlot: {}\n", self.1)).into_response()
    }
}

/// Returns once the endpoint is closed.
pub(crate) async fn serve(listener: EndpointListener, core: Arc<Core>, endpoint: Arc<Endpoint>) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Some(handshake) = endpoint.closed.run_until_cancelled(listener.accept()).await {
        let Ok(permit) = permits.clone().try_acquire_owned() else {
            continue;
        };
        let (core, endpoint, permit) = (core.clone(), endpoint.clone(), Arc::new(permit));
        let closed = endpoint.closed.clone();
        tokio::spawn(closed.run_until_cancelled_owned(async move {
            let stream = tokio::time::timeout(HANDSHAKE_TIME, handshake)
                .await
                .ok()?
                .ok()?;
            let socket = stream.get_ref().0;
            socket.set_nodelay(true).ok()?;
            let client = socket.peer_addr().ok()?;
            let service = hyper::service::service_fn(move |request| {
                let (core, endpoint, permit) = (core.clone(), endpoint.clone(), permit.clone());
                async move {
                    let response = answer(core, &endpoint, client, request, permit).await;
                    Ok::<_, Infallible>(response.into_response())
                }
            });
            let mut builder = http1::Builder::new();
            let connection = builder
                .timer(TokioTimer::new())
                .serve_connection(TokioIo::new(stream), service);
            connection.with_upgrades().await.ok()
        }));
    }
}

/// `permit` is the connection's, which a WebSocket takes over.
async fn answer(
    core: Arc<Core>,
    endpoint: &Endpoint,
    client: SocketAddr,
    request: Request<Incoming>,
    permit: impl Send + 'static,
) -> Result<Response, Refusal> {
    let (mut head, body) = request.into_parts();
    let (function, method) = (
        core.functions().at(&endpoint.route).await?,
        &endpoint.route.method,
    );
    let settings = function.settings.web.get(method).ok_or_else(|| {
        Error::NotFound(format!(
            "Function {} has no such web endpoint now.",
            function.name()
        ))
    })?;
    if settings.requires_proxy_auth {
        authorize(&core, &mut head.headers).await?;
    }
    http_request::check(&body)?;
    let function = bind_parameters(&core, function, method, &head)?;
    let upgrade = WebSocketUpgrade::from_request_parts(&mut head, &())
        .await
        .ok();
    let scope = scope::arguments(&head, client, method, upgrade.as_ref())?;
    let exchange = Exchange::start(core, &function, scope)?;
    match upgrade {
        Some(upgrade) => websocket::answer(exchange, upgrade, permit).await,
        None => http_request::answer(exchange, body).await,
    }
}

/// Takes the token out of the headers, so that the endpoint's code never sees it.
async fn authorize(core: &Core, headers: &mut HeaderMap) -> Result<(), Refusal> {
    let pair = header(headers, "modal-key").zip(header(headers, "modal-secret"));
    let is_bearer = pair.is_none();
    let Some((id, secret)) = pair.or_else(|| bearer(headers)?.split_once('.')) else {
        return Err(unauthorized(
            "This endpoint needs a proxy token, in Modal-Key and Modal-Secret.",
        ));
    };
    if !core.functions().proxy_tokens().admit(id, secret).await? {
        return Err(unauthorized("This daemon's home has no such proxy token."));
    }
    headers.remove("modal-key");
    headers.remove("modal-secret");
    if is_bearer {
        headers.remove(http::header::AUTHORIZATION);
    }
    Ok(())
}

fn unauthorized(cause: &str) -> Refusal {
    let text = format!("{cause} Make one with `modal workspace proxy-tokens create`.");
    Refusal(StatusCode::UNAUTHORIZED, text)
}

/// The query of a request to a class chooses its parameters.
fn bind_parameters(
    core: &Core,
    function: Arc<Function>,
    method: &str,
    head: &Parts,
) -> Result<Arc<Function>, Error> {
    if method.is_empty() {
        return Ok(function);
    }
    let definition = decode_definition(&function.settings.wire)?;
    let values = parameters::from_query(&definition, head.uri.query().unwrap_or_default())?;
    core.functions().bind(&function, values, None)
}
