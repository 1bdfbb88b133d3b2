//! What all handling of requests and responses shares.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderMap, HeaderValue, Response, StatusCode, Uri};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;

pub type Body = UnsyncBoxBody<Bytes, io::Error>;

/// hyper discards what it has not sent yet when a body fails, so a failure waits for that.
pub(super) const BEFORE_CUT: Duration = Duration::from_millis(100);

pub(super) fn boxed(body: Incoming) -> Body {
    body.map_err(io::Error::other).boxed_unsync()
}

/// A reply of sandlot's own, which says so.
pub(super) fn own_reply(status: StatusCode, text: &str) -> Response<Body> {
    let body = Full::from(format!("sandlot: {text}\n")).map_err(io::Error::other);
    let mut reply = Response::new(body.boxed_unsync());
    *reply.status_mut() = status;
    let kind = HeaderValue::from_static("text/plain; charset=utf-8");
    reply.headers_mut().insert(CONTENT_TYPE, kind);
    reply
}

/// A reply with a whole response's headers, and no body.
pub(super) fn empty_reply(status: StatusCode, mut headers: HeaderMap) -> Response<Body> {
    headers.remove(CONTENT_LENGTH);
    let mut reply = Response::default();
    (*reply.status_mut(), *reply.headers_mut()) = (status, headers);
    reply
}

/// In lower case, with no final dot.
pub(super) fn host_of(uri: &Uri) -> String {
    let host = uri.host().unwrap_or_default();
    host.trim_end_matches('.').to_ascii_lowercase()
}

/// The one spelling of an absolute URI that a recording has: with no user, password or default port.
pub(super) fn plain_url(uri: &Uri) -> String {
    let scheme = uri.scheme_str().unwrap_or_default();
    let port = match (scheme, uri.port_u16()) {
        (_, None) | ("http", Some(80)) | ("https", Some(443)) => String::new(),
        (_, Some(port)) => format!(":{port}"),
    };
    let query = uri.query().map(|query| format!("?{query}"));
    let (host, path) = (host_of(uri), uri.path());
    format!("{scheme}://{host}{port}{path}{}", query.unwrap_or_default())
}

/// Removes the headers that concern only one connection. An upgrade stays, unless it is to HTTP/2,
/// after which requests would pass unread.
pub(super) fn remove_hop_headers(headers: &mut HeaderMap) {
    for name in ["keep-alive", "proxy-connection", "http2-settings"] {
        headers.remove(name);
    }
    headers.remove(TRANSFER_ENCODING);
    headers.remove(CONNECTION);
    let is_h2 = |to: &HeaderValue| {
        to.as_bytes()
            .to_ascii_lowercase()
            .windows(3)
            .any(|it| it == b"h2c")
    };
    if let Some(upgrade) = headers.remove(UPGRADE).filter(|to| !is_h2(to)) {
        headers.insert(UPGRADE, upgrade);
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    }
}
