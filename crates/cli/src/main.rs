//! The `sandlot` command.

mod control;
mod dashboard;
mod df;
mod discovery;
mod doctor;
mod enter;
mod env;
mod image;
mod inject;
mod inspect;
mod local_store;
mod logging;
mod mock;
mod options;
mod report;
mod run;
mod serve;
mod signals;
mod sweep;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::{CommandFactory, FromArgMatches, Parser};

/// Blocking threads take work in turn. With a longer time, the daemon's periodic tidying would keep
/// several of them alive for ever after a burst.
const IDLE_THREAD_LIFETIME: Duration = Duration::from_secs(1);

/// Real local sandboxes for unmodified Modal SDKs.
#[derive(Parser)]
#[command(name = "sandlot", version)]
enum Command {
    /// Run a command against a private daemon, then end every sandbox
    Run(run::Args),
    /// Run a command once for each fault that Modal could deal it, and show which it does not survive
    Sweep(sweep::Args),
    /// Run a lasting daemon
    Serve(serve::Args),
    /// Print the variables that point a shell at the running `serve`
    Env(env::Args),
    /// Try what this host can enforce, and name the fix for what it cannot
    Doctor(doctor::Args),
    /// Import, pull, list, carry and remove images
    Image(image::Args),
    /// Show what the home holds, and how much of it can be freed
    Df(df::Args),
    /// List sandboxes with their state, age, usage and cause of ending
    Ps(inspect::ps::Args),
    /// Show what a sandbox has done so far, and why it ended
    Explain(inspect::explain::Args),
    /// Print what a sandbox's main process and commands printed
    Logs(inspect::logs::Args),
    /// Open a shell in a sandbox, or in the kept files of one that has ended
    Shell(enter::shell::Args),
    /// Copy a file or folder out of a sandbox, running or ended
    Cp(enter::copy::Args),
    /// List what a sandbox has added (A), changed (C) and deleted (D) in its image
    Diff(inspect::locate::Target),
    /// Have a sandbox's record, output and files outlast its daemon with --fresh
    Keep(inspect::locate::Target),
    /// Load, list or clear a running daemon's fault rules
    Fault(inject::WithHome<inject::Fault>),
    /// Add or clear a running daemon's mocks
    Mock(mock::Args),
    /// End a sandbox for a reason of your choice
    Kill(inject::Kill),
    /// Move a running daemon's clock
    Clock(inject::WithHome<inject::Clock>),
    /// Print the dashboard's URL, or with no daemon, serve the home's records
    Dashboard(options::Home),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

impl Command {
    async fn execute(self) -> anyhow::Result<ExitCode> {
        match self {
            Command::Run(args) => return run::run(args).await,
            Command::Sweep(args) => return sweep::run(args).await,
            Command::Df(args) => df::run(args).await?,
            Command::Serve(args) => serve::run(args).await?,
            Command::Env(args) => env::run(args)?,
            Command::Doctor(args) => return doctor::run(args).await,
            Command::Image(args) => image::run(args).await?,
            Command::Ps(args) => inspect::ps::run(args).await?,
            Command::Explain(args) => inspect::explain::run(args).await?,
            Command::Logs(args) => inspect::logs::run(args).await?,
            Command::Shell(args) => return enter::shell::run(args).await,
            Command::Cp(args) => enter::copy::run(args).await?,
            Command::Diff(target) => enter::diff(target).await?,
            Command::Keep(target) => enter::keep(target).await?,
            Command::Fault(args) => inject::fault(args).await?,
            Command::Mock(args) => mock::run(args).await?,
            Command::Kill(args) => inject::kill(args).await?,
            Command::Clock(args) => inject::clock(args).await?,
            Command::Dashboard(home) => dashboard::run(home).await?,
            Command::Completions { shell } => {
                // The generator panics if it cannot write.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Command::command(), "sandlot", &mut script);
                io::stdout().write_all(&script)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn main() -> ExitCode {
    // Under `run` and `sweep` the ordinary exit codes tell of the user's command.
    let is_run = std::env::args_os()
        .nth(1)
        .is_some_and(|word| word == "run" || word == "sweep");
    let failure = |usual: u8| ExitCode::from(if is_run { run::OWN_FAILURE } else { usual });

    let matches = options::without_empty_variables(Command::command()).try_get_matches();
    match matches.and_then(|matches| Command::from_arg_matches(&matches)) {
        Ok(command) => start(command).unwrap_or_else(|error| {
            // A reader such as `head` has had enough.
            let cause = error.downcast_ref::<io::Error>().map(io::Error::kind);
            if cause != Some(io::ErrorKind::BrokenPipe) {
                logging::report(&error);
            }
            failure(1)
        }),
        Err(usage) if usage.use_stderr() => {
            let _ = usage.print();
            failure(2)
        }
        Err(help) => help.exit(),
    }
}

fn start(command: Command) -> anyhow::Result<ExitCode> {
    logging::init()?;
    // This fails only if a provider is installed already.
    let _ = sandlot_net::crypto_provider().install_default();
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .thread_keep_alive(IDLE_THREAD_LIFETIME)
        .build()
        .context("starting the async runtime")?;
    let outcome = runtime.block_on(command.execute());
    // A name look-up that is still blocked must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
