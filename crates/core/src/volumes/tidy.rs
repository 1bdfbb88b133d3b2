//! Frees what nothing needs any more: old generations, deleted volumes and ephemeral ones.

use std::time::{Duration, Instant};

use super::Volumes;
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
            self.0.runtime.tree_jobs().remove(layer).await?;
        }
        if deleted && !unused.is_empty() {
            folder.turn().await?.sweep(deleted).await?;
        }
        Ok(())
    }

    /// Also clears what dead daemons have left.
    pub(crate) async fn tidy(&self) -> Result<()> {
        self.0.pins.expire(Instant::now());
        self.0.used.lock().retain(|id| self.folder(id).exists());
        for volume in self.0.catalog.all().await? {
            let (heartbeats, home) = (&self.0.heartbeats, &self.0.home);
            let daemon = volume.body.daemon;
            if daemon.is_some_and(|daemon| heartbeats.is_abandoned(&volume.id, &daemon, home)) {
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
