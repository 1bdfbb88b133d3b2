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
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, ETAG};
use http::{Method, StatusCode};
use sandlot_image::{ContentHash, ErrorKind};
use tokio_util::io::ReaderStream;

use crate::grpc::Call;
use crate::tokens::same;
use crate::{Server, web};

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
) -> Response {
    let signed = ContentHash::from_hex(&hash)
        .ok()
        .filter(|hash| same(&signature, &sign(&server, &method, hash)));
    let Some(hash) = signed else {
        return web::error(
            StatusCode::UNAUTHORIZED,
            "unauthenticated",
            "This daemon did not issue this URL.",
        );
    };
    let outcome = match method {
        Method::PUT => upload(&server, &hash, body).await,
        _ => download(&server, &hash).await,
    };
    outcome.unwrap_or_else(|error| {
        let (status, code) = match error.kind() {
            ErrorKind::NotFound => (StatusCode::NOT_FOUND, "not_found"),
            ErrorKind::Invalid | ErrorKind::Unsupported => {
                (StatusCode::BAD_REQUEST, "invalid_argument")
            }
            ErrorKind::Failed => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
        };
        web::error(status, code, &error.to_string())
    })
}

/// The SDKs want status 200 and the content's MD5 as the ETag, as S3 gives them.
async fn upload(
    server: &Server,
    hash: &ContentHash,
    body: Body,
) -> sandlot_image::Result<Response> {
    let uploaded = server
        .core
        .images
        .upload(hash, body.into_data_stream().map_err(io::Error::other))
        .await?;
    Ok([(ETAG, format!("\"{}\"", uploaded.md5_hex))].into_response())
}

async fn download(server: &Server, hash: &ContentHash) -> sandlot_image::Result<Response> {
    let file = server.core.images.open_file(hash).await?;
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
