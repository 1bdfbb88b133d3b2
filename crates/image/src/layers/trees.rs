//! The folder of unpacked layers for one mapping of user ids. Every call blocks.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use sandlot_content::{Context, MountInstance, Result, ensure};
use sandlot_home::{Durability, Lease};
use sandlot_tree::Usage;
use serde::{Deserialize, Serialize};

use super::stack::Tree;
use crate::{random_key, uses};

const SUMMARY: &str = "usage.json";

/// What is stored beside a layer's files.
#[derive(Default, Serialize, Deserialize)]
pub struct Summary {
    #[serde(flatten)]
    pub usage: Usage,
    /// Format 1 has none, and its layers are taken as they are.
    #[serde(default)]
    pub checksum: Option<String>,
    /// Set on a tree that can be made again. Unless an image has it, it goes when it has been
    /// unused for this many seconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle_lifetime: Option<u64>,
}

impl Summary {
    /// `None` if it is missing or damaged.
    pub fn read(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(folder.join(SUMMARY)).ok()?).ok()
    }

    pub fn size(folder: &Path) -> u64 {
        Self::read(folder).map_or(0, |summary| summary.usage.bytes)
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        fs::write(folder.join(SUMMARY), serde_json::json!(self).to_string()).cannot("store a layer")
    }
}

pub enum Found {
    Missing,
    Whole(Arc<Tree>),
    /// A power cut may have come since it was written. It must have this checksum.
    Unchecked(Tree, String),
    Damaged,
}

pub struct Trees {
    folder: PathBuf,
    instance: MountInstance,
    /// One lease serves all of this daemon's users of a tree.
    open: Mutex<HashMap<String, Weak<Tree>>>,
}

impl Trees {
    pub fn new(folder: PathBuf, instance: MountInstance) -> Self {
        Self {
            folder,
            instance,
            open: Mutex::default(),
        }
    }

    pub fn find(&self, id: &str) -> Result<Found> {
        if let Some(tree) = self.open.lock().get(id).and_then(Weak::upgrade) {
            return Ok(Found::Whole(tree));
        }
        let folder = self.folder.join(id);
        let Some(lease) = Lease::shared(&folder).cannot("lock a layer")? else {
            return Ok(Found::Missing);
        };
        let json = sandlot_home::unless_missing(fs::read(folder.join(SUMMARY)));
        let json = json.cannot("open a layer")?.unwrap_or_default();
        let Ok(summary) = serde_json::from_slice::<Summary>(&json) else {
            return Ok(Found::Damaged);
        };
        if summary.idle_lifetime.is_some() {
            _ = uses::touch(&folder);
        }
        let is_trusted = self.instance.trusts(lease.file());
        let tree = Tree {
            folder,
            usage: summary.usage,
            lease,
            remover: None,
        };
        Ok(match summary.checksum.filter(|_| !is_trusted) {
            Some(checksum) => Found::Unchecked(tree, checksum),
            None => Found::Whole(self.share(id, tree)),
        })
    }

    /// For a tree that has passed its check.
    pub fn accept(&self, id: &str, tree: Tree) -> Arc<Tree> {
        self.instance.note_whole(tree.lease.file());
        self.share(id, tree)
    }

    fn share(&self, id: &str, tree: Tree) -> Arc<Tree> {
        let (tree, mut open) = (Arc::new(tree), self.open.lock());
        if open.len() == open.capacity() {
            open.retain(|_, tree| tree.strong_count() > 0);
        }
        open.insert(id.to_owned(), Arc::downgrade(&tree));
        tree
    }

    /// Moves a draft into the store, where nothing may have its id. Its old path no longer works.
    pub fn publish(&self, id: &str, tree: &Arc<Tree>) -> Result<Arc<Tree>> {
        if tree.remover.is_none() {
            return Ok(tree.clone());
        }
        self.instance.note_whole(tree.lease.file());
        let moved = fs::rename(&tree.folder, ensure(&self.folder)?.join(id));
        match self.find(id)? {
            Found::Whole(tree) => Ok(tree),
            // The filesystem keeps no attributes.
            Found::Unchecked(tree, _) if moved.is_ok() => Ok(self.share(id, tree)),
            _ => moved
                .and(Err(io::ErrorKind::NotFound.into()))
                .cannot("store a layer"),
        }
    }

    /// Moves a damaged tree into `scratch`, and says where.
    pub fn take_out(&self, id: &str, scratch: &Path) -> Result<PathBuf> {
        let trash = ensure(scratch)?.join(random_key());
        let moved = sandlot_home::unless_missing(fs::rename(self.folder.join(id), &trash));
        moved.cannot("drop a damaged layer").map(|_| trash)
    }

    /// Syncs what lies around a tree's files, which must have been synced.
    pub fn finish_sync(&self, tree: &Tree) -> Result<()> {
        // The last is the home.
        let mut paths = tree.folder.join(SUMMARY);
        for _ in 0..6 {
            Durability::Durable.sync(&paths).cannot("sync a layer")?;
            paths.pop();
        }
        MountInstance::note_synced(tree.lease.file());
        Ok(())
    }
}
