//! The process that makes a folder movable before its rename goes on.
//!
//! It runs in the sandbox's cgroup, under the caller's root, and with no right that the sandbox's
//! root user lacks. It leaves the folder alone if the kernel is going to refuse the rename anyway.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use nix::sys::signal::SigSet;
use nix::unistd::{Uid, chroot, fchdir, setfsuid};
use rustix::fs::{self, Access, AtFlags, FileType, Mode, RenameFlags, Statx, StatxFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit, setrlimit};

use super::call::{Call, FOLDER, Location};
use super::rebuild::{self, make_movable};
use super::user::User;
use crate::container::{confine, overlay};

/// Returns the error for the call, if it is not to go on.
pub fn prepare(call: &Call) -> Option<Errno> {
    match try_prepare(call) {
        Ok(refusal) => refusal,
        // Any other failure leaves the call to the overlay, whose EXDEV makes `mv` copy the folder.
        Err(error) => Errno::from_io_error(&error)
            .filter(|errno| [Errno::NOSPC, Errno::DQUOT].contains(errno)),
    }
}

fn try_prepare(call: &Call) -> io::Result<Option<Errno>> {
    SigSet::all().thread_block()?;
    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.maximum;
    setrlimit(Resource::Nofile, descriptors)?;

    let read =
        |path: &str| io::Result::Ok(String::from_utf8_lossy(&std::fs::read(path)?).into_owned());
    let user = User::parse(&read(&format!("/proc/{}/status", call.thread))?);
    let mounts = read("/proc/self/mountinfo")?;
    let (from, to) = (call.locate(call.from)?, call.locate(call.to)?);
    fchdir(call.open("root")?)?;
    chroot(".")?;
    confine::drop_inits_capabilities()?;

    user.ok_or(Errno::SRCH)?.assume()?;
    let (from, to) = (Name::open(from)?, Name::open(to)?);
    let source = overlay_source(&to.parent_stat, &mounts);
    if source.is_none() || from.parent_stat.stx_mnt_id != to.parent_stat.stx_mnt_id {
        return Ok(None);
    }
    if call.is_link {
        let is_refused = source == Some(overlay::SOURCE_WITHOUT_HARD_LINKS);
        return Ok((is_refused && from.stat.is_some() && to.stat.is_none()).then_some(Errno::PERM));
    }
    let moves = [(&from, &to), (&to, &from)];
    let moves = &moves[..1 + usize::from(call.exchanges())];
    if !may_succeed(call, moves)? {
        return Ok(None);
    }
    User::default().assume()?;

    // The overlay would answer EXDEV before it looked at the target.
    if !call.exchanges() && to.is_folder() && !rebuild::is_empty(&to.parent, &to.name)? {
        return Ok(Some(Errno::NOTEMPTY));
    }
    for (source, _) in moves.iter().filter(|(source, _)| source.is_folder()) {
        make_movable(&source.parent, &source.name)?;
    }
    Ok(None)
}

/// The source of the overlay that holds `folder`, if init's mount table has it. One that Docker
/// has mounted inside the sandbox is not there, and behaves as it would on any host.
fn overlay_source<'a>(folder: &Statx, mountinfo: &'a str) -> Option<&'a str> {
    let device = format!("{}:{}", folder.stx_dev_major, folder.stx_dev_minor);
    let line = (mountinfo.lines()).find(|line| line.split(' ').nth(2) == Some(&device))?;
    line.split_once(" - overlay ")?.1.split(' ').next()
}

/// The checks that the kernel makes before it asks the overlay. `moves` starts with the call's own.
fn may_succeed(call: &Call, moves: &[(&Name, &Name)]) -> io::Result<bool> {
    let (from, to) = moves[0];
    let target_suits = match &to.stat {
        None => !call.exchanges() && RenameFlags::NOREPLACE.contains(call.flags),
        Some(_) => call.flags == RenameFlags::EXCHANGE || call.flags.is_empty() && to.is_folder(),
    };
    let is_same = from.stat.as_ref().map(identity) == to.stat.as_ref().map(identity);
    if !target_suits || is_same || !from.may_change() || !to.may_change() {
        return Ok(false);
    }
    for (source, target) in moves {
        let Some(stat) = &source.stat else {
            return Ok(false);
        };
        // A folder that changes parents has its `..` rewritten.
        let changes_parent = identity(&source.parent_stat) != identity(&target.parent_stat);
        let writable = || fs::accessat(&source.parent, &source.name, Access::WRITE_OK, EFFECTIVE);
        if source.is_folder() && changes_parent && (writable().is_err() || target.lies_in(stat)?) {
            return Ok(false);
        }
    }
    Ok(true)
}

const EFFECTIVE: AtFlags = AtFlags::EACCESS;

/// An entry of a folder, which need not exist.
struct Name {
    parent: OwnedFd,
    parent_stat: Statx,
    name: OsString,
    stat: Option<Statx>,
}

impl Name {
    fn open(Location { start, path }: Location) -> io::Result<Self> {
        // `Path` overlooks a final `.`, which the kernel refuses.
        let bytes = path.as_os_str().as_encoded_bytes();
        let last = bytes
            .rsplit(|&byte| byte == b'/')
            .find(|name| !name.is_empty());
        let parts = path.parent().zip(path.file_name());
        let (parent, name) = parts.filter(|_| last != Some(b".")).ok_or(Errno::BUSY)?;
        let parent = fs::openat(start, Path::new(".").join(parent), FOLDER, Mode::empty())?;
        Ok(Self {
            parent_stat: stat(&parent, "".as_ref())?,
            stat: match stat(&parent, name.as_ref()) {
                Err(Errno::NOENT) => None,
                found => Some(found?),
            },
            parent,
            name: name.to_owned(),
        })
    }

    fn is_folder(&self) -> bool {
        (self.stat).is_some_and(|stat| FileType::from_raw_mode(stat.stx_mode.into()).is_dir())
    }

    /// Whether the present user may add, remove or replace this entry.
    fn may_change(&self) -> bool {
        // An id that cannot be taken leaves the present one, and returns it.
        let user = setfsuid(Uid::from_raw(u32::MAX)).as_raw();
        let is_sticky = Mode::from_raw_mode(self.parent_stat.stx_mode.into()).contains(Mode::SVTX);
        let is_anothers =
            |stat: Statx| ![0, stat.stx_uid, self.parent_stat.stx_uid].contains(&user);
        fs::accessat(&self.parent, ".", Access::WRITE_OK, EFFECTIVE).is_ok()
            && !(is_sticky && self.stat.is_some_and(is_anothers))
    }

    fn lies_in(&self, folder: &Statx) -> io::Result<bool> {
        let (mut current, mut seen) = (self.parent.try_clone()?, identity(&self.parent_stat));
        while seen != identity(folder) {
            // The way up can lead through a folder that this user may not search.
            let Ok(above) = fs::openat(&current, "..", FOLDER, Mode::empty()) else {
                return Ok(false);
            };
            let next = identity(&stat(&above, "".as_ref())?);
            if next == seen {
                return Ok(false);
            }
            (current, seen) = (above, next);
        }
        Ok(true)
    }
}

fn stat(folder: &OwnedFd, name: &Path) -> rustix::io::Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW;
    fs::statx(
        folder,
        name,
        flags,
        StatxFlags::BASIC_STATS | StatxFlags::MNT_ID,
    )
}

fn identity(stat: &Statx) -> (u32, u32, u64) {
    (stat.stx_dev_major, stat.stx_dev_minor, stat.stx_ino)
}
