//! Drains a process's pipe or terminal into its spool.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bytes::Bytes;
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use tokio::io::Interest;
use tokio_util::sync::CancellationToken;

use super::spool::{CHUNK, HEAD, Writer};
use crate::logs::{Logs, Origin};
use crate::model::Stream;
use crate::text::TextPieces;
use crate::{Error, Result};

/// Enough to empty a pipe or a terminal, and a bound for a writer that never stops.
const READS_AFTER_CUT: usize = 32;

/// Copies a stream to the app's logs as well.
pub(super) struct Tap {
    pub logs: Logs,
    pub origin: Arc<Origin>,
    pub stream: Stream,
    pub pieces: TextPieces,
}

impl Tap {
    fn add(&mut self, piece: &[u8]) {
        self.logs
            .add(&self.origin, self.stream, self.pieces.push(piece).0);
    }
}

/// Runs until the last writer closes. After `cut` the spool ends, but the draining goes on,
/// so that a daemon which the command left behind gets no SIGPIPE.
pub(super) async fn pump(
    source: OwnedFd,
    mut writer: Option<Writer>,
    mut tap: Option<Tap>,
    cut: &CancellationToken,
) -> Result<()> {
    let failed = || Error::during::<io::Error>("its output could not be read");
    let source = sandlot_runtime::watch(source, Interest::READABLE).map_err(failed())?;
    let mut size = if writer.is_some() { HEAD } else { 64 << 10 };
    loop {
        tokio::task::coop::consume_budget().await;
        let chunk = tokio::select! {
            biased;
            () = cut.cancelled(), if writer.is_some() => {
                if let Some(writer) = writer.take() {
                    take_what_is_buffered(source.get_ref(), writer).await?;
                }
                continue;
            }
            chunk = source.async_io(Interest::READABLE, |source| read(source, size)) => chunk.map_err(failed())?,
        };
        if let Some(tap) = &mut tap {
            tap.add(&chunk);
        }
        if chunk.is_empty() {
            return Ok(());
        }
        if let Some(writer) = &mut writer {
            writer.append(chunk).await?;
            if size < CHUNK && writer.has_spilled() {
                size = CHUNK;
                // Only a speed-up: a terminal, or a user past the kernel's pipe budget, goes without.
                let _ = rustix::pipe::fcntl_setpipe_size(source.get_ref(), 2 * CHUNK);
            }
        }
    }
}

async fn take_what_is_buffered(source: &OwnedFd, mut writer: Writer) -> Result<()> {
    for _ in 0..READS_AFTER_CUT {
        match read(source, CHUNK) {
            Ok(chunk) if !chunk.is_empty() => writer.append(chunk).await?,
            _ => break,
        }
    }
    Ok(())
}

fn read(source: &OwnedFd, size: usize) -> io::Result<Bytes> {
    let mut chunk = Vec::with_capacity(size);
    match rustix::io::read(source, spare_capacity(&mut chunk)) {
        // A terminal's master gives EIO once it is drained and the other side has closed.
        Ok(_) | Err(Errno::IO) => Ok(chunk.into()),
        Err(errno) => Err(errno.into()),
    }
}
