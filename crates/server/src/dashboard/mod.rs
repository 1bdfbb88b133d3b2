//! Read-only pages about the home's sandboxes. They hold no script and load nothing.

mod detail;
mod list;
mod page;
mod plot;
mod timeline;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, Query, Request, State};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use http::StatusCode;
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use http::uri::Authority;
use maud::Markup;
use sandlot_core::records::RecordFilter;
use sandlot_core::{Error, Result};
use serde::Deserialize;

use self::list::Listing;
use crate::Server;
use crate::grpc::{Call, Caller};
use crate::tokens::{Scope, header, same};

const PAGE_LENGTH: u32 = 100;
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// The token is in the path and not in a cookie, which a browser would also send to the other
/// ports of this host, and so into sandboxes' tunnels.
fn root(server: &Server) -> String {
    format!("/dashboard/{}", server.tokens.derive(Scope::Dashboard))
}

/// The address of a page. Only the daemon's owner is given one that works.
pub(crate) fn url(call: &Call, page: &str) -> String {
    let root = if matches!(call.caller(), Caller::Owner) {
        root(call.server())
    } else {
        String::new()
    };
    format!("{}{root}/{page}", call.base_url())
}

pub(crate) fn routes(server: &Arc<Server>) -> Router<Arc<Server>> {
    Router::new()
        .route("/dashboard/{token}", get(overview))
        .route("/dashboard/{token}/", get(overview))
        .route("/dashboard/{token}/apps/{app}", get(overview))
        .route("/dashboard/{token}/sandboxes/{id}", get(sandbox))
        .route_layer(middleware::from_fn_with_state(server.clone(), guard))
}

async fn guard(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let token = request.uri().path().split('/').nth(2).unwrap_or_default();
    let response = if !is_addressed_directly(&request) {
        let text = "Open the dashboard by the daemon's IP address, or as localhost.";
        page::problem(StatusCode::FORBIDDEN, text)
    } else if !same(token, &server.tokens.derive(Scope::Dashboard)) {
        let text = "This address has the wrong token. `sandlot dashboard` prints the right one.";
        page::problem(StatusCode::UNAUTHORIZED, text)
    } else {
        next.run(request).await
    };
    let headers = [
        (CONTENT_SECURITY_POLICY, POLICY),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-store"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (headers, response).into_response()
}

/// Any other name could be a stranger's, made to resolve to this machine.
fn is_addressed_directly(request: &Request) -> bool {
    let authority = match header(request.headers(), "host") {
        Some(host) => host.parse::<Authority>().ok(),
        None => request.uri().authority().cloned(),
    };
    authority.is_some_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok()
    })
}

#[derive(Deserialize)]
struct Paging {
    before: Option<f64>,
}

async fn overview(
    State(server): State<Arc<Server>>,
    Path(mut parts): Path<HashMap<String, String>>,
    Query(Paging { before }): Query<Paging>,
) -> Response {
    let listing = listing(&server, parts.remove("app"), before).await;
    answer(listing.map(|listing| list::page(&root(&server), &listing)))
}

async fn listing(server: &Server, app_id: Option<String>, before: Option<f64>) -> Result<Listing> {
    let core = &server.core;
    let app = match &app_id {
        Some(id) => Some(core.apps().get(id).await?.title().to_owned()),
        None => None,
    };
    let filter = RecordFilter {
        app_id: app_id.map(Into::into),
        created_before: before,
        limit: Some(PAGE_LENGTH),
        ..RecordFilter::default()
    };
    let page = core.sandboxes().search(filter.clone()).await?;
    let (mut ended, older) = (page.records, page.next);
    // One that has run for long belongs on the first page too.
    let mut live = match before {
        Some(_) => Vec::new(),
        None => {
            let filter = RecordFilter {
                running_only: true,
                limit: None,
                ..filter
            };
            core.sandboxes().search(filter).await?.records
        }
    };
    live.retain(|record| record.status.result().is_none());
    ended.retain(|record| record.status.result().is_some());
    Ok(Listing {
        app,
        live: before.is_none().then_some(live),
        ended,
        older,
    })
}

async fn sandbox(
    State(server): State<Arc<Server>>,
    Path((_, id)): Path<(String, String)>,
) -> Response {
    let page = async {
        Ok(detail::page(
            &root(&server),
            &server.core.sandboxes().record(&id).await?,
        ))
    };
    answer(page.await)
}

fn answer(page: Result<Markup>) -> Response {
    match page {
        Ok(page) => page.into_response(),
        Err(Error::NotFound(text)) => page::problem(StatusCode::NOT_FOUND, &text),
        Err(error) => page::problem(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
    }
}
