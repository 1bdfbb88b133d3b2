//! Work on file trees whose owners are a sandbox's ids.
//!
//! A user's daemon cannot touch files that its subordinate ids own, so this code runs in the agent,
//! inside the mapped user namespace. Every tree is an overlay layer: 0:0 character devices are
//! whiteouts, and `user.overlay.opaque` hides a lower directory.
//!
//! Trees and archives are untrusted. The kernel is never left to follow a link in one: links are
//! resolved here, against the stack of layers, as if that stack were the root.

mod copy;
mod entry;
mod failure;
mod layer;
mod meter;
mod pack;
mod path;
mod remove;
mod stack;
mod sync;
mod unpack;
mod users;
pub mod volume;

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use copy::CopySpec;
pub use entry::Meta;
pub use failure::{Failure, FailureKind};
pub use layer::{Limits, Target, Usage};
pub use meter::TarMeter;
pub use pack::pack;
pub use remove::remove;
pub use unpack::{Dialect, unpack};

use failure::Context;
use layer::LayerWriter;
use stack::Stack;

/// One job for the tree worker. Lists of layers go from the bottom up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Removes a path, if it exists.
    Remove { path: PathBuf },
    /// Unpacks the tar on stdin beneath the directory `under` of a new layer. Answers [`Usage`].
    Unpack {
        target: Target,
        dialect: Dialect,
        under: String,
    },
    /// Writes a layer to stdout as a tar in [`Dialect::Native`].
    Pack { layer: PathBuf },
    /// Copies layers, which may be changing, into one that has their effect. Answers [`Usage`].
    Merge {
        layers: Vec<PathBuf>,
        target: Target,
    },
    /// Turns the upper directory of a container that has ended into a layer. Answers [`Usage`].
    Adopt { upper: PathBuf, target: Target },
    /// Makes the layer of a Dockerfile's COPY. Answers [`Usage`].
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

/// Does one job, with archives on stdin and stdout.
pub fn serve(request: Request) -> Result<Value, Failure> {
    Ok(match request {
        Request::Remove { path } => json!(remove(&path).at("remove", &path)?),
        Request::Unpack {
            target,
            dialect,
            under,
        } => json!(unpack(io::stdin().lock(), &target, dialect, &under)?),
        Request::Pack { layer } => json!(pack(&layer, raw_stdout()?)?),
        Request::Merge { layers, target } => json!(merge(&layers, &target)?),
        Request::Adopt { upper, target } => json!(adopt(upper, &target)?),
        Request::Copy { spec, target } => json!(copy::copy(&spec, &target)?),
        Request::Glob { layers, pattern } => {
            let paths = copy::glob(&Stack::open(&layers)?, &pattern)?;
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
