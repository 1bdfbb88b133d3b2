//! Rebuilds a folder of an overlay so that it lies wholly in the upper layer.
//!
//! It works from the leaves up. Each folder's files are first copied up where they are, which is
//! slow and can fail, but changes nothing that a program sees. They are then moved to a new folder
//! that takes the old one's place. After each folder the tree looks as it did before.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{
    self, AtFlags, Dir, FileType, Mode, OFlags, RenameFlags, ResolveFlags, Stat, Timespec,
    Timestamps, UTIME_OMIT,
};
use rustix::io::Errno;
use sandlot_tree::Meta;

/// As deep as a path can name. Each level takes a descriptor and a frame of the stack.
const MAX_DEPTH: usize = 2048;
/// How often a folder is emptied again, when other processes keep adding to it.
const MAX_PASSES: usize = 64;

pub fn make_movable(parent: &OwnedFd, name: &OsStr) -> io::Result<()> {
    let mut rebuild = Rebuild {
        top: parent,
        first_names: HashMap::new(),
        temporary: temporary_name(),
    };
    rebuild.folder(parent, name, Path::new(name), 0)
}

pub fn is_empty(parent: &OwnedFd, name: &OsStr) -> io::Result<bool> {
    Ok(names_in(&open(parent, name)?)?.is_empty())
}

struct Rebuild<'a> {
    top: &'a OwnedFd,
    /// For each file with several names, the path from `top` of the one that was copied up.
    first_names: HashMap<(u64, u64), PathBuf>,
    temporary: OsString,
}

impl Rebuild<'_> {
    fn folder(
        &mut self,
        parent: &OwnedFd,
        name: &OsStr,
        path: &Path,
        depth: usize,
    ) -> io::Result<()> {
        if depth > MAX_DEPTH {
            return Err(Errno::LOOP.into());
        }
        let folder = open(parent, name)?;
        let old = fs::fstat(&folder)?;
        let meta = Meta::read(&folder, &old)?;
        copy_up(parent, name, &old)?;
        if self.is_movable(parent, name, &folder)? {
            return Ok(());
        }
        for child in names_in(&folder)? {
            let prepared = stat(&folder, &child).and_then(|stat| {
                match FileType::from_raw_mode(stat.st_mode).is_dir() {
                    true => self.folder(&folder, &child, &path.join(&child), depth + 1),
                    false => self.file(&folder, &child, path, &stat),
                }
            });
            // Rebuilding the earlier children has counted as a change to this folder.
            unless_gone(prepared).inspect_err(|_| _ = fs::futimens(&folder, &meta.times()))?;
        }
        self.replace(parent, name, &folder, &meta)
    }

    fn is_movable(&self, parent: &OwnedFd, name: &OsStr, folder: &OwnedFd) -> io::Result<bool> {
        // A folder that merges layers has one link.
        if fs::fstat(folder)?.st_nlink > 1 {
            return Ok(true);
        }
        // So has every folder on some filesystems, such as Btrfs.
        match move_to(parent, name, parent, &self.temporary) {
            Err(Errno::XDEV) => Ok(false),
            moved => Ok(moved
                .and_then(|()| move_to(parent, &self.temporary, parent, name))
                .map(|()| true)?),
        }
    }

    /// The overlay copies each name of a file up by itself, so hard links are made anew.
    fn file(&mut self, folder: &OwnedFd, name: &OsStr, path: &Path, old: &Stat) -> io::Result<()> {
        if old.st_nlink > 1 {
            let inode = (old.st_dev, old.st_ino);
            if let Some(first) = self.first_names.get(&inode) {
                return self.link(first, folder, name, old);
            }
            self.first_names.insert(inode, path.join(name));
        }
        copy_up(folder, name, old)
    }

    fn link(&self, first: &Path, folder: &OwnedFd, name: &OsStr, old: &Stat) -> io::Result<()> {
        let (holder, first) = first.parent().zip(first.file_name()).ok_or(Errno::INVAL)?;
        let (flags, no_links) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::NO_SYMLINKS);
        let holder = fs::openat2(self.top, holder, flags, Mode::empty(), no_links)?;
        let new = stat(&holder, first)?;
        let is_same_file = (new.st_dev, new.st_ino) == (old.st_dev, old.st_ino);
        if is_same_file {
            return Ok(());
        }
        fs::linkat(holder, first, folder, &self.temporary, AtFlags::empty())?;
        let renamed = fs::renameat(folder, &self.temporary, folder, name);
        Ok(renamed.inspect_err(|_| _ = fs::unlinkat(folder, &self.temporary, AtFlags::empty()))?)
    }

    /// If it fails, all that was moved goes back.
    fn replace(
        &self,
        parent: &OwnedFd,
        name: &OsStr,
        old: &OwnedFd,
        meta: &Meta,
    ) -> io::Result<()> {
        fs::mkdirat(parent, &self.temporary, Mode::RWXU)?;
        let new = open(parent, &self.temporary)?;
        let fill = || {
            // What the new folder has inherited from its parent.
            for list in ["system.posix_acl_access", "system.posix_acl_default"] {
                let _ = fs::fremovexattr(&new, list);
            }
            for _ in 0..MAX_PASSES {
                move_all(old, &new)?;
                meta.apply(new.as_fd())?;
                match fs::renameat(parent, &self.temporary, parent, name) {
                    Err(Errno::NOTEMPTY) => {}
                    replaced => return Ok(replaced?),
                }
            }
            io::Result::Err(Errno::BUSY.into())
        };
        fill().inspect_err(|_| {
            let _ = move_all(&new, old);
            let _ = fs::unlinkat(parent, &self.temporary, AtFlags::REMOVEDIR);
            let _ = fs::futimens(old, &meta.times());
        })
    }
}

