//! The short jobs: work on trees, and changes to a running container's mounts.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use nix::mount::MsFlags;
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{dup2_stdin, dup2_stdout};
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, openat2, unlinkat};
use rustix::io::ioctl_fionbio;

use crate::container::mount_table::MountTable;
use crate::container::overlay::Stage;
use crate::container::top_layer::TopLayer;
use crate::container::{attach, confine, mounts};
use crate::failure::{Result, Step};
use crate::process_list::{self, ListedProcess};
use crate::protocol::{Attached, Binding, DOCKER_ARCHIVE, MountId, MountJob, SocketKind};
use crate::{channel, gvisor, init, tree_job};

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
    let (read, write) = request.folders();
    tree_job::confine(read, write)?;
    exit_when_abandoned(daemon)?;
    let outcome = sandlot_tree::serve(request);
    if outcome.is_ok() {
        io::stdout().flush().step("writing the archive")?;
    }
    Ok(outcome)
}

/// An overlay can only be built from paths of the current mount namespace, so it is built out
/// here and carried in.
pub fn mount(job: &MountJob, descriptors: Vec<OwnedFd>) -> Result<(Attached, Vec<MountId>)> {
    let [namespace] = channel::exactly(descriptors).step("reading the job")?;
    let detached = detached_overlay(job)?;
    attach::attach_again(&MountTable::join(namespace)?, &detached, job)
}

pub fn mount_for_guest(job: &MountJob, descriptors: Vec<OwnedFd>) -> Result<()> {
    let [namespace] = channel::exactly(descriptors).step("reading the job")?;
    let detached = detached_overlay(job)?;
    mounts::join(namespace)?;
    gvisor::add_to_hub(&detached, &Binding::new(&job.mount))
}

fn detached_overlay(job: &MountJob) -> Result<OwnedFd> {
    let mut stage = Stage::enter(&job.stage)?;
    let top = TopLayer::create(&job.mount.overlay)?;
    for target in &job.inner_guards {
        top.add_directory(target.strip_prefix(&job.mount.target).unwrap_or(target))?;
    }
    stage.detached_overlay(&job.mount, top.path())
}

pub fn unmount(mount: MountId, inner_guards: &[MountId], descriptors: Vec<OwnedFd>) -> Result<()> {
    let [namespace] = channel::exactly(descriptors).step("reading the job")?;
    attach::unmount(&MountTable::join(namespace)?, mount, inner_guards)
}

/// The kernel judges a change of the network by who opened the socket, and init gives that right up.
pub fn open_route_socket(mut descriptors: Vec<OwnedFd>) -> Result<OwnedFd> {
    let network = CloneFlags::CLONE_NEWNET;
    match descriptors.pop() {
        Some(namespace) => setns(namespace, network).step("joining the network namespace")?,
        None => unshare(network).creating("a network namespace")?,
    }
    init::open_socket(SocketKind::NetlinkRoute)
}

/// Packs with no more privilege than the container has, since its links choose what is read.
pub fn export(
    daemon: &OwnedFd,
    path: &Path,
    named: bool,
    descriptors: Vec<OwnedFd>,
) -> Result<TreeResult<()>> {
    let [mount_namespace, user, archive] = channel::exactly(descriptors).step("reading the job")?;
    mounts::join(mount_namespace)?;
    confine::join_user_namespace(user)?;
    ioctl_fionbio(&archive, false).step("making the archive block")?;
    exit_when_abandoned(daemon)?;
    let mut archive = BufWriter::with_capacity(256 << 10, File::from(archive));
    let outcome = match named {
        true => sandlot_tree::pack_named(path, &mut archive),
        false => sandlot_tree::pack(path, &mut archive),
    };
    archive.flush().step("writing the archive")?;
    Ok(outcome)
}

/// A user's daemon may not read what /proc has on processes of its subordinate ids.
pub fn list_processes(daemon: &OwnedFd, descriptors: Vec<OwnedFd>) -> Result<Vec<ListedProcess>> {
    let [init] = channel::exactly(descriptors).step("reading the job")?;
    exit_when_abandoned(daemon)?;
    Ok(process_list::list(init.as_fd()))
}

/// Without the `state`, it only removes the archive again.
pub fn save_docker_state(
    daemon: &OwnedFd,
    state: Option<&Path>,
    upper: &Path,
) -> Result<TreeResult<()>> {
    // The workload can put anything in the upper directory, so no link there is followed.
    let open = |folder: &OwnedFd, path: &Path, flags| {
        let (mode, resolve) = (Mode::RUSR | Mode::WUSR, ResolveFlags::NO_SYMLINKS);
        let mode = if flags == OFlags::DIRECTORY {
            Mode::empty()
        } else {
            mode
        };
        openat2(folder, path, flags | OFlags::CLOEXEC, mode, resolve).step(DOCKER_ARCHIVE)
    };
    let upper = OwnedFd::from(File::open(upper).step("opening the upper directory")?);
    let (folder, name) = DOCKER_ARCHIVE.split_once('/').unwrap_or_default();
    let folder = open(&upper, folder.as_ref(), OFlags::DIRECTORY)?;
    let _ = unlinkat(&folder, name, AtFlags::empty());
    let Some(state) = state else {
        return Ok(Ok(()));
    };
    let archive = open(
        &folder,
        name.as_ref(),
        OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL,
    )?;
    exit_when_abandoned(daemon)?;
    Ok(sandlot_tree::pack(state, File::from(archive)))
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
