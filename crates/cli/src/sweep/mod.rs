//! `sandlot sweep`: runs a command once for each fault that Modal could deal it.
//!
//! Each run is a process of its own, which gets the sweep's arguments again and has its own daemon.

mod outcome;
mod results;
mod runner;
mod worker;

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::{StreamExt, TryStreamExt, stream};
use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use sandlot_core::faults::{self, sweep::Case};
use sandlot_core::report::words::count;

use crate::options::DaemonOptions;
use crate::report;
use crate::signals::Signals;
use outcome::{Clean, Outcome};
use results::{Folder, Row};
use runner::{Run, Runner};

/// The default timeout is this many times the clean run, and this much for the SDKs' retries.
const PATIENCE: (u32, Duration) = (5, Duration::from_secs(5));

#[derive(clap::Args)]
pub struct Args {
    /// The folder for each case's fault file, output and report, and for sweep.json
    #[arg(long, env = "SANDLOT_OUT", value_name = "DIR")]
    out: PathBuf,
    /// How many cases run at once [default: the number of processors]
    #[arg(long, env = "SANDLOT_JOBS", value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Run at most this many cases, the most different first
    #[arg(long, env = "SANDLOT_MAX_CASES", value_name = "N")]
    max_cases: Option<usize>,
    /// When a run counts as hung [default: 5 times the clean run, and 5s]
    #[arg(long, env = "SANDLOT_TIMEOUT", value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// The outcomes that make the exit code 1
    #[arg(
        long,
        env = "SANDLOT_FAIL_ON",
        value_name = "LIST",
        value_delimiter = ',',
        ignore_case = true
    )]
    #[arg(default_value = "hung,leaked,changed")]
    fail_on: Vec<Outcome>,
    #[command(flatten)]
    daemon: DaemonOptions,
    #[command(flatten)]
    report: report::Options,
    /// The command and its arguments. It really runs many times, side effects included
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD", help_heading = None)]
    command: Vec<OsString>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    if let Some(order) = worker::Order::from_env()? {
        return worker::run(order, &args).await.map(|()| ExitCode::SUCCESS);
    }
    let mut signals = Signals::catch(&[SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
    let runner = Runner::default();
    let outcome = tokio::select! {
        code = sweep(&args, &runner) => code,
        caught = signals.next() => Ok(128 + caught.signal as u8),
    };
    runner.wait_for_all().await;
    outcome.map(ExitCode::from)
}

async fn sweep(args: &Args, runner: &Runner) -> anyhow::Result<u8> {
    let standing_file = args.daemon.config()?.faults;
    let standing = standing_file
        .as_deref()
        .map(faults::read_file)
        .transpose()?;
    let standing = standing.unwrap_or_default();
    args.report.prepare()?;
    let folder = Folder::prepare(&args.out)?;

    tracing::info!("running the command twice with no fault");
    let clean_run = |name| runner.run(folder.path(name), standing_file.clone(), args.timeout);
    let first = check_clean(clean_run("clean-1").await?, args)?;
    let second = check_clean(clean_run("clean-2").await?, args)?;
    let mut cases = faults::sweep::cases(&second.result.trace, &first.result.trace);
    let (found, clean) = (cases.len(), Clean::of(&first, &second)?);
    cases.truncate(args.max_cases.unwrap_or(found));
    if found == 0 {
        tracing::warn!("the command made no call that Modal could fail");
    } else if !clean.judges_output() {
        tracing::warn!("the two clean runs printed different things, so no case can be `changed`");
    }

    let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let jobs = args.jobs.map_or(cores, NonZeroUsize::get);
    // The clean run had the machine to itself, and cases that share a core take longer.
    let per_core = jobs.min(cases.len()).div_ceil(cores).max(1) as u32;
    let patience = second.result.duration * PATIENCE.0 * per_core + PATIENCE.1;
    let timeout = args.timeout.unwrap_or(patience);
    tracing::info!(
        "running {} of {}, {jobs} at a time",
        cases.len(),
        count(found, "case")
    );
    let (folder, clean, standing) = (&folder, &clean, &standing);
    let run_case = |(index, case): (usize, Case)| async move {
        let name = format!("{:03}-{}", index + 1, case.kind);
        let file = folder.write(&format!("{name}.toml"), &case.to_toml(standing)?)?;
        let run = runner
            .run(folder.path(&name), Some(file), Some(timeout))
            .await?;
        let (outcome, detail) = clean.judge(&run, timeout)?;
        anyhow::Ok(Row {
            fault: case.fault,
            file: format!("{name}.toml"),
            outcome,
            detail,
        })
    };
    let (total, mut rows) = (cases.len(), Vec::new());
    let mut running = stream::iter(cases.into_iter().enumerate())
        .map(run_case)
        .buffer_unordered(jobs);
    while let Some(row) = running.try_next().await? {
        tracing::info!(
            "[{}/{total}] {}: {}",
            rows.len() + 1,
            row.outcome,
            row.fault
        );
        rows.push(row);
        // After each case, so that a sweep which is stopped keeps what it has found.
        folder.write_summary(&mut rows)?;
    }
    crate::image::print(&folder.table(&rows, &args.command))?;
    Ok(rows
        .iter()
        .any(|row| args.fail_on.contains(&row.outcome))
        .into())
}

fn check_clean(run: Run, args: &Args) -> anyhow::Result<Run> {
    args.report.copy_from(&run.folder.join(worker::REPORT))?;
    let problem = match run.result.exit_code {
        None => "did not end in time".to_owned(),
        Some(0) if args.report.fails_on_leak() && run.result.trace.leaks() > 0 => {
            "left a sandbox running, and --fail-on-leak is set".to_owned()
        }
        Some(0) => return Ok(run),
        Some(code) => format!("exited with {code}"),
    };
    let stderr = run.last_errors().context("reading the command's output")?;
    bail!(
        "with no fault, the command {problem}; its output is in {}{stderr}",
        run.folder.display()
    )
}
