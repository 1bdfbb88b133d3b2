//! Stacks of layers that are open, and so safe from pruning.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use sandlot_home::Lease;
use sandlot_tree::{Dialect, Request, Target, Usage};

use super::worker::Worker;
use crate::record::Layer;

/// A folder that the daemon owns, and so can lock and rename, around a layer's `fs`.
pub struct Tree {
    pub folder: PathBuf,
    pub usage: Usage,
    pub lease: Lease,
    /// Set while the tree is in the scratch folder, from where this removes it once it is unused.
    pub remover: Option<Worker>,
}

impl Drop for Tree {
    fn drop(&mut self) {
        if let Some(worker) = self.remover.take() {
            worker.remove_later(std::mem::take(&mut self.folder));
        }
    }
}

/// A layer that is being made.
pub struct Draft {
    pub(super) tree: Tree,
    pub target: Target,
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

/// A stack of trees, which cannot be pruned while this, or a clone of it, lives.
#[derive(Clone, Default)]
pub struct Layers {
    /// Bottom first.
    pub paths: Vec<PathBuf>,
    pub(super) held: Vec<(Layer, Arc<Tree>)>,
}

impl Layers {
    pub(super) fn push(&mut self, layer: Layer, tree: Arc<Tree>) {
        self.paths.push(tree.folder.join("fs"));
        self.held.push((layer, tree));
    }

    pub fn extend(&mut self, above: &Layers) {
        self.paths.extend_from_slice(&above.paths);
        self.held.extend_from_slice(&above.held);
    }

    pub(super) fn slice(&self, range: Range<usize>) -> Layers {
        Layers {
            paths: self.paths[range.clone()].to_vec(),
            held: self.held[range].to_vec(),
        }
    }

    pub(crate) fn ids(&self) -> Vec<&str> {
        self.held.iter().map(|(layer, _)| &*layer.id).collect()
    }

    pub fn list(&self) -> LayerList {
        LayerList(self.records())
    }

    pub(crate) fn records(&self) -> Vec<Layer> {
        self.held.iter().map(|(layer, _)| layer.clone()).collect()
    }
}

/// Names stored layers, without keeping them.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct LayerList(pub(super) Vec<Layer>);
