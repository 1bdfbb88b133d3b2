//! The data streams of a call: what a generator yields, and the messages of a web request.

use futures::{Stream, StreamExt, stream};
use prost::Message;
use sandlot_core::functions::Payload;
use sandlot_proto::client::data_chunk::DataOneof;
use sandlot_proto::client::*;

use super::payloads;
use crate::grpc::Access::{ContainersOnly, Functions};
use crate::grpc::Service::Client;
use crate::grpc::{Call, RpcError, RpcResult, Rpcs};

/// The SDK sends a value over 2 MiB as a blob.
const MAX_CHUNK_BYTES: usize = 4 << 20;

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.server_streaming(Client, &["FunctionCallGetDataOut"], get_out)
        .access(Functions);
    rpcs.server_streaming(Client, &["FunctionCallGetDataIn"], get_in)
        .access(ContainersOnly);
    rpcs.unary(Client, &["FunctionCallPutDataOut"], put_out)
        .access(ContainersOnly);
}

/// Neither stream ever ends, since the SDK would only open it again.
async fn get_out(
    call: Call,
    request: FunctionCallGetDataRequest,
) -> RpcResult<impl Stream<Item = RpcResult<DataChunk>>> {
    let reader = call
        .core()
        .functions()
        .reader(call_id(&request), request.last_index)?;
    let values = stream::unfold(reader, |mut reader| async {
        Some((reader.next().await, reader))
    });
    Ok(values.map(|value| Ok(payloads::decode(value?)?)))
}

async fn get_in(
    call: Call,
    request: FunctionCallGetDataRequest,
) -> RpcResult<impl Stream<Item = RpcResult<DataChunk>>> {
    let input = call
        .calling_container()?
        .input(|input| input.call.id == call_id(&request));
    let input =
        input.ok_or_else(|| RpcError::not_found("This container is not running that call."))?;
    Ok(stream::unfold(request.last_index, move |seen| {
        let held = input.call.clone();
        async move {
            let index = seen.saturating_add(1);
            let chunk = held
                .data_in
                .read(seen)
                .await
                .map(|message: Payload| DataChunk {
                    data_format: DataFormat::Asgi.into(),
                    data_oneof: Some(DataOneof::Data(message.bytes)),
                    index,
                });
            Some((chunk.map_err(RpcError::from), index))
        }
    }))
}

/// What is sent for a call that the container no longer holds is dropped.
async fn put_out(call: Call, request: FunctionCallPutDataRequest) -> RpcResult<()> {
    let id = request
        .call_info
        .map(|function_call_put_data_request::CallInfo::FunctionCallId(id)| id);
    let container = call.calling_container()?;
    let Some(input) = container.input(|input| Some(&input.call.id) == id.as_ref()) else {
        return Ok(());
    };
    for chunk in request.data_chunks {
        if chunk.encoded_len() > MAX_CHUNK_BYTES {
            return Err(RpcError::invalid(
                "A value over 4 MiB must be sent as a blob.",
            ));
        }
        let blob_id = match &chunk.data_oneof {
            Some(DataOneof::DataBlobId(id)) => Some(&**id),
            _ => None,
        };
        let value = payloads::new(&call, &chunk, blob_id);
        input.call.data_out.write(chunk.index, value).await;
    }
    Ok(())
}

fn call_id(request: &FunctionCallGetDataRequest) -> &str {
    match &request.call_info {
        Some(function_call_get_data_request::CallInfo::FunctionCallId(id)) => id,
        None => "",
    }
}
