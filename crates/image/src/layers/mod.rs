//! Layers as unpacked trees: making them, opening them, and keeping a stack of them short.

mod stack;
mod trees;
mod worker;

use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use sandlot_content::{
    Context, Error, MountInstance, Result, StoredArchive, blocking, decompress_into, ensure,
};
use sandlot_home::Lease;
use sandlot_runtime::TreeJobs;
use sandlot_tree::{Dialect, Limits, NewLayer, Request, Target};

pub use stack::{Draft, LayerList, Layers};
pub use trees::Summary;
pub use worker::{Worker, append_file, from_runtime, pipe};

use crate::record::{Archive, Layer};
use crate::{Catalog, Record, key_of, random_key};
use stack::Tree;
use trees::{Found, Trees};

/// The most layers that a container gets. Every mount and every lookup of a missing file pays for each.
const MAX_LAYERS: usize = 64;
/// How many neighbours are merged to get back under that.
const MERGE_WIDTH: usize = 16;
/// What a file costs to copy apart from its data, in bytes.
const ENTRY_COST: u64 = 16 << 10;
/// How long a merged layer that no image has stays unused, in seconds.
const MERGED_LIFETIME: u64 = 600;
/// The same for a layer of local files.
const LOCAL_FILES_LIFETIME: u64 = 24 * 3600;

#[derive(Clone)]
pub struct LayerStore {
    catalog: Arc<Catalog>,
    trees: Arc<Trees>,
    worker: Worker,
}

pub(crate) enum Opened {
    Whole(Layers),
    /// A layer has neither tree nor archive.
    Missing,
    Damaged,
}

impl LayerStore {
    pub(crate) fn new(catalog: Arc<Catalog>, jobs: TreeJobs) -> Self {
        let folder = catalog.paths.trees_of(&jobs.identity().key());
        Self {
            trees: Arc::new(Trees::new(folder, catalog.content().instance.clone())),
            worker: Worker::new(jobs),
            catalog,
        }
    }

    pub fn worker(&self) -> &Worker {
        &self.worker
    }

    pub(crate) async fn finish_removals(&self) {
        self.worker.finish_removals().await;
    }

    /// Opens an image's layers as a stack that is short enough to mount.
    pub(crate) async fn open(&self, record: &Record) -> Result<Opened> {
        let mut stack = match self.open_each(record.all_layers().collect()).await? {
            Opened::Whole(stack) => stack,
            failure => return Ok(failure),
        };
        // Runs at fixed places serve all the later snapshots of a series.
        let mut start = record.layers.len();
        while stack.held.len() > MAX_LAYERS && start + MERGE_WIDTH <= stack.held.len() {
            stack = self
                .merge_stored(&stack, start..start + MERGE_WIDTH)
                .await?;
            start += 1;
        }
        while let Some(run) = run_to_merge(&stack) {
            stack = self.merge_stored(&stack, run).await?;
        }
        Ok(Opened::Whole(stack))
    }

    /// `None` if one of them has gone.
    pub async fn open_list(&self, list: LayerList) -> Result<Option<Layers>> {
        Ok(match self.open_each(list.0).await? {
            Opened::Whole(layers) => Some(layers),
            Opened::Missing | Opened::Damaged => None,
        })
    }

    /// Opens layers as they are, and unpacks what has to be.
    pub(crate) async fn open_each(&self, layers: Vec<Layer>) -> Result<Opened> {
        let trees = self.trees.clone();
        let (mut stack, layers) = blocking(move || {
            let mut stack = Layers::default();
            for layer in &layers {
                match trees.find(&layer.id)? {
                    Found::Whole(tree) => stack.push(layer.clone(), tree),
                    _ => break,
                }
            }
            Ok((stack, layers))
        })
        .await?;
        for layer in &layers[stack.held.len()..] {
            let failure = match self.find(&layer.id).await? {
                Found::Whole(tree) => {
                    stack.push(layer.clone(), tree);
                    continue;
                }
                Found::Missing => Opened::Missing,
                _ => Opened::Damaged,
            };
            let Some(Archive { hash, dialect }) = layer.archive.clone() else {
                return Ok(failure);
            };
            match (self
                .catalog
                .blocking(move |it| it.content().archives.get(&hash)))
            .await?
            {
                Some(archive) => {
                    self.unpack(&mut stack, layer.clone(), &archive, dialect)
                        .await?
                }
                None => return Ok(failure),
            }
        }
        Ok(Opened::Whole(stack))
    }

