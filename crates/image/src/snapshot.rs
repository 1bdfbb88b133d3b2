//! Images made from a sandbox's files, and trees that the daemon keeps for itself.

use std::path::{Path, PathBuf};
use std::time::Duration;

use sandlot_runtime::Container;
use sandlot_tree::{CopySpec, Dialect, Request};

use crate::error::Context;
use crate::image::{Record, image_id};
use crate::store::{RefKind, pipe};
use crate::{
    Error, Image, ImageConfig, Images, Layers, Origin, Result, key_of, random_key, unix_time,
};

impl Images {
    /// Copies a container's changes onto its image and its local files. `None` keeps it for ever.
    pub async fn snapshot_filesystem(
        &self,
        base: &Image,
        extra: &Layers,
        upper: &Path,
        ttl: Option<Duration>,
    ) -> Result<String> {
        let mut stack = base.held.clone();
        stack.extend(extra);
        let layers = vec![upper.to_owned()];
        self.push_job(&mut stack, |target| Request::Merge { layers, target })
            .await?;
        let mut record = self.snapshot_record(base.config.clone(), ttl);
        record.stand_ins = base.stand_ins.clone();
        Ok(self.commit(record, stack, None).await?.id)
    }

    /// Makes an image whose root is one folder as the container sees it.
    pub async fn snapshot_directory(
        &self,
        container: &Container,
        path: &str,
        ttl: Option<Duration>,
    ) -> Result<String> {
        let mut stack = Layers::default();
        let draft = self.draft(&stack).await?;
        let (reader, writer) = pipe()?;
        let unpack = draft.unpack(Dialect::Native, "/");
        let (exported, unpacked) = tokio::join!(
            container.export(path, writer.into()),
            self.0.runtime.tree(&unpack, Some(reader.into()), None),
        );
        // A failure at either end can break the other, so neither cause is left out.
        let usage = match (exported, unpacked) {
            (Err(export), Err(unpack)) => Err(Error::from(unpack).during(export)),
            (exported, unpacked) => exported.and(unpacked).map_err(Error::from),
        };
        self.push_draft(&mut stack, draft, usage?).await?;
        let record = self.snapshot_record(ImageConfig::default().with_default_path(), ttl);
        Ok(self.commit(record, stack, None).await?.id)
    }

    fn snapshot_record(&self, config: ImageConfig, ttl: Option<Duration>) -> Record {
        Record {
            scope: Some(self.scope()),
            // The clock is read in whole seconds, and a snapshot must not expire early.
            expires: ttl.map(|ttl| (unix_time() + 1).saturating_add(ttl.as_secs())),
            ..Record::new(image_id(&random_key()), Origin::Snapshot, config)
        }
    }

    /// A tree of the daemon's own, as an image that `image save` carries. If the store has none of
    /// that name, `fill` is given an empty folder to write it into; root comes to own its files.
    pub async fn cached_tree<E: From<Error>, F: Future<Output = Result<(), E>>>(
        &self,
        name: &str,
        fill: impl FnOnce(PathBuf) -> F,
    ) -> Result<Image, E> {
        let name = RefKind::Tree.named(name);
        if let Some(image) = self.follow(&name).await? {
            return Ok(image);
        }
        let _turn = self.turn(&key_of(&name), None).await?;
        if let Some(image) = self.follow(&name).await? {
            return Ok(image);
        }
        let folder = self.draft(&Layers::default()).await?;
        let created = tokio::fs::create_dir(&folder.target.into).await;
        created.cannot("create a scratch folder")?;
        fill(folder.target.into.clone()).await?;
        let layers = self.copy_folder(&folder.target.into, "/").await?;
        let record = Record::new(
            image_id(&random_key()),
            Origin::Built,
            ImageConfig::default(),
        );
        Ok(self.commit(record, layers, Some(name)).await?)
    }

    /// A layer that holds, at `destination`, the files that the daemon's user has in `folder`.
    pub(crate) async fn copy_folder(&self, folder: &Path, destination: &str) -> Result<Layers> {
        let spec = CopySpec {
            from: vec![folder.to_owned()],
            sources: vec!["/".into()],
            destination: destination.into(),
            owner: Some("0:0".into()),
            ..CopySpec::default()
        };
        let mut stack = Layers::default();
        self.push_job(&mut stack, |target| Request::Copy { spec, target })
            .await?;
        Ok(stack)
    }
}
