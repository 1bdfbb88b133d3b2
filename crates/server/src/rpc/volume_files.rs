//! The files of a volume. Each call serves both versions: only their uploads differ.

use futures::{Stream, TryStreamExt};
use sandlot_content::ContentHash;
use sandlot_core::faults::Operation;
use sandlot_core::volumes::{Content, EntryKind, Listed, NewFile};
use sandlot_proto::client::*;

use super::decode;
use crate::grpc::Access::Functions;
use crate::grpc::Service::Client;
use crate::grpc::{Call, RpcError, RpcResult, Rpcs};
use crate::{blobs, volume_blocks};

/// The messages of version 2 have the same fields as those that are named here.
pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.server_streaming(Client, &["VolumeListFiles", "VolumeListFiles2"], list)
        .access(Functions)
        .fault(Operation::Volume);
    rpcs.idempotent(Client, &["VolumeRemoveFile", "VolumeRemoveFile2"], remove)
        .access(Functions)
        .fault(Operation::Volume);
    rpcs.idempotent(Client, &["VolumeCopyFiles", "VolumeCopyFiles2"], copy)
        .access(Functions)
        .fault(Operation::Volume);
    rpcs.idempotent(Client, &["VolumePutFiles"], put_whole)
        .access(Functions)
        .fault(Operation::Volume);
    rpcs.idempotent(Client, &["VolumePutFiles2"], put_blocks)
        .access(Functions)
        .fault(Operation::Volume);
    rpcs.unary(Client, &["VolumeGetFile2"], get)
        .access(Functions)
        .fault(Operation::Volume);
}

fn entry(listed: Listed) -> FileEntry {
    let kind = match listed.kind {
        EntryKind::File => file_entry::FileType::File,
        EntryKind::Directory => file_entry::FileType::Directory,
        EntryKind::Symlink => file_entry::FileType::Symlink,
        EntryKind::Fifo => file_entry::FileType::Fifo,
    };
    FileEntry {
        path: listed.path,
        r#type: kind.into(),
        mtime: listed.mtime,
        size: listed.size,
    }
}

async fn list(
    call: Call,
    request: VolumeListFilesRequest,
) -> RpcResult<impl Stream<Item = RpcResult<VolumeListFilesResponse>>> {
    let volumes = call.core().volumes().reads();
    let batches = volumes
        .list_files(&request.volume_id, request.path, request.recursive)
        .await?;
    let mut left = request.max_entries.map_or(usize::MAX, |most| most as usize);
    let encode = move |batch: Vec<Listed>| {
        let reply = (left > 0).then(|| VolumeListFilesResponse {
            entries: batch.into_iter().take(left).map(entry).collect(),
        });
        left -= reply.as_ref().map_or(0, |reply| reply.entries.len());
        std::future::ready(Ok(reply))
    };
    Ok(batches.try_filter_map(encode).err_into())
}

async fn remove(call: Call, request: VolumeRemoveFileRequest) -> RpcResult<()> {
    let volumes = call.core().volumes().writes();
    Ok(volumes
        .remove(&request.volume_id, request.path, request.recursive)
        .await?)
}

async fn copy(call: Call, request: VolumeCopyFilesRequest) -> RpcResult<()> {
    let (volumes, id) = (call.core().volumes().writes(), &request.volume_id);
    Ok(volumes
        .copy(id, request.src_paths, request.dst_path, request.recursive)
        .await?)
}

async fn put_whole(call: Call, request: VolumePutFilesRequest) -> RpcResult<()> {
    let new_file = |file: MountFile| {
        Ok(NewFile {
            content: Content::Whole(ContentHash::from_hex(&file.sha256_hex)?),
            path: file.filename,
            mode: decode::mode(file.mode),
        })
    };
    let files = request
        .files
        .into_iter()
        .map(new_file)
        .collect::<RpcResult<_>>()?;
    let overwrite = !request.disallow_overwrite_existing_files;
    let missing = call
        .core()
        .volumes()
        .writes()
        .put(&request.volume_id, files, overwrite)
        .await?;
    match missing.first() {
        None => Ok(()),
        Some((_, _, hash)) => Err(RpcError::not_found(format!(
            "No uploaded file has the SHA-256 {hash}. Upload the batch again."
        ))),
    }
}

async fn put_blocks(
    call: Call,
    request: VolumePutFiles2Request,
) -> RpcResult<VolumePutFiles2Response> {
    let hash = |block: &volume_put_files2_request::Block| {
        ContentHash::from_hex(&hex::encode(&block.contents_sha256))
    };
    let new_file = |file: volume_put_files2_request::File| {
        Ok(NewFile {
            content: Content::Blocks {
                size: file.size,
                blocks: file.blocks.iter().map(hash).collect::<Result<_, _>>()?,
            },
            path: file.path,
            mode: decode::mode(file.mode),
        })
    };
    let files = request
        .files
        .into_iter()
        .map(new_file)
        .collect::<RpcResult<_>>()?;
    let overwrite = !request.disallow_overwrite_existing_files;
    let missing = call
        .core()
        .volumes()
        .writes()
        .put(&request.volume_id, files, overwrite)
        .await?;
    let ask_for = |(file, block, hash)| volume_put_files2_response::MissingBlock {
        file_index: file as u64,
        block_index: block as u64,
        put_url: blobs::upload_url(&call, &hash),
    };
    Ok(VolumePutFiles2Response {
        missing_blocks: missing.into_iter().map(ask_for).collect(),
    })
}

async fn get(call: Call, request: VolumeGetFile2Request) -> RpcResult<VolumeGetFile2Response> {
    let volumes = call.core().volumes().reads();
    let length = Some(request.len).filter(|len| *len > 0);
    let download = volumes
        .download(&request.volume_id, request.path, request.start, length)
        .await?;
    let urls = download
        .blocks
        .iter()
        .map(|block| volume_blocks::url(&call, block));
    Ok(VolumeGetFile2Response {
        get_urls: urls.collect(),
        size: download.size,
        start: download.start,
        len: download.length,
    })
}
