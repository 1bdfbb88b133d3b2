//! One volume on the disk, which several daemons may use at once.
//!
//! `layers/` holds trees, each file of `generations/` lists some of them, and the link `head` names
//! the newest generation. Renaming that link is the commit. A writer locks the folder, and a reader
//! holds a shared lock on its generation, so a dead daemon holds nothing.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandlot_home::{Durability, Lease, stop_inheritance, unless_missing};
use sandlot_tree::volume::{Layer, Tree};
use serde::{Deserialize, Serialize};

use super::Version;
use crate::{Error, Result};

const FORMAT_VERSION: u32 = 1;
const HEAD: &str = "head";
const NEXT_HEAD: &str = "next";
const LAYERS: &str = "layers";
const GENERATIONS: &str = "generations";
/// A blocking `flock` would hold a thread, and could not be cancelled.
const LONGEST_POLL: Duration = Duration::from_millis(20);

#[derive(Default, Serialize, Deserialize)]
struct Manifest {
    format: u32,
    owners: String,
    layers: Vec<Layer>,
    #[serde(default)]
    label: Option<Label>,
}

/// What state.db said of a volume at a commit. A volume whose row is lost is recovered from it.
#[derive(Serialize, Deserialize)]
pub(super) struct Label {
    pub environment: String,
    pub name: Option<String>,
    pub version: Version,
}

/// Its layers stay for as long as this lives.
pub(super) struct Generation {
    /// Empty, as `owners` is, before the first commit.
    pub name: String,
    /// The id map that its files were written under.
    pub owners: String,
    pub tree: Tree,
    pub label: Option<Label>,
    _lease: Option<Lease>,
}

pub(super) struct NewGeneration {
    pub name: String,
    pub owners: String,
    pub layers: Vec<Layer>,
    pub label: Label,
}

#[derive(Clone)]
pub(super) struct Folder(PathBuf);

/// The right to add and remove generations.
pub(super) struct WriteLock {
    folder: Folder,
    _lease: Lease,
}

impl Folder {
    pub fn at(path: PathBuf) -> Self {
        Self(path)
    }

    pub async fn exists(&self) -> Result<bool> {
        self.blocking(|folder| folder.0.try_exists()).await
    }

    pub async fn head(&self) -> Result<Generation> {
        self.blocking(Self::lease_head).await
    }

    /// `None` if it has been swept away.
    pub async fn generation(&self, name: String) -> Result<Option<Generation>> {
        self.blocking(move |folder| folder.lease(&name)).await
    }

    /// Makes the folder if need be.
    pub async fn lock(&self) -> Result<WriteLock> {
        let mut pause = Duration::from_millis(1);
        loop {
            if let Some(_lease) = self.blocking(Self::try_lock).await? {
                let folder = self.clone();
                return Ok(WriteLock { folder, _lease });
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_POLL);
        }
    }

    fn try_lock(&self) -> io::Result<Option<Lease>> {
        fs::create_dir_all(&self.0)?;
        let Some(lease) = Lease::exclusive(&self.0)? else {
            return Ok(None);
        };
        fs::create_dir_all(self.0.join(GENERATIONS))?;
        fs::create_dir_all(self.0.join(LAYERS))?;
        stop_inheritance(&self.0.join(LAYERS))?;
        Ok(Some(lease))
    }

    fn lease_head(&self) -> io::Result<Generation> {
        let mut last = None;
        loop {
            let Some(name) = self.head_name()? else {
                return Ok(self.generation_of(String::new(), Manifest::default(), None));
            };
            match self.lease(&name)? {
                Some(generation) => return Ok(generation),
                // A commit and a sweep may have come in between, but then the head has moved.
                None if last.as_ref() != Some(&name) => last = Some(name),
                None => return Err(damaged("its newest generation is missing")),
            }
        }
    }

    fn head_name(&self) -> io::Result<Option<String>> {
        let target = unless_missing(fs::read_link(self.0.join(HEAD)))?;
        let name = |path: PathBuf| Some(path.file_name()?.to_string_lossy().into_owned());
        Ok(target.and_then(name))
    }

    fn lease(&self, name: &str) -> io::Result<Option<Generation>> {
        let Some(lease) = Lease::shared(&self.0.join(GENERATIONS).join(name))? else {
            return Ok(None);
        };
        let manifest = read_manifest(lease.file())?;
        Ok(Some(self.generation_of(name.into(), manifest, Some(lease))))
    }

