//! Carries over what a container has removed from its mount since its last commit.
//!
//! Removing a directory removes only what this container could see in it.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::draft::Draft;
use super::ledger::{Ledger, Shape};
use super::view::{self, Cursor};
use crate::entry::{Kind, Meta};
use crate::failure::Failure;
use crate::stack::{self, Stack};

/// What the container could see at its last commit, and cannot now.
pub fn removed(before: &Ledger, now: &Ledger, base: &Stack) -> Result<BTreeSet<PathBuf>, Failure> {
    let own = before.0.keys().filter(|path| before.holds(path));
    let mut removed: BTreeSet<_> = own.filter(|path| !now.holds(path)).cloned().collect();
    let mut lower = Cursor::new(base);
    for (path, line) in &now.0 {
        if line.stamp.shape == Shape::Directory || before.covers(path) {
            continue;
        }
        let Some(found) = lower.find(path)? else {
            continue;
        };
        if !now.holds(path) {
            removed.insert(path.clone());
        }
        if view::is_directory(&found) {
            view::walk(&base.directory(path)?, path, &mut |node| {
                let showed = !stack::is_whiteout(&node.found.stat) && !before.covers(node.path);
                if showed && !now.holds(node.path) {
                    removed.insert(node.path.to_owned());
                }
                Ok(showed)
            })?;
        }
    }
    Ok(removed)
}

/// Takes the paths in order. A directory stays if it holds anything else.
pub fn erase(
    head: &Stack,
    draft: &mut Draft,
    paths: impl DoubleEndedIterator<Item = PathBuf>,
) -> Result<(), Failure> {
    let (mut cursor, mut erased) = (Cursor::new(head), BTreeSet::new());
    for path in paths.rev() {
        let Some(found) = cursor.find(&path)? else {
            continue;
        };
        let mut emptied = true;
        if view::is_directory(&found) {
            view::walk(&head.directory(&path)?, &path, &mut |node| {
                emptied &= stack::is_whiteout(&node.found.stat) || erased.contains(node.path);
                Ok(false)
            })?;
        }
        if emptied {
            erased.insert(path);
        }
    }
    for path in &erased {
        if !path.parent().is_some_and(|parent| erased.contains(parent)) {
            draft.add(path.clone(), Meta::default(), Kind::Whiteout)?;
        }
    }
    Ok(())
}
