//! Passes an exchange through, and keeps it.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, IF_MODIFIED_SINCE, IF_NONE_MATCH};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Frame, SizeHint};
use sandlot_recording::selection::is_not_modified;
use sandlot_recording::{BodyDigest, BodyWriter, Exchange, Recorder, SecretSearch};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::Requester;
use super::message::{BEFORE_CUT, Body, empty_reply, plain_url};
use crate::error::unblock;

/// So much of a body is gathered for each write.
const BUFFER_BYTES: usize = 256 << 10;
/// A client of an event stream leaves at the last event, just before the body ends. And a server
/// may answer just before the request does.
const GRACE: Duration = Duration::from_millis(500);

pub(super) async fn exchange<F>(
    recorder: Arc<Recorder>,
    mut request: Request<Body>,
    requester: Requester,
    live: impl FnOnce(Request<Body>) -> F,
) -> io::Result<Response<Body>>
where
    F: Future<Output = io::Result<Response<Body>>>,
{
    let secrets = requester.secrets.clone();
    let kept = secrets.request(
        request.method(),
        &plain_url(request.uri()),
        request.headers(),
    );
    let conditions = ask_for_whole_body(&mut request);
    let (digest, (done, request_digest)) =
        (secrets.body_digest(request.headers()), oneshot::channel());
    let mut response = live(request.map(|body| Digesting::wrap(body, digest, done))).await?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let (method, url) = (&kept.method, &kept.url);
        (requester.report)(&format!(
            "{method} {url} became a WebSocket, or another protocol"
        ));
        return Ok(response);
    }

    let exchange = Exchange {
        request: kept,
        response: sandlot_recording::Response {
            status: response.status().as_u16(),
            headers: secrets.scrub_headers(response.headers()),
            ..Default::default()
        },
    };
    let draft = Draft {
        recorder,
        exchange,
        request_digest,
        search: secrets.search(),
        buffer: Vec::new(),
        body: Ok(BodyWriter::default()),
        requester,
    };
    if response.body().is_end_stream() {
        draft.finish().await;
    } else {
        let (sender, mut receiver) = mpsc::channel(1);
        let passed = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
        let body = std::mem::replace(response.body_mut(), StreamBody::new(passed).boxed_unsync());
        tokio::spawn(draft.follow(body, sender));
    }
    if response.status() == StatusCode::OK && is_not_modified(&conditions, response.headers()) {
        while response.frame().await.is_some() {}
        return Ok(empty_reply(
            StatusCode::NOT_MODIFIED,
            response.into_parts().0.headers,
        ));
    }
    Ok(response)
}

/// A replay's client may have no cached copy and no decompressor, and a secret cannot be found in
/// compressed bytes. Gives the conditions that were removed.
fn ask_for_whole_body(request: &mut Request<Body>) -> HeaderMap {
    let only_reads = matches!(*request.method(), Method::GET | Method::HEAD);
    let headers = request.headers_mut();
    headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    let conditions = [IF_NONE_MATCH, IF_MODIFIED_SINCE]
        .into_iter()
        .filter(|_| only_reads);
    conditions
        .filter_map(|name| Some((name.clone(), headers.remove(name)?)))
        .collect()
}

/// An exchange whose response is still arriving.
struct Draft {
    recorder: Arc<Recorder>,
    requester: Requester,
    exchange: Exchange,
    request_digest: oneshot::Receiver<BodyDigest>,
    search: SecretSearch,
    buffer: Vec<u8>,
    /// Or why the exchange is left out.
    body: Result<BodyWriter, String>,
}

impl Draft {
    /// The client gets the body's end only once the exchange is stored: it may then stop the daemon.
    async fn follow(mut self, mut body: Body, client: mpsc::Sender<io::Result<Frame<Bytes>>>) {
        let mut abandoned = pin!(async {
            client.closed().await;
            sleep(GRACE).await;
        });
        let mut end = Vec::new();
        self.exchange.response.cut = loop {
            let frame = tokio::select! {
                biased;
                () = &mut abandoned => break true,
                frame = body.frame() => frame,
            };
            match frame {
                None => break false,
                Some(Err(cause)) => {
                    end.push(Err(cause));
                    sleep(BEFORE_CUT).await;
                    break true;
                }
                Some(Ok(frame)) => {
                    self.take(&frame).await;
                    if frame.is_trailers() || body.size_hint().exact() == Some(0) {
                        end.push(Ok(frame));
                    } else {
                        // `abandoned` sees to a client that has left.
                        let _ = client.send(Ok(frame)).await;
                    }
                }
            }
        };
        self.finish().await;
        for frame in end {
            let _ = client.send(frame).await;
        }
    }

    async fn take(&mut self, frame: &Frame<Bytes>) {
        if let Some(trailers) = frame.trailers_ref() {
            self.exchange.response.trailers = self.requester.secrets.scrub_headers(trailers);
        }
        let Some(bytes) = frame.data_ref().filter(|_| self.body.is_ok()) else {
            return;
        };
        if let Some(variable) = self.search.feed(bytes) {
            self.body = Err(format!(
                "the response holds the value of the secret {variable}"
            ));
        }
        self.buffer.extend_from_slice(bytes);
        if self.buffer.len() >= BUFFER_BYTES
            && let Ok(body) = &mut self.body
        {
            let (mut body, mut buffer) = (std::mem::take(body), std::mem::take(&mut self.buffer));
            let recorder = self.recorder.clone();
            let written = unblock(move || {
                recorder.write(&mut body, &buffer)?;
                buffer.clear();
                Ok((body, buffer))
            });
            match written.await {
                Ok((body, buffer)) => (self.body, self.buffer) = (Ok(body), buffer),
                Err(error) => self.body = Err(error.to_string()),
            }
        }
    }

    async fn finish(self) {
        let (mut exchange, recorder, buffer) = (self.exchange, self.recorder, self.buffer);
        let request = format!("{} {}", exchange.request.method, exchange.request.url);
        let store = async {
            let mut body = self.body?;
            let Ok(Ok(digest)) = timeout(GRACE, self.request_digest).await else {
                return Err("the response ended before the request did".to_owned());
            };
            digest.finish(&mut exchange.request);
            let stored = unblock(move || {
                recorder.write(&mut body, &buffer)?;
                Ok(recorder.add(exchange, body)?)
            });
            stored.await.map_err(|error| error.to_string())
        };
        if let Err(reason) = store.await {
            (self.requester.report)(&format!("{request}: {reason}"));
        }
    }
}

/// A request's body, which sends its digest once all of it has passed.
struct Digesting {
    body: Body,
    digest: Option<(BodyDigest, oneshot::Sender<BodyDigest>)>,
}

impl Digesting {
    fn wrap(body: Body, digest: BodyDigest, done: oneshot::Sender<BodyDigest>) -> Body {
        let digest = Some((digest, done));
        let mut this = Self { body, digest };
        if this.body.is_end_stream() {
            this.finish();
        }
        this.boxed_unsync()
    }

    fn finish(&mut self) {
        if let Some((digest, done)) = self.digest.take() {
            // Nobody waits if the exchange has failed.
            let _ = done.send(digest);
        }
    }
}

impl hyper::body::Body for Digesting {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context)).transpose()?;
        let bytes = frame.as_ref().and_then(Frame::data_ref);
        if let (Some(bytes), Some((digest, _))) = (bytes, &mut self.digest) {
            digest.update(bytes);
        }
        // A sender that knows the length asks for no more after the last byte.
        if bytes.is_none() || self.body.is_end_stream() || self.body.size_hint().exact() == Some(0)
        {
            self.finish();
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
