//! Work on file trees whose owners are a sandbox's ids.
//!
//! A user's daemon cannot touch files that its subordinate ids own, so this code runs in the agent,
//! inside the mapped user namespace. Every tree is an overlay layer: 0:0 character devices are
//! whiteouts, and `user.overlay.opaque` hides a lower directory.
//!
//! Trees and archives are untrusted. The kernel is never left to follow a link in one: links are
//! resolved here, against the stack of layers, as if that stack were the root.

mod changes;
mod checksum;
mod copy;
mod diff;
mod entry;
mod failure;
mod headers;
mod layer;
mod meter;
mod mode;
mod named;
mod pack;
mod path;
mod remove;
mod stack;
mod sync;
mod target;
mod unpack;
mod users;
pub mod volume;
mod walk;

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use changes::Changes;
pub use copy::CopySpec;
pub use diff::Change;
pub use entry::Meta;
pub use failure::{Failure, FailureKind};
pub use meter::TarMeter;
pub use mode::ModeChange;
pub use named::{pack_named, unpack_named};
pub use pack::pack;
pub use remove::remove;
pub use stack::directories_to;
pub use target::{Limits, NewLayer, Target, Usage};
pub use unpack::{Dialect, unpack};
pub use walk::disk_usage;

use failure::Context;
use layer::LayerWriter;
use stack::Stack;

/// One job for the tree worker. Lists of layers go from the bottom up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Removes a path, if it exists.
    Remove { path: PathBuf },
    /// Unpacks the tar on stdin beneath the directory `under` of a new layer. Answers [`NewLayer`].
    Unpack {
        target: Target,
        dialect: Dialect,
        under: String,
    },
    /// Writes a layer to stdout as a tar in [`Dialect::Native`].
    Pack { layer: PathBuf },
    /// Copies layers, which may be changing, into one that has their effect. Answers [`NewLayer`].
    Merge {
        layers: Vec<PathBuf>,
        target: Target,
    },
    /// Copies into a layer what a container has changed since the last such job, whose stdout is
    /// this one's stdin unless this is the `first`. The target's lower layers are the container's
    /// own. Answers [`Changes`], or null if only a job that is the `first` can tell.
    Changes {
        upper: PathBuf,
        first: bool,
        target: Target,
    },
    /// Answers a checksum of all that a layer holds, as a string.
    Checksum { layer: PathBuf },
    /// Waits until a layer is on the disk.
    Sync { layer: PathBuf },
    /// Copies a layer that never changes, with hard links for its files. Answers [`Usage`].
    Link { layer: PathBuf, target: Target },
    /// Answers the bytes of the disk that a folder takes.
    DiskUsage { path: PathBuf },
    /// Makes a layer that holds only its root, with this owner and mode. Answers [`NewLayer`].
    Empty {
        owner: (u64, u64),
        mode: u32,
        target: Target,
    },
    /// Turns the upper directory of a container that has ended into a layer. Answers [`NewLayer`].
    Adopt { upper: PathBuf, target: Target },
    /// Moves it like that, but reads no file for a checksum. Answers [`Usage`].
    Keep { upper: PathBuf, target: Target },
    /// Answers what an upper directory changes in the layers beneath it: each [`Change`] with its path.
    Diff {
        lowers: Vec<PathBuf>,
        upper: PathBuf,
    },
    /// Makes the layer of a Dockerfile's COPY. Answers [`NewLayer`].
    Copy { spec: CopySpec, target: Target },
    /// Answers the paths that a pattern matches, as strings.
    Glob {
        layers: Vec<PathBuf>,
        pattern: String,
    },
    /// Writes the first `limit` bytes of a file to stdout. Answers whether it is a regular file.
    Read {
        layers: Vec<PathBuf>,
        path: String,
        limit: u64,
    },
    /// Reads one state of a volume, or makes the next from it.
    Volume {
        tree: volume::Tree,
        job: volume::Job,
    },
}

impl Request {
    /// The folders that the job only reads, and those that it changes. It needs no others.
    pub fn folders(&self) -> (Vec<&Path>, Vec<&Path>) {
        fn all(layers: &[PathBuf]) -> Vec<&Path> {
            layers.iter().map(PathBuf::as_path).collect()
        }
        fn parent(path: &Path) -> &Path {
            path.parent().unwrap_or(path)
        }
        let (mut read, mut write, target) = match self {
            Self::Remove { path } => (vec![], vec![parent(path)], None),
            Self::Pack { layer } | Self::Checksum { layer } => (vec![&**layer], vec![], None),
            Self::DiskUsage { path } => (vec![&**path], vec![], None),
            Self::Link { layer, target } => (vec![], vec![&**layer], Some(target)),
            Self::Sync { layer } => (vec![parent(layer)], vec![], None),
            Self::Glob { layers, .. } | Self::Read { layers, .. } => (all(layers), vec![], None),
            Self::Unpack { target, .. } | Self::Empty { target, .. } => {
                (vec![], vec![], Some(target))
            }
            Self::Merge { layers, target } => (all(layers), vec![], Some(target)),
            Self::Changes { upper, target, .. } => (vec![&**upper], vec![], Some(target)),
            Self::Diff { lowers, upper } => ([all(lowers), vec![upper]].concat(), vec![], None),
            Self::Adopt { upper, target } | Self::Keep { upper, target } => {
                (vec![], vec![parent(upper)], Some(target))
            }
            Self::Copy { spec, target } => (all(&spec.from), vec![], Some(target)),
            Self::Volume { tree, job } => return volume::folders(tree, job),
        };
        if let Some(target) = target {
            read.extend(all(&target.lowers));
            write.push(parent(&target.into));
        }
        (read, write)
    }
}

