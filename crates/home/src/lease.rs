//! Locks on files and folders, by `flock`, so that a dead daemon holds none.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::unless_missing;

/// Held until it is dropped.
pub struct Lease(File);

impl Lease {
    /// Keeps `path` from being removed, and waits for one who is removing it. `None` if it is gone.
    pub fn shared(path: &Path) -> io::Result<Option<Self>> {
        Self::take(path, File::open(path), |file| {
            file.lock_shared().map(|()| true)
        })
    }

    /// The right to change or remove `path`. `None` if it is in use or does not exist.
    pub fn exclusive(path: &Path) -> io::Result<Option<Self>> {
        Self::take(path, File::open(path), try_lock)
    }

    /// Like [`Self::exclusive`], but makes an empty file if there is none.
    pub fn exclusive_creating(path: &Path) -> io::Result<Option<Self>> {
        let file = File::options().append(true).create(true).open(path);
        Self::take(path, file, try_lock)
    }

    /// For what is never removed and only held briefly: the wait cannot be cancelled.
    pub fn wait_for_exclusive(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        file.lock()?;
        Ok(Self(file))
    }

    pub fn file(&self) -> &File {
        &self.0
    }

    fn take(
        path: &Path,
        file: io::Result<File>,
        lock: fn(&File) -> io::Result<bool>,
    ) -> io::Result<Option<Self>> {
        let taken = file.and_then(|file| {
            // The last holder may have removed it between the open and the lock.
            let held = lock(&file)? && fs::metadata(path)?.ino() == file.metadata()?.ino();
            Ok(held.then_some(Self(file)))
        });
        unless_missing(taken).map(Option::flatten)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // A child that is being spawned has a copy of the descriptor until its exec.
        _ = self.0.unlock();
    }
}

/// Whether some process has an exclusive lock on `path`. If that cannot be found out, as when
/// descriptors have run out, the answer is yes: callers remove what has no holder.
pub fn is_held(path: &Path) -> bool {
    use io::ErrorKind::{NotADirectory, NotFound};
    match File::open(path) {
        Ok(file) => file.try_lock_shared().map(|()| Lease(file)).is_err(),
        Err(error) => !matches!(error.kind(), NotFound | NotADirectory),
    }
}

fn try_lock(file: &File) -> io::Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
