//! The input and output of commands and of the main process.

use std::sync::Arc;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use sandlot_core::process::{Process, Reader, Spool};
use sandlot_core::sandbox::Sandbox;
use sandlot_core::text::TextPieces;
use sandlot_proto::client::{self, FileDescriptor, SandboxGetLogsRequest, TaskLogs, TaskLogsBatch};
use sandlot_proto::router::task_exec_stdin_write_stream_request::Payload;
use sandlot_proto::router::*;
use tonic::Status;

use super::{decode, encode};
use crate::grpc::Access::Functions;
use crate::grpc::Service::{Client, Router};
use crate::grpc::{Call, RequestStream, RpcError, RpcResult, Rpcs};

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.server_streaming(Router, &["TaskExecStdioRead"], read_exec)
        .access(Functions);
    rpcs.unary(Router, &["TaskExecStdinWrite"], write_exec)
        .access(Functions);
    rpcs.client_streaming(Router, &["TaskExecStdinWriteStream"], stream_to_exec)
        .access(Functions);
    rpcs.unary(Router, &["TaskExecStdinStatus"], stdin_status)
        .access(Functions);
    rpcs.server_streaming(Router, &["SandboxStdioReadV2"], read_main)
        .access(Functions);
    rpcs.unary(Router, &["SandboxStdinWriteV2"], write_main)
        .access(Functions);
    rpcs.server_streaming(Client, &["SandboxGetLogs"], read_main_as_text)
        .access(Functions);
    rpcs.unary(Client, &["SandboxStdinWrite"], write_main_numbered)
        .access(Functions);
}

fn spool(process: &Process, is_stderr: bool) -> &Arc<Spool> {
    if is_stderr {
        &process.stderr
    } else {
        &process.stdout
    }
}

/// Each chunk with its offset, until the end or until a fault rule breaks the stream.
fn chunks(
    call: &Call,
    sandbox: Arc<Sandbox>,
    spool: &Arc<Spool>,
    offset: u64,
) -> BoxStream<'static, RpcResult<(u64, Bytes)>> {
    let (core, target) = (call.core().clone(), sandbox.fault_target());
    let Some(limit) = core.faults().stream_limit(&target) else {
        return chunks_from(spool, offset);
    };
    let (end, mut is_past) = (offset.saturating_add(limit), false);
    let split = chunks_from(spool, offset).map_ok(move |(offset, mut chunk)| {
        let room = usize::try_from(end.saturating_sub(offset)).unwrap_or(usize::MAX);
        let crosses = chunk.len() > room && !std::mem::replace(&mut is_past, true);
        if !(crosses && core.faults().drops_stream(&target, limit)) {
            return stream::iter([Ok((offset, chunk))]).boxed();
        }
        sandbox.note_fault("a stream of output dropped".into());
        chunk.truncate(room);
        let broken = async {
            // Lets the chunks before it leave first.
            tokio::task::yield_now().await;
            Err(Status::unavailable("A fault rule dropped this stream (injected).").into())
        };
        let last = (room > 0).then_some(Ok((offset, chunk)));
        stream::iter(last).chain(stream::once(broken)).boxed()
    });
    split.try_flatten().boxed()
}

fn chunks_from(spool: &Arc<Spool>, offset: u64) -> BoxStream<'static, RpcResult<(u64, Bytes)>> {
    let next = |mut reader: Reader| async move {
        let offset = reader.offset();
        Ok(reader.next().await?.map(|chunk| ((offset, chunk), reader)))
    };
    stream::try_unfold(spool.reader(offset), next).boxed()
}

async fn read_exec(
    call: Call,
    request: TaskExecStdioReadRequest,
) -> RpcResult<impl Stream<Item = RpcResult<TaskExecStdioReadResponse>>> {
    let sandbox = call.sandbox(&request.task_id).await?;
    let process = sandbox.process(&request.exec_id)?;
    let spool = spool(
        &process,
        request.file_descriptor() == TaskExecStdioFileDescriptor::Stderr,
    );
    Ok(chunks(&call, sandbox, spool, request.offset)
        .map_ok(|(_, data)| TaskExecStdioReadResponse { data }))
}

async fn read_main(
    call: Call,
    request: SandboxStdioReadV2Request,
) -> RpcResult<impl Stream<Item = RpcResult<SandboxStdioReadV2Response>>> {
    let sandbox = call.sandbox(&request.task_id).await?;
    let spool = spool(
        &sandbox.main,
        request.file_descriptor() == SandboxStdioFileDescriptor::Stderr,
    );
    let chunks = chunks(&call, sandbox.clone(), spool, request.offset);
    Ok(
        chunks.map_ok(|(starting_offset, data)| SandboxStdioReadV2Response {
            data,
            starting_offset,
        }),
    )
}

