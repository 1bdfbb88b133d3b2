//! What the SDK's entrypoint asks from inside a function's container.

use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use sandlot_core::functions::{Container, Outcome};
use sandlot_core::ids::SandboxId;
use sandlot_proto::client::function_input::ArgsOneof;
use sandlot_proto::client::generic_result::GenericStatus;
use sandlot_proto::client::*;
use tonic::Status;

use crate::grpc::Access::ContainersOnly;
use crate::grpc::Service::Client;
use crate::grpc::{Call, RpcError, RpcResult, Rpcs};

/// Heartbeats come every 15 s, and only their replies can cancel an input.
const HEARTBEAT_HOLD: Duration = Duration::from_secs(14);
/// The SDK sends a value over 2 MiB as a blob, but an exception's text and traceback as they are.
const MAX_ANSWER_BYTES: usize = 16 << 20;

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.unary(Client, &["ContainerHello"], hello)
        .access(ContainersOnly);
    rpcs.unary(Client, &["ContainerHeartbeat"], heartbeat)
        .access(ContainersOnly);
    rpcs.unary(Client, &["FunctionGetInputs"], get_inputs)
        .access(ContainersOnly);
    rpcs.unary(Client, &["FunctionPutOutputs"], put_outputs)
        .access(ContainersOnly);
    rpcs.unary(Client, &["TaskResult"], task_result)
        .access(ContainersOnly);
}

async fn hello(_: Call, (): ()) -> RpcResult<()> {
    Ok(())
}

async fn heartbeat(
    call: Call,
    _: ContainerHeartbeatRequest,
) -> RpcResult<ContainerHeartbeatResponse> {
    let cancelled =
        tokio::time::timeout(HEARTBEAT_HOLD, call.calling_container()?.cancelled_input()).await;
    let event = |id| CancelInputEvent {
        input_ids: vec![id],
        ..Default::default()
    };
    Ok(ContainerHeartbeatResponse {
        cancel_input_event: cancelled.ok().flatten().map(event),
    })
}

/// Whatever function the request names, a container gets the inputs of its own.
async fn get_inputs(
    call: Call,
    _: FunctionGetInputsRequest,
) -> RpcResult<FunctionGetInputsResponse> {
    let item = match call.calling_container()?.next_input().await {
        Some(input) => FunctionGetInputsItem {
            input_id: input.id,
            input: Some(FunctionInput::decode(input.payload)?),
            function_call_id: input.call.id.clone(),
            function_call_invocation_type: input.call.invocation,
            retry_count: input.failures,
            ..Default::default()
        },
        None => FunctionGetInputsItem {
            kill_switch: true,
            ..Default::default()
        },
    };
    Ok(FunctionGetInputsResponse {
        inputs: vec![item],
        ..Default::default()
    })
}

async fn put_outputs(call: Call, request: FunctionPutOutputsRequest) -> RpcResult<()> {
    let container = call.calling_container()?;
    for output in request.outputs {
        let item = FunctionGetOutputsItem {
            result: output.result,
            data_format: output.data_format,
            input_started_at: output.input_started_at,
            output_created_at: output.output_created_at,
            ..Default::default()
        };
        container.answer(&output.input_id, outcome(container, item));
    }
    Ok(())
}

async fn task_result(call: Call, request: TaskResultRequest) -> RpcResult<()> {
    let container = call.calling_container()?;
    let item = FunctionGetOutputsItem {
        result: request.result,
        ..Default::default()
    };
    container.import_failed(outcome(container, item));
    Ok(())
}

fn outcome(container: &Container, item: FunctionGetOutputsItem) -> Outcome {
    if item.encoded_len() > MAX_ANSWER_BYTES {
        return Outcome::Crashed(format!(
            "Function {} answered with over 16 MiB outside a blob, as an exception with a very long text does.",
            container.function.name
        ));
    }
    let status = item.result.as_ref().map(GenericResult::status);
    let item = FunctionGetOutputsItem {
        task_id: SandboxId::parse(&container.sandbox_id).task_id(),
        ..item
    };
    let answer = Bytes::from(item.encode_to_vec());
    match status {
        Some(GenericStatus::Failure) => Outcome::Raised(answer),
        _ => Outcome::Returned(answer),
    }
}

/// A restricted container may download the input that it holds, and nothing else.
pub(crate) fn check_blob_access(call: &Call, blob_id: &str) -> RpcResult<()> {
    let Some(container) = call
        .container()
        .filter(|container| container.function.is_restricted)
    else {
        return Ok(());
    };
    let input = container
        .input()
        .map(|input| FunctionInput::decode(input.payload))
        .transpose()?;
    match input.and_then(|input| input.args_oneof) {
        Some(ArgsOneof::ArgsBlobId(own)) if own == blob_id => Ok(()),
        _ => Err(RpcError::from(Status::unauthenticated(
            "A function with restrict_modal_access=True can download only its own input.",
        ))),
    }
}
