//! Brings a remote image's layers into the store.

use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use super::Remote;
use super::fault::{Fault, with_retries};
use super::session::Session;
use crate::image::Record;
use crate::progress::{BuildLog, download_bar};
use crate::source::oci::{self, Descriptor, Manifest};
use crate::store::{RefKind, StoredArchive};
use crate::{ContentHash, Error, Image, Images, Layers, Origin, Result, key_of};

const PARALLEL_LAYERS: usize = 4;

impl Images {
    /// Downloads layers side by side, and unpacks each as soon as those beneath it are there.
    pub(crate) async fn pull_layers(&self, remote: &Remote, log: &BuildLog) -> Result<Image> {
        let (id, tag) = (remote.image_id(), RefKind::Tag.named(&remote.reference));
        let _turn = self.turn(&id, Some(log)).await?;
        if let Ok(image) = self.get(&id).await {
            self.point(tag, &id).await?;
            return Ok(image);
        }
        let Manifest { config, layers } = &remote.manifest;
        let bytes = layers
            .iter()
            .fold(0u64, |sum, layer| sum.saturating_add(layer.size));
        log.announce(&format!(
            "pulling {} ({})",
            remote.reference,
            indicatif::HumanBytes(bytes)
        ));
        let config = oci::parse_config(&with_retries(|| remote.session.config(config)).await?)?;

        let slots = Arc::new(Semaphore::new(PARALLEL_LAYERS));
        let download = |layer: &Descriptor| {
            let (images, session) = (self.clone(), remote.session.clone());
            let (layer, slots) = (layer.clone(), slots.clone());
            AbortOnDropHandle::new(tokio::spawn(async move {
                let _slot = slots.acquire().await;
                let archive = with_retries(|| images.download_layer(&session, &layer)).await;
                archive.map_err(Error::from)
            }))
        };
        let downloads: Vec<_> = layers.iter().map(download).collect();
        let (mut stack, mut archives) = (Layers::default(), Vec::new());
        for (layer, download) in layers.iter().zip(downloads) {
            let in_layer = |error: Error| error.during(format_args!("layer {}", layer.digest));
            let archive = download.await?.map_err(in_layer)?;
            self.push_archive(&mut stack, &archive)
                .await
                .map_err(in_layer)?;
            log.line(&format!("unpacked {}", layer.digest));
            archives.push(archive);
        }
        self.commit(Record::new(id, Origin::Pulled, config), stack, Some(tag))
            .await
    }

    async fn download_layer(
        &self,
        session: &Session,
        layer: &Descriptor,
    ) -> Result<StoredArchive, Fault> {
        let _turn = self.turn(&key_of(&layer.digest), None).await?;
        if let Ok(hash) = ContentHash::from_hex(layer.digest.trim_start_matches("sha256:"))
            && let Some(archive) = self.blocking(move |store| store.archive(&hash)).await?
        {
            return Ok(archive);
        }
        let bar = download_bar(layer.digest[7..19].to_owned(), layer.size);
        let content = session.blob(layer).await?;
        match self
            .stage_stream(content, bar, |bar, chunk| bar.inc(chunk.len() as u64))
            .await
        {
            Ok((staged, _)) => Ok(self
                .blocking(move |store| store.add_archive(&staged))
                .await?),
            Err(Error::Failed(cause)) => Err(Fault::Passing(cause)),
            Err(error) => Err(error.into()),
        }
    }
}
