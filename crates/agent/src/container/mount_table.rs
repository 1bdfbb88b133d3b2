//! Finding a container's mount by its id.
//!
//! The workload can repoint any link and rename any folder on the way to a mount. So the path at
//! which a mount was made may later lead to another.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use nix::errno::Errno;
use nix::unistd::chdir;
use rustix::fs::{Mode, OFlags, Stat, lstat, openat};

use super::mounts;
use crate::failure::{Result, Step};
use crate::protocol::MountId;

pub struct MountTable {
    /// The newest first.
    points: Vec<PathBuf>,
}

impl MountTable {
    /// Moves this process into a container's mount namespace, and reads its table.
    pub fn join(namespace: OwnedFd) -> Result<Self> {
        // The container's own /proc does not show this process.
        let own = File::open("/proc/self").step("opening /proc/self")?;
        mounts::join(namespace)?;
        let mut table = Vec::new();
        let read = || {
            let opened = openat(own, "mountinfo", OFlags::CLOEXEC, Mode::empty());
            File::from(opened?).read_to_end(&mut table)
        };
        read().step("reading the mount table")?;
        let points = mount_points(&table).collect();
        Ok(Self { points })
    }

    /// The table of this process's own mount namespace.
    pub fn own() -> Result<Self> {
        let table = std::fs::read("/proc/self/mountinfo").step("reading the mount table")?;
        let points = mount_points(&table).collect();
        Ok(Self { points })
    }

    /// Enters the folder that holds `mount`, and returns its name there, which stays good because
    /// a mount point cannot be renamed. Gives `EBUSY` if it lies under another mount.
    pub fn enter_parent_of(&self, mount: MountId) -> Result<PathBuf> {
        for point in &self.points {
            if let Some((parent, name)) = point.parent().zip(point.file_name())
                && chdir(parent).is_ok()
                && lstat(name).is_ok_and(|root| id_of(&root) == mount)
            {
                return Ok(name.into());
            }
        }
        Err(Errno::EBUSY).step("finding a mount")
    }
}

pub fn id_of(root: &Stat) -> MountId {
    MountId {
        device: root.st_dev,
        inode: root.st_ino,
    }
}

/// The fifth field of each line, last line first.
fn mount_points(mountinfo: &[u8]) -> impl Iterator<Item = PathBuf> {
    let lines = mountinfo.rsplit(|&byte| byte == b'\n');
    lines.filter_map(|line| line.split(|&byte| byte == b' ').nth(4).map(unescape))
}

/// The kernel writes blanks, line ends and backslashes as a backslash and three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    loop {
        let (byte, rest) = match field {
            [
                b'\\',
                a @ b'0'..=b'3',
                b @ b'0'..=b'7',
                c @ b'0'..=b'7',
                rest @ ..,
            ] => ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), rest),
            [byte, rest @ ..] => (*byte, rest),
            [] => return OsString::from_vec(path).into(),
        };
        path.push(byte);
        field = rest;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn any_mount_point_is_read_back(path in r"/[a0-7é \t\n\\]{0,12}") {
            let escape = |c| match c {
                ' ' | '\t' | '\n' | '\\' => format!("\\{:03o}", c as u8),
                _ => c.to_string(),
            };
            let escaped: String = path.chars().map(escape).collect();
            let table = format!("1 0 0:1 / / rw - x x rw\n2 1 0:2 / {escaped} rw - y y rw\n");
            let points: Vec<_> = mount_points(table.as_bytes()).collect();
            prop_assert_eq!(points, [PathBuf::from(path), "/".into()]);
        }
    }
}
