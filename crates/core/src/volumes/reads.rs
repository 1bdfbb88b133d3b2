//! Listings and downloads, streamed from a tree job through a pipe.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use sandlot_tree::volume::{Job, Listed};
use serde::{Deserialize, Serialize};
use tokio::net::unix::pipe;
use tokio_util::io::ReaderStream;

use super::folder::Generation;
use super::storage::Storage;
use super::writes::BLOCK_BYTES;
use crate::{Error, Result};

const CHUNK_BYTES: usize = 256 << 10;
/// How long a download that has stalled keeps its generation.
const PIN_SILENCE: Duration = Duration::from_secs(10 * 60);
const MAX_PINS: usize = 256;
/// The URLs of more blocks would not fit in one reply.
const MAX_DOWNLOAD_BYTES: u64 = 1 << 40;

pub struct Download {
    /// Of the whole file.
    pub size: u64,
    pub start: u64,
    pub length: u64,
    pub blocks: Vec<Block>,
}

/// A part of a file as one generation has it, so that a download never mixes two.
#[derive(Serialize, Deserialize)]
pub struct Block {
    volume_id: String,
    generation: String,
    path: String,
    start: u64,
    pub length: u64,
}

/// The generations that downloads still need, by name.
#[derive(Default)]
pub(super) struct Pins(Mutex<HashMap<String, Pin>>);

struct Pin {
    _generation: Generation,
    blocks_left: usize,
    used: Instant,
}

impl Pins {
    fn add(&self, generation: Generation, blocks: usize) {
        let mut pins = self.0.lock();
        let pin = pins.entry(generation.name.clone()).or_insert(Pin {
            _generation: generation,
            blocks_left: 0,
            used: Instant::now(),
        });
        (pin.blocks_left, pin.used) = (pin.blocks_left + blocks, Instant::now());
        if pins.len() > MAX_PINS {
            let oldest = pins.values().map(|pin| pin.used).min();
            pins.retain(|_, pin| Some(pin.used) != oldest);
        }
    }

    fn block_done(&self, generation: &str) {
        let mut pins = self.0.lock();
        if let Some(pin) = pins.get_mut(generation) {
            (pin.blocks_left, pin.used) = (pin.blocks_left - 1, Instant::now());
            if pin.blocks_left == 0 {
                pins.remove(generation);
            }
        }
    }

    pub fn expire(&self, now: Instant) {
        self.0.lock().retain(|_, pin| now - pin.used < PIN_SILENCE);
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

#[derive(Clone)]
pub struct Reads {
    pub(super) storage: Arc<Storage>,
    pub(super) pins: Arc<Pins>,
}

impl Reads {
    /// What is in a directory, in order, or else the one thing at `path`.
    pub async fn list_files(
        &self,
        id: &str,
        path: String,
        recursive: bool,
    ) -> Result<BoxStream<'static, Result<Vec<Listed>>>> {
        let output = self.output_of(
            self.storage.head(id).await?,
            Job::List { path, recursive },
            || (),
        )?;
        let mut unparsed = Vec::new();
        let parse = move |chunk: Result<Bytes>| {
            unparsed.extend_from_slice(&chunk?);
            let whole = unparsed
                .iter()
                .rposition(|&byte| byte == b'\n')
                .map_or(0, |end| end + 1);
            let lines = serde_json::Deserializer::from_slice(&unparsed[..whole]).into_iter();
            let entries = lines.collect::<Result<_, _>>();
            unparsed.drain(..whole);
            entries.map_err(Error::during("reading a volume's listing"))
        };
        Ok(output.map(parse).boxed())
    }

    /// Plans the download of `length` bytes from `start`, or of all from there.
    pub async fn download(
        &self,
        id: &str,
        path: String,
        start: u64,
        length: Option<u64>,
    ) -> Result<Download> {
        let head = self.storage.head(id).await?;
        let job = Job::Size { path: path.clone() };
        let size: u64 = self.storage.job(head.tree.clone(), job, None).await?;
        let path = sandlot_tree::volume::parse_path(&path)?
            .to_string_lossy()
            .into_owned();
        let start = start.min(size);
        let length = length.unwrap_or(u64::MAX).min(size - start);
        if length > MAX_DOWNLOAD_BYTES {
            let problem = format!("{path:?} is over the limit of 1 TiB for a download.");
            return Err(Error::Invalid(problem + " Read it in a sandbox."));
        }
        let (mut blocks, mut next) = (Vec::new(), start);
        while next < start + length {
            let end = (next + 1).next_multiple_of(BLOCK_BYTES).min(start + length);
            blocks.push(Block {
                volume_id: id.to_owned(),
                generation: head.name.clone(),
                path: path.clone(),
                start: next,
                length: end - next,
            });
            next = end;
        }
        if !blocks.is_empty() {
            self.storage.sweeper.note_use(id);
            self.pins.add(head, blocks.len());
        }
        Ok(Download {
            size,
            start,
            length,
            blocks,
        })
    }

    /// `block` must be one that [`Self::download`] gave out.
    pub async fn read_block(&self, block: Block) -> Result<BoxStream<'static, Result<Bytes>>> {
        let folder = self.storage.folder(&block.volume_id);
        let Some(generation) = folder.generation(block.generation.clone()).await? else {
            let problem = "The volume has changed since this download began. Start it again.";
            return Err(Error::NotFound(problem.into()));
        };
        let job = Job::Read {
            path: block.path,
            start: block.start,
            length: block.length,
        };
        let pins = self.pins.clone();
        self.output_of(generation, job, move || pins.block_done(&block.generation))
    }

    /// Dropping the stream breaks the pipe, which ends the job. If the job fails, the last item says why.
    fn output_of(
        &self,
        generation: Generation,
        job: Job,
        on_success: impl FnOnce() + Send + 'static,
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        let opened = std::io::pipe().and_then(|(reader, writer)| {
            // A larger pipe only saves time, so it may be refused.
            _ = rustix::pipe::fcntl_setpipe_size(&reader, CHUNK_BYTES);
            Ok((pipe::Receiver::from_owned_fd(reader.into())?, writer))
        });
        let (reader, writer) = opened.map_err(Error::during("making a pipe"))?;
        let storage = self.storage.clone();
        let running = tokio::spawn(async move {
            let (held, output) = (generation, Some(writer.into()));
            let outcome = storage.job(held.tree.clone(), job, output).await;
            outcome.map(|()| on_success())
        });
        let ending = stream::once(async { running.await? }).try_filter_map(|()| async { Ok(None) });
        let chunks = ReaderStream::with_capacity(reader, CHUNK_BYTES)
            .map_err(|error| Error::during("reading a volume")(error));
        Ok(chunks.chain(ending).boxed())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::volumes::folder::Folder;

    #[tokio::test]
    async fn stalled_downloads_keep_few_generations_and_not_for_long() {
        let (folder, pins) = (tempfile::tempdir().unwrap(), Pins::default());
        let began = Instant::now();
        for number in 0..=256 {
            let mut generation = Folder::at(folder.path().into()).head().await.unwrap();
            generation.name = number.to_string();
            pins.add(generation, 1);
        }
        pins.expire(began + Duration::from_secs(599));
        assert!(!pins.0.lock().contains_key("0") && pins.0.lock().contains_key("256"));
        pins.expire(Instant::now() + Duration::from_secs(600));
        assert!(pins.0.lock().is_empty());
    }
}
