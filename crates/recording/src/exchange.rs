//! One line of an index.

use std::fmt;
use std::io::{BufRead, Read};

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

pub(crate) const MAX_LINE_BYTES: usize = 1 << 20;
/// Far below the number at which a `HeaderMap` refuses more.
const MAX_HEADERS: usize = 1000;
pub(crate) const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exchange {
    pub request: Request,
    pub response: Response,
}

/// What is kept of a request: only what picks its answer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub method: String,
    /// Without a password or the value of a secret.
    pub url: String,
    /// Of the body with the same left out. `None` for an empty one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub body_sha256: Option<Digest>,
    /// A short hash of the left-out values that look like settings, such as a task's id.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub settings: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub accept: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub range: Option<String>,
    /// Whether it had an `Authorization` header.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub authorized: bool,
}

fn is_zero(number: &u32) -> bool {
    *number == 0
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Response {
    pub status: u16,
    /// Each character of a value stands for one byte.
    pub headers: Vec<(String, String)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub body: Option<Body>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub trailers: Vec<(String, String)>,
    /// The server or the client broke off before the end of the body.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cut: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Body {
    pub sha256: Digest,
    pub size: u64,
}

/// It names a file, so it is never kept as free text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Digest([u8; 32]);

impl From<Sha256> for Digest {
    fn from(hasher: Sha256) -> Self {
        Self(hasher.finalize().into())
    }
}

impl TryFrom<String> for Digest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text, &mut bytes).or(Err("a digest must be 64 hexadecimal digits"))?;
        Ok(Self(bytes))
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        hex::encode(digest.0)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        String::from(*self).fmt(formatter)
    }
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        let found = (self.headers.iter()).find(|(key, _)| key.eq_ignore_ascii_case(name));
        found.map(|(_, value)| value.as_str())
    }

    fn check(&self) -> Result<(), &'static str> {
        if !StatusCode::from_u16(self.status).is_ok_and(|status| !status.is_informational()) {
            return Err("a status must be from 200 to 999");
        }
        if self.headers.len() + self.trailers.len() > MAX_HEADERS {
            return Err("a response has over 1000 headers");
        }
        let mut all = self.headers.iter().chain(&self.trailers);
        if all.any(|(name, value)| parse_header(name, value).is_none()) {
            return Err("a header is not valid HTTP");
        }
        Ok(())
    }
}

pub(crate) fn parse_header(name: &str, value: &str) -> Option<(HeaderName, HeaderValue)> {
    let bytes: Option<Vec<u8>> = value.chars().map(|it| it.try_into().ok()).collect();
    Some((name.parse().ok()?, bytes?.try_into().ok()?))
}

pub(crate) fn header_text(value: &[u8]) -> String {
    value.iter().copied().map(char::from).collect()
}

/// All values of a header, as one list.
pub(crate) fn joined(headers: &HeaderMap, name: HeaderName) -> Option<Vec<u8>> {
    let values: Vec<_> = headers
        .get_all(name)
        .iter()
        .map(HeaderValue::as_bytes)
        .collect();
    (!values.is_empty()).then(|| values.join(&b", "[..]))
}

/// The exchanges of one index file. A last line that a kill left unfinished is passed over.
pub fn parse_index(mut file: impl BufRead) -> Result<Vec<Exchange>, String> {
    let (mut exchanges, mut line) = (Vec::new(), Vec::new());
    for number in 1.. {
        let problem = |cause: &dyn fmt::Display| format!("line {number}: {cause}");
        line.clear();
        let mut bounded = (&mut file).take(MAX_LINE_BYTES as u64 + 1);
        match bounded.read_until(b'\n', &mut line) {
            Ok(0) => break,
            Ok(length) if length > MAX_LINE_BYTES => return Err(problem(&"it is over 1 MiB long")),
            Ok(_) => {}
            Err(cause) => return Err(problem(&cause)),
        }
        let text = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&line);
        if text.trim_ascii().is_empty() {
            continue;
        }
        match serde_json::from_slice::<Exchange>(text) {
            Ok(exchange) => {
                exchange.response.check().map_err(|cause| problem(&cause))?;
                exchanges.push(exchange);
            }
            Err(cause) if cause.is_eof() && !line.ends_with(b"\n") => break,
            Err(cause) => return Err(problem(&cause)),
        }
    }
    Ok(exchanges)
}
