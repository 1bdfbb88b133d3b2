//! A daemon's own folder in the home. The daemon is alive for as long as it holds that folder's lock.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::{Error, Result, ids};

pub struct DaemonDir {
    pub id: String,
    pub path: PathBuf,
    _lock: File,
}

impl DaemonDir {
    /// Makes the home too, if need be.
    pub(crate) fn create(home: &Path) -> Result<Self> {
        let create = || {
            let daemons = home.join("daemons");
            if !daemons.exists() {
                DirBuilder::new()
                    .recursive(true)
                    .mode(0o700)
                    .create(&daemons)?;
                fs::set_permissions(home, Permissions::from_mode(0o700))?;
            }
            // Between the mkdir and the lock the folder looks dead, so keep `claim_dead` out.
            let gate = File::open(&daemons)?;
            gate.lock_shared()?;
            let id = ids::random(12).to_lowercase();
            let path = daemons.join(&id);
            DirBuilder::new().mode(0o700).create(&path)?;
            let lock = File::create(path.join("lock"))?;
            lock.lock()?;
            Ok(Self {
                id,
                path,
                _lock: lock,
            })
        };
        create().map_err(|error: io::Error| {
            Error::Failed(format!(
                "cannot use {} as the home: {error}; choose a writable folder with --home",
                home.display()
            ))
        })
    }

    /// Takes over the folders of daemons that died, so that just one daemon clears each.
    pub(crate) fn claim_dead(home: &Path) -> io::Result<Vec<Self>> {
        let daemons = home.join("daemons");
        let gate = File::open(&daemons)?;
        gate.lock()?;
        let claim = |entry: fs::DirEntry| {
            let path = entry.path();
            let lock = File::create(path.join("lock")).ok()?;
            lock.try_lock().ok()?;
            Some(Self {
                id: entry.file_name().into_string().ok()?,
                path,
                _lock: lock,
            })
        };
        Ok(fs::read_dir(&daemons)?
            .flatten()
            .filter_map(claim)
            .collect())
    }

    pub(crate) fn runtime_scratch(&self) -> PathBuf {
        self.path.join("runtime")
    }
}

pub fn is_alive(home: &Path, daemon_id: &str) -> bool {
    File::open(home.join("daemons").join(daemon_id).join("lock"))
        .is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_folders_without_a_holder_are_claimed() {
        let home = tempfile::tempdir().unwrap();
        let living = DaemonDir::create(home.path()).unwrap();
        let dead = DaemonDir::create(home.path()).unwrap().id;
        assert!(is_alive(home.path(), &living.id));
        assert!(!is_alive(home.path(), &dead));
        let claimed = DaemonDir::claim_dead(home.path()).unwrap();
        assert_eq!(
            claimed.iter().map(|dir| &dir.id).collect::<Vec<_>>(),
            [&dead]
        );
        assert!(DaemonDir::claim_dead(home.path()).unwrap().is_empty());
    }
}
