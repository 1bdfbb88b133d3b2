//! Writes changed files into the new layer, with the directories that lead to them.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use rustix::fs::{self, Stat, Timespec};
use rustix::time::{ClockId, clock_gettime};

use super::manifest::Proof;
use crate::checksum::Checksum;
use crate::entry::{Entry, Kind, Meta, Source};
use crate::failure::{Context, Failure};
use crate::layer::LayerWriter;
use crate::stack::{Directory, Found};
use crate::{Target, Usage};

const TMPFS_MAGIC: fs::FsWord = 0x0102_1994;

pub struct Output {
    writer: LayerWriter,
    /// For each directory of the manifest, its parent and its entry, until that has been written.
    unwritten: Vec<Option<(usize, Entry<'static>)>>,
    checksum: Checksum,
    /// The clock that file times come from, read before any file was looked at.
    started: Timespec,
    /// On tmpfs, a write through `mmap` need not move a file's time.
    in_memory: bool,
}

impl Output {
    pub fn create(target: &Target, upper: &Directory) -> Result<Self, Failure> {
        let alone = Target {
            lowers: Vec::new(),
            ..target.clone()
        };
        let mut writer = LayerWriter::create(&alone)?;
        writer.keeps_deletions = true;
        let filesystem = fs::fstatfs(&upper.parts[0].1).at("examine", "/")?;
        Ok(Self {
            writer,
            unwritten: vec![None],
            checksum: Checksum::new(),
            started: clock_gettime(ClockId::RealtimeCoarse),
            in_memory: filesystem.f_type == TMPFS_MAGIC,
        })
    }

    pub fn checksum_of(&mut self, meta: &Meta) -> u128 {
        self.checksum.add_meta(meta);
        self.checksum.add_time(meta);
        self.checksum.finish()
    }

    /// Notes the manifest's next directory. It is written only if it, or something in it, changed.
    pub fn note_directory(&mut self, parent: usize, entry: Entry<'static>) {
        self.unwritten.push(Some((parent, entry)));
    }

    pub fn write_directory(&mut self, mut index: usize) -> Result<(), Failure> {
        let mut entries = Vec::new();
        while let Some((parent, entry)) = self.unwritten[index].take() {
            entries.push(entry);
            index = parent;
        }
        (entries.into_iter().rev()).try_for_each(|entry| self.writer.add(entry))
    }

    /// Writes a whiteout or a hard link.
    pub fn write(&mut self, parent: usize, path: PathBuf, kind: Kind) -> Result<(), Failure> {
        self.write_directory(parent)?;
        let meta = Meta::default();
        self.writer.add(Entry { path, meta, kind })
    }

    /// Copies anything but a directory. `None` if it has gone since it was found.
    pub fn copy(
        &mut self,
        parent: usize,
        path: &Path,
        found: &Found,
    ) -> Result<Option<Proof>, Failure> {
        let Some((meta, kind)) = found.read(name(path)).at("read", path)? else {
            return Ok(None);
        };
        let is_settled = self.is_settled(&found.stat, &kind);
        self.write_directory(parent)?;
        self.writer.add(Entry {
            path: path.to_owned(),
            meta,
            kind,
        })?;
        if is_settled {
            return Ok(Some(Proof::Stamp));
        }
        let stored = self.writer.read_written(path)?;
        let checksum = self.checksum_of_file(stored.as_ref(), path)?;
        Ok(Some(checksum.map_or(Proof::None, Proof::Checksum)))
    }

    /// For a file that has the stamp of its stored copy: the proof to keep, or `None` if it differs.
    pub fn confirm(
        &mut self,
        path: &Path,
        found: &Found,
        proof: Proof,
    ) -> Result<Option<Proof>, Failure> {
        let stored = match proof {
            Proof::Stamp => return Ok(Some(proof)),
            Proof::Checksum(stored) => stored,
            Proof::None => return Ok(None),
        };
        let file = found.read(name(path)).at("read", path)?;
        let is_settled = (file.as_ref()).is_some_and(|file| self.is_settled(&found.stat, &file.1));
        // A file that is cut short meanwhile cannot be read to its end, and has changed.
        let is_same = self.checksum_of_file(file.as_ref(), path).ok() == Some(Some(stored));
        Ok(is_same.then_some(if is_settled { Proof::Stamp } else { proof }))
    }

    /// Whether every later change to a file will move its time.
    fn is_settled(&self, stat: &Stat, kind: &Kind) -> bool {
        // Within one tick of the clock, a change leaves the time as it is. Some disks count seconds.
        let is_older = match stat.st_ctime_nsec as i64 {
            0 => stat.st_ctime < self.started.tv_sec,
            nanoseconds => {
                (stat.st_ctime, nanoseconds) < (self.started.tv_sec, self.started.tv_nsec)
            }
        };
        let may_have_writers =
            |file| self.in_memory || sandlot_sys::may_have_writers(file, stat.st_uid);
        is_older
            && !matches!(kind, Kind::File(contents)
                if matches!(&contents.source, Source::File(file) if may_have_writers(file)))
    }

    /// `None` for anything but a regular file.
    fn checksum_of_file(
        &mut self,
        file: Option<&(Meta, Kind)>,
        path: &Path,
    ) -> Result<Option<u128>, Failure> {
        let Some((meta, Kind::File(contents))) = file else {
            return Ok(None);
        };
        let read = self.checksum.add_contents(contents);
        let checksum = self.checksum_of(meta);
        read.at("read", path).map(|()| Some(checksum))
    }

    pub fn finish(self) -> Result<Usage, Failure> {
        self.writer.finish()
    }
}

fn name(path: &Path) -> &OsStr {
    path.file_name().unwrap_or_default()
}
