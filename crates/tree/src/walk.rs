//! Goes through a tree of any depth with a few descriptors, at a cost that follows its size.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use crate::entry::{Entry, Kind, Meta};
use crate::failure::{Context, Failure};
use crate::path;
use crate::stack::{Directory, Stack};

/// The directories that a walk has yet to list, each with a value of the caller's.
pub struct Pending<T> {
    start: Directory,
    /// Paths from `start`, and the layers in which each was seen.
    queue: Vec<(PathBuf, Vec<usize>, T)>,
    /// The last of the queue, which stays open since it comes next.
    newest: Option<Directory>,
}

impl<T> Pending<T> {
    pub fn new(start: Directory, value: T) -> Self {
        Self {
            queue: vec![(PathBuf::new(), start.depths(), value)],
            newest: Some(start.clone()),
            start,
        }
    }

    pub fn push(&mut self, path: PathBuf, directory: Directory, value: T) {
        self.queue.push((path, directory.depths(), value));
        self.newest = Some(directory);
    }

    pub fn pop(&mut self) -> Result<Option<(PathBuf, Directory, T)>, Failure> {
        let Some((path, depths, value)) = self.queue.pop() else {
            return Ok(None);
        };
        let directory = match self.newest.take() {
            Some(directory) => directory,
            None => self.start.reopen(&path, &depths).at("open", &path)?,
        };
        Ok(Some((path, directory, value)))
    }
}

/// Visits all beneath `start`, parents first, with paths relative to it.
pub fn walk(
    start: Directory,
    visit: &mut dyn FnMut(Entry) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let mut pending = Pending::new(start, ());
    let mut first_names = HashMap::<_, PathBuf>::new();
    while let Some((parent, directory, ())) = pending.pop()? {
        for (name, found) in directory.list().at("list", &parent)? {
            let path = parent.join(&name);
            path::check_length(&path)?;
            let inode = (found.stat.st_dev, found.stat.st_ino);
            let (meta, kind) = if found.file_type() == FileType::Directory {
                let child = directory.child(&name).at("open", &path)?;
                let (meta, opaque) = (child.meta().at("read", &path)?, child.opaque);
                pending.push(path.clone(), child, ());
                let meta = meta.unwrap_or_else(|| Meta::from_stat(&found.stat));
                (meta, Kind::Directory { opaque })
            } else if found.stat.st_nlink > 1
                && let Some(first) = first_names.get(&inode)
            {
                let first = Path::to_owned(first);
                (Meta::from_stat(&found.stat), Kind::HardLink(first))
            } else if let Some((meta, kind)) = found.read(&name).at("read", &path)? {
                // The overlay makes all of an upper's whiteouts links to one inode.
                if found.stat.st_nlink > 1 && !matches!(kind, Kind::Whiteout) {
                    first_names.insert(inode, path.clone());
                }
                (meta, kind)
            } else {
                continue;
            };
            visit(Entry { path, meta, kind })?;
        }
    }
    Ok(())
}

/// The bytes of the disk that a file or a folder's contents take, with each file counted once.
pub fn disk_usage(path: &Path) -> Result<u64, Failure> {
    let stat = rustix::fs::stat(path).at("examine", path)?;
    if FileType::from_raw_mode(stat.st_mode) != FileType::Directory {
        return Ok(stat.st_blocks as u64 * 512);
    }
    let mut pending = Pending::new(Stack::open(&[path.to_owned()])?.root(), ());
    let (mut bytes, mut linked) = (0, HashSet::new());
    while let Some((parent, directory, ())) = pending.pop()? {
        // A running daemon may have removed it, and a sandbox may nest folders without end.
        for (name, found) in directory.list().unwrap_or_default() {
            let (path, stat) = (parent.join(&name), &found.stat);
            if found.file_type() == FileType::Directory && path::check_length(&path).is_ok() {
                pending.push(path, directory.child(&name).unwrap_or_default(), ());
            } else if stat.st_nlink > 1 && !linked.insert(stat.st_ino) {
                continue;
            }
            bytes += stat.st_blocks as u64 * 512;
        }
    }
    Ok(bytes)
}