/// The entry id is the offset to go on from. Only `eof` ends the read: the client reopens a closed stream.
async fn read_main_as_text(
    call: Call,
    request: SandboxGetLogsRequest,
) -> RpcResult<impl Stream<Item = RpcResult<TaskLogsBatch>>> {
    let sandbox = call.sandbox(&request.sandbox_id).await?;
    let descriptor = request.file_descriptor();
    let mut offset = decode::entry_id(&request.last_entry_id);
    let spool = spool(&sandbox.main, descriptor == FileDescriptor::Stderr);
    let chunks = chunks(&call, sandbox.clone(), spool, offset).map_ok(|(_, chunk)| chunk);
    let mut pieces = TextPieces::default();
    let batches = chunks
        .chain(stream::iter([Ok(Bytes::new())]))
        .map_ok(move |chunk| {
            let (data, length) = pieces.push(&chunk);
            offset += length as u64;
            let item = decode::given(data).map(|data| TaskLogs {
                data,
                file_descriptor: descriptor.into(),
                ..Default::default()
            });
            TaskLogsBatch {
                items: item.into_iter().collect(),
                entry_id: encode::entry_id(offset),
                eof: chunk.is_empty(),
                ..Default::default()
            }
        });
    Ok(batches.take_until(tokio::time::sleep(decode::poll_time(
        request.timeout.max(1.0),
    ))))
}

async fn write_exec(
    call: Call,
    request: TaskExecStdinWriteRequest,
) -> RpcResult<TaskExecStdinWriteResponse> {
    let process = call
        .sandbox(&request.task_id)
        .await?
        .process(&request.exec_id)?;
    // JavaScript ends the input with an offset of zero, whatever came before.
    if !request.data.is_empty() {
        process.write_stdin(request.offset, &request.data).await?;
    }
    if request.eof {
        process.end_stdin().await;
    }
    Ok(TaskExecStdinWriteResponse {})
}

/// A stream that breaks leaves the input open, for the client to resume.
async fn stream_to_exec(
    call: Call,
    mut requests: RequestStream<TaskExecStdinWriteStreamRequest>,
) -> RpcResult<TaskExecStdinWriteStreamResponse> {
    let out_of_order =
        || RpcError::invalid("A stream to stdin has one start, as its first message.");
    let Some(Payload::Start(start)) = requests
        .try_next()
        .await?
        .and_then(|request| request.payload)
    else {
        return Err(out_of_order());
    };
    let process = call
        .sandbox(&start.task_id)
        .await?
        .process(&start.exec_id)?;
    let mut offset = start.offset;
    while let Some(request) = requests.try_next().await? {
        match request.payload {
            Some(Payload::Data(data)) => {
                process.write_stdin(offset, &data).await?;
                offset += data.len() as u64;
            }
            Some(Payload::End(_)) => process.end_stdin().await,
            Some(Payload::Start(_)) | None => return Err(out_of_order()),
        }
    }
    Ok(TaskExecStdinWriteStreamResponse {})
}

async fn stdin_status(
    call: Call,
    request: TaskExecStdinStatusRequest,
) -> RpcResult<TaskExecStdinStatusResponse> {
    let (num_bytes_written, closed) = call
        .sandbox(&request.task_id)
        .await?
        .process(&request.exec_id)?
        .stdin_status();
    Ok(TaskExecStdinStatusResponse {
        num_bytes_written,
        closed,
    })
}

async fn write_main(
    call: Call,
    request: SandboxStdinWriteV2Request,
) -> RpcResult<SandboxStdinWriteV2Response> {
    let sandbox = call.sandbox(&request.task_id).await?;
    if !request.data.is_empty() {
        sandbox.write_stdin(request.offset, &request.data).await?;
    }
    if request.eof {
        sandbox.main.end_stdin().await;
    }
    Ok(SandboxStdinWriteV2Response {})
}

async fn write_main_numbered(
    call: Call,
    request: client::SandboxStdinWriteRequest,
) -> RpcResult<client::SandboxStdinWriteResponse> {
    let sandbox = call.sandbox(&request.sandbox_id).await?;
    sandbox
        .write_stdin_numbered(request.index, &request.input)
        .await?;
    if request.eof {
        sandbox.main.end_stdin().await;
    }
    Ok(client::SandboxStdinWriteResponse {})
}
