//! A plain HTTP request. Both bodies stream, and each waits for its reader.

use std::collections::VecDeque;
use std::io;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures::stream;
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use sandlot_proto::client::asgi::{HttpDisconnect, HttpRequest, Type};
use tokio_util::task::AbortOnDropHandle;

use super::Refusal;
use super::exchange::{Exchange, Sender};

/// Modal's limit.
const MAX_BODY_BYTES: u64 = 4 << 30;
/// How many pieces of a response are looked through for its end.
const LOOK_AHEAD: usize = 2;

pub(super) fn check(body: &Incoming) -> Result<(), Refusal> {
    if body.size_hint().lower() > MAX_BODY_BYTES {
        let text = "A request's body can have at most 4 GiB.".into();
        return Err(Refusal(StatusCode::PAYLOAD_TOO_LARGE, text));
    }
    Ok(())
}

pub(super) async fn answer(mut exchange: Exchange, body: Incoming) -> Result<Response, Refusal> {
    let upload = AbortOnDropHandle::new(tokio::spawn(upload(body, exchange.sender())));
    let Some(Type::HttpResponseStart(start)) = exchange.receive().await? else {
        return Err(exchange.failure("sent no response"));
    };
    let status = u16::try_from(start.status).ok().filter(|code| *code >= 200);
    let status = status.and_then(|code| StatusCode::from_u16(code).ok());
    let status = status.ok_or_else(|| exchange.failure("sent an invalid status"))?;
    let headers = exchange.headers(&start.headers)?;
    let mut body = ResponseBody {
        exchange,
        pieces: VecDeque::new(),
        is_complete: false,
        _upload: upload,
    };
    body.look_ahead().await?;
    let pieces = stream::try_unfold(body, |mut body| async {
        let piece = body
            .next()
            .await
            .map_err(|refusal| io::Error::other(refusal.1))?;
        Ok::<_, io::Error>(piece.map(|piece| (piece, body)))
    });
    Ok((status, headers, Body::from_stream(pieces)).into_response())
}

async fn upload(mut body: Incoming, container: Sender) {
    let piece = |body, more_body| Type::HttpRequest(HttpRequest { body, more_body });
    if body.is_end_stream() {
        return container.send(piece(Bytes::new(), false)).await;
    }
    // The SDK gives up on a request whose first message takes over 5 s.
    container.send(piece(Bytes::new(), true)).await;
    let mut total = 0;
    while let Some(frame) = body.frame().await {
        let data = frame.map(|frame| frame.into_data().unwrap_or_default());
        total += data.as_ref().map_or(0, Bytes::len) as u64;
        let Some(data) = data.ok().filter(|_| total <= MAX_BODY_BYTES) else {
            return container
                .send(Type::HttpDisconnect(HttpDisconnect {}))
                .await;
        };
        let is_last = body.is_end_stream();
        container.send(piece(data, !is_last)).await;
        if is_last {
            return;
        }
    }
    container.send(piece(Bytes::new(), false)).await;
}

struct ResponseBody {
    exchange: Exchange,
    pieces: VecDeque<Bytes>,
    is_complete: bool,
    _upload: AbortOnDropHandle<()>,
}

impl ResponseBody {
    async fn next(&mut self) -> Result<Option<Bytes>, Refusal> {
        if self.pieces.is_empty() && !self.is_complete {
            self.receive().await?;
            self.look_ahead().await?;
        }
        Ok(self.pieces.pop_front())
    }

    /// A client that knows the length is done with the last byte, before the last message.
    async fn look_ahead(&mut self) -> Result<(), Refusal> {
        while !self.is_complete && self.pieces.len() < LOOK_AHEAD && self.exchange.has_more() {
            self.receive().await?;
        }
        Ok(())
    }

    async fn receive(&mut self) -> Result<(), Refusal> {
        let Some(Type::HttpResponseBody(piece)) = self.exchange.receive().await? else {
            return Err(self.exchange.failure("did not finish its response"));
        };
        self.pieces.push_back(piece.body);
        if !piece.more_body {
            self.is_complete = true;
            self.exchange.await_end().await;
        }
        Ok(())
    }
}
