//! What a container has changed in its image.

use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use crate::failure::{Context, Failure};
use crate::stack::{Stack, is_whiteout};
use crate::walk::Pending;

const MAX_PATHS: usize = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    Added,
    /// Also a folder in which anything has changed.
    Changed,
    /// What was in a deleted folder is not listed.
    Deleted,
}

/// Absolute paths, each folder before what is in it.
pub fn diff(lowers: &[PathBuf], upper: PathBuf) -> Result<Vec<(Change, String)>, Failure> {
    let (lowers, upper) = (Stack::open(lowers)?, Stack::open(&[upper])?);
    let mut changes = Vec::new();
    // The value says whether the folder, or one above it, has replaced the image's.
    let mut pending = Pending::new(upper.root(), false);
    while let Some((parent, folder, is_replaced)) = pending.pop()? {
        let (before, now) = (
            lowers.directory(&parent)?,
            folder.list().at("list", &parent)?,
        );
        if is_replaced {
            let old = before.list().at("list", &parent)?.into_iter();
            let gone =
                old.filter(|(name, found)| !is_whiteout(&found.stat) && !now.contains_key(name));
            changes.extend(gone.map(|(name, _)| (parent.join(name), Change::Deleted)));
        }
        for (name, found) in now {
            let path = parent.join(&name);
            crate::path::check_length(&path)?;
            let existed = before.find_visible(&name).at("look up", &path)?.is_some();
            if found.file_type() == FileType::Directory {
                let child = folder.child(&name).at("open", &path)?;
                let is_replaced = is_replaced || child.opaque;
                pending.push(path.clone(), child, is_replaced);
            }
            match (is_whiteout(&found.stat), existed) {
                (true, false) => {}
                (true, true) => changes.push((path, Change::Deleted)),
                (false, true) => changes.push((path, Change::Changed)),
                (false, false) => changes.push((path, Change::Added)),
            }
        }
        if changes.len() > MAX_PATHS {
            return Err(Failure::invalid(format!(
                "more than {MAX_PATHS} paths have changed, which is too many to list; look with `sandlot shell`"
            )));
        }
    }
    changes.sort_by(|a, b| a.0.cmp(&b.0));
    let absolute = |path| Path::new("/").join(path).to_string_lossy().into_owned();
    Ok(changes
        .into_iter()
        .map(|(path, change)| (change, absolute(path)))
        .collect())
}
