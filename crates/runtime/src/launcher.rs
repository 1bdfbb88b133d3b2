//! Starting the embedded agent as the launcher, and giving it jobs.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use sandlot_agent::protocol::Job;
use sandlot_agent::{LAUNCHER_NAME, TOOL_DIRECTORY, TOOL_NAME};
use serde::de::DeserializeOwned;
use tokio::process::{Child, Command};
use tokio::sync::Mutex;

use crate::error::{Error, Result, Step};
use crate::link::Link;
use crate::{Identity, remedy};

static AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));

/// How long a stop waits for jobs that are still running.
const LAST_JOBS: Duration = Duration::from_secs(5);

pub struct Launcher {
    pub pid: u32,
    link: Link,
    process: Mutex<Child>,
}

impl Launcher {
    /// Starts it under the best identity that works.
    pub async fn start() -> Result<(Self, Identity)> {
        let mut identity = Identity::detect();
        let mut launcher = Self::spawn().await?;
        let mut mapped = identity.map(launcher.pid).await;
        if let (Identity::Subordinate { .. }, Err(error)) = (&identity, &mapped) {
            // A map is written once, and one of the two may have been.
            identity = Identity::single(error);
            launcher = Self::spawn().await?;
            mapped = identity.map(launcher.pid).await;
        }
        mapped.map_err(remedy::namespaces)?;
        launcher.link.send(&(), &[]).await?;
        let settled = launcher.link.reply::<()>().await;
        settled.map_err(remedy::namespaces)?;
        Ok((launcher, identity))
    }

    async fn spawn() -> Result<Self> {
        let program = sealed_agent().step("loading the agent into memory")?;
        let (link, theirs) = Link::pair()?;
        let process = Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()))
            .arg0(LAUNCHER_NAME)
            .env_clear()
            // Ctrl-C is for the daemon, which ends its sandboxes in good order.
            .process_group(0)
            .stdin(theirs)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .step("starting the agent")?;
        link.reply::<()>().await.map_err(remedy::namespaces)?;
        Ok(Self {
            pid: process.id().ok_or(Error::Gone)?,
            link,
            process: Mutex::new(process),
        })
    }

    /// Has a process forked, which waits for its job.
    pub async fn fork(&self) -> Result<Worker> {
        let (link, theirs) = Link::pair()?;
        let sent = self.link.send(&(), &[theirs.as_fd()]).await;
        sent.map_err(vanished)?;
        Ok(Worker(link))
    }

    /// Does a short job. Dropping the future abandons it.
    pub async fn run<T: DeserializeOwned>(&self, job: Job, carried: Vec<OwnedFd>) -> Result<T> {
        let worker = self.fork().await?;
        let borrowed: Vec<_> = carried.iter().map(OwnedFd::as_fd).collect();
        worker.give(&job, &borrowed).await?;
        // Whoever is at the other end of a pipe must see it close when the job is done with it.
        drop(carried);
        Ok(worker.outcome().await?.0)
    }

    pub async fn stop(&self) {
        self.link.hang_up();
        let mut process = self.process.lock().await;
        if (tokio::time::timeout(LAST_JOBS, process.wait()).await).is_err() {
            let _ = process.kill().await;
        }
    }
}

pub struct Worker(pub Link);

impl Worker {
    pub async fn give(&self, job: &Job, carried: &[BorrowedFd<'_>]) -> Result<()> {
        self.0.send(job, carried).await.map_err(vanished)
    }

    pub async fn outcome<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        self.0.reply().await.map_err(vanished)
    }
}

fn vanished(error: Error) -> Error {
    match error {
        Error::Gone => Error::host(
            "sandlot's agent process was killed, or the daemon is stopping",
            "If this goes on, start the daemon again",
        ),
        other => other,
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
