//! Frees what nothing needs any more: old generations, deleted volumes and ephemeral ones.

use std::path::Path;
use std::time::{Duration, Instant};

use super::{Volume, Volumes};
use crate::{Error, Result};

/// The SDKs send a heartbeat every five minutes.
const EPHEMERAL_SILENCE: Duration = Duration::from_secs(15 * 60);

impl Volume {
    /// `silence` is known only of this daemon's own ephemeral volumes.
    fn is_abandoned(&self, silence: Option<Duration>, home: &Path) -> bool {
        match (silence, &self.daemon) {
            (Some(silence), _) => silence > EPHEMERAL_SILENCE,
            (None, Some(daemon)) => !sandlot_home::is_alive(home, daemon),
            (None, None) => false,
        }
    }
}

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
        self.0.pins.expire(Instant::now());
        self.0.used.lock().retain(|id| self.folder(id).exists());
        for volume in self.0.catalog.all().await? {
            let silence = self
                .0
                .heartbeats
                .lock()
                .get(&volume.id)
                .map(Instant::elapsed);
            if volume.body.is_abandoned(silence, &self.0.home) {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::volumes::Version;
    use sandlot_home::DaemonDir;

    #[test]
    fn an_ephemeral_volume_is_abandoned_after_a_silence_or_with_its_daemon() {
        let home = tempfile::tempdir().unwrap();
        let living = DaemonDir::create(home.path()).unwrap();
        let is_abandoned = |daemon: Option<&str>, seconds: Option<u64>| {
            let volume = Volume {
                version: Version::V1,
                daemon: daemon.map(str::to_owned),
            };
            volume.is_abandoned(seconds.map(Duration::from_secs), home.path())
        };
        assert!(!is_abandoned(Some(&living.id), Some(900)));
        assert!(is_abandoned(Some(&living.id), Some(901)));
        assert!(!is_abandoned(Some(&living.id), None));
        assert!(is_abandoned(Some("dead"), None));
        assert!(!is_abandoned(None, None));
    }
}
