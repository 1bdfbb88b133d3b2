//! `sandlot run`: a daemon that lives as long as one command.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use anyhow::Context;
use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use nix::sys::signal::kill;
use nix::unistd::Pid;
use sandlot_server::Daemon;
use tokio::process::Command;

use crate::discovery::Address;
use crate::options::DaemonOptions;
use crate::signals::Signals;
use crate::{logging, report};

// The same codes as `env`, `timeout` and `docker run` use.
pub const OWN_FAILURE: u8 = 125;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    daemon: DaemonOptions,
    #[command(flatten)]
    report: report::Options,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD", help_heading = None)]
    command: Vec<OsString>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut signals = Signals::catch(&[SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    // SDKs retry some calls without end, so a command that outlived a killed daemon would hang.
    sandlot_sys::tie_to_parent(command.as_std_mut());

    args.report.prepare()?;
    let daemon = Daemon::start(args.daemon.config()?, (Ipv4Addr::LOCALHOST, 0).into()).await?;
    daemon.core().warn_of_missing_limits();
    if let Err(error) = Address::publish(&daemon) {
        tracing::warn!("commands in other terminals will not find this run: {error:#}");
    }
    command.envs(daemon.env());
    let code = supervise(command, &mut signals)
        .await
        .unwrap_or_else(|error| {
            logging::report(&error);
            OWN_FAILURE
        });
    let code = args.report.conclude(&daemon, code).await;
    if daemon.has_shown_dashboard() && !daemon.core().config().fresh {
        tracing::info!(
            "the link to this run ends with it; `sandlot dashboard` shows its sandboxes"
        );
    }
    daemon.shutdown().await;
    code.map(ExitCode::from)
}

/// Runs the command in our own process group, so that the terminal and job control are its too.
async fn supervise(mut command: Command, signals: &mut Signals) -> anyhow::Result<u8> {
    if let Some(early) = signals.pending() {
        return Ok(killed_by(early.signal as i32));
    }
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => {
            let missing = error.kind() == ErrorKind::NotFound;
            let program = command.as_std().get_program();
            logging::report(&anyhow::anyhow!("cannot run {program:?}: {error}"));
            return Ok(if missing { NOT_FOUND } else { CANNOT_EXECUTE });
        }
    };
    let pid = Pid::from_raw(child.id().context("the command has no process id")? as i32);
    let status = loop {
        tokio::select! {
            status = child.wait() => break status.context("waiting for the command")?,
            // The command got Ctrl-C from the terminal too. A second would cut its clean-up short.
            caught = signals.next() => if !caught.from_keyboard {
                let _ = kill(pid, caught.signal);
            },
        }
    };
    Ok(exit_code(status))
}

/// As a shell gives it.
pub fn exit_code(status: ExitStatus) -> u8 {
    match status.signal() {
        Some(signal) => killed_by(signal),
        None => status.code().map_or(OWN_FAILURE, |code| code as u8),
    }
}

fn killed_by(signal: i32) -> u8 {
    128 + signal as u8
}
