//! Opens and records images.

use std::collections::BTreeMap;
use std::sync::Arc;

use sandlot_content::{Context, Error, Result};
use sandlot_runtime::TreeJobs;

use crate::collector::Collector;
use crate::layers::{Opened, append_file};
use crate::{Catalog, Image, LayerStore, Layers, Record, Ref, RefKind, Reference, SnapshotSeries};

/// A daemon's handle on the home's images.
#[derive(Clone)]
pub struct Images {
    catalog: Arc<Catalog>,
    layers: LayerStore,
    pub(crate) collector: Arc<Collector>,
}

impl Images {
    /// Also starts to free what has expired or was deleted.
    pub fn open(catalog: Arc<Catalog>, jobs: TreeJobs) -> Self {
        Self {
            collector: Collector::start(catalog.clone(), jobs.clone()),
            layers: LayerStore::new(catalog.clone(), jobs),
            catalog,
        }
    }

    pub fn catalog(&self) -> &Arc<Catalog> {
        &self.catalog
    }

    pub fn layers(&self) -> &LayerStore {
        &self.layers
    }

    /// Drops a fresh daemon's snapshots and names, and frees what was deleted.
    pub async fn shutdown(&self) {
        self.layers.finish_removals().await;
        self.collector.stop().await;
    }

    pub async fn get(&self, id: &str) -> Result<Image> {
        let missing = format!("Could not find image with ID {id}");
        let Some(record) = self.catalog.record(id).await? else {
            return Err(Error::NotFound(missing));
        };
        let cause = match self.layers.open(&record).await? {
            Opened::Whole(layers) => return Ok(Image::new(record, layers)),
            Opened::Missing => {
                "its layers were pruned, or were made under another mapping of user ids"
            }
            Opened::Damaged => "one of its layers is damaged, as by a power cut, so make it again",
        };
        Err(Error::NotFound(format!("{missing}: {cause}")))
    }

    /// The image that a name points to, if it can be opened.
    pub async fn follow(&self, name: &Ref) -> Result<Option<Image>> {
        match self.catalog.follow(name).await? {
            Some(record) => self.open_record(record).await,
            None => Ok(None),
        }
    }

    /// `None` if a layer is missing or damaged.
    pub async fn open_record(&self, record: Record) -> Result<Option<Image>> {
        Ok(match self.layers.open(&record).await? {
            Opened::Whole(layers) => Some(Image::new(record, layers)),
            Opened::Missing | Opened::Damaged => None,
        })
    }

    /// Moves new layers into the store, and records the image and its name in one transaction.
    pub async fn commit(
        &self,
        mut record: Record,
        layers: Layers,
        name: Option<Ref>,
    ) -> Result<Image> {
        let layers = self
            .layers
            .publish(self.layers.flatten(layers).await?)
            .await?;
        record.layers = layers.records();
        let names = Vec::from_iter(name.map(|name| (name, record.id.clone())));
        let put = move |catalog: &Catalog| catalog.index.put(&[&record], &names).map(|()| record);
        Ok(Image::new(self.catalog.blocking(put).await?, layers))
    }

    /// Forgets an image. Sandboxes that run on it and images made from it are not affected.
    pub async fn delete(&self, id: &str) -> Result<()> {
        self.catalog.delete(id).await?;
        self.collector.run_by(0);
        Ok(())
    }

    /// Makes an image survive a power cut, unless the daemon is fresh.
    pub async fn make_durable(&self, id: &str) -> Result<()> {
        let image = self.get(id).await?;
        if self.catalog.config.fresh {
            return Ok(());
        }
        self.layers.sync(&image.record).await?;
        self.catalog.blocking(|catalog| catalog.index.sync()).await
    }

    pub async fn tag(&self, id: &str, tag: &Reference) -> Result<()> {
        self.name(id, RefKind::Tag.named(tag)).await
    }

    pub async fn publish(&self, environment: &str, name: &str, id: &str) -> Result<()> {
        (self.name(id, self.catalog.published_kind(environment).named(name))).await
    }

    /// The layers reach the disk first, so that a name never leads to a damaged image.
    async fn name(&self, id: &str, name: Ref) -> Result<()> {
        self.make_durable(id).await?;
        self.catalog.point(name, id).await
    }

    /// The snapshots of one container, which runs on `image` and `local_files`.
    pub fn snapshot_series(
        &self,
        image: &Image,
        local_files: &Layers,
        sandbox_id: &str,
    ) -> SnapshotSeries {
        SnapshotSeries::new(self.clone(), image, local_files, sandbox_id)
    }

    /// The mounts as one layer for `base`, whose directories keep their modes and links. Of two
    /// files with one path, the later wins.
    pub async fn mount_layers(&self, base: &Layers, mount_ids: &[String]) -> Result<Layers> {
        if mount_ids.is_empty() {
            return Ok(Layers::default());
        }
        let (content, ids) = (self.catalog.content().clone(), mount_ids.to_vec());
        let pack = move |out: &mut dyn std::io::Write| {
            let mut files = BTreeMap::new();
            for id in &ids {
                let listed = content.mounts.read(id)?.into_iter();
                files.extend(listed.map(|file| (file.path.clone(), file)));
            }
            let mut tar = tar::Builder::new(out);
            for file in files.values() {
                let data = content.uploads.open(&file.hash)?;
                let size = data.metadata().cannot("read an uploaded file")?.len();
                append_file(&mut tar, &file.path, file.mode & 0o7777, size, data)?;
            }
            tar.finish().cannot("send the local files")
        };
        let id = crate::key_of(&(base.ids(), mount_ids));
        self.layers.local_files(base, id, pack).await
    }
}
