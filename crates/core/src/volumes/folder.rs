//! One volume on the disk, which several daemons may use at once.
//!
//! `layers/` holds trees, each file of `generations/` lists some of them, and the link `head` names
//! the newest generation. Renaming that link is the commit. A writer locks the folder, and a reader
//! holds a shared lock on its generation, so a dead daemon holds nothing.

use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandlot_tree::volume::{Layer, Tree};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const FORMAT_VERSION: u32 = 1;
const HEAD: &str = "head";
const LAYERS: &str = "layers";
const GENERATIONS: &str = "generations";
/// A blocking `flock` would hold a thread, and could not be cancelled.
const LONGEST_POLL: Duration = Duration::from_millis(20);

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: u32,
    owners: String,
    layers: Vec<Layer>,
}

/// Its layers stay for as long as this lives.
pub(super) struct Generation {
    /// Empty, as `owners` is, before the first commit.
    pub name: String,
    /// The id map that its files were written under.
    pub owners: String,
    pub tree: Tree,
    _lease: Option<Held>,
}

struct Held(File);

impl Drop for Held {
    fn drop(&mut self) {
        // A child that is being spawned has a copy of the descriptor until its exec.
        _ = self.0.unlock();
    }
}

#[derive(Clone)]
pub(super) struct Folder(PathBuf);

/// The right to add and remove generations.
pub(super) struct Turn {
    folder: Folder,
    _lock: Held,
}

