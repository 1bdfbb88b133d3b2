//! Drains a process's pipe or terminal into its spool.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bytes::Bytes;
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use tokio::io::{AsyncWriteExt, DuplexStream, Interest};
use tokio_util::sync::CancellationToken;

use super::spool::{CHUNK, HEAD, Writer};
use crate::logs::{Logs, Origin};
use crate::model::Stream;
use crate::text::TextPieces;
use crate::{Error, Result};

/// Enough to empty a pipe or a terminal, and a bound for a writer that never stops.
const READS_AFTER_CUT: usize = 32;
const SMALL_CHUNK: usize = 64 << 10;

/// Where a stream is copied to, beside its spool.
pub(crate) enum Tap {
    /// The app's logs.
    Logs {
        logs: Logs,
        origin: Arc<Origin>,
        stream: Stream,
        pieces: TextPieces,
    },
    /// A reader in the daemon, which holds the process up while it does not read.
    Pipe(DuplexStream),
}

impl Tap {
    /// For stdout and stderr.
    pub fn logs(logs: &Logs, origin: Origin) -> [Self; 2] {
        let origin = Arc::new(origin);
        [Stream::Stdout, Stream::Stderr].map(|stream| Self::Logs {
            logs: logs.clone(),
            origin: origin.clone(),
            stream,
            pieces: TextPieces::default(),
        })
    }

    /// For stdout and stderr, with their readers.
    pub fn pipes() -> ([Self; 2], [DuplexStream; 2]) {
        let [stdout, stderr] = [(); 2].map(|()| tokio::io::duplex(SMALL_CHUNK));
        ([stdout.0, stderr.0].map(Self::Pipe), [stdout.1, stderr.1])
    }

    async fn add(&mut self, piece: &[u8]) {
        match self {
            Self::Logs {
                logs,
                origin,
                stream,
                pieces,
            } => logs.add(origin, *stream, pieces.push(piece).0),
            // Its reader is free to leave.
            Self::Pipe(pipe) => drop(pipe.write_all(piece).await),
        }
    }
}

/// Runs until the last writer closes. After `cut` the spool and the tap end, but the draining goes
/// on, so that a daemon which the command left behind gets no SIGPIPE.
pub(super) async fn pump(
    source: OwnedFd,
    mut writer: Option<Writer>,
    mut tap: Option<Tap>,
    cut: &CancellationToken,
) -> Result<()> {
    let failed = || Error::during::<io::Error>("its output could not be read");
    let source = sandlot_runtime::watch(source, Interest::READABLE).map_err(failed())?;
    let mut size = if writer.is_some() { HEAD } else { SMALL_CHUNK };
    loop {
        tokio::task::coop::consume_budget().await;
        let chunk = tokio::select! {
            biased;
            () = cut.cancelled(), if writer.is_some() || tap.is_some() => {
                Box::pin(take_what_is_buffered(source.get_ref(), writer.take(), tap.take())).await?;
                continue;
            }
            chunk = source.async_io(Interest::READABLE, |source| read(source, size)) => chunk.map_err(failed())?,
        };
        if let Some(tap) = &mut tap {
            tap.add(&chunk).await;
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

async fn take_what_is_buffered(
    source: &OwnedFd,
    mut writer: Option<Writer>,
    mut tap: Option<Tap>,
) -> Result<()> {
    for _ in 0..READS_AFTER_CUT {
        let Some(chunk) = read(source, CHUNK).ok().filter(|chunk| !chunk.is_empty()) else {
            break;
        };
        if let Some(tap) = &mut tap {
            tap.add(&chunk).await;
        }
        if let Some(writer) = &mut writer {
            writer.append(chunk).await?;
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
