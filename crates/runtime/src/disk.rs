//! A filesystem of limited size for a sandbox's writes: ext4 in a file for root, else a tmpfs.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_flag,
    fsconfig_set_string, fsmount, fsopen,
};
use sandlot_agent::protocol::Job;
use sandlot_sys::LoopDevice;

use crate::Runtime;
use crate::error::{Error, Result, Step, blocking};

const MIN_BYTES: u64 = 1 << 20;

static MKFS: LazyLock<Result<&Path, &str>> = LazyLock::new(|| {
    if !nix::unistd::geteuid().is_root() {
        return Err("sandlot does not run as root");
    }
    if File::open("/dev/loop-control").is_err() || fsopen("ext4", CLOEXEC).is_err() {
        return Err("this host offers no loop devices with ext4");
    }
    let places = ["/usr/sbin/mkfs.ext4", "/sbin/mkfs.ext4"].map(Path::new);
    let found = places.into_iter().find(|path| path.exists());
    found.ok_or("mkfs.ext4 is missing")
});
const CLOEXEC: FsOpenFlags = FsOpenFlags::FSOPEN_CLOEXEC;

pub fn why_in_memory() -> Option<&'static str> {
    MKFS.err()
}

/// Mounts at `path` for agents. The daemon sees an empty folder, whose removal frees the disk.
pub async fn mount(runtime: &Runtime, path: &Path, bytes: u64) -> Result<()> {
    if bytes < MIN_BYTES {
        let problem = format!("a disk limit of {bytes} bytes is too small: use 1MiB or more");
        return Err(Error::Invalid(problem));
    }
    let (folder, owner) = (path.to_owned(), runtime.identity().root_on_host());
    let disk = blocking(move || {
        fs::create_dir_all(&folder).step(format_args!("creating {}", folder.display()))?;
        let disk = MKFS.ok().map(|mkfs| ext4(mkfs, &folder, bytes, owner));
        disk.transpose().step("making a disk of limited size")
    });
    let carried = Vec::from_iter(disk.await?);
    let path = path.to_owned();
    let job = Job::MountDisk { path, bytes };
    runtime.launcher().run(job, carried).await
}

/// A detached mount of a new filesystem. Its file has no name, so a crash leaves nothing.
fn ext4(mkfs: &Path, folder: &Path, bytes: u64, (uid, gid): (u32, u32)) -> io::Result<OwnedFd> {
    let image = tempfile::NamedTempFile::new_in(folder)?;
    image.as_file().set_len(bytes)?;
    let made = Command::new(mkfs)
        .args(["-qF", "-m0", "-b4096", "-i8192", "-I256"])
        .args(["-O", "^has_journal,^resize_inode", "-E"])
        .arg(format!("nodiscard,lazy_itable_init,root_owner={uid}:{gid}"))
        .arg(image.path())
        .stdin(Stdio::null())
        .output()?;
    if !made.status.success() {
        let said = String::from_utf8_lossy(&made.stderr);
        return Err(io::Error::other(format!("mkfs.ext4: {}", said.trim())));
    }
    let device = LoopDevice::attach(image.as_file())?;
    let context = fsopen("ext4", CLOEXEC)?;
    fsconfig_set_string(&context, "source", device.path())?;
    // Nothing here outlives the sandbox, so nothing is worth a flush.
    fsconfig_set_flag(&context, "nobarrier")?;
    fsconfig_set_flag(&context, "noinit_itable")?;
    fsconfig_create(&context)?;
    let flags = FsMountFlags::FSMOUNT_CLOEXEC;
    Ok(fsmount(&context, flags, MountAttrFlags::empty())?)
}
