//! The routes of plain HTTP.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use http::HeaderMap;

use crate::Server;
use crate::grpc::Caller;
use crate::http_error::HttpError;

/// A function's container gets none of those that are the owner's alone.
pub(crate) fn all(server: Arc<Server>, caller: &Caller) -> Router {
    let mut routes = crate::blobs::routes().merge(crate::volume_blocks::routes());
    if matches!(caller, Caller::Owner) {
        routes = routes
            .merge(crate::gateway::routes(&server))
            .merge(crate::dashboard::routes(&server));
    }
    routes.fallback(no_route).with_state(server)
}

async fn no_route(State(server): State<Arc<Server>>, headers: HeaderMap) -> HttpError {
    if server.tokens.admit(&headers) {
        HttpError::not_found("sandlot has no such route.")
    } else {
        HttpError::unauthenticated(
            "The token is missing or wrong. `sandlot env` prints this daemon's.",
        )
    }
}
