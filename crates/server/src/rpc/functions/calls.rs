//! The caller's side of a function call.

use sandlot_core::functions::{Arguments, Origin, Outcome, Output, Wanted};
use sandlot_proto::client::function_input::ArgsOneof;
use sandlot_proto::client::generic_result::GenericStatus;
use sandlot_proto::client::*;
use sha2::{Digest, Sha256};

use super::payloads;
use crate::grpc::Access::Functions;
use crate::grpc::Service::Client;
use crate::grpc::{Call, RpcResult, Rpcs};
use crate::rpc::{decode, encode};

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.idempotent(Client, &["FunctionMap"], start)
        .access(Functions);
    rpcs.idempotent(Client, &["FunctionPutInputs"], put_inputs)
        .access(Functions);
    rpcs.unary(Client, &["FunctionFinishInputs"], finish_inputs)
        .access(Functions);
    rpcs.unary(Client, &["FunctionGetOutputs"], get_outputs)
        .access(Functions);
    rpcs.unary(Client, &["FunctionCallFromId"], from_id)
        .access(Functions);
    rpcs.idempotent(Client, &["FunctionCallCancel"], cancel)
        .access(Functions);
}

/// The reply has no retry policy: the daemon retries, and callers see the last attempt alone.
async fn start(call: Call, request: FunctionMapRequest) -> RpcResult<FunctionMapResponse> {
    let inputs = &request.pipelined_inputs;
    let outer = call
        .container()
        .map(|container| container.origin(request.parent_input_id));
    let origin = Origin {
        invocation: request.function_call_invocation_type,
        ..outer.unwrap_or_default()
    };
    let functions = call.core().functions();
    let started = functions.start_call(&request.function_id, origin, arguments(&call, inputs));
    let (started, ids) = started.await?;
    Ok(FunctionMapResponse {
        function_call_id: started.id.clone(),
        pipelined_inputs: receipts(inputs, ids),
        ..Default::default()
    })
}

async fn put_inputs(
    call: Call,
    request: FunctionPutInputsRequest,
) -> RpcResult<FunctionPutInputsResponse> {
    let ids = call
        .core()
        .functions()
        .add_inputs(&request.function_call_id, arguments(&call, &request.inputs))
        .await?;
    Ok(FunctionPutInputsResponse {
        inputs: receipts(&request.inputs, ids),
    })
}

/// Inputs run as they come, so their end changes nothing.
async fn finish_inputs(call: Call, request: FunctionFinishInputsRequest) -> RpcResult<()> {
    call.core().functions().call(&request.function_call_id)?;
    Ok(())
}

fn arguments(call: &Call, inputs: &[FunctionPutInputsItem]) -> Vec<Arguments> {
    let one = |item: &FunctionPutInputsItem| {
        let input = item.input.clone().unwrap_or_default();
        let blob_id = match &input.args_oneof {
            Some(ArgsOneof::ArgsBlobId(id)) => Some(&**id),
            _ => None,
        };
        Arguments {
            index: item.idx,
            method: input.method_name().to_owned(),
            payload: payloads::new(call, &input, blob_id),
        }
    };
    inputs.iter().map(one).collect()
}

/// The call of an `Image.run_function`, and a key that stands for its code and arguments.
pub(crate) fn build_call(call: &Call, function: BuildFunction) -> (String, Arguments) {
    let key = hex::encode(Sha256::digest(prost::Message::encode_to_vec(&function)));
    let arguments = Arguments {
        payload: payloads::new(call, &function.input.unwrap_or_default(), None),
        ..Arguments::default()
    };
    (key, arguments)
}

fn receipts(
    inputs: &[FunctionPutInputsItem],
    ids: Vec<String>,
) -> Vec<FunctionPutInputsResponseItem> {
    let receipt = |(item, input_id): (&FunctionPutInputsItem, _)| FunctionPutInputsResponseItem {
        idx: item.idx,
        input_id,
        ..Default::default()
    };
    inputs.iter().zip(ids).map(receipt).collect()
}

async fn get_outputs(
    call: Call,
    request: FunctionGetOutputsRequest,
) -> RpcResult<FunctionGetOutputsResponse> {
    let functions = call.core().functions();
    let asked = functions.call(&request.function_call_id)?;
    let seen = decode::entry_id(&request.last_entry_id);
    let wanted = match (request.start_idx, request.end_idx) {
        (None, None) => Wanted::After(seen),
        (start, end) => Wanted::Indexes(start.unwrap_or(0)..=end.unwrap_or(i32::MAX)),
    };
    if let Some(container) = call.container() {
        container.begin_to_wait(&asked);
    }
    // No outputs and none unfinished means that they expired, so the count must not be the newer.
    let unfinished_before = asked.unfinished();
    let outputs = decode::within(request.timeout, asked.outputs(wanted.clone()))
        .await
        .unwrap_or_default();
    let unfinished = if outputs.is_empty() {
        unfinished_before
    } else {
        asked.unfinished()
    };
    // A map clears when it is over, and a single call with every poll.
    let is_over = matches!(wanted, Wanted::After(_)) && request.timeout == 0.0
        || unfinished == 0 && !outputs.is_empty();
    if request.clear_on_success && is_over {
        functions.forget_call(&asked);
    }
    Ok(FunctionGetOutputsResponse {
        last_entry_id: encode::entry_id(outputs.last().map_or(seen, |last| last.number)),
        idxs: outputs.iter().map(|output| output.index).collect(),
        outputs: outputs.into_iter().map(item).collect::<RpcResult<_>>()?,
        num_unfinished_inputs: unfinished.try_into().unwrap_or(i32::MAX),
    })
}

/// `retry_count` stays 0: at any other, `.map()` would drop the output.
fn item(output: Output) -> RpcResult<FunctionGetOutputsItem> {
    let failure = |status: GenericStatus, exception: String| FunctionGetOutputsItem {
        result: Some(GenericResult {
            status: status.into(),
            // Without it the SDK takes a failure for an exception of the function's.
            propagation_reason: exception.clone(),
            exception,
            ..Default::default()
        }),
        ..Default::default()
    };
    let item = match output.outcome {
        Outcome::Returned(answer) | Outcome::Raised(answer) => payloads::decode(answer)?,
        Outcome::TimedOut(text) => failure(GenericStatus::Timeout, text),
        Outcome::Crashed(text) => failure(GenericStatus::Failure, text),
        Outcome::Cancelled(text) => failure(GenericStatus::Terminated, text),
    };
    Ok(FunctionGetOutputsItem {
        idx: output.index,
        input_id: output.input_id,
        ..item
    })
}

async fn from_id(
    call: Call,
    request: FunctionCallFromIdRequest,
) -> RpcResult<FunctionCallFromIdResponse> {
    let found = call.core().functions().call(&request.function_call_id)?;
    Ok(FunctionCallFromIdResponse {
        function_call_id: request.function_call_id,
        num_inputs: found.inputs().try_into().unwrap_or(i32::MAX),
        metadata: Some(FunctionCallHandleMetadata {
            app_id: found.app_id.clone(),
            function_id: found.function_id.clone(),
        }),
    })
}

async fn cancel(call: Call, request: FunctionCallCancelRequest) -> RpcResult<()> {
    Ok(call
        .core()
        .functions()
        .cancel_call(&request.function_call_id, request.terminate_containers)
        .await?)
}
