//! Starting a process in a container, and learning how it ended.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{Mode, fchmod};
use rustix::pipe::{PipeFlags, pipe_with};
use sandlot_agent::protocol::{Progress, Request, SpawnFailure};
use tokio::sync::watch;

use crate::channel::Channel;
use crate::error::{Error, Result, Step};
use crate::init::Init;
use crate::{Exit, ProcessSpec};

#[derive(Debug, thiserror::Error)]
pub enum SpawnError {
    #[error("the program was not found")]
    NotFound,
    #[error("the program cannot be run: {0}")]
    NotExecutable(io::Error),
    #[error("the working directory cannot be entered: {0}")]
    Workdir(io::Error),
    #[error("the container has ended")]
    Gone,
    #[error(transparent)]
    Other(Error),
}

impl From<Error> for SpawnError {
    fn from(error: Error) -> Self {
        match error {
            Error::Gone => Self::Gone,
            other => Self::Other(other),
        }
    }
}

impl From<SpawnFailure> for SpawnError {
    fn from(failure: SpawnFailure) -> Self {
        let cause = io::Error::from_raw_os_error;
        match failure {
            SpawnFailure::NotFound => Self::NotFound,
            SpawnFailure::NotExecutable { errno } => Self::NotExecutable(cause(errno)),
            SpawnFailure::Workdir { errno } => Self::Workdir(cause(errno)),
            SpawnFailure::Other(failure) => Self::Other(failure.into()),
        }
    }
}

/// On a terminal, `stdin` and `stdout` are both its master, whose end of output reads as `EIO`.
pub struct Process {
    pub stdin: OwnedFd,
    pub stdout: OwnedFd,
    pub stderr: Option<OwnedFd>,
    pub handle: ProcessHandle,
}

#[derive(Clone)]
pub struct ProcessHandle {
    init: Arc<Init>,
    id: u64,
    pid: i32,
    exit: watch::Receiver<Option<Exit>>,
}

impl ProcessHandle {
    /// As the container sees it.
    pub fn pid(&self) -> i32 {
        self.pid
    }

    pub async fn wait(&self) -> Exit {
        let mut exit = self.exit.clone();
        let reported = exit.wait_for(Option::is_some).await;
        (reported.ok().and_then(|exit| *exit)).unwrap_or(Exit::ContainerGone)
    }

    /// Signals the process and those of its descendants that stayed in its group.
    pub async fn signal_group(&self, signal: i32) {
        self.init.signal_group(self.id, self.pid, signal).await;
    }
}

pub(crate) async fn spawn(init: &Arc<Init>, process: ProcessSpec) -> Result<Process, SpawnError> {
    let (mut ours, theirs) = match process.terminal {
        Some(_) => (Vec::new(), Vec::new()),
        None => pipes().step("making a process's pipes")?,
    };
    let (progress, reporter) = Channel::pair()?;
    let (id, exit) = init.add_waiter()?;
    let carried = [&reporter].into_iter().chain(&theirs);
    let carried: Vec<_> = carried.map(OwnedFd::as_fd).collect();
    let request = Request::Spawn { id, process };
    let sent = init.channel.send(&request, &carried).await;
    drop((reporter, theirs));
    let started = match sent {
        Ok(()) => follow(progress, &mut ours).await,
        Err(error) => Err(error.into()),
    };
    let pid = started.inspect_err(|_| drop(init.take_waiter(id)))?;
    tracing::debug!(pid, "a process has started");

    let mut streams = ours.into_iter();
    let (stdin, stdout) = streams.next().zip(streams.next()).ok_or(Error::Gone)?;
    Ok(Process {
        stdin,
        stdout,
        stderr: streams.next(),
        handle: ProcessHandle {
            init: init.clone(),
            id,
            pid,
            exit,
        },
    })
}

/// Waits until the program runs, and returns its pid. A terminal becomes the `streams`.
async fn follow(progress: Channel, streams: &mut Vec<OwnedFd>) -> Result<i32, SpawnError> {
    let mut forked = None;
    while let Some((report, mut carried)) = progress.receive().await? {
        match report {
            Progress::Forked { pid } => forked = Some(pid),
            Progress::Terminal => {
                let master = carried.pop().ok_or(Error::Gone)?;
                *streams = vec![master.try_clone().step("sharing a terminal")?, master];
            }
            Progress::Failed(failure) => return Err(failure.into()),
        }
    }
    forked.ok_or(SpawnError::Gone)
}

/// Our ends and the process's ends of its three streams.
fn pipes() -> io::Result<(Vec<OwnedFd>, Vec<OwnedFd>)> {
    let pipe = || {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        // Opening /dev/stdout checks the pipe's mode, and its owner is no user of the container.
        fchmod(&reader, Mode::from_raw_mode(0o666))?;
        io::Result::Ok((reader, writer))
    };
    let (input, output, errors) = (pipe()?, pipe()?, pipe()?);
    let ours = vec![input.1, output.0, errors.0];
    Ok((ours, vec![input.0, output.1, errors.1]))
}
