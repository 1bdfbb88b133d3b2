//! Commits what a container has changed in its mount since its last commit.
//!
//! Other containers commit meanwhile, so changes are carried over name by name.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::FileType;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::compare::{Comparison, Differences, may_have_writers};
use super::draft::Draft;
use super::fingerprint::{DataDigests, Fingerprint, Summary};
use super::ledger::{Ledger, Line, Shape, Stamp};
use super::removals;
use super::view::{self, Cursor};
use crate::entry::{Kind, Meta};
use crate::failure::{Context, Failure};
use crate::path::beneath;
use crate::stack::Stack;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Upper {
    pub directory: PathBuf,
    /// The layers that it was mounted on, bottom first.
    pub base: Vec<PathBuf>,
    /// The folder of the volume that was mounted.
    pub under: PathBuf,
    /// What the last commit wrote to `next_ledger`. Missing before the first.
    pub ledger: PathBuf,
    /// Written only if it would differ.
    pub next_ledger: PathBuf,
    /// False once nothing can change it any more. Its files are then linked instead of copied.
    pub is_mounted: bool,
}

/// Returns how many names lay too deep to be taken.
pub fn commit(upper: &Upper, head: &Stack, draft: &mut Draft) -> Result<u64, Failure> {
    let source = Stack::open(std::slice::from_ref(&upper.directory))?;
    let base = Stack::open(&upper.base)?;
    let before = Ledger::load(&upper.ledger).at("read", &upper.ledger)?;
    let (mut now, too_deep) = scan(&source, &upper.under)?;

    let removed = removals::removed(&before, &now, &base)?;
    let removed = removed.iter().map(|path| beneath(&upper.under, path));
    removals::erase(head, draft, removed)?;

    if upper.is_mounted {
        outwait_tick(&now);
    }
    let comparison = Comparison::new(upper, &source, &base, &before)?;
    let differences = comparison.run(&mut now, head)?;
    let copier = Copier {
        upper,
        source: &source,
        cursor: Cursor::new(&source),
        head,
        draft,
        first_names: HashMap::new(),
        digests: DataDigests::default(),
    };
    copier.run(&differences, &before, &mut now)?;
    if upper.is_mounted && now != before {
        now.save(&upper.next_ledger)
            .at("write", &upper.next_ledger)?;
    }
    Ok(too_deep)
}

fn scan(source: &Stack, under: &Path) -> Result<(Ledger, u64), Failure> {
    let (mut ledger, mut too_deep) = (Ledger::default(), 0);
    view::walk(&source.root(), Path::new(""), &mut |node| {
        if view::check_fits(&beneath(under, node.path)).is_err() {
            too_deep += 1;
            return Ok(false);
        }
        let line = Line {
            stamp: Stamp::of(&node),
            fingerprint: None,
            had_writers: false,
        };
        ledger.0.insert(node.path.to_owned(), line);
        Ok(true)
    })?;
    Ok((ledger, too_deep))
}

/// Replaces whatever is in the way.
fn make_folder(draft: &mut Draft, folder: &Path) -> Result<(), Failure> {
    let mut path = PathBuf::new();
    for name in folder {
        path.push(name);
        if !draft.writer()?.view().is_directory(&path)? {
            let kind = Kind::Directory { opaque: false };
            draft.add(path.clone(), Meta::new_directory(), kind)?;
        }
    }
    Ok(())
}

/// Files are stamped by a clock that ticks every few milliseconds. Once it has passed the stamps
/// of the scan, any write that the copy misses gets a new one.
fn outwait_tick(scanned: &Ledger) {
    let newest = scanned.0.values().map(|line| line.stamp.ctime).max();
    // Bounded, in case the host's clock has been set back.
    for _ in 0..20 {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        if Some((now.tv_sec, now.tv_nsec)) > newest {
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Writes the differences into the new layer, and notes in the ledger what it wrote.
struct Copier<'a, 'b> {
    upper: &'a Upper,
    source: &'a Stack,
    cursor: Cursor<'a>,
    head: &'a Stack,
    draft: &'a mut Draft<'b>,
    /// By inode, for files that have several names: where the first went, and its line.
    first_names: HashMap<u64, (PathBuf, Line)>,
    digests: DataDigests,
}

impl Copier<'_, '_> {
    fn run(
        mut self,
        Differences { changed, touched }: &Differences,
        before: &Ledger,
        now: &mut Ledger,
    ) -> Result<(), Failure> {
        if !changed.is_empty() {
            make_folder(self.draft, &self.upper.under)?;
        }
        // Another commit may have removed a parent, or put a link in its place.
        let needed = changed.iter().flat_map(|path| path.ancestors());
        let needed: BTreeSet<_> = needed.filter(|path| path.file_name().is_some()).collect();
        let touched_paths: BTreeSet<_> = touched.iter().map(PathBuf::as_path).collect();
        for &path in needed.union(&touched_paths) {
            let to = beneath(&self.upper.under, path);
            if let Some(line) = now.0.get(path).filter(|it| it.stamp.shape == Shape::File) {
                // If it has vanished since the scan, the next commit sees to that.
                match self.file(path, to, *line)?.or(before.0.get(path).copied()) {
                    Some(line) => now.0.insert(path.to_owned(), line),
                    None => now.0.remove(path),
                };
                continue;
            }
            let ours = self.source.directory(path)?.meta().at("read", path)?;
            let theirs = self.head.directory(&to)?.meta().at("read", &to)?;
            let meta = match (ours, theirs) {
                (Some(ours), _) if changed.contains(path) => ours,
                (Some(Meta { mtime, .. }), Some(theirs)) if touched.contains(path) => {
                    Meta { mtime, ..theirs }
                }
                (ours, None) if needed.contains(path) => ours.unwrap_or_else(Meta::new_directory),
                _ => continue,
            };
            let kind = Kind::Directory { opaque: false };
            self.draft.add(to, meta, kind)?;
        }
        Ok(())
    }

    /// Returns the file's line for the ledger, or `None` if the file has vanished.
    fn file(&mut self, path: &Path, to: PathBuf, mut line: Line) -> Result<Option<Line>, Failure> {
        let Some((found, name)) = self.cursor.find(path)?.zip(path.file_name()) else {
            return Ok(None);
        };
        if !self.upper.is_mounted
            && found.file_type() == FileType::RegularFile
            && self.draft.writer()?.share(&to, &found.parent, name)?
        {
            return Ok(Some(line));
        }
        let Some((meta, kind)) = found.read(name).at("read", path)? else {
            return Ok(None);
        };
        let has_other_names = found.stat.st_nlink > 1;
        let first = self.first_names.get(&found.stat.st_ino);
        if let Some((first, line)) = first.filter(|_| has_other_names) {
            self.draft.add(to, meta, Kind::HardLink(first.clone()))?;
            return Ok(Some(*line));
        }
        line.had_writers = may_have_writers(&found, &kind);
        let summary = Summary::of(&meta, &kind);
        self.draft.add(to.clone(), meta, kind)?;
        if self.upper.is_mounted {
            // Of the copy, since the container may have written on.
            let copy = self.draft.writer()?.view().read(&to)?;
            let data = copy.map_or(Ok(0), |(_, kind)| self.digests.of(&kind));
            let data = data.at("read", &to)?;
            line.fingerprint = Some(Fingerprint { summary, data });
        }
        if has_other_names {
            self.first_names.insert(found.stat.st_ino, (to, line));
        }
        Ok(Some(line))
    }
}
