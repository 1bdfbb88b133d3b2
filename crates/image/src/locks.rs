//! Keeps the daemons of a home from doing one piece of work twice.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandlot_content::{Context, Result, blocking, ensure};
use sandlot_home::Lease;

use crate::BuildLog;

/// A blocking `flock` could not be cancelled.
const POLL: Duration = Duration::from_millis(25);

pub struct WorkLock {
    path: PathBuf,
    _lease: Lease,
}

impl WorkLock {
    pub(crate) async fn acquire(
        folder: &Path,
        key: &str,
        mut log: Option<&BuildLog>,
    ) -> Result<Self> {
        loop {
            let (folder, key) = (folder.to_owned(), key.to_owned());
            let lock = blocking(move || {
                let path = ensure(&folder)?.join(key);
                let lease = Lease::exclusive_creating(&path).cannot("lock the image store")?;
                Ok(lease.map(|_lease| Self { path, _lease }))
            });
            if let Some(lock) = lock.await? {
                return Ok(lock);
            }
            if let Some(log) = log.take() {
                log.announce("waiting for the same work in another build");
            }
            tokio::time::sleep(POLL).await;
        }
    }
}

impl Drop for WorkLock {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}
