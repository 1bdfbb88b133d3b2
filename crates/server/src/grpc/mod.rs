//! What every gRPC call goes through: the token, fault rules, the field table and warnings.

mod access;
mod call;
mod codec;
mod error;
mod faults;
mod fields;
mod idempotent;
mod method;
mod table;
mod wire;

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;

use futures::{Stream, StreamExt, stream};
use hyper::body::Incoming;
use tonic::body::Body;
use tonic::{Code, Status, Streaming};
use tracing::{Instrument, Span};

pub(crate) use self::access::Access;
pub(crate) use self::call::{Call, Caller, Warned};
pub(crate) use self::error::{RpcError, RpcResult};
pub(crate) use self::method::{Method, Service};
pub(crate) use self::table::{RequestStream, Rpcs};
use crate::Server;

/// The JavaScript SDK's limit.
const MAX_MESSAGE_BYTES: usize = 100 << 20;

pub(crate) async fn handle(
    server: Arc<Server>,
    caller: Caller,
    address: SocketAddr,
    request: http::Request<Incoming>,
) -> http::Response<Body> {
    let call = Call::new(server, caller, address, &request);
    let span = tracing::debug_span!(
        "rpc",
        method = call.method(),
        container = call
            .container()
            .map(|it| tracing::field::display(&it.sandbox_id)),
    );
    if let Err(status) = access::authorize(&call).and_then(|()| call.check_sdk()) {
        span.in_scope(|| log_ending(&status));
        return status.into_http();
    }
    let service = tower::service_fn(|request: tonic::Request<Streaming<bytes::Bytes>>| {
        let call = call.clone();
        async move {
            tracing::debug!("received");
            let replies = call.server().rpcs.dispatch(&call, request.into_inner());
            let replies = replies
                .await
                .map_err(Status::from)
                .inspect_err(log_ending)?;
            // The SDKs read warnings from trailers alone, and tonic takes those from a last status.
            let trailers = async move { Err(Status::with_metadata(Code::Ok, "", call.trailers())) };
            let replies = replies.chain(stream::once(trailers)).boxed();
            Ok(tonic::Response::new(traced(replies)))
        }
    });
    let mut grpc =
        tonic::server::Grpc::new(codec::Raw).max_decoding_message_size(MAX_MESSAGE_BYTES);
    grpc.streaming(service, request).instrument(span).await
}

/// Keeps the replies in the call's span, since hyper polls them after the handler has returned.
fn traced(mut replies: method::Replies) -> impl Stream<Item = Result<codec::Reply, Status>> {
    let span = Span::current();
    stream::poll_fn(move |context| {
        let _entered = span.enter();
        let next = replies.poll_next_unpin(context);
        if let Poll::Ready(Some(Err(status))) = &next {
            log_ending(status);
        }
        next
    })
}

fn log_ending(status: &Status) {
    tracing::debug!(code = ?status.code(), text = ?status.message(), "answered");
}
