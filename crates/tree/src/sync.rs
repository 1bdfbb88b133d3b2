//! Waits until one tree is on the disk. `syncfs` would also wait for everyone else's writes.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Mutex, mpsc};
use std::thread;

use crate::entry::{Contents, Entry, Kind, Source};
use crate::failure::{Context, Failure};
use crate::stack::{self, Stack};

/// Syncs that overlap share one commit of the journal and one flush of the disk.
const THREADS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Files {
    All,
    /// Those with one name. The rest are hard links to files that have been synced.
    NotLinked,
}

/// Syncs the files and folders of a tree that no longer changes, and its name in its parent.
pub fn sync_tree(root: &Path, files: Files) -> Result<(), Failure> {
    let tree = Stack::open(&[root.to_owned()])?;
    let top = File::open(root).at("open", root)?;
    let (sender, receiver) = mpsc::sync_channel::<File>(THREADS);
    let receiver = Mutex::new(receiver);
    let next = || receiver.lock().ok()?.recv().ok();
    // It goes on after a failure, or the sender could wait for ever.
    let work = || {
        let mut outcome: io::Result<()> = Ok(());
        while let Some(file) = next() {
            outcome = outcome.and_then(|()| file.sync_all());
        }
        outcome
    };
    thread::scope(|scope| {
        let (sender, mut workers) = (sender, Vec::new());
        tree.walk(Path::new(""), &mut |Entry { path, kind, .. }| {
            let file = match kind {
                Kind::Directory { .. } => {
                    File::from(stack::open_directory(&top, &path).at("open", &path)?)
                }
                Kind::File(Contents {
                    source: Source::File(file),
                    ..
                }) if files == Files::All || file.metadata().at("read", &path)?.nlink() == 1 => {
                    file
                }
                _ => return Ok(()),
            };
            if workers.len() < THREADS {
                let worker = thread::Builder::new().spawn_scoped(scope, work);
                workers.push(worker.at("sync", root)?);
            }
            sender.send(file).map_err(io::Error::other).at("sync", root)
        })?;
        drop(sender);
        top.sync_all().at("sync", root)?;
        workers.into_iter().try_for_each(|worker| {
            let panicked = |_| Err(io::Error::other("a thread failed"));
            worker.join().unwrap_or_else(panicked).at("sync", root)
        })
    })?;
    let parent = File::open(root.parent().unwrap_or(root));
    parent.and_then(|it| it.sync_all()).at("sync", root)
}
