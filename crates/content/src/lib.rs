//! Files stored under their SHA-256: what clients upload, and the archives of image layers.
//!
//! Each file has an owner, and goes when its owner does. An upload belongs to the daemon that
//! received it, and to whoever has a [`Claim`] on it. A mount that lists it makes it the home's.
//! An archive belongs to the images that
//! name it.

mod archives;
mod compression;
mod error;
mod folder;
mod hash;
mod instance;
mod mounts;
mod scratch;
mod uploads;

use std::path::{Path, PathBuf};

pub use archives::{Archives, StoredArchive};
pub use compression::{decompress, decompress_into};
pub use error::{Context, Error, ErrorKind, Result, with_causes};
pub use folder::{ensure, list};
pub use hash::{ContentHash, is_hex};
pub use instance::MountInstance;
pub use mounts::{MountFile, Mounts};
pub use scratch::{MAX_FILE_BYTES, Scratch, Staged};
pub use uploads::{Claim, Uploaded, Uploads};

/// The stores of one daemon. Each is a cheap handle.
#[derive(Clone)]
pub struct ContentStore {
    pub scratch: Scratch,
    pub uploads: Uploads,
    pub mounts: Mounts,
    pub archives: Archives,
    pub instance: MountInstance,
}

impl ContentStore {
    /// `root` is shared by the home's daemons, and `scratch` is this one's. Touches no file.
    pub fn new(root: &Path, scratch: PathBuf, instance: MountInstance) -> Self {
        let folder = |path| folder::HashedFolder::new(path, instance.clone());
        let (own, kept) = (folder(scratch.join("uploads")), folder(root.join("files")));
        let scratch = Scratch::new(scratch);
        let uploads = Uploads::new(scratch.clone(), own, kept);
        Self {
            mounts: Mounts::new(scratch.clone(), uploads.clone()),
            archives: Archives::new(folder(root.join("archives"))),
            scratch,
            uploads,
            instance,
        }
    }
}

/// Runs work that waits on the disk, off the async threads and within the caller's span.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let span = tracing::Span::current();
    tokio::task::spawn_blocking(move || span.in_scope(work)).await?
}
