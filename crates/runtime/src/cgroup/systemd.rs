//! Asking systemd for a scope whose cgroup is delegated to this process.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::unistd::geteuid;

use super::mounted;
use crate::error::{Error, Result, Step};

const PATIENCE: Duration = Duration::from_secs(60);

pub fn is_running() -> bool {
    Path::new("/run/systemd/system").exists()
}

/// Moves this process to a new scope, which systemd removes once it is empty. Returns its folder.
pub fn enter_scope(name: &str) -> Result<PathBuf> {
    if !is_running() {
        return Err(Error::Invalid("there is no systemd to ask".to_owned()));
    }
    let pid = std::process::id().to_string();
    let plain = name.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let unit = format!("sandlot-{plain}.scope");
    let mut call = Command::new("busctl");
    if !geteuid().is_root() {
        call.arg("--user");
        if std::env::var_os("XDG_RUNTIME_DIR").is_none() {
            call.env("XDG_RUNTIME_DIR", format!("/run/user/{}", geteuid()));
        }
    }
    call.arg(format!("--timeout={}", PATIENCE.as_secs()))
        .args(["call", "org.freedesktop.systemd1"])
        .args([
            "/org/freedesktop/systemd1",
            "org.freedesktop.systemd1.Manager",
        ])
        .args(["StartTransientUnit", "ssa(sv)a(sa(sv))", &unit, "fail", "4"])
        .args(["PIDs", "au", "1", &pid])
        .args(["Delegate", "b", "true"])
        .args(["TasksMax", "t", &u64::MAX.to_string()])
        .args(["CollectMode", "s", "inactive-or-failed", "0"]);
    let output = call.stdin(Stdio::null()).output().step("running busctl")?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        let problem = format!("systemd gave no scope ({})", said.trim());
        return Err(Error::Invalid(problem));
    }

    // The call only queues the job.
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline {
        let own = mounted::find().remove(mounted::UNIFIED).map(|at| at.own);
        if let Some(scope) = own.filter(|own| own.ends_with(&unit)) {
            return Ok(scope);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Err(Error::Invalid(format!("systemd did not start {unit}")))
}
