//! Snapshots of a sandbox's files, images mounted in it, and volume reloads. None of it is cancel-safe.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sandlot_runtime::Mount;

use super::container::Container;
use super::{Live, Sandbox};
use crate::text::quoted;
use crate::{Error, Result};

/// Modal's default for how long a snapshot is kept.
pub const SNAPSHOT_TTL: Duration = Duration::from_secs(30 * 86_400);

impl Sandbox {
    /// Runs `work` on a container whose files stay until it is done.
    async fn with_files<T, F: Future<Output = Result<T>>>(
        &self,
        id: &str,
        work: impl FnOnce(Arc<Container>) -> F,
    ) -> Result<T> {
        let live = self.live().await?;
        let result = {
            let _working = live.file_work.read().await;
            // An ending that came in between may have destroyed them.
            if self.status().result().is_none() {
                Some(work(self.container(&live, id)?).await)
            } else {
                None
            }
        };
        match result {
            Some(result) => result,
            None => Err(self.has_shut_down(&self.ended().await)),
        }
    }

    /// Gives an image's id. Without a `ttl` it is kept for ever.
    pub async fn snapshot_filesystem(
        &self,
        container_id: &str,
        ttl: Option<Duration>,
    ) -> Result<String> {
        self.with_files(container_id, async |container| {
            self.snapshot(&container, ttl).await
        })
        .await
    }

    async fn snapshot(&self, container: &Container, ttl: Option<Duration>) -> Result<String> {
        let (blueprint, upper) = (&container.blueprint, container.runtime.changes());
        Ok(self
            .core
            .images
            .snapshot_filesystem(&blueprint.image, &blueprint.local_files, &upper, ttl)
            .await?)
    }

    pub async fn snapshot_directory(
        &self,
        container_id: &str,
        path: &str,
        ttl: Option<Duration>,
    ) -> Result<String> {
        let path = absolute(path)?;
        let images = &self.core.images;
        self.with_files(container_id, async |container| {
            Ok(images
                .snapshot_directory(&container.runtime, &path, ttl)
                .await?)
        })
        .await
    }

    /// Without an id the mounted image is empty. It replaces one that is mounted there already.
    pub async fn mount_image(
        &self,
        container_id: &str,
        path: &str,
        image_id: Option<&str>,
    ) -> Result<()> {
        let target = absolute(path)?;
        if target == "/" {
            return Err(Error::Invalid(
                "An image cannot be mounted at /. Choose a directory below it.".into(),
            ));
        }
        let image = match image_id {
            Some(id) => Some(self.core.images.get(id).await?),
            None => None,
        };
        self.with_files(container_id, async move |container| {
            if container.blueprint.volumes.is_at(&target) {
                return Err(Error::Invalid(format!(
                    "A Volume is mounted at {target:.200}. Choose another directory."
                )));
            }
            let mut mounted = container.mounted.lock().await;
            if mounted.contains_key(&target) {
                container.runtime.unmount(&target).await?;
                mounted.remove(&target);
            }
            let layers = image
                .as_ref()
                .map(|image| image.layers.clone())
                .unwrap_or_default();
            container
                .runtime
                .mount(Mount {
                    target: target.clone(),
                    layers,
                    read_only: false,
                    guarded: false,
                })
                .await?;
            mounted.insert(target, image);
            Ok(())
        })
        .await
    }

    pub async fn unmount_image(&self, container_id: &str, path: &str) -> Result<()> {
        let target = absolute(path)?;
        self.with_files(container_id, async move |container| {
            let mut mounted = container.mounted.lock().await;
            if !mounted.contains_key(&target) {
                return Err(Error::Invalid(format!(
                    "No image is mounted at {target:.200}."
                )));
            }
            container.runtime.unmount(&target).await?;
            mounted.remove(&target);
            Ok(())
        })
        .await
    }

    pub async fn reload_volumes(&self, container_id: &str) -> Result<()> {
        self.with_files(container_id, async |container| {
            container
                .blueprint
                .volumes
                .reload(&container.runtime, None)
                .await
        })
        .await
    }

    /// For the main container, which asks for it itself.
    pub async fn reload_volume(&self, volume_id: &str) -> Result<()> {
        self.with_files("", async |container| {
            let volumes = &container.blueprint.volumes;
            volumes.reload(&container.runtime, Some(volume_id)).await
        })
        .await
    }

    pub async fn commit_volume(&self, container_id: &str, volume_id: &str) -> Result<()> {
        self.with_files(container_id, async |container| {
            let volumes = &container.blueprint.volumes;
            volumes.commit_one(&container.runtime, volume_id).await
        })
        .await
    }

    pub(super) async fn take_exit_snapshot(&self, live: Option<&Live>) {
        let snapshot = match live {
            Some(live) => self
                .snapshot(&live.main, Some(SNAPSHOT_TTL))
                .await
                .map_err(|error| error.to_string()),
            None => Err("The Sandbox never started.".to_owned()),
        };
        self.data.lock().history.exit_snapshot = Some(snapshot);
        self.save(self.record()).await;
        self.state.send_modify(|_| ());
    }

    /// Waits for the image's id, or for why there is none.
    pub async fn exit_snapshot(&self) -> Result<Result<String, String>> {
        if !self.definition.exit_snapshot {
            return Err(Error::Invalid(
                "This Sandbox has no exit snapshot. Create it with experimental_options={\"enable_exit_snapshot\": True}.".into(),
            ));
        }
        let mut updates = self.state.subscribe();
        loop {
            let taken = self.data.lock().history.exit_snapshot.clone();
            match taken {
                Some(snapshot) => return Ok(snapshot),
                None if self.daemon != self.core.dir.id => {
                    return Ok(Err("Its daemon died first.".into()));
                }
                None => drop(updates.changed().await),
            }
        }
    }
}

/// One spelling for each path, so that an unmount finds its mount.
fn absolute(path: &str) -> Result<String> {
    let parts = || Path::new(path).components();
    if !path.starts_with('/')
        || path.contains('\0')
        || parts().any(|part| part == Component::ParentDir)
    {
        return Err(Error::Invalid(format!(
            "The path must be absolute and hold no `..`, got: {}",
            quoted(path)
        )));
    }
    Ok(parts().collect::<PathBuf>().to_string_lossy().into_owned())
}
