//! Sidecar containers.

use sandlot_core::faults::Operation;
use sandlot_core::sandbox::Sidecar;
use sandlot_proto::client::{
    self, SandboxContainerCreateV2Request, SandboxContainerCreateV2Response,
};
use sandlot_proto::router::*;

use super::{create, decode, egress, encode};
use crate::grpc::Access::Functions;
use crate::grpc::Service::{Client, Router};
use crate::grpc::{Call, RpcResult, Rpcs};

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.idempotent(Client, &["SandboxContainerCreateV2"], create_v2)
        .access(Functions);
    rpcs.idempotent(Router, &["TaskContainerCreate"], create_v1)
        .access(Functions);
    rpcs.unary(Router, &["TaskContainerGet"], get)
        .access(Functions);
    rpcs.unary(Router, &["TaskContainerList"], list)
        .access(Functions);
    rpcs.unary(Router, &["TaskContainerWait"], wait)
        .access(Functions)
        .fault(Operation::Wait);
    rpcs.unary(Router, &["TaskContainerTerminate"], terminate)
        .access(Functions)
        .fault(Operation::Terminate);
}

async fn create_v2(
    call: Call,
    request: SandboxContainerCreateV2Request,
) -> RpcResult<SandboxContainerCreateV2Response> {
    let sandbox = call.sandbox(&request.sandbox_id).await?;
    let definition = request.definition.unwrap_or_default();
    let egress = egress::of_sidecar(&definition)?;
    if definition
        .resources
        .as_ref()
        .is_some_and(|resources| resources.memory_mb > 0)
    {
        call.warn(
            "A sidecar's memory reserve has no effect in sandlot: it shares its sandbox's limit.",
        );
    }
    let spec = create::container(
        definition,
        request.ephemeral_secrets,
        request.secret_sources,
    );
    let sidecar = sandbox
        .sidecars()
        .add(request.container_name, spec, egress)
        .await?;
    Ok(SandboxContainerCreateV2Response {
        container_id: sidecar.id.to_string(),
        container_name: sidecar.name.clone(),
    })
}

async fn create_v1(
    call: Call,
    request: TaskContainerCreateRequest,
) -> RpcResult<TaskContainerCreateResponse> {
    let definition = client::Sandbox {
        image_id: request.image_id,
        entrypoint_args: request.args,
        workdir: Some(request.workdir),
        secret_ids: request.secret_ids,
        volume_mounts: request.volume_mounts,
        network_access: request.network_access,
        pty_info: request.pty_info,
        ..Default::default()
    };
    let request = SandboxContainerCreateV2Request {
        sandbox_id: request.task_id,
        container_name: request.container_name,
        definition: Some(definition),
        ephemeral_secrets: Some(client::StringMap {
            contents: request.env,
        }),
        secret_sources: request.secret_sources,
        ..Default::default()
    };
    let SandboxContainerCreateV2Response {
        container_id,
        container_name,
    } = create_v2(call, request).await?;
    Ok(TaskContainerCreateResponse {
        container_id,
        container_name,
    })
}

fn info(sidecar: &Sidecar) -> TaskContainerInfo {
    let result = sidecar.result().as_ref().map(encode::result);
    let status = if result.is_some() {
        "terminated"
    } else {
        "running"
    };
    TaskContainerInfo {
        container_id: sidecar.id.to_string(),
        container_name: sidecar.name.clone(),
        status: status.into(),
        result,
    }
}

async fn list(
    call: Call,
    request: TaskContainerListRequest,
) -> RpcResult<TaskContainerListResponse> {
    let sandbox = call.sandbox(&request.task_id).await?;
    let sidecars = sandbox.sidecars().list(request.include_terminated);
    Ok(TaskContainerListResponse {
        containers: sidecars.iter().map(|sidecar| info(sidecar)).collect(),
    })
}

async fn get(call: Call, request: TaskContainerGetRequest) -> RpcResult<TaskContainerGetResponse> {
    let sandbox = call.sandbox(&request.task_id).await?;
    let found = (sandbox.sidecars()).named(&request.container_name, request.include_terminated)?;
    Ok(TaskContainerGetResponse {
        container: Some(info(&found)),
    })
}

async fn wait(
    call: Call,
    request: TaskContainerWaitRequest,
) -> RpcResult<TaskContainerWaitResponse> {
    let sidecar = call
        .sandbox(&request.task_id)
        .await?
        .sidecars()
        .get(&request.container_id.into())?;
    decode::within(request.timeout, sidecar.ended()).await;
    Ok(TaskContainerWaitResponse {
        result: info(&sidecar).result,
    })
}

async fn terminate(
    call: Call,
    request: TaskContainerTerminateRequest,
) -> RpcResult<TaskContainerTerminateResponse> {
    call.sandbox(&request.task_id)
        .await?
        .sidecars()
        .get(&request.container_id.into())?
        .terminate()
        .await;
    Ok(TaskContainerTerminateResponse {})
}
