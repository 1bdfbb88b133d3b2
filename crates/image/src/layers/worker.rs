//! Runs tree jobs, and streams archives to and from them.

use std::io::{self, BufWriter, PipeReader, PipeWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use sandlot_content::{Context, Error, Result, blocking};
use sandlot_runtime::TreeJobs;
use sandlot_tree::{FailureKind, NewLayer, Request};
use serde::de::DeserializeOwned;
use tokio_util::task::TaskTracker;

const PIPE_BYTES: usize = 1 << 20;

pub fn pipe() -> Result<(PipeReader, PipeWriter)> {
    let (reader, writer) = io::pipe().cannot("make a pipe")?;
    // A larger pipe lets both ends work at once. The user's quota of pipe pages may forbid it.
    _ = rustix::pipe::fcntl_setpipe_size(&writer, PIPE_BYTES);
    Ok((reader, writer))
}

/// Adds a file that root owns to a tar.
pub fn append_file(
    tar: &mut tar::Builder<impl Write>,
    path: &str,
    mode: u32,
    size: u64,
    content: impl Read,
) -> Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_mode(mode);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(size);
    header.set_mtime(crate::unix_time());
    let added = tar.append_data(&mut header, path.trim_start_matches('/'), content);
    added.cannot(format_args!("write {path:?}"))
}

/// Keeps the kind of a tree job's failure.
pub fn from_runtime(error: sandlot_runtime::Error) -> Error {
    match error {
        sandlot_runtime::Error::Tree(failure) => match failure.kind {
            FailureKind::NotFound => Error::NotFound(failure.message),
            FailureKind::Invalid | FailureKind::Exists => Error::Invalid(failure.message),
            FailureKind::Io => Error::Failed(failure.message),
        },
        other => Error::failed(other),
    }
}

#[derive(Clone)]
pub struct Worker {
    jobs: TreeJobs,
    removals: TaskTracker,
}

impl Worker {
    pub(super) fn new(jobs: TreeJobs) -> Self {
        let removals = TaskTracker::new();
        Self { jobs, removals }
    }

    pub async fn run<A: DeserializeOwned>(&self, request: Request) -> Result<A> {
        self.run_with(request, None, None).await
    }

    pub(crate) async fn run_with<A: DeserializeOwned>(
        &self,
        request: Request,
        stdin: Option<OwnedFd>,
        stdout: Option<OwnedFd>,
    ) -> Result<A> {
        (self.jobs.run(&request, stdin, stdout).await).map_err(from_runtime)
    }

    /// Runs a job that makes a layer of what `produce` writes.
    pub async fn feed(
        &self,
        request: Request,
        produce: impl FnOnce(&mut dyn Write) -> Result<()> + Send + 'static,
    ) -> Result<NewLayer> {
        let (reader, writer) = pipe()?;
        let produced = blocking(|| {
            let mut writer = BufWriter::with_capacity(PIPE_BYTES / 4, writer);
            produce(&mut writer)?;
            writer.flush().cannot("send the archive")
        });
        match tokio::join!(self.run_with(request, Some(reader.into()), None), produced) {
            (Err(error), Err(cause)) if cause.is_broken_pipe() => Err(error),
            (_, Err(cause)) => Err(cause),
            (made, Ok(())) => made,
        }
    }

    /// Runs a job whose output `consume` reads to the end.
    pub async fn drain<A: DeserializeOwned, T: Send + 'static>(
        &self,
        request: Request,
        consume: impl FnOnce(PipeReader) -> Result<T> + Send + 'static,
    ) -> Result<(A, T)> {
        let (reader, writer) = pipe()?;
        let job = self.run_with(request, None, Some(writer.into()));
        let (answer, consumed) = tokio::join!(job, blocking(|| consume(reader)));
        let consumed = consumed?;
        Ok((answer?, consumed))
    }

    /// `None` if parts of the layer are missing.
    pub(super) async fn checksum(&self, layer: PathBuf) -> Result<Option<String>> {
        if !tokio::fs::try_exists(&layer).await.cannot("open a layer")? {
            return Ok(None);
        }
        match self.run(Request::Checksum { layer }).await {
            Err(Error::NotFound(_) | Error::Invalid(_)) => Ok(None),
            checksum => checksum.map(Some),
        }
    }

    /// What this misses goes with the daemon's scratch folder.
    pub(super) fn remove_later(&self, folder: PathBuf) {
        let Ok(executor) = tokio::runtime::Handle::try_current() else {
            return;
        };
        let jobs = self.jobs.clone();
        let removal = async move {
            if tokio::fs::try_exists(&folder).await.unwrap_or(false)
                && let Err(error) = jobs.remove(&folder).await
            {
                tracing::debug!("cannot remove {}: {error}", folder.display());
            }
        };
        self.removals.spawn_on(removal, &executor);
    }

    pub(super) async fn finish_removals(&self) {
        self.removals.close();
        self.removals.wait().await;
    }
}
