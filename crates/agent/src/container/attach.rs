//! Attaching volumes and images to a container, and taking them away again.
//!
//! A volume is replaced while the workload runs. In between, its guard refuses the writes that
//! would otherwise land in the folder beneath it.

use std::os::fd::OwnedFd;
use std::path::Path;

use nix::mount::{MntFlags, MsFlags, umount2};
use rustix::fs::{CWD, fstat, stat};
use sandlot_sys::set_read_only;

use super::mount_table::{MountTable, id_of};
use super::mounts;
use crate::failure::{Result, Step};
use crate::protocol::{Attached, Mount, MountId, MountJob};

/// Attaches the detached mount `tree` at the target of `mount`.
pub fn attach(tree: &OwnedFd, mount: &Mount) -> Result<Attached> {
    let guard = mount.guarded.then(|| guard(&mount.target)).transpose()?;
    place(tree, &mount.target, guard)
}

/// The same in a running container. Also returns the ids of the inner guards.
pub fn attach_again(
    table: &MountTable,
    tree: &OwnedFd,
    job: &MountJob,
) -> Result<(Attached, Vec<MountId>)> {
    let set = |read_only| set_read_only(tree, Path::new(""), read_only).step("guarding a mount");
    set(job.mount.read_only || !job.inner_guards.is_empty())?;
    let attached = match job.guard {
        Some(guard) => place(tree, &table.enter_parent_of(guard)?, Some(guard))?,
        None => attach(tree, &job.mount)?,
    };
    let inner_guards = job.inner_guards.iter().map(|target| guard(target));
    let inner_guards = inner_guards.collect::<Result<_>>()?;
    set(job.mount.read_only)?;
    Ok((attached, inner_guards))
}

fn place(tree: &OwnedFd, target: &Path, guard: Option<MountId>) -> Result<Attached> {
    let mount = id_of(&fstat(tree).step("examining a mount")?);
    mounts::place(tree, target)?;
    Ok(Attached { mount, guard })
}

pub fn guard(target: &Path) -> Result<MountId> {
    mounts::make_directory(target)?;
    mounts::filesystem("tmpfs", target, MsFlags::MS_RDONLY, "mode=755")?;
    Ok(id_of(&stat(target).step("examining a mount")?))
}

/// Gives `EBUSY` and changes nothing if the mount is in use.
pub fn unmount(table: &MountTable, mount: MountId, inner_guards: &[MountId]) -> Result<()> {
    let remove = |mount| {
        let name = table.enter_parent_of(mount)?;
        umount2(&name, MntFlags::UMOUNT_NOFOLLOW).step(format_args!("unmounting {name:?}"))
    };
    if inner_guards.is_empty() {
        return remove(mount);
    }
    // Once the inner guards have gone, this is what refuses writes to their folders.
    let set = |read_only| {
        set_read_only(CWD, &table.enter_parent_of(mount)?, read_only).step("guarding a mount")
    };
    set(true)?;
    let mut removed = Vec::new();
    let outcome = inner_guards.iter().try_for_each(|&guard| {
        let name = table.enter_parent_of(guard)?;
        let parent = std::env::current_dir().step("finding a guard")?;
        let copy = mounts::clone(&name)?;
        remove(guard).map(|()| removed.push((copy, parent.join(name))))
    });
    outcome.and_then(|()| remove(mount)).or_else(|failure| {
        for (guard, target) in &removed {
            mounts::place(guard, target)?;
        }
        set(false).and(Err(failure))
    })
}
