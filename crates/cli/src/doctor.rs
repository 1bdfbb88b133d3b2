//! `sandlot doctor`: tries each feature on this host, and says how to get those that are missing.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use sandlot_home::DaemonDir;
use sandlot_net::{Attachment, Network, NetworkConfig};
use sandlot_runtime::{Error, Identity, Limit, Runtime, RuntimeConfig, RuntimeOptions, trial};
use serde::Serialize;
use serde_json::json;

use crate::options::{Home, RuntimeName};

const LIMITS: [(&str, Limit, &str); 4] = [
    (
        "memory",
        Limit::Memory,
        "a program past its memory limit was killed",
    ),
    (
        "cpu",
        Limit::Cpu,
        "a program past its CPU limit was throttled",
    ),
    ("pids", Limit::Pids, "a fork past the process limit failed"),
    ("disk", Limit::Disk, "a write past the disk limit failed"),
];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    home: Home,
    /// A delegated cgroup to try the limits beneath
    #[arg(long, env = "SANDLOT_CGROUP_PARENT", value_name = "PATH")]
    cgroup_parent: Option<PathBuf>,
    /// With gvisor, a missing runsc is a failure
    #[arg(
        long,
        env = "SANDLOT_RUNTIME",
        value_enum,
        ignore_case = true,
        default_value = "container"
    )]
    runtime: RuntimeName,
    /// gVisor's binary, if it is not on PATH
    #[arg(long, env = "SANDLOT_RUNSC", value_name = "PATH")]
    runsc: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    /// "ok", "limited" or "failed".
    status: &'static str,
    detail: String,
    fix: Option<String>,
}

impl Check {
    fn new(name: &'static str, outcome: Result<impl ToString, Error>) -> Self {
        let (status, detail, fix) = match outcome {
            Ok(seen) => ("ok", seen.to_string(), None),
            Err(Error::Host { problem, fix }) => ("failed", problem, Some(fix)),
            Err(other) => ("failed", other.to_string(), None),
        };
        Self {
            name,
            status,
            detail,
            fix,
        }
    }

    /// It works, with a drawback: the warning's last sentence is the advice.
    fn limited_by(mut self, warning: Option<String>) -> Self {
        if let (Some(warning), "ok") = (warning, self.status) {
            let (detail, fix) = warning.rsplit_once(". ").unwrap_or((&warning, ""));
            self.status = "limited";
            self.detail = detail.to_owned();
            self.fix = Some(fix.trim_end_matches('.').to_owned());
        }
        self
    }
}

/// Fails if any check does.
pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let home = &args.home.path()?;
    sandlot_core::clear_dead_daemons(home).await;
    // In the home, because its filesystem is one of the things to try.
    let scratch = DaemonDir::create(home)?;
    let wants_gvisor = args.runtime == RuntimeName::Gvisor || args.runsc.is_some();
    let options = RuntimeOptions {
        runsc: args.runsc,
        ..RuntimeOptions::default()
    };
    // Only those who ask for gVisor need it.
    let untried = options.find_runsc().err().filter(|_| !wants_gvisor);
    let config = RuntimeConfig {
        name: scratch.id.clone(),
        scratch: scratch.runtime_scratch(),
        cgroup_parent: args.cgroup_parent,
        options,
    };
    let (checks, cgroups) = match Runtime::start(config).await {
        Ok(runtime) => {
            let mut checks = examine(&runtime, &scratch.path).await;
            if untried.is_none() {
                checks.push(try_gvisor(&runtime, wants_gvisor).await);
            }
            runtime.shutdown().await;
            (checks, Some(runtime.describe_cgroups()))
        }
        Err(error) => (vec![Check::new("namespaces", Err::<&str, _>(error))], None),
    };
    scratch.remove().context("removing the scratch folder")?;

    let ok = checks.iter().all(|check| check.status != "failed");
    let mut out = io::stdout().lock();
    if args.json {
        let report = json!({"version": 1, "ok": ok, "cgroups": cgroups, "checks": checks});
        writeln!(out, "{report:#}")?;
    } else {
        print(&mut out, &checks, cgroups)?;
        if let Some(why) = untried {
            writeln!(out, "--runtime gvisor was not tried: {why}.")?;
        }
    }
    Ok(ExitCode::from(u8::from(!ok)))
}

async fn examine(runtime: &Runtime, scratch: &Path) -> Vec<Check> {
    let users = match runtime.identity() {
        Identity::Root { first_uid, .. } => format!("sandboxes get 65,536 ids from {first_uid}"),
        _ => "sandboxes get your subordinate ids".to_owned(),
    };
    let mut checks = vec![
        Check::new("namespaces", Ok("a user namespace was made")),
        Check::new("users", Ok(users)).limited_by(runtime.identity().warning()),
    ];
    match try_network(runtime, scratch).await {
        Ok(network) => checks.extend([
            Check::new("sandbox", Ok("a program ran on an overlay, under seccomp")),
            Check::new(
                "network",
                network.map(|()| "a sandbox's egress rules were loaded"),
            ),
        ]),
        Err(error) => {
            // Every other check would fail for the same reason.
            checks.push(Check::new("sandbox", Err::<&str, _>(error)));
            return checks;
        }
    }
    for (name, limit, seen) in LIMITS {
        let warning = (limit == Limit::Disk).then(|| runtime.disk_limit_warning());
        let outcome = trial::limit(runtime, limit).await.map(|()| seen);
        checks.push(Check::new(name, outcome).limited_by(warning.flatten()));
    }
    checks
}

async fn try_gvisor(runtime: &Runtime, is_wanted: bool) -> Check {
    let seen = |runsc: PathBuf| format!("a program ran under {}", runsc.display());
    let mut check = Check::new("gvisor", trial::gvisor(runtime).await.map(seen));
    if check.status == "failed" && !is_wanted {
        check.status = "limited";
        check.detail += ", so --runtime gvisor will not work";
    }
    check
}

/// The outer result is the sandbox's, and the inner its network's.
async fn try_network(runtime: &Runtime, scratch: &Path) -> Result<Result<(), Error>, Error> {
    let failed = |error: sandlot_net::Error| Error::Invalid(error.to_string());
    let config = NetworkConfig {
        home: scratch.to_owned(),
        ..NetworkConfig::default()
    };
    let network = Network::new(config).map_err(failed)?;
    let sandbox = trial::sandbox(runtime).await?;
    let (sockets, source) = (
        sandbox.main().take_sockets()?,
        std::sync::Arc::new(sandbox.main().clone()),
    );
    let attached = network
        .attach(sockets, source, Attachment::default())
        .await
        .map(drop);
    sandbox.destroy().await;
    Ok(attached.map_err(failed))
}

fn print(out: &mut impl Write, checks: &[Check], cgroups: Option<String>) -> io::Result<()> {
    for check in checks {
        writeln!(
            out,
            "{:<8} {:<11} {}",
            check.status, check.name, check.detail
        )?;
        if let Some(fix) = &check.fix {
            writeln!(out, "{:<20} Fix: {fix}", "")?;
        }
    }
    match cgroups {
        Some(cgroups) => writeln!(out, "\nLimits use {cgroups}."),
        None => Ok(()),
    }
}
