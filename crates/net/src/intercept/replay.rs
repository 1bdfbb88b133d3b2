//! Answers a request from the recording.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::stream::{self, Stream, StreamExt};
use http::header::{CONTENT_LENGTH, CONTENT_RANGE};
use http::{HeaderMap, Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::ext::ReasonPhrase;
use sandlot_recording::{BodyReader, Replay, selection};

use super::Requester;
use super::message::{BEFORE_CUT, Body, empty_reply, own_reply, plain_url, remove_hop_headers};
use crate::error::unblock;

/// No common client tries a request again after this status, or takes it to mean "does not exist".
const MISS: StatusCode = StatusCode::FAILED_DEPENDENCY;

pub(super) async fn answer(
    replay: &Arc<Replay>,
    request: Request<Body>,
    requester: Requester,
) -> io::Result<Response<Body>> {
    let ((head, mut body), secrets) = (request.into_parts(), requester.secrets.clone());
    let mut digest = secrets.body_digest(&head.headers);
    while let Some(frame) = body.frame().await {
        digest.update(frame?.data_ref().unwrap_or(&Bytes::new()));
    }
    let mut wanted = secrets.request(&head.method, &plain_url(&head.uri), &head.headers);
    digest.finish(&mut wanted);
    let report = requester.report;
    let miss = |reason: &str| {
        let text = format!("{} {}: {reason}", wanted.method, wanted.url);
        report(&text);
        let mut reply = own_reply(MISS, &format!("not recorded: {text}"));
        (reply.extensions_mut()).insert(ReasonPhrase::from_static(b"Not Recorded"));
        reply
    };
    let recorded = match replay.index.answer(&wanted) {
        Ok(recorded) => recorded,
        Err(nearest) => return Ok(miss(&nearest)),
    };

    let mut status = StatusCode::from_u16(recorded.status).map_err(io::Error::other)?;
    let mut headers = secrets.restore_headers(&recorded.headers);
    remove_hop_headers(&mut headers);
    let only_reads = matches!(head.method, Method::GET | Method::HEAD) && status == StatusCode::OK;
    if only_reads && selection::is_not_modified(&head.headers, &headers) {
        return Ok(empty_reply(StatusCode::NOT_MODIFIED, headers));
    }
    let size = recorded.body.map_or(0, |body| body.size);
    let mut part = 0..size;
    if head.method != Method::HEAD && !recorded.cut {
        if let Some(range) = selection::part(&head.headers, &headers, size).filter(|_| only_reads) {
            (status, part) = (describe_part(&mut headers, &range, size), range);
        }
        if let Some(length) = headers.get_mut(CONTENT_LENGTH) {
            *length = (part.end - part.start).into();
        }
    }

    let (mut first, mut rest) = (None, None);
    if let Some(body) = recorded.body.filter(|_| !part.is_empty()) {
        let replay = replay.clone();
        // With the first chunk read here, most damage is found while a reply can still explain it.
        match unblock(move || next_chunk(replay.read(body, part)?)).await {
            Ok((chunk, reader)) => (first, rest) = (Some(Ok(chunk)), reader),
            Err(damage) => return Ok(miss(&damage.to_string())),
        }
    }
    let trailers = Some(secrets.restore_headers(&recorded.trailers)).filter(|it| !it.is_empty());
    let cut = stream::iter(recorded.cut.then_some(BEFORE_CUT)).then(|pause| async move {
        tokio::time::sleep(pause).await;
        Err(io::ErrorKind::UnexpectedEof.into())
    });
    let frames = stream::iter(first)
        .chain(chunks(rest, report))
        .chain(stream::iter(trailers.map(|it| Ok(Frame::trailers(it)))))
        .chain(cut);
    let mut response = Response::new(StreamBody::new(frames).boxed_unsync());
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    Ok(response)
}

fn describe_part(headers: &mut HeaderMap, part: &Range<u64>, size: u64) -> StatusCode {
    let (status, range) = match part.is_empty() {
        true => (StatusCode::RANGE_NOT_SATISFIABLE, "*".to_owned()),
        false => (
            StatusCode::PARTIAL_CONTENT,
            format!("{}-{}", part.start, part.end - 1),
        ),
    };
    headers.extend(
        format!("bytes {range}/{size}")
            .try_into()
            .map(|it| (CONTENT_RANGE, it)),
    );
    status
}

/// Blocks. Gives the reader back if there is more.
fn next_chunk(mut reader: BodyReader) -> crate::Result<(Frame<Bytes>, Option<BodyReader>)> {
    let chunk = Frame::data(reader.next_chunk()?.into());
    Ok((chunk, Some(reader).filter(|it| !it.is_finished())))
}

fn chunks(
    reader: Option<BodyReader>,
    report: Arc<dyn Fn(&str) + Send + Sync>,
) -> impl Stream<Item = io::Result<Frame<Bytes>>> {
    stream::try_unfold(reader, move |reader| {
        let report = report.clone();
        async move {
            let Some(reader) = reader else {
                return Ok(None);
            };
            let read = unblock(move || next_chunk(reader)).await;
            let read = read.inspect_err(|damage| report(&damage.to_string()));
            read.map(Some).map_err(io::Error::other)
        }
    })
}
