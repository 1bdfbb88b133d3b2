//! The routes of plain HTTP.

use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json, Router};
use http::{HeaderMap, StatusCode};

use crate::Server;
use crate::grpc::Caller;

/// A function's container gets none of those that are the owner's alone.
pub(crate) fn routes(server: Arc<Server>, caller: &Caller) -> Router {
    let mut routes = crate::blobs::routes().merge(crate::volume_blocks::routes());
    if matches!(caller, Caller::Owner) {
        routes = routes
            .merge(crate::gateway::routes(&server))
            .merge(crate::dashboard::routes(&server));
    }
    routes
        .fallback(no_route)
        .layer(Extension(caller.clone()))
        .with_state(server)
}

async fn no_route(State(server): State<Arc<Server>>, headers: HeaderMap) -> Response {
    if server.tokens.admit(&headers) {
        error(
            StatusCode::NOT_FOUND,
            "not_found",
            "sandlot has no such route.",
        )
    } else {
        error(
            StatusCode::UNAUTHORIZED,
            "unauthenticated",
            "The token is missing or wrong. `sandlot env` prints this daemon's.",
        )
    }
}

pub(crate) fn error(status: StatusCode, code: &str, message: &str) -> Response {
    (
        status,
        Json(serde_json::json!({"error": {"code": code, "message": message}})),
    )
        .into_response()
}
