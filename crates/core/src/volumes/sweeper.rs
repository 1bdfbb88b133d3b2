//! Frees what nothing needs any more: old generations, and deleted volumes.
//!
//! Only a deletion that state.db records removes a volume. A folder that state.db does not know, as
//! after an older copy of it has been restored, becomes a volume again.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use sandlot_home::Durability;
use sandlot_runtime::TreeJobs;
use tokio_util::task::TaskTracker;

use super::folder::Folder;
use super::{Version, Volume};
use crate::store::{Catalog, DEFAULT_ENVIRONMENT, Object};
use crate::{Error, Result};

pub(super) struct Sweeper {
    catalog: Catalog<Volume>,
    jobs: TreeJobs,
    root: PathBuf,
    durability: Durability,
    /// The volumes in which this daemon may have been the last to hold an old generation.
    used: Mutex<HashSet<String>>,
    /// Sweeps and commits, which outlive their callers.
    pub tasks: TaskTracker,
}

impl Sweeper {
    pub fn new(
        catalog: Catalog<Volume>,
        jobs: TreeJobs,
        root: PathBuf,
        durability: Durability,
    ) -> Self {
        Self {
            catalog,
            jobs,
            root,
            durability,
            used: Mutex::default(),
            tasks: TaskTracker::new(),
        }
    }

    pub fn note_use(&self, id: &str) {
        self.used.lock().insert(id.to_owned());
    }

    pub fn sweep_later(self: &Arc<Self>, id: String) {
        let sweeper = self.clone();
        self.tasks
            .spawn(async move { sweeper.sweep_or_warn(&id).await });
    }

    pub fn sweep_used(self: &Arc<Self>) {
        let used = std::mem::take(&mut *self.used.lock());
        used.into_iter().for_each(|id| self.sweep_later(id));
    }

    /// Every volume that has a folder, and those in `deleted`, which may have only a row left.
    pub async fn sweep_all(&self, deleted: Vec<String>) -> Result<()> {
        let root = self.root.clone();
        let names = tokio::task::spawn_blocking(move || sandlot_home::names_in(&root)).await?;
        let names = names.map_err(Error::during("listing the home's volumes"))?;
        for id in names
            .iter()
            .chain(&deleted)
            .filter(|it| it.starts_with("vo-"))
        {
            self.sweep_or_warn(id).await;
        }
        Ok(())
    }

    async fn sweep_or_warn(&self, id: &str) {
        if let Err(error) = self.sweep(id).await {
            tracing::warn!("freeing the old files of {id}: {error}");
        }
    }

    async fn sweep(&self, id: &str) -> Result<()> {
        let is_deleted = match self.catalog.get(id).await {
            Err(Error::NotFound(_)) => return self.recover(id).await,
            found => found?.body.is_deleted,
        };
        let folder = Folder::at(self.root.join(id));
        if folder.exists().await? {
            let unused = match is_deleted {
                true => folder.lock().await?.sweep_deleted(self.durability).await?,
                false => folder.lock().await?.sweep().await?,
            };
            // No name of a layer is used twice, so these can go outside the lock.
            for layer in &unused {
                self.jobs.remove(layer).await?;
            }
            if !is_deleted || !folder.lock().await?.remove_if_empty().await? {
                return Ok(());
            }
        }
        if is_deleted {
            // Another daemon may have been quicker.
            _ = self.catalog.delete(id).await;
            self.used.lock().remove(id);
        }
        Ok(())
    }

    /// Gives a folder without a row a new one, if anything was ever committed there.
    async fn recover(&self, id: &str) -> Result<()> {
        let head = Folder::at(self.root.join(id)).head().await?;
        if head.name.is_empty() {
            return Ok(());
        }
        let (environment, name, version) = match head.label {
            Some(label) => (label.environment, label.name, label.version),
            None => (DEFAULT_ENVIRONMENT.into(), None, Version::V1),
        };
        for name in name.into_iter().chain([format!("recovered-{id}")]) {
            let volume = Object {
                id: id.to_owned(),
                ..Object::new(&environment, Some(&name), Volume::named(version))
            };
            match self.catalog.put(volume).await {
                Err(Error::AlreadyExists(_)) => continue,
                added => added?,
            };
            tracing::warn!(
                "the home's state.db does not know the volume {id}, whose files are on the disk. \
                 It is now the Volume '{name}' of the environment '{environment}': \
                 keep it, or use `modal volume rename` or `modal volume delete`"
            );
            break;
        }
        Ok(())
    }
}
