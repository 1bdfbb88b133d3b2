//! Streams archives to and from the tree worker.

use std::io::{self, BufWriter, PipeReader, PipeWriter, Read, Write};

use sandlot_tree::{Request, Usage};
use serde::de::DeserializeOwned;

use super::Store;
use crate::error::Context;
use crate::{Error, Images, Result};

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

fn is_broken_pipe(error: &Error) -> bool {
    matches!(error, Error::Io { cause, .. } if cause.kind() == io::ErrorKind::BrokenPipe)
}

impl Images {
    /// Runs a job that reads what `produce` writes.
    pub(crate) async fn feed_worker(
        &self,
        request: &Request,
        produce: impl FnOnce(&Store, &mut BufWriter<PipeWriter>) -> Result<()> + Send + 'static,
    ) -> Result<Usage> {
        let (reader, writer) = pipe()?;
        let produced = self.blocking(|store| {
            let mut writer = BufWriter::with_capacity(PIPE_BYTES / 4, writer);
            produce(store, &mut writer)?;
            writer.flush().cannot("send the archive")
        });
        let job = self
            .0
            .runtime
            .tree_jobs()
            .run(request, Some(reader.into()), None);
        match tokio::join!(job, produced) {
            (Err(error), Err(cause)) if is_broken_pipe(&cause) => Err(error.into()),
            (_, Err(cause)) => Err(cause),
            (usage, Ok(())) => Ok(usage?),
        }
    }

    /// Runs a job whose output `consume` reads to the end.
    pub(crate) async fn drain_worker<A: DeserializeOwned, T: Send + 'static>(
        &self,
        request: &Request,
        consume: impl FnOnce(&Store, PipeReader) -> Result<T> + Send + 'static,
    ) -> Result<(A, T)> {
        let (reader, writer) = pipe()?;
        let job = self
            .0
            .runtime
            .tree_jobs()
            .run(request, None, Some(writer.into()));
        let (answer, consumed) = tokio::join!(job, self.blocking(|store| consume(store, reader)));
        let consumed = consumed?;
        Ok((answer?, consumed))
    }
}
