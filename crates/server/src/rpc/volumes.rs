//! Volumes as objects, and their commits and reloads from inside a container.

use std::sync::Arc;

use sandlot_core::Error;
use sandlot_core::faults::Operation;
use sandlot_core::ids::ContainerId;
use sandlot_core::sandbox::Sandbox;
use sandlot_core::store::{self, environment_or_default};
use sandlot_core::volumes::{Version, Volume};
use sandlot_proto::client::*;

use super::{decode, encode};
use crate::grpc::Access::{AllFunctions, Functions};
use crate::grpc::Service::Client;
use crate::grpc::{Call, Caller, RpcError, RpcResult, Rpcs};

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.idempotent(Client, &["VolumeGetOrCreate"], get_or_create)
        .access(Functions)
        .fault(Operation::Volume);
    rpcs.unary(Client, &["VolumeGetById"], get_by_id)
        .access(Functions)
        .fault(Operation::Volume);
    rpcs.unary(Client, &["VolumeList"], list)
        .access(Functions)
        .fault(Operation::Volume);
    rpcs.unary(Client, &["VolumeHeartbeat"], heartbeat)
        .access(Functions);
    rpcs.idempotent(Client, &["VolumeRename"], rename)
        .access(Functions)
        .fault(Operation::Volume);
    rpcs.idempotent(Client, &["VolumeDelete"], delete)
        .access(Functions)
        .fault(Operation::Volume);
    rpcs.idempotent(Client, &["VolumeCommit"], commit)
        .access(AllFunctions)
        .fault(Operation::Volume);
    rpcs.idempotent(Client, &["VolumeReload"], reload)
        .access(Functions)
        .fault(Operation::Volume);
}

fn metadata(volume: &store::Object<Volume>) -> VolumeMetadata {
    let version = match volume.body.version {
        Version::V1 => VolumeFsVersion::V1,
        Version::V2 => VolumeFsVersion::V2,
    };
    VolumeMetadata {
        version: version.into(),
        name: volume.name.clone().unwrap_or_default(),
        creation_info: Some(encode::creation_info(volume.created_at)),
    }
}

async fn get_or_create(
    call: Call,
    request: VolumeGetOrCreateRequest,
) -> RpcResult<VolumeGetOrCreateResponse> {
    let version = match VolumeFsVersion::try_from(request.version) {
        Ok(VolumeFsVersion::Unspecified | VolumeFsVersion::V1) => Version::V1,
        Ok(VolumeFsVersion::V2) => Version::V2,
        Err(_) => return Err(RpcError::invalid("A Volume's version must be 1 or 2.")),
    };
    let (volumes, environment) = (call.core().volumes(), &request.environment_name);
    let volume = match decode::creation(request.object_creation_type()) {
        Some(creation) => {
            let name = &request.deployment_name;
            volumes.named(environment, name, creation, version).await?
        }
        None => volumes.ephemeral(environment, version).await?,
    };
    let metadata = metadata(&volume);
    Ok(VolumeGetOrCreateResponse {
        volume_id: volume.id,
        version: metadata.version,
        metadata: Some(metadata),
    })
}

async fn get_by_id(call: Call, request: VolumeGetByIdRequest) -> RpcResult<VolumeGetByIdResponse> {
    let volume = call.core().volumes().get(&request.volume_id).await?;
    Ok(VolumeGetByIdResponse {
        metadata: Some(metadata(&volume)),
        volume_id: volume.id,
    })
}

async fn list(call: Call, request: VolumeListRequest) -> RpcResult<VolumeListResponse> {
    let (environment, page) = (&request.environment_name, decode::page(request.pagination));
    let volumes = call.core().volumes().list(environment, page).await?;
    let item = |volume: store::Object<Volume>| VolumeListItem {
        metadata: Some(metadata(&volume)),
        label: volume.name.unwrap_or_default(),
        created_at: volume.created_at,
        volume_id: volume.id,
    };
    Ok(VolumeListResponse {
        items: volumes.into_iter().map(item).collect(),
        environment_name: environment_or_default(environment).into(),
    })
}

async fn heartbeat(call: Call, request: VolumeHeartbeatRequest) -> RpcResult<()> {
    call.core().volumes().heartbeat(&request.volume_id);
    Ok(())
}

async fn rename(call: Call, request: VolumeRenameRequest) -> RpcResult<()> {
    Ok(call
        .core()
        .volumes()
        .rename(&request.volume_id, request.name)
        .await?)
}

async fn delete(call: Call, request: VolumeDeleteRequest) -> RpcResult<()> {
    Ok(call.core().volumes().delete(&request.volume_id).await?)
}

async fn commit(call: Call, request: VolumeCommitRequest) -> RpcResult<VolumeCommitResponse> {
    let container_id = request.container_id.unwrap_or_default();
    let sandbox = calling_container(&call, "commit").await?;
    sandbox
        .files(ContainerId::parse(&container_id))
        .commit_volume(&request.volume_id)
        .await?;
    // A reload would fail while files are open, and a commit must not.
    Ok(VolumeCommitResponse { skip_reload: true })
}

async fn reload(call: Call, request: VolumeReloadRequest) -> RpcResult<()> {
    let sandbox = calling_container(&call, "reload").await?;
    Ok(sandbox
        .files(ContainerId::Main)
        .reload_volumes(Some(&request.volume_id))
        .await?)
}

async fn calling_container(call: &Call, method: &str) -> RpcResult<Arc<Sandbox>> {
    match call.caller() {
        Caller::Container(container) => call.sandbox(&container.sandbox_id).await,
        Caller::Owner => Err(Error::Conflict(format!(
            "{method}() can only be called on a mounted Volume inside a function's container. \
             For a Sandbox, call its reload_volumes(); uploads need neither."
        ))
        .into()),
    }
}
