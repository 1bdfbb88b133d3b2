//! Commits what a container has changed in its mount since its last commit.
//!
//! Other containers commit meanwhile, so changes are carried over file by file. Removing a
//! directory removes only what this container could see in it.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::FileType;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::draft::Draft;
use super::ledger::{Ledger, Line, Shape, Stamp};
use super::view::{self, Cursor};
use crate::entry::{Contents, Kind, Meta, Source};
use crate::failure::{Context, Failure};
use crate::path::beneath;
use crate::stack::{self, Found, Stack};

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
    pub activity: Activity,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Activity {
    /// Still mounted, and another commit will follow.
    Background,
    /// Still mounted, and someone waits for all that has been written.
    Asked,
    /// Nothing can change it any more, so its files are linked instead of copied.
    Unmounted,
}

/// Returns how many names lay too deep to be taken.
pub fn commit(upper: &Upper, head: &Stack, draft: &mut Draft) -> Result<u64, Failure> {
    let source = Stack::open(std::slice::from_ref(&upper.directory))?;
    let before = Ledger::load(&upper.ledger).at("read", &upper.ledger)?;
    let (mut now, too_deep) = scan(&source, &upper.under)?;

    let removed = removed(&before, &now, &Stack::open(&upper.base)?)?;
    let removed = removed.iter().map(|path| beneath(&upper.under, path));
    erase(head, draft, removed)?;

    let changed = changed(&before, &mut now, upper.activity);
    if !changed.is_empty() {
        make_folder(draft, &upper.under)?;
    }
    if upper.activity != Activity::Unmounted {
        outwait_tick(&now);
    }
    let mut copier = Copier {
        source: Cursor::new(&source),
        first_names: HashMap::new(),
        activity: upper.activity,
    };
    for path in changed {
        let to = beneath(&upper.under, &path);
        if now.shape(&path) != Some(Shape::File) {
            let meta = source.directory(&path)?.meta().at("read", &path)?;
            let meta = meta.unwrap_or_else(Meta::new_directory);
            draft.add(to, meta, Kind::Directory { opaque: false })?;
            continue;
        }
        match (copier.copy(&path, to, draft)?, before.0.get(&path)) {
            (Copied::Settled, _) => {}
            (Copied::Unsettled, _) => {
                _ = now.0.entry(path).and_modify(|line| line.unsettled = true)
            }
            (Copied::Vanished, Some(line)) => _ = now.0.insert(path, *line),
            (Copied::Vanished, None) => _ = now.0.remove(&path),
        }
    }
    if upper.activity != Activity::Unmounted && now != before {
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
            unsettled: false,
        };
        ledger.0.insert(node.path.to_owned(), line);
        Ok(true)
    })?;
    Ok((ledger, too_deep))
}

/// What the container could see at its last commit, and cannot now.
fn removed(before: &Ledger, now: &Ledger, base: &Stack) -> Result<BTreeSet<PathBuf>, Failure> {
    let own = before.0.keys().filter(|path| before.holds(path));
    let mut removed: BTreeSet<_> = own.filter(|path| !now.holds(path)).cloned().collect();
    let mut lower = Cursor::new(base);
    for (path, line) in &now.0 {
        if line.stamp.shape == Shape::Directory || before.covers(path) {
            continue;
        }
        let Some(found) = lower.find(path)? else {
            continue;
        };
        if !now.holds(path) {
            removed.insert(path.clone());
        }
        if view::is_directory(&found) {
            view::walk(&base.directory(path)?, path, &mut |node| {
                let showed = !stack::is_whiteout(&node.found.stat) && !before.covers(node.path);
                if showed && !now.holds(node.path) {
                    removed.insert(node.path.to_owned());
                }
                Ok(showed)
            })?;
        }
    }
    Ok(removed)
}

/// Takes the paths in order. A directory stays if it holds anything else.
fn erase(
    head: &Stack,
    draft: &mut Draft,
    paths: impl DoubleEndedIterator<Item = PathBuf>,
) -> Result<(), Failure> {
    let (mut cursor, mut erased) = (Cursor::new(head), BTreeSet::new());
    for path in paths.rev() {
        let Some(found) = cursor.find(&path)? else {
            continue;
        };
        let mut emptied = true;
        if view::is_directory(&found) {
            view::walk(&head.directory(&path)?, &path, &mut |node| {
                emptied &= stack::is_whiteout(&node.found.stat) || erased.contains(node.path);
                Ok(false)
            })?;
        }
        if emptied {
            erased.insert(path);
        }
    }
    for path in &erased {
        if !path.parent().is_some_and(|parent| erased.contains(parent)) {
            draft.add(path.clone(), Meta::default(), Kind::Whiteout)?;
        }
    }
    Ok(())
}

/// What must be written, with its parents: another commit may have put a link in their place.
fn changed(before: &Ledger, now: &mut Ledger, activity: Activity) -> BTreeSet<PathBuf> {
    let mut changed = BTreeSet::new();
    for (path, line) in &mut now.0 {
        match before.0.get(path).filter(|old| old.stamp == line.stamp) {
            _ if line.stamp.shape == Shape::Absent => {}
            Some(old) if !old.unsettled || activity == Activity::Background => *line = *old,
            _ => {
                let names = path.ancestors().filter(|path| path.file_name().is_some());
                changed.extend(names.map(Path::to_owned));
            }
        }
    }
    changed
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

enum Copied {
    Settled,
    Unsettled,
    /// The container removed or replaced it after the scan. The next commit sees to that.
    Vanished,
}

struct Copier<'a> {
    source: Cursor<'a>,
    /// By inode, for files that have several.
    first_names: HashMap<u64, PathBuf>,
    activity: Activity,
}

impl Copier<'_> {
    fn copy(&mut self, path: &Path, to: PathBuf, draft: &mut Draft) -> Result<Copied, Failure> {
        let Some((found, name)) = self.source.find(path)?.zip(path.file_name()) else {
            return Ok(Copied::Vanished);
        };
        if self.activity == Activity::Unmounted
            && found.file_type() == FileType::RegularFile
            && draft.writer()?.share(&to, &found.parent, name)?
        {
            return Ok(Copied::Settled);
        }
        let Some((meta, kind)) = found.read(name).at("read", path)? else {
            return Ok(Copied::Vanished);
        };
        let copied = match &kind {
            Kind::File(Contents {
                source: Source::File(file),
                ..
            }) if sandlot_sys::may_have_writers(file, found.stat.st_uid) => Copied::Unsettled,
            _ => Copied::Settled,
        };
        let kind = self.first_name(&found, &to).map_or(kind, Kind::HardLink);
        draft.add(to, meta, kind)?;
        Ok(copied)
    }

    fn first_name(&mut self, found: &Found, path: &Path) -> Option<PathBuf> {
        if found.stat.st_nlink < 2 {
            return None;
        }
        let first = self.first_names.entry(found.stat.st_ino);
        Some(first.or_insert_with(|| path.to_owned()).clone()).filter(|first| first != path)
    }
}
