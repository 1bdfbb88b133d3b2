//! The arguments of another process's call to rename or link a file.

use std::ffi::OsString;
use std::io::{self, IoSliceMut};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use rustix::fs::{Mode, OFlags, RenameFlags, ResolveFlags, open, openat2, readlinkat};
use rustix::io::Errno;
use sandlot_sys::Notification;

const PATH_MAX: usize = libc::PATH_MAX as usize;
/// How much of a path is read at a time. It divides every page size.
const PIECE: usize = 1024;
const MAX_LINKS: usize = 40;
pub const FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

pub const RENAMES: &[i64] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_rename,
    RENAMEAT,
    libc::SYS_renameat2,
];
pub const LINKS: &[i64] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_link,
    libc::SYS_linkat,
];
#[cfg(target_arch = "x86_64")]
const RENAMEAT: i64 = libc::SYS_renameat;
/// The `libc` crate lacks it for arm64.
#[cfg(target_arch = "aarch64")]
const RENAMEAT: i64 = 38;

pub struct Call {
    pub is_link: bool,
    pub thread: Pid,
    pub from: Argument,
    pub to: Argument,
    pub flags: RenameFlags,
}

/// One of the two paths, as the caller passed it.
#[derive(Clone, Copy)]
pub struct Argument {
    descriptor: i32,
    address: u64,
}

/// A path, and the folder from which the kernel will follow it for the caller.
pub struct Location {
    pub start: OwnedFd,
    pub path: PathBuf,
}

impl Call {
    pub fn new(call: &Notification) -> Self {
        let at = |descriptor: u64, address| Argument {
            descriptor: descriptor as i32,
            address,
        };
        let [a, b, c, d, flags, _] = call.arguments;
        let here = libc::AT_FDCWD as u64;
        let (from, to, flags) = match call.number {
            libc::SYS_renameat2 => (at(a, b), at(c, d), flags),
            RENAMEAT | libc::SYS_linkat => (at(a, b), at(c, d), 0),
            _ => (at(here, a), at(here, b), 0),
        };
        Self {
            is_link: LINKS.contains(&call.number),
            thread: Pid::from_raw(call.thread),
            from,
            to,
            flags: RenameFlags::from_bits_retain(flags as u32),
        }
    }

    pub fn exchanges(&self) -> bool {
        self.flags.contains(RenameFlags::EXCHANGE)
    }

    /// For init, which must not wait: true whenever the kernel's cache of names cannot tell.
    pub fn needs_helper(&self) -> bool {
        let may_be_folder = |argument| {
            let location = self.locate(argument);
            location.is_ok_and(|location| self.may_be_folder(location))
        };
        self.is_link || may_be_folder(self.from) || self.exchanges() && may_be_folder(self.to)
    }

    fn may_be_folder(&self, location: Location) -> bool {
        let mut resolve = ResolveFlags::CACHED | ResolveFlags::NO_SYMLINKS;
        resolve.set(ResolveFlags::IN_ROOT, location.path.is_absolute());
        let flags = FOLDER | OFlags::NOFOLLOW;
        match openat2(
            &location.start,
            &location.path,
            flags,
            Mode::empty(),
            resolve,
        ) {
            Ok(_) => true,
            Err(Errno::NOTDIR | Errno::NOENT) => false,
            Err(_) => self.may_be_folder_past_links(location),
        }
    }

    /// Follows links itself, since a look-up in the cache alone gives up at each.
    fn may_be_folder_past_links(&self, Location { start, path }: Location) -> bool {
        let reversed = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let (mut folder, mut pending, mut links) = (start, reversed(&path), 0);
        pending.pop_if(|name| name == "/");
        while let Some(name) = pending.pop() {
            let flags = FOLDER | OFlags::NOFOLLOW;
            let opened = match name == "/" {
                true => self.open("root"),
                false => openat2(&folder, &name, flags, Mode::empty(), ResolveFlags::CACHED),
            };
            match opened {
                Ok(next) => folder = next,
                Err(Errno::NOTDIR) if !pending.is_empty() && links < MAX_LINKS => {
                    let Ok(target) = readlinkat(&folder, &name, Vec::new()) else {
                        return false;
                    };
                    links += 1;
                    pending.extend(reversed(OsString::from_vec(target.into()).as_ref()));
                }
                Err(Errno::NOTDIR | Errno::NOENT) => return false,
                Err(_) => break,
            }
        }
        true
    }

    pub fn locate(&self, argument: Argument) -> io::Result<Location> {
        let path = self.read_path(argument.address)?;
        let own = ["/proc/self", "/proc/thread-self"];
        let (start, path) = match own.iter().find_map(|own| path.strip_prefix(own).ok()) {
            Some(rest) => (String::new(), rest.to_owned()),
            None if path.is_absolute() => ("root".to_owned(), path),
            None if argument.descriptor == libc::AT_FDCWD => ("cwd".to_owned(), path),
            None => (format!("fd/{}", argument.descriptor), path),
        };
        let start = self.open(&start)?;
        Ok(Location { start, path })
    }

    /// Opens a folder that the caller's entry in /proc leads to.
    pub fn open(&self, link: &str) -> rustix::io::Result<OwnedFd> {
        open(
            format!("/proc/{}/{link}", self.thread),
            FOLDER,
            Mode::empty(),
        )
    }

    fn read_path(&self, address: u64) -> io::Result<PathBuf> {
        let mut bytes = [0; PATH_MAX];
        let mut length = 0;
        while length < PATH_MAX {
            // The string may end just before an unmapped page, which no piece reaches into.
            let base = (address as usize).wrapping_add(length);
            let len = (PIECE - base % PIECE).min(PATH_MAX - length);
            let piece = &mut bytes[length..length + len];
            let remote = [RemoteIoVec { base, len }];
            process_vm_readv(self.thread, &mut [IoSliceMut::new(piece)], &remote)?;
            if let Some(end) = piece.iter().position(|&byte| byte == 0) {
                return Ok(OsString::from_vec(bytes[..length + end].to_vec()).into());
            }
            length += len;
        }
        Err(Errno::NAMETOOLONG.into())
    }
}
