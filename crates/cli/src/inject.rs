//! The commands that make a running daemon fail on demand: `fault`, `kill` and `clock`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use sandlot_core::faults;
use sandlot_core::model::Reason;
use sandlot_core::records::RecordFilter;
use sandlot_core::report::words;
use sandlot_proto::control::*;

use crate::control::Control;
use crate::inspect::locate;
use crate::options::{Home, duration};

/// A command's own arguments, and the home in which to look for a daemon.
#[derive(clap::Args)]
pub struct WithHome<C: clap::Subcommand> {
    #[command(flatten)]
    home: Home,
    #[command(subcommand)]
    command: C,
}

#[derive(clap::Subcommand)]
pub enum Fault {
    /// Add the rules of a TOML file to those that are loaded
    Load {
        /// The file, or - for standard input
        file: PathBuf,
    },
    /// Show the loaded rules, and how often each has fired
    List,
    /// Remove all rules
    Clear,
}

pub async fn fault(args: WithHome<Fault>) -> anyhow::Result<()> {
    let daemon = Control::find(&args.home.path()?)?;
    match args.command {
        Fault::Load { file } => {
            let (toml, source) = if file.as_os_str() == "-" {
                (faults::read(io::stdin())?, "standard input".into())
            } else {
                (faults::read_file(&file)?, file.display().to_string())
            };
            let loaded = daemon.call("LoadFaults", LoadFaultsRequest { toml }).await;
            let LoadFaultsResponse { rules } = loaded.context(source)?;
            tracing::info!("loaded {}", words::count(rules as usize, "rule"));
        }
        Fault::List => {
            let ListFaultsResponse { rules } = daemon.call("ListFaults", ()).await?;
            let mut out = io::stdout().lock();
            if !rules.is_empty() {
                writeln!(out, "FIRED  RULE")?;
            }
            for rule in rules {
                writeln!(out, "{:<5}  {}", rule.fired, words::visible(&rule.toml))?;
            }
        }
        Fault::Clear => daemon.call("ClearFaults", ()).await?,
    }
    Ok(())
}

#[derive(clap::Args)]
pub struct Kill {
    #[command(flatten)]
    home: Home,
    /// The sandbox's id, or its name
    #[arg(value_name = "ID")]
    sandbox: String,
    /// A termination reason of Modal's status API, such as preempted or memory_limit
    #[arg(long)]
    reason: Reason,
}

pub async fn kill(args: Kill) -> anyhow::Result<()> {
    let (home, sandbox) = (args.home.path()?, args.sandbox.trim().to_owned());
    let filter = RecordFilter {
        sandbox: Some(sandbox.clone()),
        running_only: true,
        ..RecordFilter::default()
    };
    let daemon = match locate::newest(&home, filter)
        .await?
        .and_then(|it| it.daemon)
    {
        Some(owner) => owner,
        None => Control::find(&home)?,
    };
    let reason = args.reason.to_string();
    let request = KillRequest { sandbox, reason };
    daemon.call("Kill", request).await
}

#[derive(clap::Subcommand)]
pub enum Clock {
    /// Fire the lifetimes, idle timeouts, exec timeouts and timed faults within DURATION, in order
    Advance {
        /// Such as 90s, 1h or "1d 12h"
        #[arg(value_parser = duration, allow_hyphen_values = true)]
        duration: Duration,
    },
}

pub async fn clock(args: WithHome<Clock>) -> anyhow::Result<()> {
    let Clock::Advance { duration } = args.command;
    let seconds = duration.as_secs_f64();
    let daemon = Control::find(&args.home.path()?)?;
    let request = AdvanceClockRequest { seconds };
    daemon.call("AdvanceClock", request).await
}
