//! A folder of files that are named by their hashes. One that may be damaged is hashed again.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandlot_home::{Durability, unless_missing};
use sha2::{Digest, Sha256};

use crate::{ContentHash, Context, MountInstance, Result};

/// Every call blocks.
#[derive(Clone)]
pub(crate) struct HashedFolder {
    pub path: Arc<Path>,
    instance: MountInstance,
}

impl HashedFolder {
    pub fn new(path: PathBuf, instance: MountInstance) -> Self {
        let path = path.into();
        Self { path, instance }
    }

    pub fn path_of(&self, hash: &ContentHash) -> PathBuf {
        self.path.join(hash.as_str())
    }

    /// `None` if it is missing, or if it was damaged and has now been removed.
    pub fn open(&self, hash: &ContentHash) -> io::Result<Option<File>> {
        let path = self.path_of(hash);
        let Some(file) = unless_missing(File::open(&path))? else {
            return Ok(None);
        };
        if self.instance.trusts(&file) {
            return Ok(Some(file));
        }
        if hash_of(&file)? != *hash {
            tracing::warn!("dropping {}, which is damaged", path.display());
            // Another daemon may have put a whole copy in its place meanwhile.
            if fs::metadata(&path).is_ok_and(|now| inode(&file) == Some(now.ino())) {
                unless_missing(fs::remove_file(&path))?;
            }
            return Ok(None);
        }
        self.instance.note_whole(&file);
        Ok(Some(file))
    }

    /// Links in a file that is known to have this hash, unless a whole copy is there already.
    pub fn add(&self, source: &Path, hash: &ContentHash) -> Result<()> {
        ensure(&self.path)?;
        let add = || {
            self.instance.note_whole(&File::open(source)?);
            // A rename would replace a copy that others hold a lease on.
            while let Err(error) = fs::hard_link(source, self.path_of(hash)) {
                if error.kind() != io::ErrorKind::AlreadyExists {
                    return Err(error);
                } else if self.open(hash)?.is_some() {
                    break;
                }
            }
            Ok(())
        };
        add().cannot("store a file")
    }

    /// Makes files survive a power cut. Says whether all of them are there.
    pub fn sync<'a>(&self, hashes: impl IntoIterator<Item = &'a ContentHash>) -> Result<bool> {
        let sync = || {
            let (mut synced, mut has_all) = (Vec::new(), true);
            for hash in hashes {
                match self.open(hash)? {
                    Some(file) if !MountInstance::is_synced(&file) => {
                        file.sync_all()?;
                        synced.push(hash);
                    }
                    found => has_all &= found.is_some(),
                }
            }
            if !synced.is_empty() {
                let mut folders = self.path.ancestors().take(3);
                folders.try_for_each(|folder| Durability::Durable.sync(folder))?;
            }
            for hash in synced {
                MountInstance::note_synced(&File::open(self.path_of(hash))?);
            }
            io::Result::Ok(has_all)
        };
        sync().cannot(format_args!("sync {}", self.path.display()))
    }

    /// The files that are named by a hash. Nothing else in the folder is ours to remove.
    pub fn hashes(&self) -> Result<Vec<ContentHash>> {
        let names = list(&self.path)?.into_iter();
        Ok(names.filter_map(|name| name.try_into().ok()).collect())
    }
}

fn inode(file: &File) -> Option<u64> {
    file.metadata().ok().map(|metadata| metadata.ino())
}

fn hash_of(mut file: &File) -> io::Result<ContentHash> {
    let (mut reader, mut hasher) = (BufReader::with_capacity(256 << 10, file), Sha256::new());
    while let length @ 1.. = reader.fill_buf()?.len() {
        hasher.update(reader.buffer());
        reader.consume(length);
    }
    io::Seek::rewind(&mut file)?;
    Ok(ContentHash::finish(hasher))
}

/// Folders are made by their first writer.
pub fn ensure(folder: &Path) -> Result<&Path> {
    fs::create_dir_all(folder).cannot(format_args!("create {}", folder.display()))?;
    Ok(folder)
}

/// The names in a folder. A missing one has none.
pub fn list(folder: &Path) -> Result<Vec<String>> {
    let read = || -> io::Result<_> {
        let entries = unless_missing(fs::read_dir(folder))?.into_iter().flatten();
        entries
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    };
    read().cannot(format_args!("list {}", folder.display()))
}
