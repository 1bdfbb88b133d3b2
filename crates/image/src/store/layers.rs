//! Layers as unpacked trees: making them, opening them, and keeping a stack of them short.

use std::fs;
use std::io::{self, BufWriter, PipeWriter};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use sandlot_tree::{Dialect, Limits, Request, Target, Usage};
use serde::{Deserialize, Serialize};

use super::lease::Lease;
use super::{ContentHash, Store, StoredArchive, decompress_into, ensure};
use crate::error::Context;
use crate::{Error, Images, Result, key_of, random_key};

/// The most layers that an image keeps. Every mount and every lookup of a missing file pays for each.
const MAX_LAYERS: usize = 64;
/// How many neighbours are merged to get back under that.
const MERGE_WIDTH: usize = 16;
/// What a file costs to copy apart from its data, in bytes.
const ENTRY_COST: u64 = 16 << 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layer {
    /// Names the tree. A tree depends on the layers beneath it, so its id does too.
    pub id: String,
    /// Built layers and snapshots have none, and exist only as trees.
    pub archive: Option<Archive>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Archive {
    pub hash: ContentHash,
    pub dialect: Dialect,
}

/// A folder that the daemon owns, and so can lock and rename, around a layer's `fs`.
pub struct Tree {
    folder: PathBuf,
    _lease: Lease,
    /// Set while the tree is in the scratch folder, from where it is removed once unused.
    draft_of: Option<Images>,
}

impl Drop for Tree {
    fn drop(&mut self) {
        if let Some(images) = self.draft_of.take() {
            images.remove_later(std::mem::take(&mut self.folder));
        }
    }
}

/// A stack of trees, which cannot be pruned while this, or a clone of it, lives.
#[derive(Clone, Default)]
pub struct Layers {
    /// Bottom first.
    pub paths: Vec<PathBuf>,
    held: Vec<(Layer, Arc<Tree>)>,
}

impl Layers {
    fn push(&mut self, layer: Layer, tree: Arc<Tree>) {
        self.paths.push(tree.folder.join("fs"));
        self.held.push((layer, tree));
    }

    pub(crate) fn extend(&mut self, above: &Layers) {
        self.paths.extend_from_slice(&above.paths);
        self.held.extend_from_slice(&above.held);
    }

    pub(crate) fn slice(&self, range: std::ops::Range<usize>) -> Layers {
        Layers {
            paths: self.paths[range.clone()].to_vec(),
            held: self.held[range].to_vec(),
        }
    }

    pub(crate) fn ids(&self) -> Vec<&str> {
        self.held.iter().map(|(layer, _)| &*layer.id).collect()
    }

    pub(crate) fn records(&self) -> Vec<Layer> {
        self.held.iter().map(|(layer, _)| layer.clone()).collect()
    }
}

/// A layer that is being made.
pub struct Draft {
    tree: Tree,
    pub target: Target,
}

pub fn read_usage(folder: &Path) -> Usage {
    let json = fs::read(folder.join("usage.json")).unwrap_or_default();
    serde_json::from_slice(&json).unwrap_or_default()
}

impl Store {
    pub(super) fn tree(&self, id: &str) -> Result<Option<Arc<Tree>>> {
        let mut open = self.open_trees.lock();
        if let Some(tree) = open.get(id).and_then(Weak::upgrade) {
            return Ok(Some(tree));
        }
        let folder = self.trees.join(id);
        let Some(_lease) = Lease::shared(&folder)? else {
            return Ok(None);
        };
        let tree = Arc::new(Tree {
            folder,
            _lease,
            draft_of: None,
        });
        if open.len() == open.capacity() {
            open.retain(|_, tree| tree.strong_count() > 0);
        }
        open.insert(id.to_owned(), Arc::downgrade(&tree));
        Ok(Some(tree))
    }

    /// The unpacked size of layers, as far as they are unpacked.
    pub fn size_of(&self, layers: &[Layer]) -> u64 {
        let size = |layer: &Layer| read_usage(&self.trees.join(&layer.id)).bytes;
        layers.iter().map(size).sum()
    }

    /// The same stack with its drafts moved into the store. The old paths of those no longer work.
    pub fn publish_all(&self, layers: &Layers) -> Result<Layers> {
        let mut published = Layers::default();
        for (layer, tree) in &layers.held {
            published.push(layer.clone(), self.publish(&layer.id, tree)?);
        }
        Ok(published)
    }

    fn publish(&self, id: &str, tree: &Arc<Tree>) -> Result<Arc<Tree>> {
        if tree.draft_of.is_none() {
            return Ok(tree.clone());
        }
        loop {
            if let Some(tree) = self.tree(id)? {
                return Ok(tree);
            }
            match fs::rename(&tree.folder, ensure(&self.trees)?.join(id)) {
                Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {}
                renamed => renamed.cannot("store a layer")?,
            }
        }
    }

    /// The lower part of a stack that is unpacked already.
    fn unpacked(&self, layers: &[Layer]) -> Result<Layers> {
        let mut opened = Layers::default();
        for layer in layers {
            match self.tree(&layer.id)? {
                Some(tree) => opened.push(layer.clone(), tree),
                None => break,
            }
        }
        Ok(opened)
    }
}

impl Images {
    /// Opens a stack, and unpacks what has to be. `None` if a layer has neither tree nor archive.
    pub(crate) async fn open_layers(&self, layers: &[Layer]) -> Result<Option<Layers>> {
        let wanted = layers.to_vec();
        let mut opened = self.blocking(move |store| store.unpacked(&wanted)).await?;
        for layer in &layers[opened.held.len()..] {
            if !self.push_stored(&mut opened, layer).await? {
                return Ok(None);
            }
        }
        Ok(Some(opened))
    }

    /// Puts the layer in an OCI archive on a stack.
    pub(crate) async fn push_archive(
        &self,
        stack: &mut Layers,
        archive: &StoredArchive,
    ) -> Result<()> {
        let layer = Layer {
            id: key_of(&(stack.ids().last(), &archive.hash)),
            archive: Some(Archive {
                hash: archive.hash.clone(),
                dialect: Dialect::Oci,
            }),
        };
        match self.push_stored(stack, &layer).await? {
            true => Ok(()),
            false => Err(Error::Failed(format!(
                "the archive {} has gone",
                archive.hash
            ))),
        }
    }

    async fn push_stored(&self, stack: &mut Layers, layer: &Layer) -> Result<bool> {
        let Some(Archive { hash, dialect }) = layer.archive.clone() else {
            return self.push_existing(stack, layer).await;
        };
        let Some(archive) = self.blocking(move |store| store.archive(&hash)).await? else {
            return self.push_existing(stack, layer).await;
        };
        let produce = move |_: &Store, out: &mut BufWriter<PipeWriter>| {
            // Naming the whole of it moves its lease in here too.
            let archive = &archive;
            decompress_into(&archive.path, out).cannot("read the archive")
        };
        self.push_once(stack, layer, dialect, produce).await?;
        Ok(true)
    }

    async fn push_existing(&self, stack: &mut Layers, layer: &Layer) -> Result<bool> {
        let id = layer.id.clone();
        let tree = self.blocking(move |store| store.tree(&id)).await?;
        Ok(tree.map(|tree| stack.push(layer.clone(), tree)).is_some())
    }

    /// Puts a layer on a stack. Unless the store has its tree, `produce` supplies it as a tar.
    pub(crate) async fn push_once(
        &self,
        stack: &mut Layers,
        layer: &Layer,
        dialect: Dialect,
        produce: impl FnOnce(&Store, &mut BufWriter<PipeWriter>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        if self.push_existing(stack, layer).await? {
            return Ok(());
        }
        let _turn = self.turn(&layer.id, None).await?;
        if self.push_existing(stack, layer).await? {
            return Ok(());
        }
        let draft = self.draft(stack).await?;
        let usage = self
            .feed_worker(&draft.unpack(dialect, "/"), produce)
            .await?;
        let (id, tree) = (layer.id.clone(), self.complete(draft, usage).await?);
        stack.push(
            layer.clone(),
            self.blocking(move |store| store.publish(&id, &tree))
                .await?,
        );
        Ok(())
    }

    /// Starts a layer that will lie on `stack`.
    pub(crate) async fn draft(&self, stack: &Layers) -> Result<Draft> {
        let images = self.clone();
        let tree = self.blocking(move |store| {
            let folder = ensure(&store.scratch.join(random_key()))?.to_owned();
            let gone = || Error::Failed("the daemon's scratch folder has gone".into());
            Ok(Tree {
                _lease: Lease::shared(&folder)?.ok_or_else(gone)?,
                folder,
                draft_of: Some(images),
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
    pub(crate) async fn push_draft(
        &self,
        stack: &mut Layers,
        draft: Draft,
        usage: Usage,
    ) -> Result<()> {
        if usage.entries > 0 {
            let layer = Layer {
                id: random_key(),
                archive: None,
            };
            stack.push(layer, self.complete(draft, usage).await?);
        }
        Ok(())
    }

    /// Puts on a stack the layer that one job of the tree worker makes.
    pub(crate) async fn push_job(
        &self,
        stack: &mut Layers,
        job: impl FnOnce(Target) -> Request,
    ) -> Result<()> {
        let draft = self.draft(stack).await?;
        let usage = self
            .0
            .runtime
            .tree_jobs()
            .run(&job(draft.target.clone()), None, None)
            .await?;
        self.push_draft(stack, draft, usage).await
    }

    async fn complete(&self, draft: Draft, usage: Usage) -> Result<Arc<Tree>> {
        let json = serde_json::json!(usage).to_string();
        let written = tokio::fs::write(draft.tree.folder.join("usage.json"), json).await;
        written.cannot("store a layer")?;
        Ok(Arc::new(draft.tree))
    }

    /// Merges the lightest run of neighbours until the stack is short enough, so that the cost
    /// follows small, recent changes and spares a large base.
    pub(crate) async fn flatten(&self, mut stack: Layers) -> Result<Layers> {
        while stack.held.len() > MAX_LAYERS {
            let trees: Vec<_> = stack.held.iter().map(|(_, tree)| tree.clone()).collect();
            let start = self.blocking(move |_| {
                let usages = trees.iter().map(|tree| read_usage(&tree.folder));
                let costs: Vec<_> = usages.map(|u| u.bytes + u.entries * ENTRY_COST).collect();
                let runs = costs.windows(MERGE_WIDTH).enumerate();
                Ok(runs
                    .min_by_key(|(_, run)| run.iter().sum::<u64>())
                    .map_or(0, |run| run.0))
            });
            let start = start.await?;
            let layers = stack.paths[start..start + MERGE_WIDTH].to_vec();
            let mut shorter = stack.slice(0..start);
            self.push_job(&mut shorter, |target| Request::Merge { layers, target })
                .await?;
            shorter.extend(&stack.slice(start + MERGE_WIDTH..stack.held.len()));
            stack = shorter;
        }
        Ok(stack)
    }

    /// What this misses goes with the daemon's scratch folder.
    pub(crate) fn remove_later(&self, folder: PathBuf) {
        let Ok(executor) = tokio::runtime::Handle::try_current() else {
            return;
        };
        let runtime = self.0.runtime.clone();
        let removal = async move {
            if tokio::fs::try_exists(&folder).await.unwrap_or(false)
                && let Err(error) = runtime.tree_jobs().remove(&folder).await
            {
                tracing::debug!("cannot remove {}: {error}", folder.display());
            }
        };
        self.0.tasks.spawn_on(removal, &executor);
    }
}

impl Draft {
    pub fn unpack(&self, dialect: Dialect, under: &str) -> Request {
        Request::Unpack {
            target: self.target.clone(),
            dialect,
            under: under.to_owned(),
        }
    }
}