/// Sets the access time to what it is, for which the overlay copies the entry up.
fn copy_up(folder: &OwnedFd, name: &OsStr, old: &Stat) -> io::Result<()> {
    let same_times = Timestamps {
        last_access: Timespec {
            tv_sec: old.st_atime,
            tv_nsec: old.st_atime_nsec as _,
        },
        last_modification: Timespec {
            tv_sec: 0,
            tv_nsec: UTIME_OMIT,
        },
    };
    Ok(fs::utimensat(
        folder,
        name,
        &same_times,
        AtFlags::SYMLINK_NOFOLLOW,
    )?)
}

/// A name that is in both was written anew in `from` after an earlier pass, so that file wins.
fn move_all(from: &OwnedFd, to: &OwnedFd) -> io::Result<()> {
    for name in names_in(from)? {
        unless_gone(fs::renameat(from, &name, to, &name).map_err(Into::into))?;
    }
    Ok(())
}

fn move_to(from: &OwnedFd, name: &OsStr, to: &OwnedFd, new: &OsStr) -> rustix::io::Result<()> {
    fs::renameat_with(from, name, to, new, RenameFlags::NOREPLACE)
}

/// Other processes may remove files meanwhile.
fn unless_gone(outcome: io::Result<()>) -> io::Result<()> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

/// Refuses a mount point, which cannot be moved to the new folder.
fn open(parent: &OwnedFd, name: &OsStr) -> io::Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(fs::openat2(
        parent,
        name,
        flags,
        Mode::empty(),
        ResolveFlags::NO_XDEV,
    )?)
}

fn stat(folder: &OwnedFd, name: &OsStr) -> io::Result<Stat> {
    Ok(fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?)
}

fn names_in(folder: &OwnedFd) -> io::Result<Vec<OsString>> {
    let mut names = Vec::new();
    for entry in Dir::read_from(folder)? {
        let name = OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned();
        names.extend(Some(name).filter(|name| name != "." && name != ".."));
    }
    Ok(names)
}

fn temporary_name() -> OsString {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    format!(".sandlot-rename-{:x}", now.as_nanos()).into()
}
