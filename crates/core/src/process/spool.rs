//! One output stream, kept whole whether or not anyone reads: its start in memory, the rest in a file.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use bytes::Bytes;
use bytesize::ByteSize;
use tokio::sync::watch;

use crate::dirty::Dirty;
use crate::mask::{HIDDEN_END, Mask};
use crate::record::OutputRecord;
use crate::{Error, Result};

/// Most commands print less than this, and never touch the disk.
pub(super) const HEAD: usize = 8 << 10;
pub(super) const CHUNK: usize = 512 << 10;
const FOR_RECORD: u64 = 16 << 20;
const RECORDED: usize = 2 << 10;
// Whatever of a secret reaches into the record is then hidden, and found whole in the tail.
const _: () = assert!(RECORDED <= HIDDEN_END && RECORDED + HIDDEN_END <= HEAD);

/// Where one sandbox's output goes, and how much of it there may be.
#[derive(Default)]
pub(crate) struct SpoolSpace {
    folder: PathBuf,
    limit: u64,
    used: AtomicU64,
    /// Set whenever one of its streams grows or ends.
    dirty: Arc<Dirty>,
}

impl SpoolSpace {
    pub fn new(folder: PathBuf, limit: u64, dirty: Arc<Dirty>) -> Arc<Self> {
        Arc::new(Self {
            folder,
            limit,
            used: AtomicU64::new(0),
            dirty,
        })
    }
}

#[derive(Default)]
struct State {
    head: Vec<u8>,
    /// The last `HEAD` bytes, once there are more than that.
    tail: Vec<u8>,
    length: u64,
    file: Option<Arc<SpoolFile>>,
    closed: bool,
}

impl State {
    fn is_whole(&self) -> bool {
        self.file.is_some() || self.head.len() as u64 == self.length
    }
}

struct SpoolFile {
    path: PathBuf,
    space: Arc<SpoolSpace>,
    bytes: AtomicU64,
}

impl Drop for SpoolFile {
    fn drop(&mut self) {
        self.space
            .used
            .fetch_sub(*self.bytes.get_mut(), Ordering::Relaxed);
        let path = std::mem::take(&mut self.path);
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(|| std::fs::remove_file(path));
        }
    }
}

#[derive(Default)]
pub struct Spool {
    state: watch::Sender<State>,
    was_read: AtomicBool,
    was_read_to_end: AtomicBool,
    was_held_open: AtomicBool,
}

impl Spool {
    /// A finished stream. Only one that its record holds whole can still be read.
    pub(super) fn from_record(record: &OutputRecord) -> Self {
        let head = if record.whole {
            record.end.clone().into_bytes()
        } else {
            Vec::new()
        };
        let state = State {
            head,
            length: record.bytes,
            closed: true,
            ..State::default()
        };
        Self {
            state: watch::Sender::new(state),
            was_read: record.read.into(),
            was_held_open: record.held_open.into(),
            ..Self::default()
        }
    }

    pub fn reader(self: &Arc<Self>, offset: u64) -> Reader {
        self.was_read.store(true, Ordering::Relaxed);
        Reader {
            spool: self.clone(),
            offset,
            file: None,
        }
    }

    pub fn bytes(&self) -> u64 {
        self.state.borrow().length
    }

    pub(crate) fn view(&self) -> SpoolView {
        let state = self.state.borrow();
        let in_file = (state.file.as_ref()).map_or(0, |file| file.bytes.load(Ordering::Relaxed));
        SpoolView {
            head: state.head.clone(),
            tail: state.tail.clone(),
            file: state.file.clone(),
            start_length: state.length.min(state.head.len() as u64 + in_file),
            length: state.length,
            is_closed: state.closed,
        }
    }

    pub(super) fn close(&self) {
        self.state.send_modify(|state| state.closed = true);
    }

    pub(super) fn has_nothing_unread(&self) -> bool {
        self.bytes() == 0 || self.was_read_to_end.load(Ordering::Relaxed)
    }

    pub(super) fn mark_held_if_open(&self) -> bool {
        let is_open = !self.state.borrow().closed;
        self.was_held_open.store(is_open, Ordering::Relaxed);
        is_open
    }

    /// Whether it is open still, though its command has exited.
    pub(super) fn is_held(&self) -> bool {
        self.was_held_open.load(Ordering::Relaxed) && !self.state.borrow().closed
    }

    pub(super) fn growth(&self) -> impl Future<Output = ()> {
        let (length, mut updates) = (self.bytes(), self.state.subscribe());
        async move { drop(updates.wait_for(|state| state.length > length).await) }
    }

    /// The parts of its record that can change.
    pub(super) fn revision(&self) -> (u64, bool, bool) {
        let is_set = |flag: &AtomicBool| flag.load(Ordering::Relaxed);
        (
            self.bytes(),
            is_set(&self.was_read),
            is_set(&self.was_held_open),
        )
    }

