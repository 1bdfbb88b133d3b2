//! Snapshots, mounted images and volume reloads.

use std::time::Duration;

use bytes::Bytes;
use sandlot_core::faults::Operation;
use sandlot_core::ids::ContainerId;
use sandlot_core::sandbox::SNAPSHOT_TTL;
use sandlot_proto::client::sandbox_get_exit_snapshot_response::{
    self as exit_snapshot, ErrorCode, Outcome,
};
use sandlot_proto::client::*;
use sandlot_proto::router::*;
use tonic::Status;

use super::{decode, encode};
use crate::grpc::Access::Functions;
use crate::grpc::Service::{Client, Router};
use crate::grpc::{Call, RpcError, RpcResult, Rpcs};

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.idempotent(Router, &["TaskSnapshotFilesystem"], snapshot_filesystem)
        .access(Functions)
        .fault(Operation::Snapshot);
    rpcs.idempotent(Client, &["SandboxSnapshotFs"], snapshot_filesystem_v1)
        .access(Functions)
        .fault(Operation::Snapshot);
    rpcs.idempotent(Router, &["TaskSnapshotDirectory"], snapshot_directory)
        .access(Functions)
        .fault(Operation::Snapshot);
    rpcs.unary(
        Client,
        &["SandboxGetExitSnapshot", "SandboxGetExitSnapshotV2"],
        get_exit_snapshot,
    )
    .access(Functions);
    rpcs.idempotent(Router, &["TaskMountDirectory"], mount)
        .access(Functions);
    rpcs.idempotent(Router, &["TaskUnmountDirectory"], unmount)
        .access(Functions);
    rpcs.idempotent(Router, &["TaskReloadVolumes"], reload_volumes)
        .access(Functions)
        .fault(Operation::Volume);
    rpcs.idempotent(Client, &["ContainerReloadVolumes"], reload_volumes_v1)
        .access(Functions)
        .fault(Operation::Volume);
    rpcs.unary(Client, &["ContainerFilesystemExec"], legacy_filesystem)
        .access(Functions);
}

/// `None` is for ever.
fn ttl(seconds: Option<i64>) -> RpcResult<Option<Duration>> {
    match seconds {
        None => Ok(Some(SNAPSHOT_TTL)),
        Some(-1) => Ok(None),
        Some(seconds @ 1..) => Ok(Some(Duration::from_secs(seconds.unsigned_abs()))),
        Some(_) => Err(RpcError::invalid(
            "A snapshot's ttl must be positive, or None to keep it for ever.",
        )),
    }
}

fn path(bytes: &Bytes) -> RpcResult<&str> {
    str::from_utf8(bytes).map_err(|_| RpcError::invalid("The path must be UTF-8."))
}

async fn snapshot_filesystem(
    call: Call,
    request: TaskSnapshotFilesystemRequest,
) -> RpcResult<TaskSnapshotFilesystemResponse> {
    let sandbox = call.sandbox(&request.task_id).await?;
    let image_id = sandbox
        .files(ContainerId::parse(&request.container_id))
        .snapshot(ttl(request.ttl_seconds)?)
        .await?;
    Ok(TaskSnapshotFilesystemResponse { image_id })
}

/// The SDKs that make this call promise to keep the image.
async fn snapshot_filesystem_v1(
    call: Call,
    request: SandboxSnapshotFsRequest,
) -> RpcResult<SandboxSnapshotFsResponse> {
    let image_id = call
        .sandbox(&request.sandbox_id)
        .await?
        .files(ContainerId::Main)
        .snapshot(None)
        .await?;
    Ok(SandboxSnapshotFsResponse {
        image_id,
        result: Some(encode::success()),
        image_metadata: None,
    })
}

async fn snapshot_directory(
    call: Call,
    request: TaskSnapshotDirectoryRequest,
) -> RpcResult<TaskSnapshotDirectoryResponse> {
    let sandbox = call.sandbox(&request.task_id).await?;
    let image_id = sandbox
        .files(ContainerId::parse(&request.container_id))
        .snapshot_directory(path(&request.path)?, ttl(request.ttl_seconds)?)
        .await?;
    Ok(TaskSnapshotDirectoryResponse { image_id })
}

async fn get_exit_snapshot(
    call: Call,
    request: SandboxGetExitSnapshotRequest,
) -> RpcResult<SandboxGetExitSnapshotResponse> {
    let sandbox = call.sandbox(&request.sandbox_id).await?;
    let outcome = match decode::within(request.timeout, sandbox.exit_snapshot())
        .await
        .transpose()?
    {
        None => Outcome::Pending(exit_snapshot::Pending {}),
        Some(Ok(image_id)) => Outcome::Success(exit_snapshot::Success { image_id }),
        Some(Err(message)) => Outcome::Error(exit_snapshot::Error {
            error_code: ErrorCode::Internal.into(),
            message,
        }),
    };
    Ok(SandboxGetExitSnapshotResponse {
        outcome: Some(outcome),
    })
}

async fn mount(call: Call, request: TaskMountDirectoryRequest) -> RpcResult<()> {
    let sandbox = call.sandbox(&request.task_id).await?;
    let image_id = decode::given(request.image_id);
    Ok(sandbox
        .files(ContainerId::parse(&request.container_id))
        .mount_image(path(&request.path)?, image_id.as_deref())
        .await?)
}

async fn unmount(call: Call, request: TaskUnmountDirectoryRequest) -> RpcResult<()> {
    Ok(call
        .sandbox(&request.task_id)
        .await?
        .files(ContainerId::parse(&request.container_id))
        .unmount_image(path(&request.path)?)
        .await?)
}

async fn reload_volumes(
    call: Call,
    request: TaskReloadVolumesRequest,
) -> RpcResult<TaskReloadVolumesResponse> {
    call.sandbox(&request.task_id)
        .await?
        .files(ContainerId::parse(&request.container_id))
        .reload_volumes(None)
        .await?;
    Ok(TaskReloadVolumesResponse {})
}

async fn reload_volumes_v1(
    call: Call,
    request: ContainerReloadVolumesRequest,
) -> RpcResult<ContainerReloadVolumesResponse> {
    call.sandbox(&request.task_id)
        .await?
        .files(ContainerId::Main)
        .reload_volumes(None)
        .await?;
    Ok(ContainerReloadVolumesResponse {})
}

async fn legacy_filesystem(
    call: Call,
    _: ContainerFilesystemExecRequest,
) -> RpcResult<ContainerFilesystemExecResponse> {
    let version = if call.is_from_javascript() {
        "0.7.6"
    } else {
        "1.4"
    };
    let text = format!(
        "The legacy Sandbox filesystem API is no longer supported. Use sb.filesystem, in modal {version} or later."
    );
    Err(Status::failed_precondition(text).into())
}
