//! Answers a conditional request, or one for a range, from a whole response (RFC 9110, 13 and 14).

use std::ops::Range;

use http::HeaderMap;
use http::header::{
    ETAG, HeaderName, IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_RANGE, LAST_MODIFIED, RANGE,
};

/// Whether the client has this version already. A date counts only if it is the response's own.
pub fn is_not_modified(request: &HeaderMap, response: &HeaderMap) -> bool {
    let weak = |tag: &str| tag.trim().trim_start_matches("W/").to_owned();
    match text(request, IF_NONE_MATCH) {
        Some("*") => true,
        Some(tags) => text(response, ETAG)
            .is_some_and(|current| tags.split(',').any(|tag| weak(tag) == weak(current))),
        None => text(request, IF_MODIFIED_SINCE)
            .is_some_and(|date| Some(date) == text(response, LAST_MODIFIED)),
    }
}

/// The part of a body of `size` bytes that a request asks for, which is empty if it lies past the
/// end. `None` means the whole, which is also a valid answer to a request for several parts.
pub fn part(request: &HeaderMap, response: &HeaderMap, size: u64) -> Option<Range<u64>> {
    let versions = [text(response, ETAG), text(response, LAST_MODIFIED)];
    if text(request, IF_RANGE).is_some_and(|version| !versions.contains(&Some(version))) {
        return None;
    }
    let (first, last) = (text(request, RANGE)?.strip_prefix("bytes="))?.split_once('-')?;
    let (start, end): (u64, u64) = match (first, last) {
        ("", count) => (size.saturating_sub(count.parse().ok()?), size),
        (first, "") => (first.parse().ok()?, u64::MAX),
        (first, last) => (
            first.parse().ok()?,
            last.parse::<u64>().ok()?.saturating_add(1),
        ),
    };
    (start < end || first.is_empty()).then_some(start.min(size)..end.min(size))
}

fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    Some(headers.get(name)?.to_str().ok()?.trim())
}