    /// Gives the disk space of a stream that was read to its end back.
    pub(super) fn release_if_read(&self) {
        if self.was_read_to_end.load(Ordering::Relaxed) {
            self.state.send_modify(|state| state.file = None);
        }
    }

    pub(super) fn record(&self, mask: Option<&Mask>) -> OutputRecord {
        let state = self.state.borrow();
        let last = if state.tail.is_empty() {
            &state.head
        } else {
            &state.tail
        };
        let end = mask
            .map(|mask| mask.end_of_output(&String::from_utf8_lossy(last), RECORDED))
            .unwrap_or_default();
        let whole = end.len() as u64 == state.length && end.as_bytes() == state.head;
        OutputRecord {
            bytes: state.length,
            read: self.was_read.load(Ordering::Relaxed),
            end,
            whole,
            held_open: self.was_held_open.load(Ordering::Relaxed),
        }
    }
}

/// What a spool held at one moment.
pub(crate) struct SpoolView {
    head: Vec<u8>,
    tail: Vec<u8>,
    file: Option<Arc<SpoolFile>>,
    /// Of the head and the file together.
    start_length: u64,
    pub length: u64,
    pub is_closed: bool,
}

impl SpoolView {
    /// The parts of the stream that can be read: all of it, or its start and its tail.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let tail = self.length - self.tail.len() as u64..self.length;
        let tail = Some(tail).filter(|_| self.start_length < self.length);
        std::iter::once(0..self.start_length).chain(tail)
    }

    /// `range` must lie within one of those. Blocks.
    pub fn read(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let length = (range.end - range.start) as usize;
        if let Some(skipped) = range
            .start
            .checked_sub(self.length - self.tail.len() as u64)
        {
            return Ok(self.tail[skipped as usize..][..length].to_vec());
        }
        let in_head = self.head.iter().skip(range.start as usize).take(length);
        let mut bytes: Vec<_> = in_head.copied().collect();
        if let Some(spooled) = self.file.as_ref().filter(|_| bytes.len() < length) {
            let (done, position) = (bytes.len(), range.start.saturating_sub(HEAD as u64));
            bytes.resize(length, 0);
            File::open(&spooled.path)?.read_exact_at(&mut bytes[done..], position)?;
        }
        Ok(bytes)
    }
}

/// The one appender to a spool. Dropping it ends the stream.
pub(crate) struct Writer {
    spool: Arc<Spool>,
    space: Arc<SpoolSpace>,
    file: Option<(Arc<SpoolFile>, File)>,
    most: u64,
    /// Past this length, only the tail in memory is kept.
    most_in_file: u64,
}

impl Writer {
    pub fn new(spool: Arc<Spool>, space: Arc<SpoolSpace>) -> Self {
        Self {
            spool,
            space,
            file: None,
            most: u64::MAX,
            most_in_file: u64::MAX,
        }
    }

    /// Drops what comes after so many bytes.
    pub fn keeping(mut self, most: u64) -> Self {
        self.most = most;
        self
    }

    /// Keeps the start in a space of its own, and of the rest only the tail.
    pub fn for_record(mut self) -> Self {
        self.space = SpoolSpace::new(
            self.space.folder.clone(),
            u64::MAX,
            self.space.dirty.clone(),
        );
        self.most_in_file = FOR_RECORD;
        self
    }

    pub fn has_spilled(&self) -> bool {
        self.file.is_some()
    }

    pub async fn append(&mut self, mut data: Bytes) -> Result<()> {
        data.truncate(
            (self.most - self.spool.bytes())
                .try_into()
                .unwrap_or(usize::MAX),
        );
        let room = HEAD - self.spool.state.borrow().head.len();
        let for_file = data.slice(room.min(data.len())..);
        if !for_file.is_empty() && self.spool.bytes() < self.most_in_file {
            self.spill(for_file).await?;
        }
        self.spool.state.send_modify(|state| {
            if let Some((file, _)) = &self.file {
                if state.file.replace(file.clone()).is_none() {
                    state.tail.clone_from(&state.head);
                }
                state
                    .tail
                    .extend_from_slice(&data[data.len().saturating_sub(HEAD)..]);
                state.tail.drain(..state.tail.len().saturating_sub(HEAD));
            }
            state.head.extend_from_slice(&data[..room.min(data.len())]);
            state.length += data.len() as u64;
        });
        self.space.dirty.set();
        Ok(())
    }

