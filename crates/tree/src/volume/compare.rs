//! Finds the names in an upper directory that differ from what the container saw at its last
//! commit, or at its mount.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use super::fingerprint::{DataDigests, Fingerprint, Summary};
use super::ledger::{Ledger, Line, Shape};
use super::upper::Upper;
use super::view::Cursor;
use crate::entry::{Contents, Kind, Source};
use crate::failure::{Context, Failure};
use crate::path::beneath;
use crate::stack::{Found, Stack};

/// ext4, XFS, Btrfs and F2FS move a file's times at the first store to a new mapping of it.
/// tmpfs, for one, never does.
const NOTICE_MAPPED_WRITES: [u32; 4] = [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010];

#[derive(Default)]
pub struct Differences {
    pub changed: BTreeSet<PathBuf>,
    /// Folders in which only the time differs, as it does once a name in them has come or gone.
    pub touched: BTreeSet<PathBuf>,
}

pub struct Comparison<'a> {
    under: &'a Path,
    source: Cursor<'a>,
    base: Cursor<'a>,
    before: &'a Ledger,
    trusts_stamps: bool,
    digests: DataDigests,
    differences: Differences,
}

impl<'a> Comparison<'a> {
    pub fn new(
        upper: &'a Upper,
        source: &'a Stack,
        base: &'a Stack,
        before: &'a Ledger,
    ) -> Result<Self, Failure> {
        let filesystem = rustix::fs::statfs(&upper.directory).at("read", &upper.directory)?;
        Ok(Self {
            under: &upper.under,
            source: Cursor::new(source),
            base: Cursor::new(base),
            before,
            trusts_stamps: NOTICE_MAPPED_WRITES.contains(&(filesystem.f_type as u32)),
            digests: DataDigests::default(),
            differences: Differences::default(),
        })
    }

    /// Completes the lines of `now`, but for those of files that have changed.
    pub fn run(mut self, now: &mut Ledger, head: &Stack) -> Result<Differences, Failure> {
        let mut vanished = Vec::new();
        for (path, line) in &mut now.0 {
            let old = self.before.0.get(path);
            match old.filter(|old| old.stamp == line.stamp) {
                _ if line.stamp.shape == Shape::Absent => {}
                Some(old) if !self.may_have_changed_unseen(old) => *line = *old,
                _ if self.examine(path, line)? => {}
                _ => vanished.push((path.clone(), old)),
            }
        }
        // The next commit sees to what the container has removed or replaced since the scan.
        for (path, old) in vanished {
            match old {
                Some(old) => now.0.insert(path, *old),
                None => now.0.remove(&path),
            };
        }
        self.keep_hard_links(now, head)?;
        Ok(self.differences)
    }

    fn may_have_changed_unseen(&self, line: &Line) -> bool {
        line.stamp.shape == Shape::File && (line.had_writers || !self.trusts_stamps)
    }

    /// Returns whether the name is still there.
    fn examine(&mut self, path: &Path, line: &mut Line) -> Result<bool, Failure> {
        let Some((found, meta, kind)) = self.source.read(path)? else {
            return Ok(false);
        };
        let is_directory = matches!(kind, Kind::Directory { .. });
        if is_directory == (line.stamp.shape == Shape::File) {
            return Ok(false);
        }
        let summary = Summary::of(&meta, &kind);
        let last = self.last_seen(path, summary)?;
        let is_same = match last {
            Some(last) if last.summary == summary => {
                line.had_writers = may_have_writers(&found, &kind);
                last.data == self.digests.of(&kind).at("read", path)?
            }
            _ => false,
        };
        if is_directory {
            line.fingerprint = Some(Fingerprint { summary, data: 0 });
        } else if is_same {
            line.fingerprint = last;
        }
        if !is_same {
            let is_touched = last.is_some_and(|it| it.summary.attributes == summary.attributes);
            match is_directory && is_touched {
                true => self.differences.touched.insert(path.to_owned()),
                false => self.differences.changed.insert(path.to_owned()),
            };
        }
        Ok(true)
    }

    /// What the container saw at `path`. Its data is read only if the rest is as `expected`.
    fn last_seen(
        &mut self,
        path: &Path,
        expected: Summary,
    ) -> Result<Option<Fingerprint>, Failure> {
        match self.before.0.get(path) {
            Some(line) => Ok(line.fingerprint),
            None if self.before.covers(path) => Ok(None),
            None => fingerprint(&mut self.base, path, expected, &mut self.digests),
        }
    }

    /// A hard link cannot span layers, so the other names of a changed file are written with it,
    /// unless someone else has changed them.
    fn keep_hard_links(&mut self, now: &Ledger, head: &Stack) -> Result<(), Failure> {
        let changed = &mut self.differences.changed;
        let lines = changed.iter().filter_map(|path| now.0.get(path));
        let inodes: HashSet<_> = lines.map(|line| line.stamp.inode).collect();
        let mut head = Cursor::new(head);
        for (path, line) in &now.0 {
            if let Some(ours) = line.fingerprint
                && line.stamp.shape == Shape::File
                && inodes.contains(&line.stamp.inode)
            {
                let to = beneath(self.under, path);
                if fingerprint(&mut head, &to, ours.summary, &mut self.digests)? == Some(ours) {
                    changed.insert(path.clone());
                }
            }
        }
        Ok(())
    }
}

/// The data's digest is left at zero unless the summary is as `expected`.
fn fingerprint(
    tree: &mut Cursor,
    path: &Path,
    expected: Summary,
    digests: &mut DataDigests,
) -> Result<Option<Fingerprint>, Failure> {
    let Some((_, meta, kind)) = tree.read(path)? else {
        return Ok(None);
    };
    let summary = Summary::of(&meta, &kind);
    let data = match summary == expected {
        true => digests.of(&kind).at("read", path)?,
        false => 0,
    };
    Ok(Some(Fingerprint { summary, data }))
}

/// Ask before reading the data: then a later write either moves the stamp, or finds this true.
pub fn may_have_writers(found: &Found, kind: &Kind) -> bool {
    match kind {
        Kind::File(Contents {
            source: Source::File(file),
            ..
        }) => sandlot_sys::may_have_writers(file, found.stat.st_uid),
        _ => false,
    }
}
