//! Confines a tree job to the folders that it works on.
//!
//! The job parses untrusted archives and walks untrusted trees. Should one ever lead it astray, it
//! finds nothing else in its root, or else Landlock refuses it.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr,
    path_beneath_rules,
};
use nix::mount::MsFlags;
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{chdir, chroot};
use rustix::fs::CWD;
use rustix::mount::{OpenTreeFlags, open_tree};
use rustix::thread::CapabilitySet;

use crate::container::{confine, mounts};
use crate::failure::{Result, Step};

/// What it takes to read and write any user's files, with their whiteouts, capabilities and leases.
const FILE_CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::MKNOD)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETUID);

/// Call it before a second thread starts. A folder that does not exist is left out.
pub fn confine(read: Vec<&Path>, write: Vec<&Path>) -> Result<()> {
    let [read, write] = [read, write]
        .map(|folders| BTreeSet::from_iter(folders.into_iter().filter(|folder| folder.is_dir())));
    let shared = shared_folder(&read, &write);
    let writable = shared.as_deref().map_or(write.clone(), |it| [it].into());
    let is_hidden = |folder: &&Path| !writable.iter().any(|outer| folder.starts_with(outer));
    let mut shown = BTreeSet::from_iter(read.iter().copied().filter(is_hidden));
    shown.extend(&writable);

    unshare(CloneFlags::CLONE_NEWNS).creating("a mount namespace")?;
    // The disk of a sandbox with a disk limit is a mount of its own.
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_RECURSIVE;
    let clone = |&folder: &&Path| open_tree(CWD, folder, flags).step(folder.display());
    let trees = shown.iter().map(clone).collect::<Result<Vec<_>>>()?;
    enter_empty_root()?;
    // Sorted, an outer folder comes first, and so covers no inner one.
    for (folder, tree) in shown.iter().zip(trees) {
        mounts::place(&tree, folder)?;
        if !writable.contains(folder) {
            mounts::make_read_only(folder)?;
        }
    }
    mounts::make_read_only(Path::new("/"))?;
    if shared.is_some() {
        restrict_with_landlock(&read, &write).step("loading Landlock rules")?;
    }
    confine::keep_only(FILE_CAPABILITIES).step("dropping capabilities")
}

/// Files move and link only within a mount, so a job that writes to several folders gets the one
/// that holds them all. There is none if a link on the way to any folder leads out of it.
fn shared_folder(read: &BTreeSet<&Path>, write: &BTreeSet<&Path>) -> Option<PathBuf> {
    let holds_all = |outer: &&Path| write.iter().all(|folder| folder.starts_with(outer));
    let shared = write
        .first()
        .filter(|_| write.len() > 1)?
        .ancestors()
        .find(holds_all)?;
    let real = shared.parent().and(shared.canonicalize().ok())?;
    let is_plain = |folder: &&Path| match folder.strip_prefix(shared) {
        Ok(rest) => folder.canonicalize().is_ok_and(|it| it == real.join(rest)),
        Err(_) => true,
    };
    read.union(write).all(is_plain).then(|| shared.to_owned())
}

fn enter_empty_root() -> Result<()> {
    // Any folder that every host has would do.
    let root = Path::new("/proc");
    mounts::filesystem("tmpfs", root, MsFlags::empty(), "mode=755")?;
    (chroot(root).and_then(|()| chdir("/"))).step("entering an empty root")
}

/// Does nothing on a kernel without Landlock, or before 5.19, where it would forbid every move.
fn restrict_with_landlock(read: &BTreeSet<&Path>, write: &BTreeSet<&Path>) -> io::Result<()> {
    let required = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    let Ok(rules) = required.handle_access(AccessFs::from_all(ABI::V2)) else {
        return Ok(());
    };
    let restrict = || {
        (rules.create()?)
            .add_rules(path_beneath_rules(read, AccessFs::from_read(ABI::V2)))?
            .add_rules(path_beneath_rules(write, AccessFs::from_all(ABI::V2)))?
            .restrict_self()
    };
    restrict().map(drop).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_job_reaches_only_its_folders() {
        let scratch = tempfile::tempdir().unwrap();
        let [first, second, layer, other] =
            ["first", "deep/second", "layer", "other"].map(|name| {
                let folder = scratch.path().join(name);
                fs::create_dir_all(&folder).unwrap();
                fs::write(folder.join("file"), "text").unwrap();
                folder
            });
        let (read, write) = ([&*layer].into(), [&*first, &*second].into());
        assert_eq!(shared_folder(&read, &write).unwrap(), scratch.path());

        // Landlock binds only the thread that asks for it.
        let job = || {
            restrict_with_landlock(&read, &write).unwrap();
            fs::rename(first.join("file"), second.join("moved")).unwrap();
            fs::read(layer.join("file")).unwrap();
            assert!(fs::write(layer.join("file"), "").is_err());
            assert!(fs::read(other.join("file")).is_err(), "no Landlock here");
        };
        std::thread::scope(|threads| threads.spawn(job).join().unwrap());

        let link = scratch.path().join("link");
        std::os::unix::fs::symlink(&other, &link).unwrap();
        assert_eq!(shared_folder(&[&*link].into(), &write), None);
    }
}
