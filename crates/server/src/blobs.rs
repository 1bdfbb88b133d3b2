//! Uploads and downloads of large files over HTTP, streamed to and from the disk.
//!
//! Each URL is signed for one method on one hash, so one that ends up in a log opens nothing else.

use std::io;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures::TryStreamExt;
use http::Method;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, ETAG};
use sandlot_content::ContentHash;
use tokio_util::io::ReaderStream;

use crate::Server;
use crate::grpc::Call;
use crate::http_error::{HttpError, HttpResult};
use crate::tokens::same;

const CHUNK_BYTES: usize = 256 << 10;

pub(crate) fn routes() -> Router<Arc<Server>> {
    Router::new().route("/blobs/{hash}/{signature}", get(transfer).put(transfer))
}

pub(crate) fn upload_url(call: &Call, hash: &ContentHash) -> String {
    url(call, &Method::PUT, hash)
}

pub(crate) fn download_url(call: &Call, hash: &ContentHash) -> String {
    url(call, &Method::GET, hash)
}

fn url(call: &Call, method: &Method, hash: &ContentHash) -> String {
    format!(
        "{}/blobs/{hash}/{}",
        call.base_url(),
        sign(call.server(), method, hash)
    )
}

fn sign(server: &Server, method: &Method, hash: &ContentHash) -> String {
    server.tokens.sign(&format!("{method} blob {hash}"))
}

async fn transfer(
    State(server): State<Arc<Server>>,
    method: Method,
    Path((hash, signature)): Path<(String, String)>,
    body: Body,
) -> HttpResult<Response> {
    let signed = ContentHash::from_hex(&hash)
        .ok()
        .filter(|hash| same(&signature, &sign(&server, &method, hash)));
    let hash =
        signed.ok_or_else(|| HttpError::unauthenticated("This daemon did not issue this URL."))?;
    match method {
        Method::PUT => upload(&server, &hash, body).await,
        _ => download(&server, &hash).await,
    }
}

/// The SDKs want status 200 and the content's MD5 as the ETag, as S3 gives them.
async fn upload(server: &Server, hash: &ContentHash, body: Body) -> HttpResult<Response> {
    let uploaded = server
        .core
        .content()
        .uploads
        .upload(hash, body.into_data_stream().map_err(io::Error::other))
        .await?;
    Ok([(ETAG, format!("\"{}\"", uploaded.md5_hex))].into_response())
}

async fn download(server: &Server, hash: &ContentHash) -> HttpResult<Response> {
    let file = server.core.content().uploads.open_file(hash).await?;
    let length = file
        .metadata()
        .ok()
        .map(|metadata| [(CONTENT_LENGTH, metadata.len())]);
    let content = ReaderStream::with_capacity(tokio::fs::File::from_std(file), CHUNK_BYTES);
    Ok((
        length,
        [(CONTENT_TYPE, "application/octet-stream")],
        Body::from_stream(content),
    )
        .into_response())
}
