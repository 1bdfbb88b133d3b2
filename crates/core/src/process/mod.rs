//! A process in a sandbox, main or exec: its streams and how it ended.

mod pump;
mod spool;
mod stdin;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub(crate) use self::pump::Tap;
use self::pump::pump;
pub use self::spool::{Reader, Spool};
pub(crate) use self::spool::{SpoolSpace, SpoolView, Writer};
use self::stdin::{Stdin, WriteError};
use crate::clock::unix_time;
use crate::ids::ExecId;
use crate::mask::Mask;
use crate::model::{Outcome, is_filesystem_call};
use crate::record::{ProcessRecord, TreeEntry};
use crate::{Error, Result};

/// How long a write that nobody reads waits for the exit that explains it.
const EXIT_AFTER_BROKEN_PIPE: Duration = Duration::from_secs(5);
const RECORDED_ARGUMENT_BYTES: usize = 16 << 10;

#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub enum Capture {
    #[default]
    Keep,
    /// So many bytes are kept, and the rest is discarded.
    First(u64),
    /// No client can read it, so it is kept only for the record and counts towards no limit.
    ForRecord,
    Discard,
}

/// Two of these differ if the process's record has changed between them.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Revision {
    progress: Progress,
    waited: bool,
    stdin_bytes: u64,
    streams: [(u64, bool, bool); 2],
    diagnosis: u32,
}

#[derive(Default, Clone, Copy, PartialEq)]
struct Progress {
    started_at: Option<f64>,
    end: Option<(f64, Outcome)>,
}

/// Where a started process's output goes.
pub(crate) struct Sinks {
    pub space: Arc<SpoolSpace>,
    pub stdout: Capture,
    pub stderr: Capture,
    /// For stdout and stderr.
    pub taps: Option<[Tap; 2]>,
}

pub struct Process {
    pub id: ExecId,
    /// Counts a sandbox's commands from 1. Main processes and calls of `sb.filesystem` have none.
    pub(crate) number: Option<u64>,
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
    /// Its pid, and the inodes of its output's pipes.
    identity: OnceLock<(i32, Vec<u64>)>,
    diagnosis: Mutex<Diagnosis>,
}

#[derive(Default)]
struct Diagnosis {
    tree: Vec<TreeEntry>,
    ran_out_of_memory: bool,
    changes: u32,
}