    /// Checks a tree that needs it, and so never gives [`Found::Unchecked`].
    async fn find(&self, id: &str) -> Result<Found> {
        let (trees, name) = (self.trees.clone(), id.to_owned());
        let (tree, expected) = match blocking(move || trees.find(&name)).await? {
            Found::Unchecked(tree, checksum) => (tree, checksum),
            found => return Ok(found),
        };
        let layer = tree.folder.join("fs");
        if self.worker.checksum(layer).await? != Some(expected) {
            tracing::warn!("the layer {} is damaged", tree.folder.display());
            return Ok(Found::Damaged);
        }
        let (trees, id) = (self.trees.clone(), id.to_owned());
        blocking(move || Ok(Found::Whole(trees.accept(&id, tree)))).await
    }

    /// Puts the layer in an OCI archive on a stack.
    pub async fn push_archive(&self, stack: &mut Layers, archive: &StoredArchive) -> Result<()> {
        let (hash, dialect) = (archive.hash.clone(), Dialect::Oci);
        let layer = Layer {
            id: key_of(&(stack.ids().last(), &hash)),
            archive: Some(Archive { hash, dialect }),
        };
        self.unpack(stack, layer, archive, dialect).await
    }

    async fn unpack(
        &self,
        stack: &mut Layers,
        layer: Layer,
        archive: &StoredArchive,
        dialect: Dialect,
    ) -> Result<()> {
        let path = archive.path.clone();
        let produce = move |mut out: &mut dyn Write| {
            decompress_into(&path, &mut out).cannot("read the archive")
        };
        let fill = |target| self.worker.feed(unpack_request(target, dialect), produce);
        self.push_once(stack, layer, None, fill).await
    }

    /// The layer for `base` that has this id. Unless it is stored, `pack` supplies it as a tar.
    pub(crate) async fn local_files(
        &self,
        base: &Layers,
        id: String,
        pack: impl FnOnce(&mut dyn Write) -> Result<()> + Send + 'static,
    ) -> Result<Layers> {
        let (mut stack, layer) = (base.clone(), Layer { id, archive: None });
        let fill = |target| {
            self.worker
                .feed(unpack_request(target, Dialect::Native), pack)
        };
        (self.push_once(&mut stack, layer, Some(LOCAL_FILES_LIFETIME), fill)).await?;
        Ok(stack.slice(base.held.len()..stack.held.len()))
    }

    /// Puts a layer on a stack. Unless the store has it whole, `fill` makes it.
    async fn push_once<F: Future<Output = Result<NewLayer>>>(
        &self,
        stack: &mut Layers,
        layer: Layer,
        idle_lifetime: Option<u64>,
        fill: impl FnOnce(Target) -> F,
    ) -> Result<()> {
        if let Found::Whole(tree) = self.find(&layer.id).await? {
            stack.push(layer, tree);
            return Ok(());
        }
        let _lock = self.catalog.lock(&layer.id, None).await?;
        match self.find(&layer.id).await? {
            Found::Whole(tree) => {
                stack.push(layer, tree);
                return Ok(());
            }
            Found::Missing => {}
            _ => {
                let (trees, id) = (self.trees.clone(), layer.id.clone());
                let take_out = move |it: &Catalog| trees.take_out(&id, it.content().scratch.path());
                self.worker
                    .remove_later(self.catalog.blocking(take_out).await?);
            }
        }
        let draft = self.draft(stack).await?;
        let made = fill(draft.target.clone()).await?;
        let stored = self.store_draft(draft, made, layer, idle_lifetime).await?;
        stack.extend(&stored);
        Ok(())
    }

    /// Moves a filled draft into the store as `layer`.
    pub(crate) async fn store_draft(
        &self,
        draft: Draft,
        made: NewLayer,
        layer: Layer,
        idle_lifetime: Option<u64>,
    ) -> Result<Layers> {
        let mut stack = Layers::default();
        stack.push(layer, complete(draft, made, idle_lifetime).await?);
        self.publish(stack).await
    }

    /// The same stack with its drafts moved into the store. The old paths of those no longer work.
    pub(crate) async fn publish(&self, layers: Layers) -> Result<Layers> {
        let trees = self.trees.clone();
        blocking(move || {
            let mut published = Layers::default();
            for (layer, tree) in &layers.held {
                published.push(layer.clone(), trees.publish(&layer.id, tree)?);
            }
            Ok(published)
        })
        .await
    }

