//! The `images` folder of a home.
//!
//! ```text
//! index.db                  images, and the names that point to them
//! archives/SHA256           layers as they were pulled or imported
//! trees/ID-MAP/LAYER/fs     layers unpacked for one mapping of user ids
//! files/SHA256              files and blobs that clients uploaded
//! locks/KEY                 held while one daemon does work that others may want too
//! ```

mod compression;
mod files;
mod index;
mod layers;
mod lease;
mod prune;
mod transfer;
mod worker;

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Weak;

use parking_lot::Mutex;

pub use compression::{decompress, decompress_into};
pub use files::{ContentHash, MAX_FILE_BYTES, Staged, StoredArchive, Uploaded};
pub use index::{Ref, RefKind};
pub use layers::{Archive, Layer, Layers};
pub use prune::{Prune, Pruned};
pub use worker::{append_file, pipe};

use crate::error::Context;
use crate::{ImagesConfig, Result};

pub struct Store {
    pub index: index::Index,
    archives: PathBuf,
    files: PathBuf,
    locks: PathBuf,
    /// The trees of every mapping.
    all_trees: PathBuf,
    /// The trees of this daemon's mapping.
    trees: PathBuf,
    scratch: PathBuf,
    /// One lease serves all of this daemon's users of a tree.
    open_trees: Mutex<HashMap<String, Weak<layers::Tree>>>,
}

impl Store {
    pub fn new(config: &ImagesConfig, id_map: &str) -> Self {
        let root = config.home.join("images");
        Self {
            index: index::Index::new(root.join("index.db")),
            archives: root.join("archives"),
            files: root.join("files"),
            locks: root.join("locks"),
            all_trees: root.join("trees"),
            trees: root.join("trees").join(id_map),
            scratch: config.scratch.clone(),
            open_trees: Mutex::default(),
        }
    }
}

/// Folders are made by their first writer.
fn ensure(folder: &Path) -> Result<&Path> {
    fs::create_dir_all(folder).cannot(format_args!("create {}", folder.display()))?;
    Ok(folder)
}
