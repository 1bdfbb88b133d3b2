//! A process in a sandbox, main or exec: its streams and how it ended.

mod pump;
mod spool;
mod stdin;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use self::pump::{Tap, pump};
pub(crate) use self::spool::SpoolSpace;
use self::spool::Writer;
pub use self::spool::{Reader, Spool};
use self::stdin::{Stdin, WriteError};
use crate::clock::unix_time;
use crate::logs::{Logs, Origin, Stream};
use crate::mask::Mask;
use crate::record::ProcessRecord;
use crate::{Error, Result};

/// How long a write that nobody reads waits for the exit that explains it.
const EXIT_AFTER_BROKEN_PIPE: Duration = Duration::from_secs(5);
const RECORDED_ARGUMENT_BYTES: usize = 16 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Code(i32),
    Signal(i32),
    /// Killed at its own timeout.
    TimedOut,
    /// Its sandbox ended under it.
    Interrupted,
}

impl Outcome {
    /// As a shell would show it.
    pub fn exit_code(self) -> i32 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal,
            Self::TimedOut | Self::Interrupted => 137,
        }
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub enum Capture {
    #[default]
    Keep,
    /// So many bytes are kept, and the rest is discarded.
    First(u64),
    Discard,
}

#[derive(Default, Clone, Copy)]
struct Progress {
    started_at: Option<f64>,
    end: Option<(f64, Outcome)>,
}

/// Where a started process's output goes.
pub(crate) struct Outlets {
    pub space: Arc<SpoolSpace>,
    pub stdout: Capture,
    pub stderr: Capture,
    pub logs: Option<(Logs, Arc<Origin>)>,
}

pub struct Process {
    pub id: String,
    pub stdout: Arc<Spool>,
    pub stderr: Arc<Spool>,
    /// Already masked, and cut to the recorded length.
    argv: Vec<String>,
    container: Option<String>,
    mask: Arc<Mask>,
    received_at: f64,
    stdin: Stdin,
    progress: watch::Sender<Progress>,
    waited: AtomicBool,
    cut: CancellationToken,
}

impl Process {
    pub(crate) fn new(
        id: String,
        argv: &[String],
        container: Option<String>,
        mask: Arc<Mask>,
    ) -> Self {
        let mut room = RECORDED_ARGUMENT_BYTES;
        let shorten = |mut argument: String| {
            if room == 0 {
                return None;
            }
            if argument.len() >= room {
                argument.truncate(argument.floor_char_boundary(room));
                argument.push('…');
            }
            room = room.saturating_sub(argument.len() + 1);
            Some(argument)
        };
        Self {
            id,
            stdout: Arc::default(),
            stderr: Arc::default(),
            argv: argv
                .iter()
                .map(|argument| mask.argument(argument))
                .map_while(shorten)
                .collect(),
            container,
            mask,
            received_at: unix_time(),
            stdin: Stdin::default(),
            progress: watch::Sender::default(),
            waited: AtomicBool::new(false),
            cut: CancellationToken::new(),
        }
    }

    pub(crate) fn from_record(record: &ProcessRecord) -> Self {
        let end = (
            record.finished_at.unwrap_or(record.received_at),
            record.outcome.unwrap_or(Outcome::Interrupted),
        );
        Self {
            stdout: Arc::new(Spool::from_record(&record.stdout)),
            stderr: Arc::new(Spool::from_record(&record.stderr)),
            progress: watch::Sender::new(Progress {
                started_at: record.started_at,
                end: Some(end),
            }),
            argv: record.argv.clone(),
            received_at: record.received_at,
            waited: AtomicBool::new(record.waited),
            ..Self::new(
                record.id.clone(),
                &[],
                record.container.clone(),
                Arc::default(),
            )
        }
    }

    /// Takes over the descriptors. The future drains the output, and fails if that cannot be kept.
    pub(crate) fn connect(
        &self,
        spawned: sandlot_runtime::Process,
        outlets: Outlets,
    ) -> impl Future<Output = Result<()>> + use<> {
        let connected = self.stdin.connect(spawned.stdin, spawned.stderr.is_none());
        for (spool, capture) in [
            (&self.stdout, outlets.stdout),
            (&self.stderr, outlets.stderr),
        ] {
            if capture == Capture::Discard {
                spool.close();
            }
        }
        let drain = |source, spool: &Arc<Spool>, capture, stream| {
            let writer = || Writer::new(spool.clone(), outlets.space.clone());
            let writer = match capture {
                Capture::Keep => Some(writer()),
                Capture::First(bytes) => Some(writer().keeping(bytes)),
                Capture::Discard => None,
            };
            let tap = outlets.logs.clone().map(|(logs, origin)| Tap {
                logs,
                origin,
                stream,
                pieces: Default::default(),
            });
            let cut = self.cut.clone();
            async move {
                match source {
                    Some(source) => pump(source, writer, tap, &cut).await,
                    None => Ok(()),
                }
            }
        };
        let stdout = drain(
            Some(spawned.stdout),
            &self.stdout,
            outlets.stdout,
            Stream::Stdout,
        );
        let stderr = drain(spawned.stderr, &self.stderr, outlets.stderr, Stream::Stderr);
        self.progress
            .send_modify(|progress| progress.started_at = Some(unix_time()));
        async move {
            connected.map_err(Error::during("its input could not be connected"))?;
            tokio::try_join!(stdout, stderr).map(drop)
        }
    }

