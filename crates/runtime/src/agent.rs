//! The embedded agent, and the process in which it runs as the launcher.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use sandlot_agent::{LAUNCHER_NAME, SYSTEM_DIRECTORIES, TOOL_DIRECTORY, TOOL_NAME};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStderr, Command};
use tokio::signal::unix::{self, SignalKind};

use crate::channel::Channel;
use crate::error::{Error, Result, Step};
use crate::remedy;

static AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));

pub struct AgentProcess {
    pid: Pid,
    process: Child,
    channel: Channel,
    child_signals: unix::Signal,
}

impl AgentProcess {
    /// Returns once it is in its user namespace: a new one, unless an earlier launcher's
    /// `namespaces` are given.
    pub async fn start(namespaces: &[OwnedFd]) -> Result<Self> {
        let program = sealed_agent().step("loading the agent into memory")?;
        let child_signals = unix::signal(SignalKind::child()).step("watching for SIGCHLD")?;
        let (channel, theirs) = Channel::pair()?;
        let mut process = Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()))
            .arg0(LAUNCHER_NAME)
            .env_clear()
            // Ctrl-C is for the daemon, which ends its sandboxes in good order.
            .process_group(0)
            .kill_on_drop(true)
            .stdin(theirs)
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .step("starting the agent")?;
        if let Some(stderr) = process.stderr.take() {
            tokio::spawn(log_lines(stderr));
        }
        let pid = process.id().and_then(|pid| Pid::from_raw(pid as i32));
        let namespaces: Vec<_> = namespaces.iter().map(OwnedFd::as_fd).collect();
        channel.send(&(), &namespaces).await?;
        channel.reply::<()>().await.map_err(remedy::namespaces)?;
        Ok(Self {
            pid: pid.ok_or(Error::Gone)?,
            process,
            channel,
            child_signals,
        })
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw_pid() as u32
    }

    /// Hands it the queue of jobs, once its ids are mapped. Returns its namespaces.
    pub async fn serve(&self, jobs: &OwnedFd) -> Result<Vec<OwnedFd>> {
        self.channel.send(&(), &[jobs.as_fd()]).await?;
        Ok(self.channel.reply::<()>().await?.1)
    }

    /// Returns when it has ended, or a signal has stopped it. Cancel safe.
    pub async fn halted(&mut self) {
        let changes = WaitIdOptions::EXITED | WaitIdOptions::STOPPED;
        let only_look = WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        while let Ok(None) = waitid(WaitId::Pid(self.pid), changes | only_look) {
            self.child_signals.recv().await;
        }
    }

    /// Its jobs go on.
    pub async fn kill(mut self) {
        let _ = self.process.start_kill();
        // They share its process group, and may have been stopped with it.
        let _ = kill_process_group(self.pid, Signal::CONT);
        let _ = self.process.wait().await;
    }
}

/// All jobs share the launcher's stderr, so this shows any one's panic.
async fn log_lines(stderr: ChildStderr) {
    let mut lines = BufReader::new(stderr).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        if !line.is_empty() {
            tracing::error!("agent: {}", line.escape_ascii());
        }
    }
}

/// A script can name /proc/self/exe as its interpreter and so get hold of init's program. Sealed,
/// that is of no use to it.
fn sealed_agent() -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    // Linux 6.3 brought the flag, and with it hosts that demand it.
    let memory = memfd_create("sandlot-agent", flags | MemfdFlags::EXEC)
        .or_else(|_| memfd_create("sandlot-agent", flags))?;
    let mut memory = File::from(memory);
    memory.write_all(AGENT)?;
    let seals = SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE;
    fcntl_add_seals(&memory, seals)?;
    Ok(memory)
}

/// Makes the layer that puts the filesystem tool into every container.
pub fn write_tool_layer(layer: &Path) -> io::Result<()> {
    let tool = layer.join(TOOL_DIRECTORY).join(TOOL_NAME);
    fs::create_dir_all(layer.join(TOOL_DIRECTORY))?;
    for name in SYSTEM_DIRECTORIES {
        fs::create_dir_all(layer.join(name))?;
    }
    fs::write(&tool, AGENT)?;
    fs::set_permissions(tool, Permissions::from_mode(0o755))
}

#[cfg(test)]
mod tests {
    use super::AGENT;

    #[test]
    fn the_embedded_agent_needs_no_interpreter() {
        const PT_INTERP: usize = 3;
        let number = |at: usize, length: usize| {
            let bytes = AGENT[at..at + length].iter().rev();
            bytes.fold(0, |number, &byte| number << 8 | usize::from(byte))
        };
        assert_eq!(&AGENT[..4], b"\x7fELF");
        let (table, size, count) = (number(32, 8), number(54, 2), number(56, 2));
        assert!(count > 0);
        assert!((0..count).all(|index| number(table + index * size, 4) != PT_INTERP));
    }
}
