//! A daemon's own folder in the home. The daemon is alive for as long as it holds that folder's lock.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use rand::distr::{Alphanumeric, SampleString};

use crate::marker::{self, names_in};
use crate::{Error, Lease, is_held, private_folder};

const DAEMONS: &str = "daemons";
const LOCK: &str = "lock";
const ID_LENGTH: usize = 12;

pub struct DaemonDir {
    pub id: String,
    pub path: PathBuf,
    _lock: Lease,
}

impl DaemonDir {
    /// Makes the home too, if need be.
    pub fn create(home: &Path) -> Result<Self, Error> {
        marker::create(home)?;
        let create = || {
            let daemons = home.join(DAEMONS);
            private_folder(&daemons)?;
            // Between the mkdir and the lock the folder looks dead, so keep `claim_dead` out.
            let _listing = Lease::shared(&daemons)?;
            let id = Alphanumeric.sample_string(&mut rand::rng(), ID_LENGTH);
            let id = id.to_lowercase();
            let path = daemons.join(&id);
            private_folder(&path)?;
            let lock = path.join(LOCK);
            let _lock = fs::File::create(&lock).and_then(|_| Lease::wait_for_exclusive(&lock))?;
            Ok(Self { id, path, _lock })
        };
        create().map_err(marker::unusable(home))
    }

    /// Takes over the folders of daemons that died, so that just one daemon clears each.
    pub fn claim_dead(home: &Path) -> io::Result<Vec<Self>> {
        let daemons = home.join(DAEMONS);
        if !daemons.exists() {
            return Ok(Vec::new());
        }
        let _listing = Lease::wait_for_exclusive(&daemons)?;
        let claim = |id: String| {
            let path = Some(daemons.join(&id)).filter(|path| is_daemon_dir(path))?;
            let _lock = Lease::exclusive_creating(&path.join(LOCK)).ok()??;
            Some(Self { id, path, _lock })
        };
        Ok(names_in(&daemons)?.into_iter().filter_map(claim).collect())
    }

    pub fn runtime_scratch(&self) -> PathBuf {
        self.path.join("runtime")
    }

    /// All that is in the folder, but for its lock.
    pub fn contents(&self) -> io::Result<Vec<PathBuf>> {
        let names = names_in(&self.path)?.into_iter();
        Ok((names.filter(|name| name != LOCK))
            .map(|name| self.path.join(name))
            .collect())
    }

    /// Removes the folder. The lock goes last, as it is the proof that the rest is a daemon's.
    pub fn remove(&self) -> io::Result<()> {
        for path in self.contents()? {
            match fs::symlink_metadata(&path)?.is_dir() {
                true => fs::remove_dir_all(path)?,
                false => fs::remove_file(path)?,
            }
        }
        // To `claim_dead`, an empty folder is a dead daemon's.
        let _listing = Lease::shared(self.path.parent().unwrap_or(&self.path))?;
        crate::unless_missing(fs::remove_dir_all(&self.path)).map(drop)
    }
}

/// Whether a daemon made this folder. It is empty if that daemon died before it made the lock.
pub(crate) fn is_daemon_dir(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    let is_id = |byte: &u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
    let is_empty_file = |about: fs::Metadata| about.is_file() && about.len() == 0;
    name.len() == ID_LENGTH
        && name.iter().all(is_id)
        && !path.is_symlink()
        && (fs::symlink_metadata(path.join(LOCK)).is_ok_and(is_empty_file)
            || names_in(path).is_ok_and(|names| names.is_empty()))
}

pub fn daemon_folder(home: &Path, daemon_id: &str) -> PathBuf {
    home.join(DAEMONS).join(daemon_id)
}

pub fn is_alive(home: &Path, daemon_id: &str) -> bool {
    is_held(&daemon_folder(home, daemon_id).join(LOCK))
}

/// The ids of the daemons that are running on this home.
pub fn live_daemons(home: &Path) -> io::Result<HashSet<String>> {
    let ids = names_in(&home.join(DAEMONS))?.into_iter();
    Ok(ids.filter(|id| is_alive(home, id)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_folders_of_daemons_without_a_holder_are_claimed() {
        let home = tempfile::tempdir().unwrap();
        let living = DaemonDir::create(home.path()).unwrap();
        let dead = DaemonDir::create(home.path()).unwrap().id;
        fs::create_dir_all(home.path().join("daemons/twelveletter/src")).unwrap();
        assert_eq!(live_daemons(home.path()).unwrap(), [living.id].into());
        let claimed = DaemonDir::claim_dead(home.path()).unwrap();
        assert_eq!(
            claimed.iter().map(|dir| &dir.id).collect::<Vec<_>>(),
            [&dead]
        );
        assert!(DaemonDir::claim_dead(home.path()).unwrap().is_empty());
    }
}