    /// Starts a layer that will lie on `stack`.
    pub async fn draft(&self, stack: &Layers) -> Result<Draft> {
        let worker = self.worker.clone();
        let tree = self.catalog.blocking(move |catalog| {
            let folder = ensure(&catalog.content().scratch.path().join(random_key()))?.to_owned();
            let gone = || Error::Failed("the daemon's scratch folder has gone".into());
            Ok(Tree {
                lease: (Lease::shared(&folder).cannot("lock a layer")?).ok_or_else(gone)?,
                folder,
                usage: Default::default(),
                remover: Some(worker),
            })
        });
        let tree = tree.await?;
        let target = Target {
            into: tree.folder.join("fs"),
            lowers: stack.paths.clone(),
            limits: Limits::default(),
        };
        Ok(Draft { tree, target })
    }

    /// Puts a filled draft on its stack, unless it is empty.
    pub async fn push_draft(&self, stack: &mut Layers, draft: Draft, made: NewLayer) -> Result<()> {
        if made.usage.entries > 0 {
            let layer = Layer {
                id: random_key(),
                archive: None,
            };
            stack.push(layer, complete(draft, made, None).await?);
        }
        Ok(())
    }

    /// Puts on a stack the layer that one tree job makes.
    pub async fn push_job(
        &self,
        stack: &mut Layers,
        job: impl FnOnce(Target) -> Request,
    ) -> Result<()> {
        let draft = self.draft(stack).await?;
        let made = self.worker.run(job(draft.target.clone())).await?;
        self.push_draft(stack, draft, made).await
    }

    /// Merges neighbours into drafts until the stack is short enough.
    pub async fn flatten(&self, mut stack: Layers) -> Result<Layers> {
        while let Some(run) = run_to_merge(&stack) {
            let (mut shorter, layers) =
                (stack.slice(0..run.start), stack.paths[run.clone()].to_vec());
            (self.push_job(&mut shorter, |target| Request::Merge { layers, target })).await?;
            shorter.extend(&stack.slice(run.end..stack.held.len()));
            stack = shorter;
        }
        Ok(stack)
    }

    /// Merges stored neighbours into a tree that others find again.
    async fn merge_stored(&self, stack: &Layers, run: Range<usize>) -> Result<Layers> {
        let layer = Layer {
            id: key_of(&("merged", run.start, &stack.ids()[..run.end])),
            archive: None,
        };
        let (mut shorter, layers) = (stack.slice(0..run.start), stack.paths[run.clone()].to_vec());
        let fill = |target| self.worker.run(Request::Merge { layers, target });
        (self.push_once(&mut shorter, layer, Some(MERGED_LIFETIME), fill)).await?;
        shorter.extend(&stack.slice(run.end..stack.held.len()));
        Ok(shorter)
    }

    /// Waits until all that an image could not be unpacked without is on the disk.
    pub(crate) async fn sync(&self, record: &Record) -> Result<()> {
        for layer in record.all_layers() {
            let archive = layer.archive.map(|archive| archive.hash);
            let sync = move |it: &Catalog| {
                archive.map_or(Ok(false), |hash| it.content().archives.sync(&hash))
            };
            if self.catalog.blocking(sync).await? {
                continue;
            }
            let Found::Whole(tree) = self.find(&layer.id).await? else {
                return Err(Error::NotFound(format!("the layer {} has gone", layer.id)));
            };
            if !MountInstance::is_synced(tree.lease.file()) {
                let layer = tree.folder.join("fs");
                self.worker.run::<()>(Request::Sync { layer }).await?;
                let trees = self.trees.clone();
                blocking(move || trees.finish_sync(&tree)).await?;
            }
        }
        Ok(())
    }
}

fn unpack_request(target: Target, dialect: Dialect) -> Request {
    Request::Unpack {
        target,
        dialect,
        under: "/".into(),
    }
}

async fn complete(draft: Draft, made: NewLayer, idle_lifetime: Option<u64>) -> Result<Arc<Tree>> {
    let (mut tree, usage) = (draft.tree, made.usage);
    let summary = Summary {
        usage,
        checksum: Some(made.checksum),
        idle_lifetime,
    };
    tree.usage = usage;
    blocking(move || summary.write(&tree.folder).map(|()| Arc::new(tree))).await
}

/// In a stack that is too long, the lightest run of neighbours, so that the cost of merging follows
/// small, recent changes and spares a large base.
fn run_to_merge(stack: &Layers) -> Option<Range<usize>> {
    if stack.held.len() <= MAX_LAYERS {
        return None;
    }
    let cost = |(_, tree): &(Layer, Arc<Tree>)| tree.usage.bytes + tree.usage.entries * ENTRY_COST;
    let runs = stack.held.windows(MERGE_WIDTH).enumerate();
    let (start, _) = runs.min_by_key(|(_, run)| run.iter().map(cost).sum::<u64>())?;
    Some(start..start + MERGE_WIDTH)
}
