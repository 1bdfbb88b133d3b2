//! The calls behind `sandlot shell`, `cp`, `diff` and `keep`.

use std::collections::BTreeMap;

use futures::{Stream, StreamExt, TryStreamExt, stream};
use sandlot_core::Error;
use sandlot_core::sandbox::{Change, OpenedShell, Terminal};
use sandlot_proto::control::shell_event::Event;
use sandlot_proto::control::*;
use sandlot_runtime::TerminalSize;
use tokio::io::AsyncRead;
use tokio_util::io::ReaderStream;

use crate::grpc::Service::Control;
use crate::grpc::{Call, RpcResult, Rpcs};

const CHUNK_BYTES: usize = 64 << 10;

pub(crate) fn register(rpcs: &mut Rpcs) {
    rpcs.server_streaming(Control, &["OpenShell"], open_shell);
    rpcs.unary(Control, &["WriteShell"], write_shell);
    rpcs.server_streaming(Control, &["CopyOut"], copy_out);
    rpcs.unary(Control, &["Diff"], diff);
    rpcs.unary(Control, &["Keep"], keep);
}

fn size(window: Window) -> TerminalSize {
    let or = |given, usual| {
        u16::try_from(given)
            .ok()
            .filter(|it| *it > 0)
            .unwrap_or(usual)
    };
    TerminalSize {
        rows: or(window.rows, 24),
        cols: or(window.columns, 80),
    }
}

fn chunks(source: impl AsyncRead) -> impl Stream<Item = RpcResult<bytes::Bytes>> {
    let chunks = ReaderStream::with_capacity(source, CHUNK_BYTES);
    chunks.map_err(|error| Error::during("reading from the sandbox")(error).into())
}

/// The shell lasts for as long as this stream does.
async fn open_shell(
    call: Call,
    request: OpenShellRequest,
) -> RpcResult<impl Stream<Item = RpcResult<ShellEvent>>> {
    let term = Some(request.term).filter(|term| !term.is_empty());
    let terminal = request.window.map(|window| Terminal {
        size: size(window),
        variables: BTreeMap::from_iter(term.map(|term| ("TERM".into(), term))),
    });
    let opened = call
        .core()
        .inspector()
        .open_shell(&request.sandbox_id, request.argv, terminal);
    let OpenedShell {
        shell,
        notice,
        output: [stdout, stderr],
    } = opened.await?;
    let first = [
        notice.map(Event::Notice),
        Some(Event::ShellId(shell.id.clone())),
    ];
    let output = stream::select(
        chunks(stdout).map_ok(Event::Stdout),
        chunks(stderr).map_ok(Event::Stderr),
    );
    // The exit is what ends the output, and is told after it.
    let waited = shell.clone();
    let exit = stream::once(async move { waited.wait().await }).filter_map(async |_| None);
    let last = stream::once(async move { Ok(Event::ExitCode(shell.wait().await)) });
    let events = stream::iter(first.into_iter().flatten())
        .map(Ok)
        .chain(stream::select(output, exit))
        .chain(last);
    Ok(events.map_ok(|event| ShellEvent { event: Some(event) }))
}

async fn write_shell(call: Call, request: WriteShellRequest) -> RpcResult<()> {
    let shell = call.core().inspector().shell(&request.shell_id)?;
    if let Some(window) = request.window {
        shell.resize(size(window));
    }
    if !request.data.is_empty() {
        shell
            .process
            .write_stdin(request.offset, &request.data)
            .await?;
    }
    if request.eof {
        shell.process.end_stdin().await;
    }
    Ok(())
}

async fn copy_out(
    call: Call,
    request: CopyOutRequest,
) -> RpcResult<impl Stream<Item = RpcResult<Chunk>>> {
    let pipe = tokio::net::unix::pipe::pipe()
        .and_then(|(writer, reader)| Ok((writer.into_blocking_fd()?, reader)));
    let (writer, reader) = pipe.map_err(Error::during("making a pipe"))?;
    let packed = async move {
        let inspector = call.core().inspector();
        inspector
            .copy_out(&request.sandbox_id, &request.path, writer)
            .await
    };
    let failure =
        stream::once(packed).filter_map(async |packed| packed.err().map(|error| Err(error.into())));
    Ok(stream::select(
        chunks(reader).map_ok(|data| Chunk { data }),
        failure,
    ))
}

async fn diff(call: Call, request: SandboxRequest) -> RpcResult<DiffResponse> {
    let changes = call.core().inspector().diff(&request.sandbox_id).await?;
    let line = |(change, path)| match change {
        Change::Added => format!("A {path}"),
        Change::Changed => format!("C {path}"),
        Change::Deleted => format!("D {path}"),
    };
    Ok(DiffResponse {
        lines: changes.into_iter().map(line).collect(),
    })
}

async fn keep(call: Call, request: SandboxRequest) -> RpcResult<()> {
    Ok(call
        .core()
        .sandboxes()
        .keep_in_home(&request.sandbox_id)
        .await?)
}
