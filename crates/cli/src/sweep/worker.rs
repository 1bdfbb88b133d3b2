//! One run of a sweep: a daemon, the command, and an end that leaves no process behind.

use std::fs;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::Context;
use nix::errno::Errno;
use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGKILL, SIGTERM};
use nix::sys::signal::{kill, killpg};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use sandlot_core::Config;
use sandlot_core::faults::sweep::Trace;
use sandlot_server::Daemon;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::process::Command;

use super::Args;
use crate::signals::Signals;
use crate::{report, run};

/// The variable that makes `sandlot sweep` do one run.
pub const ORDER: &str = "SANDLOT_SWEEP_RUN";
pub const STDOUT: &str = "stdout";
pub const STDERR: &str = "stderr";
pub const REPORT: &str = "report.json";
pub const RESULT: &str = "result.json";

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub folder: PathBuf,
    pub faults: Option<PathBuf>,
    pub timeout: Option<Duration>,
}

impl Order {
    pub fn from_env() -> anyhow::Result<Option<Self>> {
        let order = std::env::var(ORDER)
            .ok()
            .map(|json| serde_json::from_str(&json));
        order.transpose().context(ORDER)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct RunResult {
    /// `None` if the command was ended for taking too long.
    pub exit_code: Option<u8>,
    pub duration: Duration,
    /// Whether the last rule of the fault file did.
    pub has_fired: bool,
    pub trace: Trace,
}

pub async fn run(order: Order, args: &Args) -> anyhow::Result<()> {
    let mut signals = Signals::catch(&[SIGHUP, SIGINT, SIGTERM])?;
    // The command's orphans then become our children, whichever session they have moved to.
    nix::sys::prctl::set_child_subreaper(true)?;
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]).env_remove(ORDER);
    command.stdin(Stdio::null()).process_group(0);
    sandlot_sys::tie_to_parent(command.as_std_mut());

    let config = args.daemon.config()?;
    let config = Config {
        faults: order.faults.clone(),
        fresh: true,
        copies_home: !config.fresh,
        ..config
    };
    let daemon = Daemon::start(config, (Ipv4Addr::LOCALHOST, 0).into()).await?;
    daemon.core().faults().start_journal();
    command.envs(daemon.env());
    let result = observe(command, &daemon, &order, &mut signals).await;
    daemon.shutdown().await;
    kill_descendants();
    Ok(fs::write(
        order.folder.join(RESULT),
        serde_json::to_vec(&result?)?,
    )?)
}

async fn observe(
    mut command: Command,
    daemon: &Daemon,
    order: &Order,
    signals: &mut Signals,
) -> anyhow::Result<RunResult> {
    let program = command.as_std().get_program().to_owned();
    let (start, child) = (Instant::now(), command.spawn());
    let mut child = child.with_context(|| format!("cannot run {program:?}"))?;
    let group = Pid::from_raw(child.id().context("the command has no process id")? as i32);
    let mut sweep = pipe::Receiver::from_owned_fd(std::io::stdin().as_fd().try_clone_to_owned()?)?;
    let status = tokio::select! {
        status = child.wait() => Some(status?),
        () = tokio::time::sleep(order.timeout.unwrap_or(Duration::MAX)) => None,
        _ = sweep.read_u8() => None,
        _ = signals.next() => None,
    };
    let (duration, exit_code) = (start.elapsed(), status.map(run::exit_code));
    if status.is_none() {
        _ = killpg(group, SIGKILL);
        child.kill().await?;
    }
    let core = daemon.core();
    // Before the daemon ends what is left, which could use a rule up.
    let has_fired = core
        .faults()
        .list()
        .last()
        .is_some_and(|rule| rule.fired > 0);
    let report = report::Options::writing_to(order.folder.join(REPORT));
    report
        .conclude(daemon, exit_code.unwrap_or(128 + SIGKILL as u8))
        .await?;
    Ok(RunResult {
        exit_code,
        duration,
        has_fired,
        trace: core
            .faults()
            .take_trace(&core.sandboxes().own_records().await?),
    })
}

/// Each child's own children come to us as it dies. The daemon's helpers have ended already.
fn kill_descendants() {
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::StillAlive) => {
                // One that has become another user cannot be ended, and must not be waited for.
                let killed = children().filter(|&child| kill(child, SIGKILL).is_ok());
                if killed.count() == 0 {
                    return;
                }
                _ = waitpid(None, None);
            }
            Ok(_) | Err(Errno::EINTR) => {}
            Err(_) => return,
        }
    }
}

fn children() -> impl Iterator<Item = Pid> {
    let own = std::process::id().to_string();
    fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(move |entry| {
            let pid = entry.file_name().to_str()?.parse().ok()?;
            let stat = fs::read(entry.path().join("stat")).ok()?;
            // The name may hold anything, and the parent is the second field after it.
            let fields = stat.rsplit(|&byte| byte == b')').next()?;
            (str::from_utf8(fields).ok()?.split_whitespace().nth(1)? == own)
                .then(|| Pid::from_raw(pid))
        })
}