impl Folder {
    pub fn at(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    pub async fn head(&self) -> Result<Generation> {
        self.blocking(Self::lease_head).await
    }

    /// `None` if it has been swept away.
    pub async fn generation(&self, name: String) -> Result<Option<Generation>> {
        self.blocking(move |folder| folder.lease(&name)).await
    }

    /// Makes the folder if need be.
    pub async fn turn(&self) -> Result<Turn> {
        let mut pause = Duration::from_millis(1);
        loop {
            if let Some(_lock) = self.blocking(Self::try_turn).await? {
                let folder = self.clone();
                return Ok(Turn { folder, _lock });
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_POLL);
        }
    }

    fn try_turn(&self) -> io::Result<Option<Held>> {
        fs::create_dir_all(&self.0)?;
        let Some(folder) = unless_missing(File::open(&self.0))? else {
            return Ok(None);
        };
        // The last holder may have removed the folder.
        if !try_lock(&folder)? || folder.metadata()?.nlink() == 0 {
            return Ok(None);
        }
        let held = Held(folder);
        fs::create_dir_all(self.0.join(LAYERS))?;
        fs::create_dir_all(self.0.join(GENERATIONS))?;
        Ok(Some(held))
    }

    fn lease_head(&self) -> io::Result<Generation> {
        let mut last = None;
        loop {
            let Some(name) = self.head_name()? else {
                return Ok(self.generation_of(String::new(), None));
            };
            match self.lease(&name)? {
                Some(generation) => return Ok(generation),
                // A commit and a sweep may have come in between, but then the head has moved.
                None if last.as_ref() != Some(&name) => last = Some(name),
                None => return Err(damaged("its newest generation is missing")),
            }
        }
    }

    fn sweep(&self, deleted: bool) -> io::Result<Vec<PathBuf>> {
        let mut needed = HashSet::new();
        for entry in fs::read_dir(self.0.join(GENERATIONS))? {
            let path = entry?.path();
            let file = Held(File::open(&path)?);
            if !try_lock(&file.0)? {
                let layers = read_manifest(&file.0)?.layers.into_iter();
                needed.extend(layers.map(|layer| self.0.join(LAYERS).join(layer.name)));
            } else {
                fs::remove_file(path)?;
            }
        }
        let layers = fs::read_dir(self.0.join(LAYERS))?.map(|entry| Ok(entry?.path()));
        let mut layers = layers.collect::<io::Result<Vec<_>>>()?;
        if deleted && layers.is_empty() {
            fs::remove_dir_all(&self.0)?;
        }
        layers.retain(|layer| !needed.contains(layer));
        Ok(layers)
    }

    fn head_name(&self) -> io::Result<Option<String>> {
        let target = unless_missing(fs::read_link(self.0.join(HEAD)))?;
        Ok(target.map(|path| {
            path.file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into()
        }))
    }

    fn lease(&self, name: &str) -> io::Result<Option<Generation>> {
        let path = self.0.join(GENERATIONS).join(name);
        let Some(file) = unless_missing(File::open(path))? else {
            return Ok(None);
        };
        file.lock_shared()?;
        let held = Held(file);
        if held.0.metadata()?.nlink() == 0 {
            return Ok(None);
        }
        let manifest = read_manifest(&held.0)?;
        Ok(Some(
            self.generation_of(name.into(), Some((manifest, held))),
        ))
    }

    fn generation_of(&self, name: String, stored: Option<(Manifest, Held)>) -> Generation {
        let (manifest, _lease) = stored.unzip();
        let (owners, layers) = manifest
            .map(|it| (it.owners, it.layers))
            .unwrap_or_default();
        let folder = self.0.join(LAYERS);
        Generation {
            name,
            owners,
            tree: Tree { folder, layers },
            _lease,
        }
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let folder = self.clone();
        let done = tokio::task::spawn_blocking(move || work(&folder)).await?;
        done.map_err(|error| {
            let text = format!("cannot use the volume at {}: {error}", self.0.display());
            match error.kind() {
                ErrorKind::Unsupported => Error::Unsupported(text),
                _ => Error::Failed(text),
            }
        })
    }
}

impl Turn {
    /// Makes `layers` the volume's state, in one step. The turn lasts until that is done.
    pub async fn publish(
        self,
        name: String,
        owners: String,
        layers: Vec<Layer>,
        durable: bool,
    ) -> Result<()> {
        let manifest = Manifest {
            format: FORMAT_VERSION,
            owners,
            layers,
        };
        let sync = move |path: &Path| match durable {
            true => File::open(path)?.sync_all(),
            false => Ok(()),
        };
        let publish = move |Folder(folder): &Folder| {
            let _lock = self._lock;
            let (target, next) = (Path::new(GENERATIONS).join(name), folder.join("next"));
            File::create_new(folder.join(&target))?.write_all(&serde_json::to_vec(&manifest)?)?;
            sync(&folder.join(&target))?;
            sync(&folder.join(GENERATIONS))?;
            unless_missing(fs::remove_file(&next))?;
            symlink(target, &next)?;
            fs::rename(next, folder.join(HEAD))?;
            sync(folder)?;
            folder.parent().map_or(Ok(()), sync)
        };
        self.folder.blocking(publish).await
    }

    /// Forgets the generations that nobody holds, and returns the layers that none needs. With
    /// `deleted`, the newest goes too, and so does the folder once it is empty.
    pub async fn sweep(self, deleted: bool) -> Result<Vec<PathBuf>> {
        let sweep = move |folder: &Folder| {
            let _lock = self._lock;
            if deleted {
                unless_missing(fs::remove_file(folder.0.join(HEAD)))?;
            }
            // Read first, so that a damaged volume, or one of a newer format, is left as it is.
            let _head = folder.lease_head()?;
            folder.sweep(deleted)
        };
        self.folder.blocking(sweep).await
    }
}

fn read_manifest(file: &File) -> io::Result<Manifest> {
    let stored: serde_json::Value =
        serde_json::from_str(&io::read_to_string(file)?).map_err(damaged)?;
    match stored["format"].as_u64() {
        Some(format) if format > u64::from(FORMAT_VERSION) => Err(io::Error::new(
            ErrorKind::Unsupported,
            format!(
                "it has format version {format}, and this sandlot reads up to {FORMAT_VERSION}; \
                 upgrade sandlot"
            ),
        )),
        _ => serde_json::from_value(stored).map_err(damaged),
    }
}

fn damaged(how: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!(
        "it is damaged ({how}); restore it, or delete the volume"
    ))
}

fn try_lock(file: &File) -> io::Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
