//! Read-only pages about the home's sandboxes. They work without their script, which refreshes them.

mod detail;
mod list;
mod output;
mod page;
mod plot;
mod source;
mod terminal;
mod timeline;

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::get;
use http::StatusCode;
use http::uri::Authority;
use sandlot_core::ids;
use sandlot_core::records::Records;
use tokio::net::TcpListener;

use self::page::Problem;
use self::source::Source;
use crate::Server;
use crate::grpc::{Call, Caller};
use crate::tokens::{Scope, header, same};

struct Dashboard {
    source: Source,
    /// The path that all pages lie beneath. It holds the token, since a browser would send a cookie
    /// to the other ports of this host too, and so into sandboxes' tunnels.
    root: String,
}

fn root(token: &str) -> String {
    format!("/dashboard/{token}")
}

/// The address of a page. Only the daemon's owner is given one that works.
pub(crate) fn url(call: &Call, page: &str) -> String {
    let root = match call.caller() {
        Caller::Owner => root(&call.server().tokens.derive(Scope::Dashboard)),
        Caller::Container(_) => String::new(),
    };
    format!("{}{root}/{page}", call.base_url())
}

pub(crate) fn routes(server: &Server) -> Router<Arc<Server>> {
    router(Dashboard {
        source: Source::Daemon(server.core.clone()),
        root: root(&server.tokens.derive(Scope::Dashboard)),
    })
}

/// Serves a home's records on loopback with no daemon. Gives the address, and the work of serving.
pub async fn serve_dashboard(
    records: Records,
) -> io::Result<(String, impl Future<Output = io::Result<()>>)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let (source, root) = (Source::Home(records), root(&ids::random(32)));
    let url = format!("http://{}{root}/", listener.local_addr()?);
    let routes = router(Dashboard { source, root }).fallback(no_token);
    Ok((url, axum::serve(listener, routes).into_future()))
}

fn router<S>(dashboard: Dashboard) -> Router<S> {
    let dashboard = Arc::new(dashboard);
    Router::new()
        .route("/dashboard/{token}", get(list::show))
        .route("/dashboard/{token}/", get(list::show))
        .route("/dashboard/{token}/apps/{app}", get(list::show))
        .route("/dashboard/{token}/sandboxes/{id}", get(detail::show))
        .route(
            "/dashboard/{token}/sandboxes/{id}/output",
            get(output::show),
        )
        .route("/dashboard/{token}/{*other}", get(no_page))
        .route("/dashboard", get(no_token))
        .route("/dashboard/", get(no_token))
        .route("/", get(no_token))
        .route_layer(middleware::from_fn_with_state(dashboard.clone(), guard))
        .with_state(dashboard)
}

async fn guard(State(dashboard): State<Arc<Dashboard>>, request: Request, next: Next) -> Response {
    let token = request.uri().path().split('/').nth(2).unwrap_or_default();
    if !is_addressed_directly(&request) {
        let text = "Open the dashboard by the daemon's IP address, or as localhost.";
        return Problem::new(StatusCode::FORBIDDEN, text).render(None);
    }
    if !same(&root(token), &dashboard.root) {
        return no_token().await;
    }
    next.run(request).await
}

async fn no_token() -> Response {
    let text = "This is sandlot, but the address has no valid token: each daemon has its own. \
                Run `sandlot dashboard` to get the right address.";
    Problem::new(StatusCode::UNAUTHORIZED, text).render(None)
}

async fn no_page(State(dashboard): State<Arc<Dashboard>>) -> Response {
    Problem::new(StatusCode::NOT_FOUND, "The dashboard has no such page.")
        .render(Some(&dashboard.root))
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