    fn generation_of(&self, name: String, manifest: Manifest, _lease: Option<Lease>) -> Generation {
        Generation {
            name,
            owners: manifest.owners,
            tree: Tree {
                folder: self.0.join(LAYERS),
                layers: manifest.layers,
            },
            label: manifest.label,
            _lease,
        }
    }

    fn publish(&self, new: NewGeneration, durability: Durability) -> io::Result<()> {
        let manifest = serde_json::to_vec(&Manifest {
            format: FORMAT_VERSION,
            owners: new.owners,
            layers: new.layers,
            label: Some(new.label),
        })?;
        let target = Path::new(GENERATIONS).join(new.name);
        let (path, next) = (self.0.join(&target), self.0.join(NEXT_HEAD));
        let mut file = File::create_new(&path)?;
        let mut switch = || {
            file.write_all(&manifest)?;
            durability.sync(&path)?;
            durability.sync(&self.0.join(GENERATIONS))?;
            unless_missing(fs::remove_file(&next))?;
            symlink(&target, &next)?;
            fs::rename(&next, self.0.join(HEAD))
        };
        switch().inspect_err(|_| drop(fs::remove_file(&path)))?;
        // The volume's folder and the folder of all volumes may be new too.
        (self.0.ancestors().take(3)).try_for_each(|folder| durability.sync(folder))
    }

    /// Forgets the generations that nobody holds, and returns the layers that none needs.
    fn unused_layers(&self) -> io::Result<Vec<PathBuf>> {
        let mut needed = HashSet::new();
        for path in self.entries(GENERATIONS)? {
            if let Some(_lease) = Lease::exclusive(&path)? {
                fs::remove_file(path)?;
            } else {
                let layers = read_manifest(&File::open(path)?)?.layers.into_iter();
                needed.extend(layers.map(|layer| self.0.join(LAYERS).join(layer.name)));
            }
        }
        let mut layers = self.entries(LAYERS)?;
        layers.retain(|layer| !needed.contains(layer));
        Ok(layers)
    }

    fn entries(&self, name: &str) -> io::Result<Vec<PathBuf>> {
        let entries = fs::read_dir(self.0.join(name))?;
        entries.map(|entry| Ok(entry?.path())).collect()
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

impl WriteLock {
    /// Makes `new` the volume's state, in one step.
    pub async fn publish(self, new: NewGeneration, durability: Durability) -> Result<()> {
        self.finish(move |folder| folder.publish(new, durability))
            .await
    }

    /// Returns the layers that neither the newest generation nor a held one needs.
    pub async fn sweep(self) -> Result<Vec<PathBuf>> {
        self.finish(|folder| {
            // Read first, so that a damaged volume, or one of a newer format, is left as it is.
            let head = folder.lease_head()?;
            match head.name.is_empty() && !folder.entries(GENERATIONS)?.is_empty() {
                // With no head, there is no telling which generation is wanted.
                true => Ok(Vec::new()),
                false => folder.unused_layers(),
            }
        })
        .await
    }

    /// For a volume whose deletion is recorded. Returns the layers that no container holds.
    pub async fn sweep_deleted(self, durability: Durability) -> Result<Vec<PathBuf>> {
        self.finish(move |folder| {
            for link in [HEAD, NEXT_HEAD] {
                unless_missing(fs::remove_file(folder.0.join(link)))?;
            }
            // If a power cut brought the head back once the row had gone, it would be recovered.
            durability.sync(&folder.0)?;
            folder.unused_layers()
        })
        .await
    }

    /// Says whether the folder is gone.
    pub async fn remove_if_empty(self) -> Result<bool> {
        self.finish(|Folder(folder)| {
            let folders = [folder.join(LAYERS), folder.join(GENERATIONS), folder.into()];
            match folders.iter().try_for_each(fs::remove_dir) {
                Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(false),
                removed => removed.map(|()| true),
            }
        })
        .await
    }

    /// The lock lasts until `work` is done, even if the caller is cancelled.
    async fn finish<T: Send + 'static>(
        self,
        work: impl FnOnce(&Folder) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let Self { folder, _lease } = self;
        let locked = move |folder: &Folder| {
            let _lease = _lease;
            work(folder)
        };
        folder.blocking(locked).await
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
