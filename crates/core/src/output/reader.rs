//! Reads a sandbox's kept output back.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandlot_home::unless_missing;

use super::ChunkHeader;
use crate::model::{Source, Stream};
use crate::record::{OutputRecord, Record};
use crate::{Error, Result};

const MAX_HEADER_BYTES: u64 = 1024;

/// What had been kept of a sandbox's output when this was opened.
#[derive(Default, Clone)]
pub struct KeptOutput {
    /// The chunks of each stream, in order.
    streams: Arc<BTreeMap<(Source, Stream), Vec<Chunk>>>,
}

struct Chunk {
    from: u64,
    to: u64,
    at: f64,
    content: Content,
}

enum Content {
    InFile {
        path: Arc<Path>,
        position: u64,
        length: u32,
    },
    InRecord(String),
}

#[derive(Debug, PartialEq)]
pub enum Piece {
    /// `at` is when it was kept, in seconds since 1970.
    Bytes { bytes: Vec<u8>, at: f64 },
    /// So many bytes were printed here, and are not kept.
    Dropped(u64),
}

#[derive(Debug)]
pub struct Page {
    /// Empty at the end of what is kept.
    pub pieces: Vec<Piece>,
    /// The offset to go on from.
    pub next: u64,
}

impl KeptOutput {
    /// Where the files lack the end of a stream that has ended, the record's own last lines serve.
    pub async fn open(folder: PathBuf, record: &Record) -> Result<Self> {
        let scanned = tokio::task::spawn_blocking(move || scan(&folder)).await?;
        let mut streams = scanned.map_err(Error::during("reading kept output"))?;
        if let Some(ended_at) = record.status.finished_at() {
            for (source, process) in record.processes() {
                for (stream, output) in process.streams().into_iter().filter(|it| it.1.bytes > 0) {
                    let chunks = streams.entry((source.clone(), stream)).or_default();
                    let kept = chunks.last().map_or(0, |chunk| chunk.to);
                    chunks.extend(missing_end(output, kept, ended_at));
                }
            }
        }
        Ok(Self {
            streams: Arc::new(streams),
        })
    }

    /// Those that printed anything, in order.
    pub fn sources(&self) -> Vec<Source> {
        let mut sources: Vec<_> = self.streams.keys().map(|key| key.0.clone()).collect();
        sources.dedup();
        sources
    }

    /// The offset at which what is kept of the stream ends.
    pub fn length(&self, source: &Source, stream: Stream) -> u64 {
        let chunks = self.streams.get(&(source.clone(), stream));
        chunks.and_then(|all| all.last()).map_or(0, |it| it.to)
    }

    /// About `most` bytes from the offset `from`. Unless that is 0 or a page's `next`, the page may
    /// begin up to 128 KiB before it.
    pub async fn read(
        &self,
        source: &Source,
        stream: Stream,
        from: u64,
        most: usize,
    ) -> Result<Page> {
        let (streams, key) = (self.streams.clone(), (source.clone(), stream));
        let read = move || read_page(streams.get(&key).map_or(&[], Vec::as_slice), from, most);
        let page = tokio::task::spawn_blocking(read).await?;
        page.map_err(Error::during("reading kept output"))
    }
}

fn missing_end(output: &OutputRecord, kept: u64, at: f64) -> Option<Chunk> {
    let from = output.bytes.saturating_sub(output.end.len() as u64);
    // Masking leaves no way to tell which part of the record's lines the files have.
    let (from, text) = match kept == 0 || from >= kept {
        true => (from, output.end.clone()),
        false => (output.bytes, String::new()),
    };
    (kept < output.bytes).then_some(Chunk {
        from,
        to: output.bytes,
        at,
        content: Content::InRecord(text),
    })
}

fn read_page(chunks: &[Chunk], mut next: u64, most: usize) -> io::Result<Page> {
    let (mut pieces, mut length) = (Vec::new(), 0);
    for chunk in &chunks[chunks.partition_point(|chunk| chunk.to <= next)..] {
        // A segment may have made room for a newer one since the scan.
        let Some(bytes) = unless_missing(chunk.content.read())? else {
            continue;
        };
        if chunk.from > next {
            pieces.push(Piece::Dropped(chunk.from - next));
        }
        (next, length) = (chunk.to, length + bytes.len());
        pieces.push(Piece::Bytes {
            bytes,
            at: chunk.at,
        });
        if length >= most {
            break;
        }
    }
    Ok(Page { pieces, next })
}

impl Content {
    fn read(&self) -> io::Result<Vec<u8>> {
        match self {
            Self::InRecord(text) => Ok(text.clone().into()),
            Self::InFile {
                path,
                position,
                length,
            } => {
                let mut bytes = vec![0; *length as usize];
                File::open(path)?.read_exact_at(&mut bytes, *position)?;
                Ok(bytes)
            }
        }
    }
}

fn scan(folder: &Path) -> io::Result<BTreeMap<(Source, Stream), Vec<Chunk>>> {
    let mut streams = BTreeMap::<_, Vec<Chunk>>::new();
    for entry in unless_missing(fs::read_dir(folder))?.into_iter().flatten() {
        let path = Arc::<Path>::from(entry?.path());
        let Some(file) = unless_missing(File::open(&path))? else {
            continue;
        };
        let (size, mut position) = (file.metadata()?.len(), 0);
        let (mut file, mut line) = (BufReader::new(file), Vec::new());
        loop {
            line.clear();
            position += (&mut file)
                .take(MAX_HEADER_BYTES)
                .read_until(b'\n', &mut line)? as u64;
            // The last chunk may be half written, or torn by a power cut.
            let header = serde_json::from_slice::<ChunkHeader>(&line).ok();
            let Some(header) = header.filter(|it| position + u64::from(it.length) <= size) else {
                break;
            };
            let (path, length) = (path.clone(), header.length);
            streams
                .entry((header.source, header.stream))
                .or_default()
                .push(Chunk {
                    from: header.from,
                    to: header.to,
                    at: header.at,
                    content: Content::InFile {
                        path,
                        position,
                        length,
                    },
                });
            file.seek_relative(length.into())?;
            position += u64::from(length);
        }
    }
    streams
        .values_mut()
        .for_each(|chunks| chunks.sort_by_key(|chunk| chunk.from));
    Ok(streams)
}

#[cfg(test)]
pub(super) fn read_all(folder: &Path, key: &(Source, Stream)) -> Vec<Piece> {
    let streams = scan(folder).unwrap();
    let chunks = streams.get(key).map_or(&[][..], Vec::as_slice);
    read_page(chunks, 0, usize::MAX).unwrap().pieces
}
