//! An image in a registry, and how its layers get into the store.

use std::sync::Arc;

use futures::TryStreamExt;
use oci_spec::image::Descriptor;
use sandlot_content::{ContentHash, Error, Result, StoredArchive};
use sha2::{Digest, Sha512};
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use super::client::Client;
use super::failure::{Failure, with_retries};
use crate::log::download_bar;
use crate::oci::{self, Document, Manifest};
use crate::reference::Version;
use crate::{
    BuildLog, Catalog, Image, ImageConfig, Images, Layers, Origin, Record, RefKind, Reference,
    image_id, key_of,
};

const PARALLEL_LAYERS: usize = 4;

/// An image whose manifest has been read.
pub struct Remote {
    pub reference: Reference,
    client: Client,
    /// Of the document that the name leads to, which may be an index.
    digest: String,
    manifest: Manifest,
}

impl Remote {
    pub(super) async fn read(client: Client, reference: &Reference) -> Result<Self, Failure> {
        let (mut version, mut first_digest) = (reference.version.clone(), None);
        for _ in 0..=oci::MAX_NESTING {
            let json = with_retries(|| async {
                let json = client.manifest(&version).await?;
                match &version {
                    Version::Digest(digest) => verify_bytes(&json, digest).map(|()| json),
                    Version::Tag(_) => Ok(json),
                }
            });
            let json = json.await?;
            let digest = first_digest.get_or_insert(format!("sha256:{}", ContentHash::of(&json)));
            match Document::parse(&json)? {
                Document::Index(index) => {
                    version =
                        Version::Digest(oci::for_this_machine(&index)?[0].digest().to_string());
                }
                Document::Manifest(manifest) => {
                    return Ok(Self {
                        reference: reference.clone(),
                        digest: digest.clone(),
                        client,
                        manifest: *manifest,
                    });
                }
            }
        }
        Err(oci::too_deep().into())
    }

    pub fn image_id(&self) -> String {
        let blobs = self.manifest.layers.iter().chain([&self.manifest.config]);
        image_id(&key_of(
            &blobs
                .map(|blob| blob.digest().to_string())
                .collect::<Vec<_>>(),
        ))
    }

    /// Brings the image into the store, unless it is there, and gives it its tag.
    pub async fn pull(self: &Arc<Self>, images: &Images, log: &BuildLog) -> Result<Image> {
        let (id, tag) = (self.image_id(), RefKind::Tag.named(&self.reference));
        let _lock = images.catalog().lock(&id, Some(log)).await?;
        let (mut record, layers, _archives) = match images.get(&id).await {
            Ok(image) => (Record::clone(&image.record), image.held, Vec::new()),
            Err(_) => {
                let bytes = (self.manifest.layers.iter())
                    .fold(0u64, |sum, it| sum.saturating_add(it.size()));
                log.announce(&format!(
                    "pulling {} ({})",
                    self.reference,
                    indicatif::HumanBytes(bytes)
                ));
                let record = Record::new(id, Origin::Pulled, self.config().await?);
                let (layers, archives) = self.layers(images, log).await?;
                (record, layers, archives)
            }
        };
        record.digests.insert(self.digest.clone());
        images.commit(record, layers, Some(tag)).await
    }

    async fn config(&self) -> Result<ImageConfig> {
        let blob = &self.manifest.config;
        if blob.size() > oci::MAX_DOCUMENT_BYTES {
            return Err(Error::invalid(
                "its configuration passes the limit of 16 MiB",
            ));
        }
        let json = with_retries(|| async {
            let json = self
                .client
                .blob(blob)
                .map_ok(Vec::from)
                .try_concat()
                .await?;
            verify_bytes(&json, blob.digest().as_ref()).map(|()| json)
        });
        oci::parse_config(&json.await?)
    }

    /// Downloads layers side by side, and unpacks each as soon as those beneath it are there.
    async fn layers(
        self: &Arc<Self>,
        images: &Images,
        log: &BuildLog,
    ) -> Result<(Layers, Vec<StoredArchive>)> {
        let slots = Arc::new(Semaphore::new(PARALLEL_LAYERS));
        let download = |layer: &Descriptor| {
            let (remote, catalog) = (self.clone(), images.catalog().clone());
            let (layer, slots) = (layer.clone(), slots.clone());
            AbortOnDropHandle::new(tokio::spawn(async move {
                let _slot = slots.acquire().await;
                (with_retries(|| remote.download(&catalog, &layer)).await).map_err(Error::from)
            }))
        };
        let downloads: Vec<_> = self.manifest.layers.iter().map(download).collect();
        let (mut stack, mut archives) = (Layers::default(), Vec::new());
        for (layer, download) in self.manifest.layers.iter().zip(downloads) {
            let in_layer = |error: Error| error.during(format_args!("layer {}", layer.digest()));
            let archive = download.await?.map_err(in_layer)?;
            (images.layers().push_archive(&mut stack, &archive).await).map_err(in_layer)?;
            log.line(&format!("unpacked {}", layer.digest()));
            archives.push(archive);
        }
        Ok((stack, archives))
    }

    async fn download(
        &self,
        catalog: &Arc<Catalog>,
        layer: &Descriptor,
    ) -> Result<StoredArchive, Failure> {
        let (digest, hex) = (layer.digest().to_string(), layer.digest().digest());
        let _lock = catalog.lock(&key_of(&digest), None).await?;
        let sha256 = ContentHash::from_hex(hex).ok();
        if let Some(hash) = sha256.clone()
            && let Some(archive) =
                (catalog.blocking(move |it| it.content().archives.get(&hash))).await?
        {
            return Ok(archive);
        }
        let state = (
            download_bar(hex[..12].to_owned(), layer.size()),
            sha256.is_none().then(Sha512::new),
        );
        let scratch = &catalog.content().scratch;
        let staged =
            scratch.stage_stream(self.client.blob(layer), state, |(bar, sha512), chunk| {
                bar.inc(chunk.len() as u64);
                sha512.iter_mut().for_each(|hasher| hasher.update(chunk));
            });
        let (staged, (_, sha512)) = staged.await?;
        verify(
            sha512.map_or(staged.hash.to_string(), |it| hex::encode(it.finalize())),
            &digest,
        )?;
        Ok((catalog.blocking(move |it| it.content().archives.add(&staged))).await?)
    }
}

fn verify_bytes(bytes: &[u8], digest: &str) -> Result<(), Failure> {
    match digest.starts_with("sha512:") {
        true => verify(hex::encode(Sha512::digest(bytes)), digest),
        false => verify(ContentHash::of(bytes).to_string(), digest),
    }
}

fn verify(hex: String, digest: &str) -> Result<(), Failure> {
    match digest.split_once(':').is_some_and(|parts| parts.1 == hex) {
        true => Ok(()),
        false => Err(Failure::Corrupt(format!(
            "the registry sent bytes that do not have the digest {digest}"
        ))),
    }
}