/// Does one job, with archives on stdin and stdout.
pub fn serve(request: Request) -> Result<Value, Failure> {
    Ok(match request {
        Request::Remove { path } => json!(remove(&path).at("remove", &path)?),
        Request::Unpack {
            target,
            dialect,
            under,
        } => json!(target.describe(unpack(io::stdin().lock(), &target, dialect, &under)?)?),
        Request::Pack { layer } => json!(pack(&layer, raw_stdout()?)?),
        Request::Merge { layers, target } => json!(target.describe(merge(&layers, &target)?)?),
        Request::Changes {
            upper,
            first,
            target,
        } => {
            let last = (!first).then(|| io::stdin().lock());
            json!(changes::copy_changes(&upper, last, raw_stdout()?, &target)?)
        }
        Request::Link { layer, target } => json!(link(&layer, &target)?),
        Request::DiskUsage { path } => json!(disk_usage(&path)?),
        Request::Checksum { layer } => json!(checksum::of_layer(&layer)?),
        Request::Sync { layer } => json!(sync::sync_tree(&layer, sync::Files::All)?),
        Request::Empty {
            owner,
            mode,
            target,
        } => json!(target.describe(empty(owner, mode, &target)?)?),
        Request::Adopt { upper, target } => json!(target.describe(adopt(upper, &target)?)?),
        Request::Keep { upper, target } => json!(adopt(upper, &target)?),
        Request::Diff { lowers, upper } => json!(diff::diff(&lowers, upper)?),
        Request::Copy { spec, target } => json!(target.describe(copy::copy(&spec, &target)?)?),
        Request::Glob { layers, pattern } => {
            let paths = copy::expand(&Stack::open(&layers)?, &pattern, false)?;
            paths.iter().map(|path| path.to_string_lossy()).collect()
        }
        Request::Read {
            layers,
            path,
            limit,
        } => json!(read(&layers, Path::new(&path), limit)?),
        Request::Volume { tree, job } => volume::serve(&tree, job)?,
    })
}

/// Stdout without the standard library's line buffering, which splits binary data at random.
fn raw_stdout() -> Result<std::fs::File, Failure> {
    let descriptor = rustix::io::dup(io::stdout()).at("write to", "stdout")?;
    Ok(descriptor.into())
}

fn merge(layers: &[PathBuf], target: &Target) -> Result<Usage, Failure> {
    let stack = Stack::open(layers)?;
    let mut writer = LayerWriter::create(target)?;
    stack.walk(Path::new(""), &mut |entry| writer.add(entry))?;
    writer.finish()
}

fn link(layer: &Path, target: &Target) -> Result<Usage, Failure> {
    let stack = Stack::open(&[layer.to_owned()])?;
    let (root, mut writer) = (
        stack.root().parts[0].1.clone(),
        LayerWriter::create(target)?,
    );
    writer.keeps_deletions = true;
    stack.walk(Path::new(""), &mut |entry| {
        let is_file = matches!(entry.kind, entry::Kind::File(_) | entry::Kind::HardLink(_));
        match is_file && writer.share(&entry.path, &root, entry.path.as_os_str())? {
            true => Ok(()),
            false => writer.add(entry),
        }
    })?;
    writer.finish()
}

fn empty((uid, gid): (u64, u64), mode: u32, target: &Target) -> Result<Usage, Failure> {
    LayerWriter::create(target)?.finish()?;
    let mut meta = entry::Meta::new_directory();
    meta.mode = mode;
    meta.set_owner(uid, gid);
    let root = std::fs::File::open(&target.into);
    (root.and_then(|root| meta.apply(std::os::fd::AsFd::as_fd(&root)))).at("write", "/")?;
    Ok(Usage {
        entries: 1,
        bytes: 0,
    })
}

fn adopt(upper: PathBuf, target: &Target) -> Result<Usage, Failure> {
    match rustix::fs::rename(&upper, &target.into) {
        Err(rustix::io::Errno::XDEV) => return merge(&[upper], target),
        moved => moved.at("move", &upper)?,
    }
    let mut usage = Usage::default();
    let stack = Stack::open(std::slice::from_ref(&target.into))?;
    stack.walk(Path::new(""), &mut |entry| {
        usage.grow(1, entry.kind.stored_bytes(), &target.limits)
    })?;
    Ok(usage)
}

fn read(layers: &[PathBuf], path: &Path, limit: u64) -> Result<bool, Failure> {
    let Some(file) = Stack::open(layers)?.open_file(path)? else {
        return Ok(false);
    };
    io::copy(&mut io::Read::take(file, limit), &mut raw_stdout()?).at("read", path)?;
    Ok(true)
}

#[cfg(test)]
mod tests;