impl Process {
    pub(crate) fn new(
        id: ExecId,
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
            number: None,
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
            identity: OnceLock::new(),
            diagnosis: Mutex::default(),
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
            number: record.number,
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
        sinks: Sinks,
    ) -> impl Future<Output = Result<()>> + use<> {
        let pipes = [&spawned.stdout].into_iter().chain(&spawned.stderr);
        let inodes = pipes.filter_map(|pipe| Some(rustix::fs::fstat(pipe).ok()?.st_ino));
        self.identity
            .get_or_init(|| (spawned.handle.pid(), inodes.collect()));
        let connected = self.stdin.connect(spawned.stdin, spawned.stderr.is_none());
        for (spool, capture) in [(&self.stdout, sinks.stdout), (&self.stderr, sinks.stderr)] {
            if capture == Capture::Discard {
                spool.close();
            }
        }
        let [stdout_tap, stderr_tap] = sinks.taps.map_or([None, None], |taps| taps.map(Some));
        let drain = |source, spool: &Arc<Spool>, capture, tap| {
            let writer = || Writer::new(spool.clone(), sinks.space.clone());
            let writer = match capture {
                Capture::Keep => Some(writer()),
                Capture::First(bytes) => Some(writer().keeping(bytes)),
                Capture::ForRecord => Some(writer().for_record()),
                Capture::Discard => None,
            };
            let cut = self.cut.clone();
            async move {
                match source {
                    Some(source) => pump(source, writer, tap, &cut).await,
                    None => Ok(()),
                }
            }
        };
        let stdout = drain(Some(spawned.stdout), &self.stdout, sinks.stdout, stdout_tap);
        let stderr = drain(spawned.stderr, &self.stderr, sinks.stderr, stderr_tap);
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
    pub(crate) async fn never_ran(&self, outcome: Outcome, message: &str, space: &Arc<SpoolSpace>) {
        self.stdout.close();
        let mut writer = Writer::new(self.stderr.clone(), space.clone());
        if let Err(error) = writer.append(message.to_owned().into()).await {
            tracing::warn!("reporting why a command did not start: {error}");
        }
        drop(writer);
        self.finish(outcome);
    }

    /// Does nothing if it has an outcome already.
    pub(crate) fn finish(&self, outcome: Outcome) {
        self.stdin.disconnect();
        if !matches!(outcome, Outcome::TimedOut | Outcome::Interrupted) {
            self.diagnosis.lock().tree.clear();
        }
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

    pub(crate) fn mask(&self) -> &Arc<Mask> {
        &self.mask
    }

    pub(crate) fn is_filesystem_call(&self) -> bool {
        is_filesystem_call(&self.argv)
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

    /// Does nothing unless it runs on a terminal.
    pub(crate) fn resize_terminal(&self, size: sandlot_runtime::TerminalSize) {
        self.stdin.resize(size.rows, size.cols);
    }

    pub async fn end_stdin(&self) {
        self.started().await;
        tokio::select! {
            biased;
            () = self.stdin.end() => {}
            _ = self.finished() => {}
        }
    }

    /// Notes which streams are still open, though it has exited. Returns whether any is.
    pub(crate) fn mark_streams_held(&self) -> bool {
        self.stdout.mark_held_if_open() | self.stderr.mark_held_if_open()
    }

    /// Waits until either stream has grown since this call.
    pub(crate) fn more_output(&self) -> impl Future<Output = ()> {
        let (stdout, stderr) = (self.stdout.growth(), self.stderr.growth());
        async {
            tokio::select! {
                () = stdout => {}
                () = stderr => {}
            }
        }
    }

    pub(crate) fn has_held_stream(&self) -> bool {
        self.stdout.is_held() || self.stderr.is_held()
    }

    /// Its pid and the inodes of its output's pipes, once it has started.
    pub(crate) fn identity(&self) -> Option<(i32, &[u64])> {
        self.identity.get().map(|(pid, pipes)| (*pid, &pipes[..]))
    }

    /// The name of the sidecar that it runs in.
    pub(crate) fn container(&self) -> Option<&str> {
        self.container.as_deref()
    }

    pub(crate) fn mentions(&self, word: &str) -> bool {
        self.argv.iter().any(|argument| argument.contains(word))
    }

    pub(crate) fn set_tree(&self, tree: Vec<TreeEntry>) {
        let mut diagnosis = self.diagnosis.lock();
        (diagnosis.tree, diagnosis.changes) = (tree, diagnosis.changes.wrapping_add(1));
    }

    pub(crate) fn mark_out_of_memory(&self) {
        let mut diagnosis = self.diagnosis.lock();
        (diagnosis.ran_out_of_memory, diagnosis.changes) =
            (true, diagnosis.changes.wrapping_add(1));
    }

    pub(crate) fn revision(&self) -> Revision {
        Revision {
            progress: *self.progress.borrow(),
            waited: self.waited.load(Ordering::Relaxed),
            stdin_bytes: self.stdin.status().0,
            diagnosis: self.diagnosis.lock().changes,
            streams: [self.stdout.revision(), self.stderr.revision()],
        }
    }

    pub(crate) fn record(&self) -> ProcessRecord {
        // What `sb.filesystem` prints is the contents of files.
        let mask = (!self.is_filesystem_call()).then_some(&*self.mask);
        let progress = *self.progress.borrow();
        let diagnosis = self.diagnosis.lock();
        ProcessRecord {
            tree: diagnosis.tree.clone(),
            ran_out_of_memory: diagnosis.ran_out_of_memory,
            id: self.id.clone(),
            number: self.number,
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

    /// Whether its record holds all of its output that a client has yet to read.
    pub(crate) fn is_whole_in_record(&self) -> bool {
        let is_read = |spool: &Spool| spool.has_nothing_unread();
        if is_read(&self.stdout) && is_read(&self.stderr) {
            return true;
        }
        let record = self.record();
        (is_read(&self.stdout) || record.stdout.whole)
            && (is_read(&self.stderr) || record.stderr.whole)
    }

    pub(crate) fn release_read_output(&self) {
        self.stdout.release_if_read();
        self.stderr.release_if_read();
    }
}
