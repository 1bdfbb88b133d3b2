//! Running into each limit on purpose, to see that this host enforces it.
//!
//! The sandboxes have no image: the filesystem tool is the only program that they need.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::time::Duration;

use sandlot_agent::{TOOL_DIRECTORY, TOOL_NAME, TRY_FORK};
use serde_json::json;

use crate::error::{Error, Result, blocking};
use crate::{
    Backend, ContainerSpec, Exit, Limit, Limits, ProcessSpec, Runtime, Sandbox, SandboxSpec,
};

const SIZE: u64 = 8 << 20;
const CORES: f64 = 0.05;
const THROTTLE_ROUNDS: usize = 50;

/// A sandbox with no image and no limits, in which a program has just run.
pub async fn sandbox(runtime: &Runtime) -> Result<Sandbox> {
    bare_sandbox(runtime, Backend::Container, Limits::default()).await
}

/// Runs a program under gVisor, and returns where runsc is.
pub async fn gvisor(runtime: &Runtime) -> Result<PathBuf> {
    let runsc = runtime.options().find_runsc()?;
    let sandbox = bare_sandbox(runtime, Backend::Gvisor, Limits::default()).await?;
    sandbox.destroy().await;
    Ok(runsc)
}

pub async fn limit(runtime: &Runtime, limit: Limit) -> Result<()> {
    let mut limits = Limits::default();
    match limit {
        Limit::Memory => limits.memory_bytes = Some(SIZE),
        Limit::Cpu => limits.cpu_cores = Some(CORES),
        Limit::Pids => limits.pids = Some(1),
        Limit::Disk => limits.disk_bytes = Some(SIZE),
    }
    let sandbox = bare_sandbox(runtime, Backend::Container, limits).await?;
    let held = run_into(limit, &sandbox).await;
    sandbox.destroy().await;
    held?.then_some(()).ok_or_else(|| {
        Error::host(
            "The kernel took the limit and did not enforce it",
            "Run sandlot on a real Linux kernel, not under gVisor or WSL 1",
        )
    })
}

async fn bare_sandbox(runtime: &Runtime, backend: Backend, limits: Limits) -> Result<Sandbox> {
    let spec = SandboxSpec {
        name: "trial".to_owned(),
        limits,
        container: ContainerSpec::default(),
        backend,
    };
    let sandbox = runtime.create_sandbox(spec).await?;
    let failure = match write(&sandbox, "/file", 1).await {
        Ok(Exit::Code(0)) => return Ok(sandbox),
        Ok(exit) => Error::Invalid(format!("a program that writes a file ended as {exit:?}")),
        Err(error) => error,
    };
    sandbox.destroy().await;
    Err(failure)
}

/// Whether the limit held.
async fn run_into(limit: Limit, sandbox: &Sandbox) -> Result<bool> {
    Ok(match limit {
        Limit::Memory => {
            write(sandbox, "/dev/shm/file", 2 * SIZE).await?;
            (sandbox.memory_kill_now()).is_some_and(|kill| kill.over_own_limit)
        }
        Limit::Cpu => {
            let throttled = || sandbox.usage().throttled > Duration::ZERO;
            for _ in (0..THROTTLE_ROUNDS).take_while(|_| !throttled()) {
                write(sandbox, "/dev/null", SIZE).await?;
            }
            throttled()
        }
        Limit::Pids => run_tool(sandbox, TRY_FORK.to_owned(), 0).await? == Exit::Code(1),
        Limit::Disk => write(sandbox, "/file", 2 * SIZE).await? == Exit::Code(1),
    })
}

async fn write(sandbox: &Sandbox, path: &str, bytes: u64) -> Result<Exit> {
    let command = json!({"WriteFile": {"path": path}});
    run_tool(sandbox, command.to_string(), bytes).await
}

async fn run_tool(sandbox: &Sandbox, argument: String, input_bytes: u64) -> Result<Exit> {
    let spec = ProcessSpec {
        argv: vec![format!("/{TOOL_DIRECTORY}/{TOOL_NAME}"), argument],
        ..ProcessSpec::default()
    };
    let process = sandbox.main().spawn(spec).await.map_err(|error| {
        let fix = "Choose a --home on a filesystem that is not mounted noexec";
        Error::host(format!("A program did not start: {error}"), fix)
    })?;
    let mut stdin = File::from(process.stdin);
    blocking(move || {
        // At a limit the tool stops reading.
        let _ = io::copy(&mut io::repeat(0).take(input_bytes), &mut stdin);
        Ok(())
    })
    .await?;
    Ok(process.handle.wait().await)
}
