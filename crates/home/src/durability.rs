//! File operations whose result survives a power cut.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use tempfile::NamedTempFile;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// Each call returns once its result is on the disk.
    Durable,
    /// Nothing is synced. For state that ends with its daemon.
    Volatile,
}

impl Durability {
    /// Waits for a file's contents, or for the names in a folder.
    pub fn sync(self, path: &Path) -> io::Result<()> {
        match self {
            Self::Durable => File::open(path)?.sync_all(),
            Self::Volatile => Ok(()),
        }
    }

    /// Makes or replaces a file that only this user can read. It is never seen half written.
    pub fn write(self, path: &Path, contents: &[u8]) -> io::Result<()> {
        let mut draft = NamedTempFile::new_in(parent(path))?;
        draft.write_all(contents)?;
        self.sync(draft.path())?;
        draft.persist(path)?;
        self.sync(parent(path))
    }

    /// What is at `from` must have been synced.
    pub fn rename(self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)?;
        self.sync(parent(to))
    }

    pub fn create_dir_all(self, path: &Path) -> io::Result<()> {
        let missing = path.ancestors().take_while(|path| !path.exists());
        let missing: Vec<_> = missing.collect();
        fs::create_dir_all(path)?;
        missing.iter().try_for_each(|made| self.sync(parent(made)))
    }
}

pub(crate) fn parent(path: &Path) -> &Path {
    let parent = path.parent().filter(|it| !it.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}
