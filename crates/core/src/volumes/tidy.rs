//! Frees what nothing needs any more: old generations, deleted volumes and ephemeral ones.

use std::time::Duration;

use super::Volumes;
use crate::{Error, Result, home};

/// The SDKs send a heartbeat every five minutes.
const EPHEMERAL_SILENCE: Duration = Duration::from_secs(15 * 60);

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
        let folder = self.folder(id);
        if !folder.exists() {
            return Ok(());
        }
        let deleted = match self.0.catalog.get(id).await {
            Err(Error::NotFound(_)) => true,
            found => found.map(|_| false)?,
        };
        // No name of a layer is used twice, so these can go outside the lock.
        let unused = folder.turn().await?.sweep(deleted).await?;
        for layer in &unused {
            self.0.runtime.remove_tree(layer).await?;
        }
        if deleted && !unused.is_empty() {
            folder.turn().await?.sweep(deleted).await?;
        }
        Ok(())
    }

    /// Also clears what dead daemons have left.
    pub(crate) async fn tidy(&self) -> Result<()> {
        self.0.pins.expire();
        for volume in self.0.catalog.all().await? {
            let last_heard = self.0.heartbeats.lock().get(&volume.id).copied();
            let abandoned = match (last_heard, &volume.body.daemon) {
                (Some(last), _) => last.elapsed() > EPHEMERAL_SILENCE,
                (None, Some(daemon)) => !home::is_alive(&self.0.home, daemon),
                (None, None) => false,
            };
            if abandoned {
                // Another daemon may have been quicker.
                _ = self.delete(&volume.id).await;
            }
        }
        for entry in std::fs::read_dir(&self.0.root)
            .into_iter()
            .flatten()
            .flatten()
        {
            if let Some(id) = entry
                .file_name()
                .to_str()
                .filter(|id| id.starts_with("vo-"))
            {
                self.sweep_or_warn(id).await;
            }
        }
        Ok(())
    }

    /// Call it once no container is left.
    pub(crate) async fn shutdown(&self) {
        if !self.0.fresh {
            self.0.pins.clear();
            let ephemeral: Vec<_> = self.0.heartbeats.lock().keys().cloned().collect();
            for id in ephemeral {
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
