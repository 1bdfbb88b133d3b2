//! Wraps messages as the core's opaque payloads, each with a claim on the blob that it names.

use std::sync::Arc;

use prost::Message;
use sandlot_content::ContentHash;
use sandlot_core::functions::Payload;

use crate::grpc::Call;

pub(super) fn new(call: &Call, message: &impl Message, blob_id: Option<&str>) -> Payload {
    let hash = blob_id.and_then(|id| ContentHash::from_blob_id(id).ok());
    Payload {
        bytes: message.encode_to_vec().into(),
        blob: hash.map(|hash| Arc::new(call.core().content().uploads.claim(&hash))),
    }
}

/// For a caller, who may fetch the blob long after the call is over.
pub(super) fn decode<M: Message + Default>(payload: Payload) -> Result<M, prost::DecodeError> {
    if let Some(claim) = &payload.blob {
        claim.expect_another();
    }
    M::decode(payload.bytes)
}
