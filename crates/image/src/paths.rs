//! The `images` folder of a home.
//!
//! ```text
//! index.db                       images, and the names that point to them
//! archives/SHA256                layers as they were pulled or imported
//! trees/ID-MAP/LAYER/fs          layers unpacked for one mapping of user ids
//! trees/ID-MAP/LAYER/usage.json  the size and checksum of each
//! files/SHA256                   the files of mounts
//! used/IMAGE                     empty; its time is when the build cache last used the image
//! locks/KEY                      held while one daemon does work that others may want too
//! ```

use std::path::{Path, PathBuf};

use sandlot_content::{Result, is_hex, list};

pub struct StorePaths {
    pub home: PathBuf,
    pub root: PathBuf,
}

impl StorePaths {
    pub fn new(home: &Path) -> Self {
        Self {
            home: home.to_owned(),
            root: home.join("images"),
        }
    }

    /// A daemon's work in progress.
    pub fn scratch_of(&self, daemon_id: &str) -> PathBuf {
        self.home.join("daemons").join(daemon_id).join("images")
    }

    pub fn trees_of(&self, id_map: &str) -> PathBuf {
        self.root.join("trees").join(id_map)
    }

    /// The stored layers of every mapping, each with its id. Nothing else there is ours to remove.
    pub fn all_trees(&self) -> Result<Vec<(String, PathBuf)>> {
        let mut trees = Vec::new();
        for id_map in list(&self.root.join("trees"))? {
            let folder = self.trees_of(&id_map);
            if folder.is_dir() {
                let ids = list(&folder)?.into_iter().filter(|id| is_hex(id, 32));
                trees.extend(ids.map(|id| (id.clone(), folder.join(id))));
            }
        }
        Ok(trees)
    }
}
