//! Layers as they were pulled or imported. Every call blocks.

use std::fs;
use std::path::PathBuf;

use sandlot_home::Lease;

use crate::folder::HashedFolder;
use crate::{ContentHash, Context, Result, Staged};

#[derive(Clone)]
pub struct Archives(HashedFolder);

/// An archive that cannot be pruned while this lives.
pub struct StoredArchive {
    pub hash: ContentHash,
    pub path: PathBuf,
    _lease: Lease,
}

impl Archives {
    pub(crate) fn new(folder: HashedFolder) -> Self {
        Self(folder)
    }

    /// `None` if it is missing or damaged.
    pub fn get(&self, hash: &ContentHash) -> Result<Option<StoredArchive>> {
        if self.0.open(hash).cannot("open an archive")?.is_none() {
            return Ok(None);
        }
        let (hash, path) = (hash.clone(), self.0.path_of(hash));
        let lease = Lease::shared(&path).cannot("lock an archive")?;
        Ok(lease.map(|_lease| StoredArchive { hash, path, _lease }))
    }

    pub fn add(&self, staged: &Staged) -> Result<StoredArchive> {
        let _lease = Lease::shared(&staged.path).cannot("lock an archive")?;
        loop {
            self.0.add(&staged.path, &staged.hash)?;
            if let Some(archive) = self.get(&staged.hash)? {
                return Ok(archive);
            }
        }
    }

    /// Makes an archive survive a power cut. Says whether it is there.
    pub fn sync(&self, hash: &ContentHash) -> Result<bool> {
        self.0.sync([hash])
    }

    pub fn hashes(&self) -> Result<Vec<ContentHash>> {
        self.0.hashes()
    }

    /// Where it is or would be, for one who prunes it under an exclusive lease.
    pub fn path_of(&self, hash: &ContentHash) -> PathBuf {
        self.0.path_of(hash)
    }

    pub fn size_of(&self, hash: &ContentHash) -> u64 {
        fs::metadata(self.path_of(hash)).map_or(0, |metadata| metadata.len())
    }
}
