//! Copies what is new in a sandbox's streams to its folder.

use std::collections::{HashMap, VecDeque};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::ChunkHeader;
use crate::clock::unix_time;
use crate::mask::Mask;
use crate::model::{Source, Stream};
use crate::process::{Process, SpoolView};

const STARTS: &str = "starts";
/// A write of this size or more ends a batch of chunks.
const BATCH_BYTES: usize = 1 << 20;

/// How much is kept, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Bounds {
    /// Of each stream's start, and at least this much of its end.
    pub each_end: u64,
    pub segment: u64,
    pub chunk: u64,
    pub sandbox: u64,
}

const BOUNDS: Bounds = Bounds {
    each_end: 8 << 20,
    segment: 2 << 20,
    chunk: 128 << 10,
    sandbox: 512 << 20,
};

pub(crate) struct Keeper {
    folder: PathBuf,
    pub(super) bounds: Bounds,
    streams: HashMap<(Source, Stream), Progress>,
    /// In all of its files.
    bytes: u64,
}

#[derive(Default)]
struct Progress {
    /// The stream has been dealt with up to here.
    offset: u64,
    /// Oldest first.
    segments: VecDeque<Segment>,
}

struct Segment {
    from: u64,
    to: u64,
    bytes: u64,
}

/// A stream that has grown.
pub(crate) struct Growth {
    key: (Source, Stream),
    view: SpoolView,
    mask: Arc<Mask>,
}

impl Keeper {
    pub fn new(folder: PathBuf) -> Self {
        Self {
            folder,
            bounds: BOUNDS,
            streams: HashMap::new(),
            bytes: 0,
        }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// What [`Self::keep`] has to do for a process.
    pub fn growth(&self, source: Source, process: &Process) -> impl Iterator<Item = Growth> {
        let streams = [
            (Stream::Stdout, &process.stdout),
            (Stream::Stderr, &process.stderr),
        ];
        streams.into_iter().filter_map(move |(stream, spool)| {
            let key = (source.clone(), stream);
            let offset = self.streams.get(&key).map_or(0, |it| it.offset);
            (spool.bytes() > offset).then(|| Growth {
                key,
                view: spool.view(),
                mask: process.mask().clone(),
            })
        })
    }

    /// Blocks. After a failure, a later call goes on from where this one came to.
    pub fn keep(&mut self, grown: Vec<Growth>) -> io::Result<()> {
        if self.bytes == 0 {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&self.folder)?;
        }
        // Most commands print little, so their starts share one write.
        let (mut batch, mut reached) = (Vec::new(), Vec::new());
        for (place, growth) in grown.iter().enumerate() {
            let mut offset = self.streams.get(&growth.key).map_or(0, |it| it.offset);
            let has_room = self.bytes < self.bounds.sandbox;
            let end = if has_room { self.bounds.each_end } else { 0 };
            while let Some(to) = growth.chunk(offset, end, self.bounds.chunk, &mut batch)? {
                offset = to;
            }
            reached.push((growth.key.clone(), offset));
            if batch.len() >= BATCH_BYTES || place + 1 == grown.len() {
                self.bytes += append(&self.folder.join(STARTS), &std::mem::take(&mut batch))?;
                for (key, offset) in reached.drain(..) {
                    self.streams.entry(key).or_default().offset = offset;
                }
            }
        }
        grown.iter().try_for_each(|growth| self.keep_end(growth))
    }

    /// Keeps what follows the stream's start, and drops the segments that are no longer its end.
    fn keep_end(&mut self, growth: &Growth) -> io::Result<()> {
        let (bounds, length) = (self.bounds, growth.view.length);
        let progress = self.streams.entry(growth.key.clone()).or_default();
        if self.bytes >= bounds.sandbox && progress.segments.is_empty() {
            progress.offset = length;
        }
        let oldest = length.saturating_sub(bounds.each_end);
        let path = |from| self.folder.join(segment_name(&growth.key, from));
        while let Some(old) = progress.segments.pop_front_if(|it| it.to <= oldest) {
            fs::remove_file(path(old.from))?;
            self.bytes -= old.bytes;
        }
        loop {
            let (from, mut chunk) = (progress.offset.max(oldest), Vec::new());
            let Some(to) = growth.chunk(from, length, bounds.chunk, &mut chunk)? else {
                return Ok(());
            };
            let last = progress
                .segments
                .pop_back_if(|it| from < it.from + bounds.segment);
            let mut segment = last.unwrap_or(Segment { from, to, bytes: 0 });
            let written = append(&path(segment.from), &chunk);
            if let Ok(bytes) = written {
                (segment.to, segment.bytes) = (to, segment.bytes + bytes);
                (progress.offset, self.bytes) = (to, self.bytes + bytes);
            }
            progress
                .segments
                .extend(Some(segment).filter(|it| it.bytes > 0));
            written?;
        }
    }
}

impl Growth {
    /// Adds to `out` the next chunk at or after `from` and before `end`, and returns where it ends.
    fn chunk(&self, from: u64, end: u64, most: u64, out: &mut Vec<u8>) -> io::Result<Option<u64>> {
        // A secret may reach into the chunk from either side.
        let margin = self.mask.longest() as u64;
        for held in self.view.ranges() {
            let from = from.max(if held.start == 0 {
                0
            } else {
                held.start + margin
            });
            let to = held.end.min(end).min(from + most);
            if from >= to {
                continue;
            }
            let window = from.saturating_sub(margin)..held.end.min(to + margin);
            let bytes = self.view.read(window.clone())?;
            let is_last = self.view.is_closed && window.end == self.view.length;
            let unsure = match window.end == held.end && !is_last {
                true => self.mask.unfinished_secret(&bytes) as u64,
                false => 0,
            };
            let to = to.min(window.end - unsure);
            if from >= to {
                continue;
            }
            let part = (from - window.start) as usize..(to - window.start) as usize;
            let masked = self.mask.part_of_output(&bytes, part);
            let header = ChunkHeader {
                source: self.key.0.clone(),
                stream: self.key.1,
                from,
                to,
                length: masked.len() as u32,
                at: unix_time(),
            };
            serde_json::to_writer(&mut *out, &header)?;
            out.push(b'\n');
            out.extend_from_slice(&masked);
            return Ok(Some(to));
        }
        Ok(None)
    }
}

fn segment_name((source, stream): &(Source, Stream), from: u64) -> String {
    match source {
        Source::Main => format!("main-{stream}-{from}"),
        Source::Sidecar(id) => format!("{id}-{stream}-{from}"),
        Source::Command(number) => format!("{number}-{stream}-{from}"),
    }
}

/// Appends all of the bytes or none, and returns their number.
fn append(path: &Path, bytes: &[u8]) -> io::Result<u64> {
    if !bytes.is_empty() {
        let mut file = File::options().append(true).create(true).open(path)?;
        let before = file.metadata()?.len();
        file.write_all(bytes)
            .inspect_err(|_| drop(file.set_len(before)))?;
    }
    Ok(bytes.len() as u64)
}
