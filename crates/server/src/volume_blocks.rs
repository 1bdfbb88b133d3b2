//! Downloads of a volume's files over HTTP. Each URL is signed for one block, and opens no other.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use sandlot_core::volumes::Block;

use crate::Server;
use crate::grpc::Call;
use crate::http_error::{HttpError, HttpResult};
use crate::tokens::same;

pub(crate) fn routes() -> Router<Arc<Server>> {
    Router::new().route("/volumes/{block}/{signature}", get(download))
}

pub(crate) fn url(call: &Call, block: &Block) -> String {
    let block = BASE64_URL_SAFE_NO_PAD.encode(serde_json::json!(block).to_string());
    let signature = sign(call.server(), &block);
    format!("{}/volumes/{block}/{signature}", call.base_url())
}

fn sign(server: &Server, block: &str) -> String {
    server.tokens.sign(&format!("GET volume block {block}"))
}

fn verified(server: &Server, block: &str, signature: &str) -> Option<Block> {
    same(signature, &sign(server, block)).then_some(())?;
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(block).ok()?).ok()
}

async fn download(
    State(server): State<Arc<Server>>,
    Path((block, signature)): Path<(String, String)>,
) -> HttpResult<Response> {
    let block = verified(&server, &block, &signature);
    let block =
        block.ok_or_else(|| HttpError::unauthenticated("This daemon did not issue this URL."))?;
    // The SDK pads a short block with zeros, so the length must show that one was cut off.
    let length = [(CONTENT_LENGTH, block.length)];
    let kind = [(CONTENT_TYPE, "application/octet-stream")];
    let content = server.core.volumes().reads().read_block(block).await?;
    Ok((length, kind, Body::from_stream(content)).into_response())
}
