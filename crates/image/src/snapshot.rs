//! Images made from a sandbox's files.

use std::path::Path;
use std::time::Duration;

use sandlot_runtime::Container;
use sandlot_tree::{Dialect, Request};

use crate::image::{Record, image_id};
use crate::store::pipe;
use crate::{Error, Image, ImageConfig, Images, Layers, Origin, Result, random_key, unix_time};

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
            self.0
                .runtime
                .tree_jobs()
                .run(&unpack, Some(reader.into()), None),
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
}
