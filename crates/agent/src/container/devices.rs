//! Device nodes and driver files that the host lends to a container.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::Path;

use super::mounts;
use super::top_layer::TopLayer;
use crate::failure::{Result, Step};
use crate::protocol::LentPath;

/// Puts the mount points in the top layer, where no snapshot holds them.
pub fn add_mount_points(top: &TopLayer, lent: &[LentPath]) -> Result<()> {
    let mut outside_dev = lent.iter().filter(|it| !it.target.starts_with("/dev"));
    outside_dev.try_for_each(|it| match it.source.is_dir() {
        true => top.add_directory(&it.target),
        false => top.add_file(&it.target, b""),
    })
}

/// Takes hold of the host's files, while they are in reach.
pub fn open(lent: &[LentPath]) -> Result<Vec<OwnedFd>> {
    let open = |it: &LentPath| {
        let tree = mounts::clone(&it.source)?;
        if it.read_only {
            let made = sandlot_sys::set_read_only(&tree, Path::new(""), true);
            made.step(format_args!("making {} read-only", it.source.display()))?;
        }
        Ok(tree)
    };
    lent.iter().map(open).collect()
}

/// Runs once the container's root is `/`, so that the image's links stay within it.
pub fn place(trees: &[OwnedFd], lent: &[LentPath]) -> Result<()> {
    for (tree, LentPath { target, .. }) in trees.iter().zip(lent) {
        if !target.exists() {
            let create = || match File::from(tree.try_clone()?).metadata()?.is_dir() {
                true => fs::create_dir(target),
                false => File::create(target).map(drop),
            };
            mounts::make_directory(target.parent().unwrap_or(target))?;
            create().step(format_args!("creating {}", target.display()))?;
        }
        mounts::attach(tree, target)?;
    }
    Ok(())
}
