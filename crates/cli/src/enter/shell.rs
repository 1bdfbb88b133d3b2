//! `sandlot shell`.

use std::io::{self, IsTerminal, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, bail};
use nix::sys::signal::Signal::SIGWINCH;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use sandlot_proto::control::shell_event::Event;
use sandlot_proto::control::{OpenShellRequest, ShellEvent, Window, WriteShellRequest};
use tokio::sync::mpsc;
use tonic::Streaming;

use super::Purpose;
use crate::control::Control;
use crate::inspect::locate::Target;
use crate::signals::Signals;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// gVisor's binary, if the sandbox ran under it and it is not on PATH
    #[arg(long, env = "SANDLOT_RUNSC", value_name = "PATH")]
    runsc: Option<PathBuf>,
    /// A command to run in place of the shell. Its exit code becomes sandlot's
    #[arg(last = true, value_name = "CMD")]
    command: Vec<String>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Args {
        target,
        runsc,
        command,
    } = args;
    super::with_daemon(
        &target,
        Purpose::Run { runsc },
        async |daemon, sandbox_id| {
            let has_terminal = io::stdin().is_terminal() && io::stdout().is_terminal();
            let request = OpenShellRequest {
                sandbox_id,
                argv: command,
                window: has_terminal.then(window),
                term: std::env::var("TERM").unwrap_or_default(),
            };
            let events = daemon.stream("OpenShell", request).await;
            let events = events.map_err(|status| daemon.error_for(status))?;
            relay(&daemon, events, has_terminal)
                .await
                .map(ExitCode::from)
        },
    )
    .await
}

/// Returns the exit code.
async fn relay(
    daemon: &Control,
    mut events: Streaming<ShellEvent>,
    has_terminal: bool,
) -> anyhow::Result<u8> {
    let mut _raw = None;
    while let Some(ShellEvent { event }) =
        events.message().await.map_err(|it| daemon.error_for(it))?
    {
        match event {
            Some(Event::Notice(text)) => tracing::info!("{text}"),
            Some(Event::ShellId(shell_id)) => {
                if has_terminal {
                    _raw = Some(RawMode::enter().context("setting the terminal up")?);
                    tokio::spawn(send_sizes(
                        daemon.clone(),
                        shell_id.clone(),
                        Signals::catch(&[SIGWINCH])?,
                    ));
                }
                tokio::spawn(send_input(daemon.clone(), shell_id));
            }
            Some(Event::Stdout(bytes)) => {
                io::stdout().write_all(&bytes)?;
                io::stdout().flush()?;
            }
            Some(Event::Stderr(bytes)) => io::stderr().write_all(&bytes)?,
            Some(Event::ExitCode(code)) => return Ok(code as u8),
            None => {}
        }
    }
    bail!("the daemon stopped under the shell")
}

async fn send_input(daemon: Control, shell_id: String) {
    let (sender, mut chunks) = mpsc::channel(1);
    // A read of stdin cannot be cancelled, so it gets a thread that the exit does not wait for.
    std::thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = io::stdin().read(&mut buffer)
            && sender.blocking_send(buffer[..length].to_vec()).is_ok()
        {}
    });
    let mut offset = 0;
    loop {
        let data = chunks.recv().await.unwrap_or_default();
        let (length, eof) = (data.len() as u64, data.is_empty());
        let request = WriteShellRequest {
            shell_id: shell_id.clone(),
            offset,
            data: data.into(),
            eof,
            window: None,
        };
        // A command is free to leave its input unread.
        if daemon.call::<_, ()>("WriteShell", request).await.is_err() || eof {
            return;
        }
        offset += length;
    }
}

async fn send_sizes(daemon: Control, shell_id: String, mut resizes: Signals) {
    loop {
        resizes.next().await;
        let request = WriteShellRequest {
            shell_id: shell_id.clone(),
            window: Some(window()),
            ..Default::default()
        };
        drop(daemon.call::<_, ()>("WriteShell", request).await);
    }
}

fn window() -> Window {
    let size = tcgetwinsize(io::stdout()).map_or((0, 0), |size| (size.ws_row, size.ws_col));
    Window {
        rows: size.0.into(),
        columns: size.1.into(),
    }
}

/// Hands every key to the shell, until it is dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let before = tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}
