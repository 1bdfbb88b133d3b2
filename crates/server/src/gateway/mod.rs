//! Sandboxes over plain HTTP, as `openapi.json` describes.

mod body;
mod exec;
mod lifecycle;
mod payment;

use std::sync::Arc;

use axum::Router;
use axum::extract::{OriginalUri, Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::{MethodRouter, get, post};
use http::StatusCode;
use http::header::CONTENT_TYPE;

pub(crate) use self::payment::Payments;
pub use self::payment::Spend;
use crate::Server;
use crate::http_error::{HttpError, HttpResult};
use crate::tokens::{Scope, same};

const OPENAPI: &str = include_str!("openapi.json");

/// The same routes twice: at the root for a bearer, and beneath a path that holds their own token.
pub(crate) fn routes(server: &Arc<Server>) -> Router<Arc<Server>> {
    let document = || async { ([(CONTENT_TYPE, "application/json")], OPENAPI) };
    let paid = |route: MethodRouter<_>| {
        route.route_layer(from_fn_with_state(server.clone(), payment::charge))
    };
    let routes = Router::new()
        .route("/sandbox/create", paid(post(lifecycle::create)))
        .route("/sandbox/exec", paid(post(exec::exec)))
        .route("/sandbox/status", paid(post(lifecycle::status)))
        .route("/sandbox/terminate", paid(post(lifecycle::terminate)))
        .route("/openapi.json", get(document))
        .method_not_allowed_fallback(wrong_method);
    let beneath_token = routes
        .clone()
        .fallback(no_route)
        .layer(from_fn_with_state(server.clone(), check_path_token));
    routes
        .route_layer(from_fn_with_state(server.clone(), check_bearer))
        .nest("/gateway/{token}", beneath_token)
}

async fn check_bearer(
    State(server): State<Arc<Server>>,
    request: Request,
    next: Next,
) -> HttpResult<Response> {
    if !server.tokens.admit(request.headers()) {
        return Err(HttpError::unauthenticated(
            "The token is missing or wrong. Send `Authorization: Bearer $MODAL_TOKEN_SECRET`, or use $SANDLOT_GATEWAY_URL as the base URL.",
        ));
    }
    Ok(next.run(request).await)
}

async fn check_path_token(
    State(server): State<Arc<Server>>,
    OriginalUri(uri): OriginalUri,
    request: Request,
    next: Next,
) -> HttpResult<Response> {
    let given = uri.path().split('/').nth(2).unwrap_or_default();
    if !same(given, &server.tokens.derive(Scope::Gateway)) {
        return Err(HttpError::unauthenticated(
            "The token in the URL is wrong. Each daemon has its own: use this one's $SANDLOT_GATEWAY_URL.",
        ));
    }
    Ok(next.run(request).await)
}

async fn wrong_method() -> HttpError {
    HttpError::new(
        StatusCode::METHOD_NOT_ALLOWED,
        "method_not_allowed",
        "Use POST for the routes under /sandbox, and GET for /openapi.json.",
    )
}

async fn no_route() -> HttpError {
    HttpError::not_found(
        "The gateway's routes are /sandbox/create, /sandbox/exec, /sandbox/status and /sandbox/terminate.",
    )
}
