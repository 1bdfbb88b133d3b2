//! What the daemon knows of a container's mounts: where each one's changes are, and its id.

use std::path::{Path, PathBuf};

use sandlot_agent::protocol::{self, Attached, MountId, MountJob};

#[derive(Default)]
pub struct Mounts {
    /// Oldest first.
    entries: Vec<Entry>,
}

struct Entry {
    target: PathBuf,
    folder: PathBuf,
    upper: PathBuf,
    guarded: bool,
    /// `None` once it is unmounted.
    id: Option<MountId>,
    /// A guard goes only with a guarded mount around it.
    guard: Option<MountId>,
}

/// A mount that has been asked for.
pub struct Pending {
    entry: Entry,
    inner_guards: Vec<PathBuf>,
}

impl Pending {
    pub fn new(mount: &protocol::Mount) -> Self {
        let entry = Entry {
            target: mount.target.clone(),
            folder: mount.overlay.folder.clone(),
            upper: mount.overlay.upper(),
            guarded: mount.guarded,
            id: None,
            guard: None,
        };
        Self {
            entry,
            inner_guards: Vec::new(),
        }
    }

    pub fn into_folder(self) -> PathBuf {
        self.entry.folder
    }
}

impl Entry {
    /// Whether this is a guarded mount within `outer` that waits to be mounted again.
    fn waits_inside(&self, outer: &Path) -> bool {
        self.guarded && self.id.is_none() && self.target != outer && self.target.starts_with(outer)
    }
}

impl Mounts {
    pub fn upper(&self, target: &Path) -> Option<PathBuf> {
        let latest = self.entries.iter().rfind(|entry| entry.target == target)?;
        Some(latest.upper.clone())
    }

    pub fn plan_mount(&self, mount: protocol::Mount, stage: PathBuf) -> (MountJob, Pending) {
        let mut pending = Pending::new(&mount);
        let waiting = || {
            let entries = self.entries.iter().filter(|_| mount.guarded);
            entries.filter(|entry| entry.waits_inside(&mount.target))
        };
        let outermost = |entry: &&Entry| !waiting().any(|other| entry.waits_inside(&other.target));
        pending.inner_guards = (waiting().filter(outermost))
            .map(|entry| entry.target.clone())
            .collect();
        let earlier = (self.entries.iter()).rfind(|entry| entry.target == mount.target);
        let job = MountJob {
            stage,
            guard: earlier
                .filter(|old| old.id.is_none())
                .and_then(|old| old.guard),
            inner_guards: pending.inner_guards.clone(),
            mount,
        };
        (job, pending)
    }

    /// Returns the folder of the unmounted mount that this one replaces.
    pub fn mounted(
        &mut self,
        pending: Pending,
        attached: Attached,
        inner_guards: Vec<MountId>,
    ) -> Option<PathBuf> {
        for (target, guard) in pending.inner_guards.iter().zip(inner_guards) {
            if let Some(entry) = self.entries.iter_mut().rfind(|it| it.target == *target) {
                entry.guard = Some(guard);
            }
        }
        let target = &pending.entry.target;
        let is_replaced = |old: &Entry| old.id.is_none() && old.target == *target;
        let replaced = self.entries.iter().position(is_replaced);
        self.entries.push(Entry {
            id: Some(attached.mount),
            guard: attached.guard,
            ..pending.entry
        });
        Some(self.entries.remove(replaced?).folder)
    }

    /// The mount at `target`, and the guards that go with it.
    pub fn plan_unmount(&self, target: &Path) -> Option<(MountId, Vec<MountId>)> {
        let entry = &self.entries[self.latest_mounted(target)?];
        let inner = (self.entries.iter()).filter(|it| entry.guarded && it.waits_inside(target));
        Some((entry.id?, inner.filter_map(|inner| inner.guard).collect()))
    }

    pub fn unmounted(&mut self, target: &Path) {
        let Some(index) = self.latest_mounted(target) else {
            return;
        };
        self.entries[index].id = None;
        let guarded = self.entries[index].guarded;
        for inner in &mut self.entries {
            if guarded && inner.waits_inside(target) {
                inner.guard = None;
            }
        }
    }

    fn latest_mounted(&self, target: &Path) -> Option<usize> {
        (self.entries.iter()).rposition(|entry| entry.id.is_some() && entry.target == target)
    }
}
