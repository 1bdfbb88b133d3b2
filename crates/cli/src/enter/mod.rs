//! The commands that reach a sandbox's files: `shell`, `cp`, `diff` and `keep`.

pub mod copy;
pub mod shell;

use std::io::{self, BufWriter, Write};
use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::bail;
use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGTERM};
use sandlot_core::Config;
use sandlot_core::report::words;
use sandlot_proto::control::{DiffResponse, SandboxRequest};
use sandlot_runtime::Backend;
use sandlot_server::Daemon;

use crate::control::Control;
use crate::inspect::locate::{Located, Target};
use crate::signals::Signals;

enum Purpose {
    /// Only our own agent runs.
    Read,
    /// The sandbox's programs run, so those that ran under gVisor get it again.
    Run { runsc: Option<PathBuf> },
}

/// Gives `work` the sandbox's id, and the daemon that has it. If none runs, one is started for the
/// time being, since only a daemon's agent can read what a sandbox's users own.
async fn with_daemon<T>(
    target: &Target,
    purpose: Purpose,
    work: impl AsyncFnOnce(Control, String) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let mut signals = Signals::catch(&[SIGHUP, SIGINT, SIGTERM])?;
    let Located {
        home,
        record,
        daemon,
    } = target.locate().await?;
    let (control, own) = match daemon {
        Some(daemon) => (daemon, None),
        None if record.status.result().is_none() => bail!(
            "{} is running, but its daemon does not answer; resume that daemon, or restart it with this version of sandlot",
            record.id
        ),
        None => {
            let mut config = Config {
                home,
                ..Config::default()
            };
            if let Purpose::Run { runsc } = purpose
                && record.definition.runtime == Backend::Gvisor.name()
            {
                config.runtime.backend = Backend::Gvisor;
                config.runtime.runsc = runsc;
            }
            let own = Daemon::start(config, (Ipv4Addr::LOCALHOST, 0).into()).await?;
            (Control::new(own.env())?, Some(own))
        }
    };
    let outcome = tokio::select! {
        outcome = work(control, record.id.into()) => outcome,
        caught = signals.next() => Err(anyhow::anyhow!("stopped by {}", caught.signal)),
    };
    if let Some(own) = own {
        own.shutdown().await;
    }
    outcome
}

pub async fn diff(target: Target) -> anyhow::Result<()> {
    let ask = async |daemon: Control, sandbox_id| {
        daemon.call("Diff", SandboxRequest { sandbox_id }).await
    };
    let DiffResponse { lines } = with_daemon(&target, Purpose::Read, ask).await?;
    let mut out = BufWriter::new(io::stdout());
    for line in lines {
        writeln!(out, "{}", words::visible(&line))?;
    }
    Ok(out.flush()?)
}

pub async fn keep(target: Target) -> anyhow::Result<()> {
    let Located { record, daemon, .. } = target.locate().await?;
    let sandbox_id = record.id.into();
    match daemon {
        Some(daemon) => daemon.call("Keep", SandboxRequest { sandbox_id }).await,
        None => Ok(()),
    }
}
