//! Snapshots of a sandbox's files, images mounted in it, and volume reloads. None of it is cancel-safe.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sandlot_runtime::Mount;

use super::container::{Container, Live};
use super::{Context, Sandbox};
use crate::ids::ContainerId;
use crate::text::quoted;
use crate::{Error, Result};

/// Modal's default for how long a snapshot is kept.
pub const SNAPSHOT_TTL: Duration = Duration::from_secs(30 * 86_400);

/// The files of one container. Each call waits for the sandbox's start.
pub struct Files<'a> {
    sandbox: &'a Sandbox,
    container: ContainerId,
}

impl<'a> Files<'a> {
    pub(super) fn new(sandbox: &'a Sandbox, container: ContainerId) -> Self {
        Self { sandbox, container }
    }

    /// Runs `work` on the container, whose files stay until it is done.
    async fn with_container<T, F: Future<Output = Result<T>>>(
        &self,
        work: impl FnOnce(Arc<Container>) -> F,
    ) -> Result<T> {
        self.with_container_of(self.sandbox.live().await?, work)
            .await
    }

    async fn with_container_of<T, F: Future<Output = Result<T>>>(
        &self,
        live: Arc<Live>,
        work: impl FnOnce(Arc<Container>) -> F,
    ) -> Result<T> {
        let sandbox = self.sandbox;
        let _in_use = live.files_in_use.read().await;
        // An ending that came in between may have destroyed them.
        if let Some(ending) = sandbox.status().result() {
            return Err(sandbox.has_shut_down(ending));
        }
        work(sandbox.container(&live, &self.container)?).await
    }

    /// Gives an image's id. Without a `ttl` it is kept for ever.
    pub async fn snapshot(&self, ttl: Option<Duration>) -> Result<String> {
        let context = &self.sandbox.context;
        self.with_container(async |container| {
            snapshot(context, &self.sandbox.id, &container, ttl).await
        })
        .await
    }

    pub async fn snapshot_directory(&self, path: &str, ttl: Option<Duration>) -> Result<String> {
        let (path, images) = (absolute(path)?, &self.sandbox.context.images);
        self.with_container(async |container| {
            let export = |archive| container.runtime.export(&path, archive);
            Ok(sandlot_image::snapshot_directory(images, &self.sandbox.id, export, ttl).await?)
        })
        .await
    }

    /// Without an id the mounted image is empty. It replaces one that is mounted there already.
    pub async fn mount_image(&self, path: &str, image_id: Option<&str>) -> Result<()> {
        let target = absolute(path)?;
        if target == "/" {
            return Err(Error::Invalid(
                "An image cannot be mounted at /. Choose a directory below it.".into(),
            ));
        }
        let image = match image_id {
            Some(id) => Some(self.sandbox.context.images.get(id).await?),
            None => None,
        };
        self.with_container(async move |container| {
            if container.config.volume_layout.has_volume_at(&target) {
                return Err(Error::Invalid(format!(
                    "A Volume is mounted at {target:.200}. Choose another directory."
                )));
            }
            let mut mounted = container.mounted.lock().await;
            if mounted.contains_key(&target) {
                container.runtime.unmount(&target).await?;
                mounted.remove(&target);
            }
            let mount = Mount {
                target: target.clone(),
                layers: image
                    .as_ref()
                    .map(|it| it.layers.clone())
                    .unwrap_or_default(),
                read_only: false,
                guarded: false,
                refuse_hard_links: false,
            };
            container.runtime.mount(mount).await?;
            mounted.insert(target, image);
            Ok(())
        })
        .await
    }

    pub async fn unmount_image(&self, path: &str) -> Result<()> {
        let target = absolute(path)?;
        self.with_container(async move |container| {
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

    /// Reloads one volume, or all.
    pub async fn reload_volumes(&self, volume_id: Option<&str>) -> Result<()> {
        self.with_container(async |container| {
            let volumes = &container.config.volumes;
            volumes.reload(&container.runtime, volume_id).await
        })
        .await
    }

    /// It also works while the sandbox shuts down, since that is when a function commits last.
    pub async fn commit_volume(&self, volume_id: &str) -> Result<()> {
        let live = self.sandbox.state.borrow().live.clone();
        let live = match live {
            Some(live) => live,
            None => self.sandbox.live().await?,
        };
        self.with_container_of(live, async |container| {
            let volumes = &container.config.volumes;
            volumes.commit_one(&container.runtime, volume_id).await
        })
        .await
    }
}

pub(super) async fn snapshot(
    context: &Context,
    sandbox_id: &str,
    container: &Container,
    ttl: Option<Duration>,
) -> Result<String> {
    let config = &container.config;
    let start = || (context.images).snapshot_series(&config.image, &config.local_files, sandbox_id);
    let series = config.snapshots.get_or_init(start);
    Ok((container.runtime.snapshot(|upper| series.take(upper, ttl))).await??)
}

/// Keeps the files of a sandbox that has ended. Nobody waits for that, so a failure is logged.
pub(super) async fn keep(sandbox: &Sandbox, main: &Container) {
    let (kept, config) = (&sandbox.context.kept, &main.config);
    let outcome = kept
        .keep(
            &sandbox.id,
            &config.image.id,
            &config.local_files,
            main.runtime.changes(),
        )
        .await;
    if let Err(error) = outcome.and(kept.prune_if_disk_is_low().await) {
        tracing::warn!(
            "`sandlot shell` may lack the files of {}: {error}",
            sandbox.id
        );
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
