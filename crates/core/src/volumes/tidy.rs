//! Frees what nothing needs any more: old generations, deleted volumes and ephemeral ones.
//!
//! Only a deletion that state.db records removes a volume. A folder that state.db does not know, as
//! after an older copy of it has been restored, becomes a volume again.

use std::time::{Duration, Instant};

use sandlot_home::Durability;

use super::{Version, Volume, Volumes};
use crate::store::{DEFAULT_ENVIRONMENT, Object};
use crate::{Error, Result};

/// The SDKs send a heartbeat every five minutes.
pub(super) const EPHEMERAL_SILENCE: Duration = Duration::from_secs(15 * 60);

impl Volumes {
    pub(super) fn sweep_later(&self, id: String) {
        let volumes = self.clone();
        self.0
            .tasks
            .spawn(async move { volumes.sweep_or_warn(&id).await });
    }

    async fn sweep_or_warn(&self, id: &str) {
        if let Err(error) = self.sweep(id).await {
            tracing::warn!("freeing the old files of {id}: {error}");
        }
    }

    async fn sweep(&self, id: &str) -> Result<()> {
        let is_deleted = match self.0.catalog.get(id).await {
            Err(Error::NotFound(_)) => return self.recover(id).await,
            found => found?.body.is_deleted,
        };
        let folder = self.folder(id);
        if folder.exists().await? {
            let unused = match is_deleted {
                true => {
                    folder
                        .lock()
                        .await?
                        .sweep_deleted(self.0.durability)
                        .await?
                }
                false => folder.lock().await?.sweep().await?,
            };
            // No name of a layer is used twice, so these can go outside the lock.
            for layer in &unused {
                self.0.runtime.tree_jobs().remove(layer).await?;
            }
            if !is_deleted || !folder.lock().await?.remove_if_empty().await? {
                return Ok(());
            }
        }
        if is_deleted {
            // Another daemon may have been quicker.
            _ = self.0.catalog.delete(id).await;
            self.0.used.lock().remove(id);
        }
        Ok(())
    }

    /// Gives a folder without a row a new one, if anything was ever committed there.
    async fn recover(&self, id: &str) -> Result<()> {
        let head = self.folder(id).head().await?;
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
            match self.0.catalog.put(volume).await {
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

    /// Also clears what dead daemons have left.
    pub(crate) async fn tidy(&self) -> Result<()> {
        self.0.pins.expire(Instant::now());
        let (heartbeats, home) = (&self.0.heartbeats, &self.0.home);
        for Object { id, body, .. } in self.0.catalog.all().await? {
            if body.is_deleted {
                self.sweep_or_warn(&id).await;
            } else if (body.daemon).is_some_and(|by| heartbeats.is_abandoned(&id, &by, home)) {
                // Another daemon may have been quicker.
                _ = self.delete(&id).await;
            }
        }
        let root = self.0.root.clone();
        let names = tokio::task::spawn_blocking(move || sandlot_home::names_in(&root)).await?;
        let names = names.map_err(Error::during("listing the home's volumes"))?;
        for id in names.iter().filter(|name| name.starts_with("vo-")) {
            self.sweep_or_warn(id).await;
        }
        Ok(())
    }

    /// Call it once no container is left.
    pub(crate) async fn shutdown(&self) {
        if self.0.durability == Durability::Durable {
            self.0.pins.clear();
            for id in self.0.heartbeats.take_all() {
                // One that is left goes when the next daemon finds this one dead.
                _ = self.delete(&id).await;
            }
            let used = std::mem::take(&mut *self.0.used.lock());
            used.into_iter().for_each(|id| self.sweep_later(id));
        }
        self.0.tasks.close();
        self.0.tasks.wait().await;
    }
}
