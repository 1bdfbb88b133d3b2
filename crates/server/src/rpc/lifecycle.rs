//! Waiting for a sandbox, asking after it and ending it.

use sandlot_core::faults::Operation;
use sandlot_core::model::{Ending, Reason};
use sandlot_proto::client::*;
use sandlot_proto::router::{SandboxWaitUntilReadyTcrRequest, SandboxWaitUntilReadyTcrResponse};
use tonic::Status;

use super::decode::within;
use super::encode;
use crate::grpc::Access::Functions;
use crate::grpc::Service::{Client, Router};
use crate::grpc::{Call, RpcResult, Rpcs};

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.unary(Client, &["SandboxWait", "SandboxWaitV2"], wait)
        .access(Functions)
        .fault(Operation::Wait);
    rpcs.unary(
        Client,
        &["SandboxTerminate", "SandboxTerminateV2"],
        terminate,
    )
    .access(Functions)
    .fault(Operation::Terminate);
    rpcs.unary(Client, &["SandboxGetStatus"], status)
        .access(Functions);
    rpcs.unary(Client, &["SandboxWaitUntilReady"], until_ready)
        .access(Functions);
    rpcs.unary(Router, &["SandboxWaitUntilReady"], until_ready_on_router)
        .access(Functions);
    rpcs.unary(Client, &["TaskGetInfo"], task_info)
        .access(Functions);
    rpcs.unary(Client, &["ContainerStop"], stop_container)
        .access(Functions)
        .fault(Operation::Terminate);
}

async fn wait(call: Call, request: SandboxWaitRequest) -> RpcResult<SandboxWaitResponse> {
    let sandbox = call.sandbox(&request.sandbox_id).await?;
    within(request.timeout, sandbox.ended()).await;
    let metadata = encode::handle_metadata(&sandbox);
    if metadata.result.is_some() {
        sandbox.main.mark_waited();
    }
    Ok(SandboxWaitResponse {
        result: metadata.result.clone(),
        metadata: Some(metadata),
    })
}

async fn terminate(
    call: Call,
    request: SandboxTerminateRequest,
) -> RpcResult<SandboxTerminateResponse> {
    let sandbox = call.sandbox(&request.sandbox_id).await?;
    let existing_result = sandbox.status().result().map(encode::result);
    sandbox.end(Ending::new(Reason::UserTerminated));
    Ok(SandboxTerminateResponse { existing_result })
}

async fn status(
    call: Call,
    request: SandboxGetStatusRequest,
) -> RpcResult<SandboxGetStatusResponse> {
    Ok(SandboxGetStatusResponse {
        status: Some(encode::status(
            &call.sandbox(&request.sandbox_id).await?.status(),
        )),
    })
}

/// Here a time of zero means not yet.
async fn until_ready(
    call: Call,
    request: SandboxWaitUntilReadyRequest,
) -> RpcResult<SandboxWaitUntilReadyResponse> {
    let ready = within(
        request.timeout,
        call.sandbox(&request.sandbox_id).await?.ready(),
    )
    .await;
    Ok(SandboxWaitUntilReadyResponse {
        ready_at: ready.transpose()?.unwrap_or_default(),
    })
}

/// Here any reply means ready.
async fn until_ready_on_router(
    call: Call,
    request: SandboxWaitUntilReadyTcrRequest,
) -> RpcResult<SandboxWaitUntilReadyTcrResponse> {
    let ready = within(
        request.timeout,
        call.sandbox(&request.task_id).await?.ready(),
    )
    .await;
    let ready_at = ready.ok_or_else(|| {
        Status::deadline_exceeded("The Sandbox's readiness probe has not passed yet.")
    })??;
    Ok(SandboxWaitUntilReadyTcrResponse { ready_at })
}

async fn task_info(call: Call, request: TaskGetInfoRequest) -> RpcResult<TaskGetInfoResponse> {
    let sandbox = call.sandbox(&request.task_id).await?;
    Ok(TaskGetInfoResponse {
        app_id: sandbox.definition().app_id.to_string(),
        info: Some(encode::task_info(&sandbox)),
    })
}

async fn stop_container(
    call: Call,
    request: ContainerStopRequest,
) -> RpcResult<ContainerStopResponse> {
    let sandbox = call.sandbox(&request.task_id).await?;
    match call.container() {
        // This is `stop_fetching_inputs()`.
        Some(own) if request.graceful && sandbox.id == own.sandbox_id => own.retire(),
        _ => drop(sandbox.end(Ending::new(Reason::UserTerminated))),
    }
    Ok(ContainerStopResponse {})
}