    /// For the main process of a sandbox that has no command.
    pub(crate) fn start_idle(&self) {
        self.progress
            .send_modify(|progress| progress.started_at = Some(unix_time()));
    }

    /// Ends a process that never ran, with what to show on its stderr.
    pub(crate) async fn never_ran(
        &self,
        outcome: Outcome,
        complaint: &str,
        space: &Arc<SpoolSpace>,
    ) {
        self.stdout.close();
        let mut writer = Writer::new(self.stderr.clone(), space.clone());
        if let Err(error) = writer.append(complaint.to_owned().into()).await {
            tracing::warn!("reporting why a command did not start: {error}");
        }
        drop(writer);
        self.finish(outcome);
    }

    /// The first outcome stands.
    pub(crate) fn finish(&self, outcome: Outcome) {
        self.stdin.disconnect();
        self.progress
            .send_modify(|progress| progress.end = progress.end.or(Some((unix_time(), outcome))));
    }

    /// Ends both streams with what has been written so far, even if something still holds them.
    pub fn cut_streams(&self) {
        self.cut.cancel();
    }

    /// Whether it ran. Waits until it has started, or never will.
    pub(crate) async fn started(&self) -> bool {
        self.reach(|progress| progress.started_at.is_some() || progress.end.is_some())
            .await
            .started_at
            .is_some()
    }

    pub fn outcome(&self) -> Option<Outcome> {
        self.progress.borrow().end.map(|(_, outcome)| outcome)
    }

    pub async fn finished(&self) -> Outcome {
        let progress = self.reach(|progress| progress.end.is_some()).await;
        progress
            .end
            .map_or(Outcome::Interrupted, |(_, outcome)| outcome)
    }

    pub(crate) fn is_filesystem_call(&self) -> bool {
        crate::sandbox::is_filesystem_call(&self.argv)
    }

    pub(crate) fn finished_at(&self) -> Option<f64> {
        self.progress.borrow().end.map(|(at, _)| at)
    }

    async fn reach(&self, reached: impl FnMut(&Progress) -> bool) -> Progress {
        self.progress
            .subscribe()
            .wait_for(reached)
            .await
            .map(|progress| *progress)
            .unwrap_or_default()
    }

    /// Notes that a client has waited for the outcome.
    pub fn mark_waited(&self) {
        self.waited.store(true, Ordering::Relaxed);
    }

    /// Bytes written, and whether the input has been ended.
    pub fn stdin_status(&self) -> (u64, bool) {
        self.stdin.status()
    }

    /// `offset` counts the bytes that came before `data`.
    pub async fn write_stdin(&self, offset: u64, data: &[u8]) -> Result<()> {
        self.started().await;
        let written = tokio::select! {
            biased;
            written = self.stdin.write(offset, data) => written,
            _ = self.finished() => Err(WriteError::Broken),
        };
        match written {
            Ok(()) => Ok(()),
            Err(WriteError::Gap { written }) => Err(Error::Invalid(format!(
                "This write to stdin starts at byte {offset}, but only {written} came before it."
            ))),
            Err(WriteError::Closed) => {
                Err(Error::Conflict("This process's stdin is closed.".into()))
            }
            Err(WriteError::Broken) => {
                // The SDKs ask for the exit next, to turn it into a better error.
                drop(tokio::time::timeout(EXIT_AFTER_BROKEN_PIPE, self.finished()).await);
                Err(Error::Conflict(
                    "The process has exited, or closed its stdin.".into(),
                ))
            }
        }
    }

    pub async fn end_stdin(&self) {
        self.started().await;
        tokio::select! {
            biased;
            () = self.stdin.end() => {}
            _ = self.finished() => {}
        }
    }

    pub(crate) fn record(&self, with_output: bool) -> ProcessRecord {
        let mask = with_output.then_some(&*self.mask);
        let progress = *self.progress.borrow();
        ProcessRecord {
            id: self.id.clone(),
            argv: self.argv.clone(),
            container: self.container.clone(),
            received_at: self.received_at,
            started_at: progress.started_at,
            finished_at: progress.end.map(|(at, _)| at),
            outcome: progress.end.map(|(_, outcome)| outcome),
            waited: self.waited.load(Ordering::Relaxed),
            stdin_bytes: self.stdin.status().0,
            stdout: self.stdout.record(mask),
            stderr: self.stderr.record(mask),
        }
    }

    /// Whether `record` holds all that a client has yet to learn.
    pub(crate) fn is_spent(&self, record: &ProcessRecord) -> bool {
        self.stdout.is_spent(&record.stdout) && self.stderr.is_spent(&record.stderr)
    }

    pub(crate) fn release_read_output(&self) {
        self.stdout.release_if_read();
        self.stderr.release_if_read();
    }
}
