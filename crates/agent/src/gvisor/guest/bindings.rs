//! Volumes and images inside gVisor: entries of the hub, bound to their targets.
//!
//! They have the same guards as a plain container's mounts. gVisor has only the old mount calls.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::mount::{MntFlags, umount2};
use nix::unistd::{chdir, fchdir};
use rustix::fs::stat;

use crate::container::attach::guard;
use crate::container::mount_table::{MountTable, id_of};
use crate::container::mounts;
use crate::failure::{Result, Step};
use crate::gvisor::GUEST_HUB;
use crate::protocol::{Attached, Binding, MountId};

pub struct Bindings {
    hub: File,
    /// Each mount's name in the hub.
    sources: HashMap<MountId, String>,
    /// Guards that were made anew after a failed unmount, by the id that the daemon has.
    replaced: HashMap<MountId, MountId>,
}

impl Bindings {
    /// Covers the hub, so that the workload finds each mount only at its target.
    pub fn open() -> Result<Self> {
        let path = Path::new("/").join(GUEST_HUB);
        let hub = File::open(&path).step("opening the folder of mounts")?;
        guard(&path)?;
        Ok(Self {
            hub,
            sources: HashMap::new(),
            replaced: HashMap::new(),
        })
    }

    /// Also returns the ids of the inner guards.
    pub fn bind(&mut self, binding: Binding) -> Result<(Attached, Vec<MountId>)> {
        let (target, own_guard) = match binding.guard {
            Some(id) => (self.find(id)?, Some(id)),
            None if binding.guarded => (binding.target.clone(), Some(guard(&binding.target)?)),
            None => (binding.target, None),
        };
        mounts::make_directory(&target)?;
        fchdir(&self.hub).step("entering the folder of mounts")?;
        let bound = mounts::bind(Path::new(&binding.source), &target);
        chdir("/").step("leaving the folder of mounts").and(bound)?;
        let mount = id_of(&stat(&target).step("examining a mount")?);
        self.sources.insert(mount, binding.source);
        let inner_guards = binding.inner_guards.iter().map(|target| guard(target));
        let attached = Attached {
            mount,
            guard: own_guard,
        };
        Ok((attached, inner_guards.collect::<Result<_>>()?))
    }

    /// Returns the mount's name in the hub. Gives `EBUSY` and changes nothing if it is in use.
    pub fn unbind(&mut self, mount: MountId, inner_guards: &[MountId]) -> Result<String> {
        let mut removed = Vec::new();
        let outcome = inner_guards.iter().try_for_each(|&id| {
            removed.push((id, self.unmount(id)?));
            Ok(())
        });
        if let Err(failure) = outcome.and_then(|()| self.unmount(mount)) {
            for (id, target) in removed {
                self.replaced.insert(id, guard(&target)?);
            }
            return Err(failure);
        }
        self.replaced.retain(|id, _| !inner_guards.contains(id));
        let source = self.sources.remove(&mount);
        source.ok_or(Errno::ENOENT).step("finding a mount")
    }

    /// Returns where it was.
    fn unmount(&self, id: MountId) -> Result<PathBuf> {
        let point = self.find(id)?;
        umount2(&point, MntFlags::UMOUNT_NOFOLLOW).step(format_args!("unmounting {point:?}"))?;
        Ok(point)
    }

    fn find(&self, id: MountId) -> Result<PathBuf> {
        let name = MountTable::own()?.enter_parent_of(*self.replaced.get(&id).unwrap_or(&id));
        let parent = std::env::current_dir().step("finding a mount");
        // A working directory would keep the mount around it busy.
        chdir("/").step("leaving a mount")?;
        Ok(parent?.join(name?))
    }
}
