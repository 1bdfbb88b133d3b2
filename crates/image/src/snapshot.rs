//! Images made from a container's files.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use sandlot_content::{Context, Error, Result, ensure};
use sandlot_tree::{Changes, Dialect, Request};
use tempfile::{NamedTempFile, TempPath};
use tokio::sync::Mutex;

use crate::layers::{Draft, from_runtime, pipe};
use crate::record::Series;
use crate::uses::OpenSeries;
use crate::{Catalog, Image, ImageConfig, Images, Layers, Origin, Record, new_image_id, unix_time};

/// A series starts anew once it holds this many times what its container has, and this many bytes.
/// Deleting the old snapshots then frees their versions of rewritten files.
const MAX_OVERHEAD: (u64, u64) = (4, 16 << 20);

/// The snapshots of one container. Each stores only what has changed since the one before.
pub struct SnapshotSeries {
    images: Images,
    base: Layers,
    /// What each snapshot's record starts from.
    template: Record,
    last: Mutex<Option<Progress>>,
}

struct Progress {
    series: Series,
    open: OpenSeries,
    /// The files as the last snapshot saw them.
    manifest: TempPath,
    image_id: String,
    stored: u64,
}

impl SnapshotSeries {
    pub(crate) fn new(
        images: Images,
        image: &Image,
        local_files: &Layers,
        sandbox_id: &str,
    ) -> Self {
        let mut base = image.held.clone();
        base.extend(local_files);
        let template = Record {
            layers: base.records(),
            stand_ins: image.stand_ins.clone(),
            differences: image.differences.clone(),
            ..snapshot_record(&images, image.config.clone(), sandbox_id)
        };
        Self {
            images,
            base,
            template,
            last: Mutex::default(),
        }
    }

    /// Makes an image of the container whose changes are in `upper`, and returns its id. Without a
    /// `ttl` it is kept for ever.
    pub async fn take(&self, upper: PathBuf, ttl: Option<Duration>) -> Result<String> {
        let mut last = self.last.lock().await;
        let mut progress = last.take();
        loop {
            let is_first = progress.is_none();
            match self.add(progress.take(), upper.clone(), ttl).await? {
                Some((next, goes_on)) => {
                    let id = next.image_id.clone();
                    *last = goes_on.then_some(next);
                    return Ok(id);
                }
                None if is_first => return Err(Error::failed("the files cannot be listed")),
                None => {}
            }
        }
    }

    /// `None` if the snapshot cannot follow `last`. Also says whether the next may follow this one.
    async fn add(
        &self,
        last: Option<Progress>,
        upper: PathBuf,
        ttl: Option<Duration>,
    ) -> Result<Option<(Progress, bool)>> {
        let (catalog, store) = (self.images.catalog(), self.images.layers());
        let draft = store.draft(&self.base).await?;
        let (changes, manifest) = self.copy_changes(&draft, upper, last.as_ref()).await?;
        let Some(Changes { layer, live }) = changes else {
            return Ok(None);
        };
        let (mut series, open, stored, previous) = match last {
            Some(last) => (last.series, last.open, last.stored, Some(last.image_id)),
            None => {
                let series = Series::new();
                let id = series.id.clone();
                let open = catalog.blocking(move |it| it.uses.open_series(&id)).await?;
                (series, open, 0, None)
            }
        };
        let stored = stored + layer.usage.bytes;
        let mut _held = Layers::default();
        if layer.usage.entries > 0 {
            _held = (store.store_draft(draft, layer, series.layer(series.length), None)).await?;
            series.length += 1;
        }
        let record = Record {
            id: new_image_id(),
            series: Some(series.clone()),
            created: unix_time(),
            expires: expiry(&self.images, ttl),
            ..self.template.clone()
        };
        let image_id = record.id.clone();
        let put = move |catalog: &Catalog| catalog.index.put_in_series(record, previous.as_deref());
        let is_recorded = catalog.blocking(put).await?;
        if !is_recorded {
            self.images.collector.run_by(0);
            return Ok(None);
        }
        let next = Progress {
            series,
            open,
            manifest,
            image_id,
            stored,
        };
        Ok(Some((
            next,
            stored
                <= live
                    .bytes
                    .saturating_mul(MAX_OVERHEAD.0)
                    .max(MAX_OVERHEAD.1),
        )))
    }

    /// Fills the draft, and gives the manifest for the next snapshot.
    async fn copy_changes(
        &self,
        draft: &Draft,
        upper: PathBuf,
        last: Option<&Progress>,
    ) -> Result<(Option<Changes>, TempPath)> {
        let last = last.map(|last| last.manifest.to_path_buf());
        let files = self.images.catalog().blocking(|catalog| {
            let next = NamedTempFile::new_in(ensure(catalog.content().scratch.path())?);
            let last = last.map(File::open).transpose();
            Ok((
                last.cannot("open a scratch file")?,
                next.cannot("create a scratch file")?,
            ))
        });
        let (last, next) = files.await?;
        let request = Request::Changes {
            upper,
            first: last.is_none(),
            target: draft.target.clone(),
        };
        let (output, manifest) = next.into_parts();
        let worker = self.images.layers().worker();
        let changes = worker.run_with(request, last.map(Into::into), Some(output.into()));
        Ok((changes.await?, manifest))
    }
}

/// Makes an image whose root is the folder that `export` packs into a pipe, and returns its id.
pub async fn snapshot_directory<F: Future<Output = sandlot_runtime::Result<()>>>(
    images: &Images,
    sandbox_id: &str,
    export: impl FnOnce(OwnedFd) -> F,
    ttl: Option<Duration>,
) -> Result<String> {
    let (store, mut stack) = (images.layers(), Layers::default());
    let draft = store.draft(&stack).await?;
    let (reader, writer) = pipe()?;
    let unpack = draft.unpack(Dialect::Native, "/");
    let unpack = store.worker().run_with(unpack, Some(reader.into()), None);
    // A failure at either end can break the other, so neither cause is left out.
    let made = match tokio::join!(export(writer.into()), unpack) {
        (Err(export), Err(unpack)) => Err(unpack.during(export)),
        (exported, unpacked) => exported.map_err(from_runtime).and(unpacked),
    };
    store.push_draft(&mut stack, draft, made?).await?;
    let record = Record {
        expires: expiry(images, ttl),
        ..snapshot_record(
            images,
            ImageConfig::default().with_default_path(),
            sandbox_id,
        )
    };
    Ok(images.commit(record, stack, None).await?.id)
}

fn snapshot_record(images: &Images, config: ImageConfig, sandbox_id: &str) -> Record {
    Record {
        scope: Some(images.catalog().scope().to_owned()),
        made_by: Some(sandbox_id.to_owned()),
        ..Record::new(new_image_id(), Origin::Snapshot, config)
    }
}

fn expiry(images: &Images, ttl: Option<Duration>) -> Option<u64> {
    // The clock is read in whole seconds, and a snapshot must not expire early.
    let time = (unix_time() + 1).saturating_add(ttl?.as_secs());
    images.collector.run_by(time);
    Some(time)
}
