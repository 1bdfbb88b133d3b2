//! The ASGI messages of one request, to and from the container that runs it.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONNECTION, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use prost::Message;
use sandlot_content::ContentHash;
use sandlot_core::Core;
use sandlot_core::functions::{Arguments, Call, Function, Outcome, Payload};
use sandlot_proto::client::asgi::{HttpDisconnect, Type};
use sandlot_proto::client::data_chunk::DataOneof;
use sandlot_proto::client::{Asgi, DataChunk};

use super::Refusal;

/// The SDK splits a body into messages of at most 100 MiB.
const MAX_MESSAGE_BYTES: u64 = 128 << 20;
/// Far below the most that a header map can hold.
const MAX_HEADERS: usize = 1000;
/// How long the end of a response waits for its container to be free again.
const WAIT_FOR_END: Duration = Duration::from_millis(50);

/// Dropping it tells the container that the client has gone.
pub(super) struct Exchange {
    core: Arc<Core>,
    call: Arc<Call>,
    function_name: String,
    seen: u64,
    /// What the container is told at the drop.
    pub goodbye: Type,
}

/// Sends to the container, beside the [`Exchange`] that reads from it.
pub(super) struct Sender(Arc<Call>);

impl Sender {
    /// Waits while the container is not reading.
    pub async fn send(&self, message: Type) {
        let stream = &self.0.data_in;
        stream.write(stream.written() + 1, encode(message)).await;
    }
}

impl Exchange {
    pub fn start(core: Arc<Core>, function: &Function, scope: Arguments) -> Result<Self, Refusal> {
        Ok(Self {
            call: core.functions().start_web_request(function, scope)?,
            core,
            function_name: function.name().to_owned(),
            seen: 0,
            goodbye: Type::HttpDisconnect(HttpDisconnect {}),
        })
    }

    pub fn sender(&self) -> Sender {
        Sender(self.call.clone())
    }

    /// The container's next message, or `None` once its code has returned.
    pub async fn receive(&mut self) -> Result<Option<Type>, Refusal> {
        loop {
            let value = tokio::select! {
                biased;
                value = self.call.data_out.read(self.seen) => value?,
                outcome = self.call.outcome() => match self.call.data_out.has_unread() {
                    true => continue,
                    false => return self.ending(outcome),
                },
            };
            let message = self.decode(value).await;
            self.seen += 1;
            match message
                .ok_or_else(|| self.failure("sent a message that is not ASGI"))?
                .r#type
            {
                Some(message) => return Ok(Some(message)),
                None => continue,
            }
        }
    }

    /// Whether another message can be had at once.
    pub fn has_more(&self) -> bool {
        self.call.data_out.has_unread()
    }

    /// Over loopback a client's next request would otherwise come first, and start another container.
    pub async fn await_end(&self) {
        drop(tokio::time::timeout(WAIT_FOR_END, self.call.outcome()).await);
    }

    /// `what` completes a sentence about the function.
    pub fn failure(&self, what: &str) -> Refusal {
        let text = format!(
            "Function {} {what}. See `modal app logs`.",
            self.function_name
        );
        Refusal(StatusCode::INTERNAL_SERVER_ERROR, text)
    }

    /// Without those that describe the container's own connection.
    pub fn headers(&self, flat: &[Bytes]) -> Result<HeaderMap, Refusal> {
        let parse = |[name, value]: &[Bytes; 2]| {
            let value = HeaderValue::from_maybe_shared(value.clone()).ok()?;
            Some((HeaderName::from_bytes(name).ok()?, value))
        };
        let pairs = Some(flat.as_chunks().0).filter(|pairs| pairs.len() <= MAX_HEADERS);
        let headers =
            pairs.and_then(|pairs| pairs.iter().map(parse).collect::<Option<HeaderMap>>());
        let mut headers =
            headers.ok_or_else(|| self.failure("sent an invalid header, or over 1,000"))?;
        headers.remove(CONNECTION);
        headers.remove(TRANSFER_ENCODING);
        Ok(headers)
    }

    /// A cause can quote the container's output, which is not for whoever can reach the URL.
    fn ending(&self, outcome: Outcome) -> Result<Option<Type>, Refusal> {
        match outcome {
            Outcome::Returned(_) => Ok(None),
            Outcome::Raised(_) => Err(self.failure("raised an exception")),
            Outcome::TimedOut(_) => Err(self.failure("timed out")),
            Outcome::Crashed(_) => Err(self.failure("lost its container, or could not start one")),
            Outcome::Cancelled(_) => Err(self.failure("was stopped")),
        }
    }

    async fn decode(&self, value: Payload) -> Option<Asgi> {
        let bytes = match DataChunk::decode(value.bytes).ok()?.data_oneof? {
            DataOneof::Data(bytes) => bytes,
            DataOneof::DataBlobId(id) => {
                let hash = ContentHash::from_blob_id(&id).ok()?;
                let file = self.core.content().uploads.open_file(&hash).await.ok()?;
                let read = move || {
                    let mut bytes = Vec::new();
                    file.take(MAX_MESSAGE_BYTES)
                        .read_to_end(&mut bytes)
                        .map(|_| bytes)
                };
                tokio::task::spawn_blocking(read).await.ok()?.ok()?.into()
            }
        };
        Asgi::decode(bytes).ok()
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.call.data_in.end_with(encode(self.goodbye.clone()));
        self.core.functions().abandon_web_request(&self.call);
    }
}

fn encode(message: Type) -> Payload {
    let message = Asgi {
        r#type: Some(message),
    };
    Bytes::from(message.encode_to_vec()).into()
}