    async fn spill(&mut self, data: Bytes) -> Result<()> {
        let (space, opened, length) = (self.space.clone(), self.file.take(), data.len() as u64);
        if space.used.load(Ordering::Relaxed) + length > space.limit {
            return Err(Error::Exhausted(format!(
                "its processes printed more than the limit of {}; write to a file instead, or raise --output-limit",
                ByteSize(space.limit)
            )));
        }
        let write = move || {
            let (spooled, mut file) = match opened {
                Some(opened) => opened,
                None => {
                    let (file, path) = tempfile::NamedTempFile::new_in(&space.folder)?.keep()?;
                    (
                        Arc::new(SpoolFile {
                            path,
                            space,
                            bytes: AtomicU64::new(0),
                        }),
                        file,
                    )
                }
            };
            spooled.bytes.fetch_add(length, Ordering::Relaxed);
            spooled.space.used.fetch_add(length, Ordering::Relaxed);
            file.write_all(&data)?;
            io::Result::Ok((spooled, file))
        };
        let written = tokio::task::spawn_blocking(write).await?;
        self.file = Some(written.map_err(Error::during(
            "its output could not be written under the home",
        ))?);
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.spool.close();
        self.space.dirty.set();
    }
}

pub struct Reader {
    spool: Arc<Spool>,
    offset: u64,
    file: Option<File>,
}

impl Reader {
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Waits for more. Never an empty chunk; `None` is the end of the stream. Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let (spooled, available) = {
            let mut updates = self.spool.state.subscribe();
            let state = updates
                .wait_for(|state| state.closed || state.length > self.offset)
                .await;
            let Ok(state) = state else { return Ok(None) };
            if self.offset >= state.length {
                self.spool.was_read_to_end.store(true, Ordering::Relaxed);
                return Ok(None);
            }
            if !state.is_whole() {
                return Err(Error::NotFound(
                    "This output is no longer kept. Read it within 10 minutes of the command's end.".into(),
                ));
            }
            match &state.file {
                Some(file) if self.offset >= HEAD as u64 => {
                    (file.clone(), state.length - self.offset)
                }
                _ => {
                    let chunk = Bytes::copy_from_slice(&state.head[self.offset as usize..]);
                    self.offset += chunk.len() as u64;
                    return Ok(Some(chunk));
                }
            }
        };
        let (opened, position) = (self.file.take(), self.offset - HEAD as u64);
        let read = move || {
            let file = opened.map_or_else(|| File::open(&spooled.path), Ok)?;
            let mut chunk = vec![0; available.min(CHUNK as u64) as usize];
            file.read_exact_at(&mut chunk, position)?;
            io::Result::Ok((file, chunk))
        };
        let (file, chunk) = tokio::task::spawn_blocking(read)
            .await?
            .map_err(Error::during("reading kept output"))?;
        self.file = Some(file);
        self.offset += chunk.len() as u64;
        Ok(Some(chunk.into()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[tokio::test]
    async fn a_secret_that_is_longer_than_the_tail_stays_out_of_the_record() {
        let secret: String = (0..HEAD).map(|n| n.to_string()).collect();
        let mut mask = Mask::default();
        mask.hide_everywhere(&secret);
        let folder = tempfile::tempdir().unwrap();
        let spool = Arc::<Spool>::default();
        let mut writer = Writer::new(
            spool.clone(),
            SpoolSpace::new(folder.path().into(), u64::MAX, Arc::default()),
        );
        writer
            .append(format!("{secret}\ndone").into())
            .await
            .unwrap();
        assert_eq!(spool.record(Some(&mask)).end, "***\ndone");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_offset_reads_back_what_was_written(
            sizes in prop::collection::vec(prop_oneof![1..9usize, Just(HEAD), 1..3 * HEAD], 0..6),
            offset in prop_oneof![Just(0), Just(HEAD), 0..4 * HEAD],
        ) {
            let all: Vec<u8> = (0..sizes.iter().sum::<usize>()).map(|n| b'a' + (n % 23) as u8).collect();
            let folder = tempfile::tempdir().unwrap();
            let spool = Arc::<Spool>::default();
            let mut writer = Writer::new(spool.clone(), SpoolSpace::new(folder.path().into(), u64::MAX, Arc::default()));
            let mut rest = Bytes::from(all.clone());
            let write = async move {
                for size in sizes {
                    writer.append(rest.split_to(size)).await.unwrap();
                }
            };
            let read = async {
                let (mut reader, mut read) = (spool.reader(offset as u64), Vec::new());
                while let Some(chunk) = reader.next().await.unwrap() {
                    assert!(!chunk.is_empty());
                    read.extend(chunk);
                }
                read
            };
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            let read = runtime.block_on(async { tokio::join!(read, write).0 });
            prop_assert!(read == all[offset.min(all.len())..]);
            let record = spool.record(Some(&Mask::default()));
            prop_assert!(record.end.as_bytes() == &all[all.len().saturating_sub(RECORDED)..]);
            prop_assert_eq!(record.whole, all.len() <= RECORDED);
        }
    }
}
