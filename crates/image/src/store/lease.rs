//! Locks on the store's files and folders, by `flock`, so that a dead daemon holds none.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::ensure;
use crate::error::Context;
use crate::progress::BuildLog;
use crate::{Images, Result};

/// A blocking `flock` could not be cancelled.
const TURN_POLL: Duration = Duration::from_millis(25);

pub struct Lease(File);

impl Lease {
    /// Keeps `path` from being pruned. `None` if it does not exist.
    pub fn shared(path: &Path) -> Result<Option<Self>> {
        Self::take(path, File::open(path), |file| {
            file.lock_shared().map(|()| true)
        })
    }

    /// The right to remove `path`. `None` if it is in use or does not exist.
    pub fn exclusive(path: &Path) -> Result<Option<Self>> {
        Self::take(path, File::open(path), try_lock)
    }

    fn take(
        path: &Path,
        file: io::Result<File>,
        lock: fn(&File) -> io::Result<bool>,
    ) -> Result<Option<Self>> {
        let taken = file.and_then(|file| {
            // The last holder may have removed it between the open and the lock.
            let held = lock(&file)? && fs::metadata(path)?.ino() == file.metadata()?.ino();
            Ok(held.then_some(Self(file)))
        });
        match taken {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            taken => taken.cannot(format_args!("lock {}", path.display())),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // A child that is being spawned has a copy of the descriptor until its exec.
        _ = self.0.unlock();
    }
}

fn try_lock(file: &File) -> io::Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// The sole right, among all daemons of a home, to do one piece of work.
pub struct Turn {
    path: PathBuf,
    _lease: Lease,
}

impl Drop for Turn {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}

impl Images {
    /// Waits for whoever is doing the work that `key` names. Look for its result afterwards.
    pub(crate) async fn turn(&self, key: &str, log: Option<&BuildLog>) -> Result<Turn> {
        let mut log = log;
        loop {
            let key = key.to_owned();
            let turn = self.blocking(move |store| {
                let path = ensure(&store.locks)?.join(key);
                let lease = Lease::take(&path, File::create(&path), try_lock)?;
                Ok(lease.map(|_lease| Turn { path, _lease }))
            });
            if let Some(turn) = turn.await? {
                return Ok(turn);
            }
            if let Some(log) = log.take() {
                log.announce("waiting for the same work in another build");
            }
            tokio::time::sleep(TURN_POLL).await;
        }
    }
}
