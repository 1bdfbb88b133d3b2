//! Jobs on a volume, which is a short stack of layers that never change.
//!
//! A change is one new layer. Nothing here follows a link, not even within the volume.

mod compare;
mod draft;
mod edit;
mod fingerprint;
mod ledger;
mod read;
mod removals;
mod upper;
mod view;

use std::io::BufWriter;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use edit::{Part, Upload};
pub use read::{EntryKind, Listed};
pub use upper::Upper;
pub use view::{MAX_DEPTH, parse_path};

use crate::failure::Failure;
use crate::stack::Stack;
use draft::Draft;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    /// Its name in the tree's folder, or the whole path of a layer that lies elsewhere.
    pub name: String,
    pub entries: u64,
    /// What it makes garbage of in the layers below, in entries.
    pub hidden: u64,
}

/// One state of a volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tree {
    /// Holds the layers.
    pub folder: PathBuf,
    /// Bottom first.
    pub layers: Vec<Layer>,
}

impl Tree {
    pub fn paths(&self) -> Vec<PathBuf> {
        let path = |layer: &Layer| self.folder.join(&layer.name);
        self.layers.iter().map(path).collect()
    }

    fn open(&self) -> Result<Stack, Failure> {
        Stack::open(&self.paths())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Job {
    /// Writes new layers, whose names start with `name`. Answers [`Changed`].
    Change {
        change: Change,
        name: String,
        /// Whether they must be on the disk before the answer.
        durable: bool,
    },
    /// Writes one [`Listed`] to each line of stdout.
    List { path: String, recursive: bool },
    /// Answers the size of a regular file.
    Size { path: String },
    /// Writes a part of a regular file to stdout.
    Read {
        path: String,
        start: u64,
        length: u64,
    },
    /// Answers the layers, bottom first, that show one folder as a root.
    Narrow { path: String },
    /// Answers the bytes of the disk that the layers take, each file counted once.
    DiskUsage,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Change {
    /// Takes over what a container has changed in its mount.
    Upper(Upper),
    Put {
        uploads: Vec<Upload>,
        overwrite: bool,
    },
    Remove {
        path: String,
        recursive: bool,
    },
    Copy {
        sources: Vec<String>,
        destination: String,
        recursive: bool,
    },
    /// Copies all, so that files of the daemon's own user come to belong to a container's root.
    Reown,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Changed {
    /// The new state, unless it is the old one.
    pub layers: Option<Vec<Layer>>,
    /// How many files and folders lay too deep to be taken.
    pub too_deep: u64,
    /// The CPU time that the job took, which does not depend on the machine's load.
    pub cost: Duration,
}

/// See [`crate::Request::folders`].
pub(crate) fn folders<'a>(tree: &'a Tree, job: &'a Job) -> (Vec<&'a Path>, Vec<&'a Path>) {
    let (mut read, mut write) = (Vec::new(), vec![&*tree.folder]);
    match job {
        Job::Change {
            change: Change::Upper(upper),
            ..
        } => {
            read.extend(upper.base.iter().map(PathBuf::as_path));
            let changed = [&upper.directory, &upper.ledger, &upper.next_ledger];
            write.extend(changed.into_iter().filter_map(|path| path.parent()));
        }
        Job::Change {
            change: Change::Put { uploads, .. },
            ..
        } => {
            let parts = uploads.iter().flat_map(|upload| &upload.parts);
            read.extend(parts.filter_map(|part| part.content.parent()));
            read.sort();
            read.dedup();
        }
        _ => {}
    }
    (read, write)
}

pub(crate) fn serve(tree: &Tree, job: Job) -> Result<Value, Failure> {
    let stack = tree.open()?;
    Ok(match job {
        Job::Change {
            change,
            name,
            durable,
        } => {
            let mut draft = Draft::new(tree, &name);
            let too_deep = apply(change, &stack, &mut draft)?;
            let layers = draft.finish(durable)?;
            let cost = clock_gettime(ClockId::ThreadCPUTime).try_into();
            json!(Changed {
                layers,
                too_deep,
                cost: cost.unwrap_or_default(),
            })
        }
        Job::List { path, recursive } => {
            let out = BufWriter::new(crate::raw_stdout()?);
            json!(read::list(&stack, &parse_path(&path)?, recursive, out)?)
        }
        Job::Size { path } => json!(read::open(&stack, &parse_path(&path)?)?.1),
        Job::Read {
            path,
            start,
            length,
        } => {
            let (path, out) = (parse_path(&path)?, crate::raw_stdout()?);
            json!(read::part(&stack, &path, start, length, out)?)
        }
        Job::Narrow { path } => json!(read::narrow(tree, &stack, &parse_path(&path)?)?),
        Job::DiskUsage => json!(read::disk_usage(tree)?),
    })
}

/// Returns the count for [`Changed::too_deep`].
fn apply(change: Change, head: &Stack, draft: &mut Draft) -> Result<u64, Failure> {
    match change {
        Change::Upper(upper) => return upper::commit(&upper, head, draft),
        Change::Put { uploads, overwrite } => edit::put(head, draft, uploads, overwrite)?,
        Change::Remove { path, recursive } => {
            edit::remove(head, draft, &parse_path(&path)?, recursive)?;
        }
        Change::Copy {
            sources,
            destination,
            recursive,
        } => edit::copy(head, draft, &sources, &destination, recursive)?,
        Change::Reown => edit::reown(head, draft)?,
    }
    Ok(0)
}

#[cfg(test)]
mod tests;
