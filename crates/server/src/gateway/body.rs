//! A request's JSON object, read field by field so that each error names its field.

use axum::extract::{FromRequest, Request};
use futures::StreamExt;
use http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::http_error::{HttpError, HttpResult};

const MAX_BYTES: usize = 8 << 20;
/// Most clients read no answer before they have sent all, so a body is discarded up to here.
const DISCARDED_BYTES: usize = 8 * MAX_BYTES;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub(super) struct Body {
    fields: Map<String, Value>,
    known: Vec<&'static str>,
}

/// The content type is not checked, because `curl -d` names a form.
impl<S: Sync> FromRequest<S> for Body {
    type Rejection = HttpError;

    async fn from_request(request: Request, _: &S) -> HttpResult<Self> {
        Self::parse(&read(request.into_body()).await?)
    }
}

pub(super) async fn read(body: axum::body::Body) -> HttpResult<Vec<u8>> {
    let mut chunks = body.into_data_stream();
    let (mut bytes, mut length) = (Vec::new(), 0);
    while length <= DISCARDED_BYTES
        && let Some(chunk) = chunks.next().await
    {
        let chunk =
            chunk.map_err(|error| HttpError::invalid(format!("The body was cut off: {error}.")))?;
        length += chunk.len();
        if length <= MAX_BYTES {
            bytes.extend_from_slice(&chunk);
        }
    }
    if length > MAX_BYTES {
        return Err(HttpError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            "too_large",
            "The body is over the limit of 8 MiB. Send long input in parts, and append each to a file.",
        ));
    }
    Ok(bytes)
}

impl Body {
    fn parse(bytes: &[u8]) -> HttpResult<Self> {
        let fields = match bytes
            .strip_prefix(BYTE_ORDER_MARK)
            .unwrap_or(bytes)
            .trim_ascii_end()
        {
            [] => Map::new(),
            json => match serde_json::from_slice(json) {
                Ok(Value::Object(fields)) => fields,
                Ok(_) => return Err(HttpError::invalid("The body must be a JSON object.")),
                Err(error) => {
                    return Err(HttpError::invalid(format!(
                        "The body is not JSON: {error}."
                    )));
                }
            },
        };
        Ok(Self {
            fields,
            known: Vec::new(),
        })
    }

    /// Null counts as absent. `expected` completes the sentence "it must be …".
    pub fn optional<T: DeserializeOwned>(
        &mut self,
        name: &'static str,
        expected: &str,
    ) -> HttpResult<Option<T>> {
        self.optional_if(name, expected, |_| true)
    }

    pub fn optional_if<T: DeserializeOwned>(
        &mut self,
        name: &'static str,
        expected: &str,
        is_valid: impl FnOnce(&T) -> bool,
    ) -> HttpResult<Option<T>> {
        self.known.push(name);
        let Some(value) = self.fields.remove(name).filter(|value| !value.is_null()) else {
            return Ok(None);
        };
        match serde_json::from_value(value).ok().filter(is_valid) {
            None => Err(HttpError::invalid(format!("`{name}` must be {expected}."))),
            valid => Ok(valid),
        }
    }

    pub fn required<T: DeserializeOwned>(
        &mut self,
        name: &'static str,
        expected: &str,
    ) -> HttpResult<T> {
        self.optional(name, expected)?.ok_or_else(|| {
            HttpError::invalid(format!("`{name}` is missing. It must be {expected}."))
        })
    }

    pub fn sandbox_id(&mut self) -> HttpResult<String> {
        self.required("sandbox_id", "the string that /sandbox/create gave")
    }

    /// Refuses a field that nobody asked for.
    pub fn finish(self) -> HttpResult<()> {
        match self.fields.keys().next() {
            None => Ok(()),
            Some(name) => Err(HttpError::invalid(format!(
                "Unknown field `{name:.80}`. This route takes: {}.",
                self.known.join(", ")
            ))),
        }
    }
}
