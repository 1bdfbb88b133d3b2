//! The short jobs: work on trees, and changes to a running container's mounts.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use nix::mount::{MsFlags, umount};
use nix::sched::{CloneFlags, setns};
use nix::unistd::{dup2_stdin, dup2_stdout};
use rustix::io::ioctl_fionbio;

use crate::channel;
use crate::container::overlay::Stage;
use crate::container::{confine, mounts};
use crate::failure::{Result, Step};
use crate::protocol::Mount;

type TreeResult<T> = std::result::Result<T, sandlot_tree::Failure>;

pub fn tree(
    daemon: &OwnedFd,
    request: sandlot_tree::Request,
    [stdin, stdout]: [bool; 2],
    mut streams: Vec<OwnedFd>,
) -> Result<TreeResult<serde_json::Value>> {
    for stream in &streams {
        ioctl_fionbio(stream, false).step("making a stream block")?;
    }
    if let Some(stream) = streams.pop_if(|_| stdout) {
        dup2_stdout(stream).step("redirecting output")?;
    }
    if let Some(stream) = streams.pop_if(|_| stdin) {
        dup2_stdin(stream).step("redirecting input")?;
    }
    exit_when_abandoned(daemon)?;
    let outcome = sandlot_tree::serve(request);
    if outcome.is_ok() {
        io::stdout().flush().step("writing the archive")?;
    }
    Ok(outcome)
}

/// An overlay can only be built from paths of the current mount namespace, so it is built out
/// here and carried in.
pub fn attach(stage: &Path, mount: &Mount, descriptors: Vec<OwnedFd>) -> Result<()> {
    let [namespace] = channel::exactly(descriptors).step("reading the job")?;
    let mut stage = Stage::enter(stage)?;
    let top = stage.new_directory()?;
    let detached = stage.detached_overlay(mount, &top)?;
    join_mounts(namespace)?;
    mounts::place(&detached, &mount.target)
}

pub fn detach(target: &Path, descriptors: Vec<OwnedFd>) -> Result<()> {
    let [namespace] = channel::exactly(descriptors).step("reading the job")?;
    join_mounts(namespace)?;
    umount(target).step(format_args!("unmounting {}", target.display()))
}

/// Packs with no more privilege than the container has, since its links choose what is read.
pub fn export(daemon: &OwnedFd, path: &Path, descriptors: Vec<OwnedFd>) -> Result<TreeResult<()>> {
    let [mounts, user, archive] = channel::exactly(descriptors).step("reading the job")?;
    join_mounts(mounts)?;
    confine::join_user_namespace(user)?;
    ioctl_fionbio(&archive, false).step("making the archive block")?;
    exit_when_abandoned(daemon)?;
    let mut archive = BufWriter::with_capacity(256 << 10, File::from(archive));
    let outcome = sandlot_tree::pack(path, &mut archive);
    archive.flush().step("writing the archive")?;
    Ok(outcome)
}

pub fn mount_disk(path: &Path, bytes: u64, mut descriptors: Vec<OwnedFd>) -> Result<()> {
    match descriptors.pop() {
        Some(disk) => mounts::place(&disk, path),
        None => {
            let options = format!("mode=755,size={bytes}");
            mounts::filesystem("tmpfs", path, MsFlags::empty(), &options)
        }
    }
}

fn join_mounts(namespace: OwnedFd) -> Result<()> {
    setns(namespace, CloneFlags::CLONE_NEWNS).step("joining the container's mounts")
}

/// The daemon sends nothing more, so this read returns only when it has lost interest or died.
fn exit_when_abandoned(daemon: &OwnedFd) -> Result<()> {
    let daemon = daemon.try_clone().step("watching the daemon")?;
    let watch = move || {
        let _ = channel::receive::<()>(daemon);
        sandlot_sys::exit_now(1)
    };
    let watcher = std::thread::Builder::new().spawn::<_, ()>(watch);
    watcher.map(drop).step("watching the daemon")
}
