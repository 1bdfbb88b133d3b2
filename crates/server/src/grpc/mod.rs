//! What every gRPC call goes through: the token, fault rules, the field table and warnings.

mod access;
mod call;
mod codec;
mod faults;
mod fields;
mod once;
mod refusal;
mod table;
mod wire;

use std::net::SocketAddr;
use std::sync::Arc;

use futures::{StreamExt, stream};
use hyper::body::Incoming;
use tonic::body::Body;
use tonic::{Code, Status, Streaming};

pub(crate) use self::call::{Call, Caller};
pub(crate) use self::refusal::{Answer, Refusal};
pub(crate) use self::table::{Rpcs, Service, Uploads};
use crate::Server;

/// The JavaScript SDK's limit.
const MAX_MESSAGE_BYTES: usize = 100 << 20;

pub(crate) async fn answer(
    server: Arc<Server>,
    caller: Caller,
    address: SocketAddr,
    request: http::Request<Incoming>,
) -> http::Response<Body> {
    let call = Call::new(server, caller, address, &request);
    if let Err(status) = admit(&call) {
        return status.into_http();
    }
    let service = tower::service_fn(|request: tonic::Request<Streaming<bytes::Bytes>>| {
        let call = call.clone();
        async move {
            let replies = call.server().rpcs.call(&call, request.into_inner()).await?;
            // The SDKs read warnings from trailers alone, and tonic takes those from a last status.
            let trailers =
                stream::once(
                    async move { Err(Status::with_metadata(Code::Ok, "", call.trailers())) },
                );
            Ok(tonic::Response::new(replies.chain(trailers)))
        }
    });
    let mut grpc =
        tonic::server::Grpc::new(codec::Raw).max_decoding_message_size(MAX_MESSAGE_BYTES);
    grpc.streaming(service, request).await
}

fn admit(call: &Call) -> Result<(), Status> {
    let (tokens, headers) = (&call.server().tokens, call.headers());
    let is_admitted = match (call.caller(), call.service()) {
        (Caller::Owner, Some(Service::Router)) => tokens.admit_to_router(headers),
        (Caller::Owner, _) => tokens.admit(headers),
        (Caller::Container(container), _) => access::admit(call, container).map(|()| true)?,
    };
    if !is_admitted {
        return Err(Status::unauthenticated(
            "This is a sandlot daemon, and the token is not its own. \
             Run the program under `sandlot run`, or set its variables with: eval \"$(sandlot env)\"",
        ));
    }
    call.check_sdk()
}
