//! Overlay mounts, built on a tmpfs that only this process sees.

use std::collections::HashSet;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::mount::MsFlags;
use nix::sched::{CloneFlags, unshare};
use nix::unistd::chdir;
use rustix::fs::{Mode, OFlags, open};

use super::mounts;
use crate::failure::{Result, Step};
use crate::protocol::{Mount, Overlay};

/// `volatile` spares a sync of the whole disk at unmount. Where layers lie on several filesystems,
/// `xino` would set the top bits of inode numbers, which JavaScript's numbers cannot hold.
const OPTIONS: &str = "userxattr,volatile,index=off,xino=off";

pub const SOURCE: &str = "overlay";
/// The name in the mount table by which init knows where to refuse hard links.
pub const SOURCE_WITHOUT_HARD_LINKS: &str = "no-hard-links";

pub struct Stage {
    path: PathBuf,
    entries: usize,
}

impl Stage {
    /// Moves to a private mount namespace, with an empty tmpfs at `path`.
    pub fn enter(path: &Path) -> Result<Self> {
        let stage = Self::enter_following_host(path)?;
        mounts::set_propagation(MsFlags::MS_PRIVATE).map(|()| stage)
    }

    /// The same, but the host's later mounts and unmounts still show, as they do to the launcher.
    pub fn enter_following_host(path: &Path) -> Result<Self> {
        unshare(CloneFlags::CLONE_NEWNS).creating("a mount namespace")?;
        mounts::filesystem("tmpfs", path, MsFlags::empty(), "mode=755")?;
        Ok(Self {
            path: path.to_owned(),
            entries: 0,
        })
    }

    pub fn new_path(&mut self) -> PathBuf {
        self.entries += 1;
        self.path.join(self.entries.to_string())
    }

    pub fn new_directory(&mut self) -> Result<PathBuf> {
        let path = self.new_path();
        mounts::make_directory(&path)?;
        Ok(path)
    }

    /// Mounts `overlay`, with the layers `above` (top first) over its own. Returns where.
    pub fn overlay(&mut self, source: &str, overlay: &Overlay, above: &[&Path]) -> Result<PathBuf> {
        let (upper, work) = (overlay.upper(), overlay.folder.join("work"));
        mounts::make_directory(&upper)?;
        mounts::make_directory(&work)?;
        let (upper, work) = (open_layer(&upper)?, open_layer(&work)?);

        // The kernel refuses a layer that comes twice, and the higher copy hides all of the lower.
        let mut seen = HashSet::new();
        let own = overlay.layers.iter().rev().map(PathBuf::as_path);
        let lowers = above.iter().copied().chain(own);
        let lowers = lowers.filter(|&layer| seen.insert(layer)).map(open_layer);
        let lowers = lowers.collect::<Result<Vec<_>>>()?;

        // Descriptor numbers as names: 500 fit in the page that options may fill, none needs
        // escaping, and the container's mount table shows no path of the host.
        chdir("/proc/self/fd").step("entering /proc/self/fd")?;
        let name = |layer: &OwnedFd| layer.as_raw_fd().to_string();
        let options = format!(
            "lowerdir={},upperdir={},workdir={},{OPTIONS}",
            lowers.iter().map(name).collect::<Vec<_>>().join(":"),
            name(&upper),
            name(&work),
        );
        let target = self.new_directory()?;
        mounts::overlay(source, &target, &options)?;
        Ok(target)
    }

    /// The overlay of `mount`, ready to be placed in any mount namespace.
    pub fn detached_overlay(&mut self, mount: &Mount, top: &Path) -> Result<OwnedFd> {
        let source = match mount.refuse_hard_links {
            true => SOURCE_WITHOUT_HARD_LINKS,
            false => SOURCE,
        };
        let path = self.overlay(source, &mount.overlay, &[top])?;
        if let Some(layer) = mount.overlay.layers.last().filter(|_| !mount.guarded) {
            copy_owner_and_mode(layer, &path).step("setting a mount's owner and mode")?;
        }
        if mount.read_only {
            mounts::make_filesystem_read_only(&path)?;
        }
        mounts::clone(&path)
    }
}

/// An overlay's root has those of its upper directory, where any other folder has its layer's.
fn copy_owner_and_mode(from: &Path, to: &Path) -> std::io::Result<()> {
    use std::os::unix::fs::{MetadataExt, chown};
    let metadata = from.metadata()?;
    chown(to, Some(metadata.uid()), Some(metadata.gid()))?;
    std::fs::set_permissions(to, metadata.permissions())
}

fn open_layer(path: &Path) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    open(path, flags, Mode::empty()).step(format_args!("opening the layer {}", path.display()))
}
