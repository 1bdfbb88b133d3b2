//! What the SDK's entrypoint asks from inside a function's container.

use std::time::Duration;

use prost::Message;
use sandlot_core::functions::{Container, Input, Outcome};
use sandlot_proto::client::generic_result::{DataOneof, GenericStatus};
use sandlot_proto::client::*;
use tonic::Status;

use super::payloads;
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
    let cancelled = tokio::time::timeout(
        HEARTBEAT_HOLD,
        call.calling_container()?.inputs_to_interrupt(),
    )
    .await;
    let event = |input_ids| CancelInputEvent {
        input_ids,
        ..Default::default()
    };
    Ok(ContainerHeartbeatResponse {
        cancel_input_event: cancelled.ok().flatten().map(event),
    })
}

/// Whatever function the request names, a container gets the inputs of its own.
async fn get_inputs(
    call: Call,
    request: FunctionGetInputsRequest,
) -> RpcResult<FunctionGetInputsResponse> {
    let slots = request.input_concurrency.max(1) as usize;
    let item = |input: Input| {
        Ok(FunctionGetInputsItem {
            input_id: input.id,
            input: Some(FunctionInput::decode(input.arguments.payload.bytes)?),
            function_call_id: input.call.id.clone(),
            function_call_invocation_type: input.call.origin.invocation,
            retry_count: input.failures,
            ..Default::default()
        })
    };
    let inputs = match call.calling_container()?.next_inputs(slots).await {
        Some(inputs) => inputs.into_iter().map(item).collect::<RpcResult<_>>()?,
        None => vec![FunctionGetInputsItem {
            kill_switch: true,
            ..Default::default()
        }],
    };
    Ok(FunctionGetInputsResponse {
        inputs,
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
        container.answer(&output.input_id, outcome(&call, container, item));
    }
    Ok(())
}

async fn task_result(call: Call, request: TaskResultRequest) -> RpcResult<()> {
    let container = call.calling_container()?;
    let item = FunctionGetOutputsItem {
        result: request.result,
        ..Default::default()
    };
    container.import_failed(outcome(&call, container, item));
    Ok(())
}

fn outcome(call: &Call, container: &Container, item: FunctionGetOutputsItem) -> Outcome {
    if item.encoded_len() > MAX_ANSWER_BYTES {
        return Outcome::Crashed(format!(
            "Function {} answered with over 16 MiB outside a blob, as an exception with a very long text does.",
            container.function.name()
        ));
    }
    let status = item.result.as_ref().map(GenericResult::status);
    let item = FunctionGetOutputsItem {
        task_id: container.sandbox_id.task_id(),
        ..item
    };
    let blob_id = match item
        .result
        .as_ref()
        .and_then(|result| result.data_oneof.as_ref())
    {
        Some(DataOneof::DataBlobId(id)) => Some(&**id),
        _ => None,
    };
    let answer = payloads::new(call, &item, blob_id);
    match status {
        Some(GenericStatus::Failure) => Outcome::Raised(answer),
        _ => Outcome::Returned(answer),
    }
}

/// A restricted container may download the inputs that it holds, and nothing else.
pub(crate) fn check_blob_access(call: &Call, blob_id: &str) -> RpcResult<()> {
    let Some(container) = call
        .container()
        .filter(|container| container.function.settings.is_restricted)
    else {
        return Ok(());
    };
    let names_it = |input: &Input| {
        input
            .arguments
            .payload
            .blob
            .as_ref()
            .is_some_and(|claim| claim.hash().blob_id() == blob_id)
    };
    match container.input(names_it) {
        Some(_) => Ok(()),
        _ => Err(RpcError::from(Status::unauthenticated(
            "A function with restrict_modal_access=True can download only its own input.",
        ))),
    }
}
