//! The mount calls, each naming itself when it fails.

use std::fs::DirBuilder;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, setns};
use nix::unistd::{chdir, pivot_root};
use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};

use crate::failure::{HostFeature, Result, Step};

const NONE: Option<&str> = None;

pub fn join(namespace: OwnedFd) -> Result<()> {
    setns(namespace, CloneFlags::CLONE_NEWNS).step("joining a mount namespace")
}

pub fn set_propagation(kind: MsFlags) -> Result<()> {
    mount(NONE, "/", NONE, kind | MsFlags::MS_REC, NONE).step("keeping mounts from the host")
}

/// Mounts made beneath `target` from now on show in each copy of it.
pub fn share(target: &Path) -> Result<()> {
    mount(NONE, target, NONE, MsFlags::MS_SHARED, NONE).step("sharing a mount")
}

/// Unlike the flag of a mount, that of its filesystem cannot be changed by a nested container.
pub fn make_filesystem_read_only(target: &Path) -> Result<()> {
    let flags = MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY;
    mount(NONE, target, NONE, flags, NONE).step("making a filesystem read-only")
}

pub fn filesystem(kind: &str, target: &Path, flags: MsFlags, options: &str) -> Result<()> {
    let feature = matches!(kind, "proc" | "sysfs").then_some(HostFeature::SystemMounts);
    mount(Some(kind), target, Some(kind), flags, Some(options))
        .step_needing(feature, format_args!("mounting {kind}"))
}

pub fn overlay(source: &str, target: &Path, options: &str) -> Result<()> {
    mount(
        Some(source),
        target,
        Some("overlay"),
        MsFlags::empty(),
        Some(options),
    )
    .step_needing(Some(HostFeature::Overlay), "mounting overlay")
}

pub fn bind(source: &Path, target: &Path) -> Result<()> {
    mount(Some(source), target, NONE, MsFlags::MS_BIND, NONE)
        .step(format_args!("binding {}", source.display()))
}

pub fn bind_read_only(source: &Path, target: &Path) -> Result<()> {
    bind(source, target)?;
    make_read_only(target)
}

pub fn make_read_only(target: &Path) -> Result<()> {
    sandlot_sys::set_read_only(CWD, target, true)
        .step(format_args!("making {} read-only", target.display()))
}

/// A copy of the mount at `path` that is attached nowhere.
pub fn clone(path: &Path) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    open_tree(CWD, path, flags).step(format_args!("cloning the mount {}", path.display()))
}

/// Makes a folder and any missing parents.
pub fn make_directory(path: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o755).create(path);
    made.step(format_args!("creating {}", path.display()))
}

/// Attaches a detached mount at `target`, which is made if need be.
pub fn place(detached: &OwnedFd, target: &Path) -> Result<()> {
    make_directory(target)?;
    attach(detached, target)
}

pub fn attach(detached: &OwnedFd, target: &Path) -> Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    move_mount(detached, "", CWD, target, flags).step(format_args!("mounting {}", target.display()))
}

/// Moves a mount, with those inside it.
pub fn relocate(source: &Path, target: &Path) -> Result<()> {
    mount(Some(source), target, NONE, MsFlags::MS_MOVE, NONE)
        .step(format_args!("mounting /{}", target.display()))
}

/// Makes the working directory the root, and lets go of every mount outside it.
pub fn pivot() -> Result<()> {
    pivot_root(".", ".").step("switching to the new root")?;
    umount2(".", MntFlags::MNT_DETACH).step("unmounting the host's files")?;
    chdir("/").step("entering the new root")
}
