//! Removes a tree of any depth and any modes, without following a link.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;

use crate::stack::{DIRECTORY, names_in};

/// Removes a file or a tree that nothing else is changing. A missing path is fine.
pub fn remove(path: &Path) -> io::Result<()> {
    match remove_at(CWD, path.as_os_str()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && !path.exists() => Ok(()),
        result => result,
    }
}

/// A directory on the way down.
struct Level {
    name: OsString,
    inode: (u64, u64),
    left: Vec<OsString>,
}

pub(crate) fn remove_at(parent: BorrowedFd, name: &OsStr) -> io::Result<()> {
    if unlink_unless_directory(parent, name)? {
        return Ok(());
    }
    // One descriptor is open at a time: the way back up is `..`, checked against the way down.
    let (mut current, top) = enter(parent, name)?;
    let mut levels = vec![top];
    while let Some(mut level) = levels.pop() {
        if let Some(child) = level.left.pop() {
            levels.push(level);
            if !unlink_unless_directory(current.as_fd(), &child)? {
                let (directory, level) = enter(current.as_fd(), &child)?;
                current = directory;
                levels.push(level);
            }
        } else if let Some(above) = levels.last() {
            current = fs::openat(&current, "..", DIRECTORY, Mode::empty())?;
            let stat = fs::fstat(&current)?;
            if (stat.st_dev, stat.st_ino) != above.inode {
                return Err(io::Error::other("the tree was moved during its removal"));
            }
            remove_empty(current.as_fd(), &level.name)?;
        }
    }
    remove_empty(parent, name)
}

fn unlink_unless_directory(parent: BorrowedFd, name: &OsStr) -> io::Result<bool> {
    match fs::unlinkat(parent, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(true),
        Err(Errno::ISDIR) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

fn remove_empty(parent: BorrowedFd, name: &OsStr) -> io::Result<()> {
    match fs::unlinkat(parent, name, AtFlags::REMOVEDIR) {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn enter(parent: BorrowedFd, name: &OsStr) -> io::Result<(OwnedFd, Level)> {
    let stat = fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
    if stat.st_mode & 0o700 != 0o700 {
        fs::chmodat(parent, name, Mode::RWXU, AtFlags::empty())?;
    }
    let directory = fs::openat(parent, name, DIRECTORY | OFlags::NOFOLLOW, Mode::empty())?;
    let level = Level {
        name: name.to_owned(),
        inode: (stat.st_dev, stat.st_ino),
        left: names_in(&directory)?,
    };
    Ok((directory, level))
}
