//! Uploads of local files, and the blobs that carry the large ones.

use base64::prelude::{BASE64_STANDARD, Engine};
use sandlot_content::{ContentHash, MAX_FILE_BYTES};
use sandlot_core::text::quoted;
use sandlot_proto::client::blob_create_response::{UploadTypeOneof, UploadTypesOneof};
use sandlot_proto::client::mount_put_file_request::DataOneof;
use sandlot_proto::client::*;

use super::decode;
use crate::blobs;
use crate::grpc::Access::{AllFunctions, Functions};
use crate::grpc::Service::Client;
use crate::grpc::{Call, RpcError, RpcResult, Rpcs};

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.unary(Client, &["MountBatchedCheckExistence"], check_files)
        .access(Functions);
    rpcs.unary(Client, &["MountPutFile"], put_file)
        .access(Functions);
    rpcs.unary(Client, &["MountGetOrCreate"], get_or_create)
        .access(Functions);
    rpcs.unary(Client, &["BlobCreate"], create_blob)
        .access(AllFunctions)
        .needs_direct_connection();
    rpcs.unary(Client, &["BlobGet"], get_blob)
        .access(AllFunctions)
        .needs_direct_connection();
}

async fn check_files(
    call: Call,
    request: MountBatchedCheckExistenceRequest,
) -> RpcResult<MountBatchedCheckExistenceResponse> {
    let hashes = request
        .sha256_hex_hashes
        .iter()
        .map(|hex| ContentHash::from_hex(hex));
    let missing = call
        .core()
        .content()
        .uploads
        .missing_files(hashes.collect::<Result<_, _>>()?)
        .await?;
    let missing_sha256_hex_hashes = missing.iter().map(ToString::to_string).collect();
    Ok(MountBatchedCheckExistenceResponse {
        missing_sha256_hex_hashes,
        checked_at: None,
    })
}

/// With no data it only asks whether the file is there. An empty file has data of length zero.
async fn put_file(call: Call, request: MountPutFileRequest) -> RpcResult<MountPutFileResponse> {
    let uploads = &call.core().content().uploads;
    let announced = ContentHash::from_hex(&request.sha256_hex)?;
    let actual = match request.data_oneof {
        None => {
            let exists = uploads.missing_files(vec![announced]).await?.is_empty();
            return Ok(MountPutFileResponse {
                exists,
                checked_at: None,
            });
        }
        Some(DataOneof::Data(data)) => uploads.put_file(data).await?,
        Some(DataOneof::DataBlobId(id)) => stored_blob(&call, &id).await?,
    };
    if actual != announced {
        return Err(RpcError::invalid(format!(
            "A file has the SHA-256 {actual}, not {announced} as announced. It may have changed while it was uploaded."
        )));
    }
    Ok(MountPutFileResponse {
        exists: true,
        checked_at: None,
    })
}

async fn get_or_create(
    call: Call,
    request: MountGetOrCreateRequest,
) -> RpcResult<MountGetOrCreateResponse> {
    let mount_id = match request.deployment_name.as_str() {
        "" => {
            call.core()
                .content()
                .mounts
                .create(
                    request
                        .files
                        .into_iter()
                        .map(file)
                        .collect::<RpcResult<_>>()?,
                )
                .await?
        }
        _ if request.object_creation_type() != ObjectCreationType::Unspecified => {
            return Err(RpcError::unsupported(
                "sandlot does not deploy named mounts. Use Image.add_local_dir.",
            ));
        }
        name => named(name)?,
    };
    Ok(MountGetOrCreateResponse {
        mount_id,
        handle_metadata: Some(MountHandleMetadata::default()),
    })
}

/// The mounts that Modal supplies to every workspace.
fn named(name: &str) -> RpcResult<String> {
    let missing = || {
        RpcError::not_found(format!(
            "Mount {} not found: sandlot has no stand-in for it.",
            quoted(name)
        ))
    };
    let release = sandlot_core::functions::release_mount(name);
    release
        .or_else(|| sandlot_builder::global_mount(name))
        .ok_or_else(missing)
}

fn file(file: MountFile) -> RpcResult<sandlot_content::MountFile> {
    let hash = ContentHash::from_hex(&file.sha256_hex)?;
    Ok(sandlot_content::MountFile {
        path: file.filename,
        hash,
        mode: decode::mode(file.mode),
    })
}

async fn create_blob(call: Call, request: BlobCreateRequest) -> RpcResult<BlobCreateResponse> {
    if !u64::try_from(request.content_length).is_ok_and(|length| length <= MAX_FILE_BYTES) {
        return Err(RpcError::invalid(format!(
            "A file may have up to {} GiB.",
            MAX_FILE_BYTES >> 30
        )));
    }
    let digest = BASE64_STANDARD
        .decode(&request.content_sha256_base64)
        .unwrap_or_default();
    let hash = ContentHash::from_hex(&hex::encode(digest));
    let hash = hash.map_err(|_| {
        RpcError::invalid("A blob needs content_sha256_base64, the SHA-256 of its content.")
    })?;
    let url = blobs::upload_url(&call, &hash);
    // Python reads the lists, and JavaScript the single values.
    Ok(BlobCreateResponse {
        blob_id: hash.blob_id(),
        blob_ids: vec![hash.blob_id()],
        upload_type_oneof: Some(UploadTypeOneof::UploadUrl(url.clone())),
        upload_types_oneof: Some(UploadTypesOneof::UploadUrls(UploadUrlList {
            items: vec![url],
        })),
    })
}

async fn get_blob(call: Call, request: BlobGetRequest) -> RpcResult<BlobGetResponse> {
    super::functions::check_blob_access(&call, &request.blob_id)?;
    let hash = stored_blob(&call, &request.blob_id).await?;
    // It was kept for this download, and can go soon after.
    drop(call.core().content().uploads.claim(&hash));
    Ok(BlobGetResponse {
        download_url: blobs::download_url(&call, &hash),
    })
}

async fn stored_blob(call: &Call, id: &str) -> RpcResult<ContentHash> {
    let hash = ContentHash::from_blob_id(id)?;
    call.core().content().uploads.open_file(&hash).await?;
    Ok(hash)
}
