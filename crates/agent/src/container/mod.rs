//! Setting a container up, in the order that the kernel demands.
//!
//! All mounts are made from the outer user namespace, which therefore owns the container's mount
//! namespace: no capability inside the sandbox's own user namespace can change them.

pub mod cgroup;
pub mod confine;
pub mod mounts;
mod namespaces;
pub mod overlay;
pub mod seccomp;
mod system;
mod top_layer;

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::unistd::{chdir, sethostname, setsid};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use self::cgroup::Placement;
use self::namespaces::Shared;
use self::overlay::Stage;
use self::top_layer::TopLayer;
use crate::failure::{Result, Step};
use crate::init::{self, Init};
use crate::protocol::{Mount, Owners, Reply, Setup};
use crate::{TOOL_DIRECTORY, channel};

/// apt checks that it really has become `_apt`, which a pretended switch does not survive.
const APT_SETTINGS: &str = "/etc/apt/apt.conf.d";
const APT_AS_ROOT: &[u8] = b"APT::Sandbox::User \"root\";\n";

pub fn run(daemon: OwnedFd, setup: Setup, namespaces: Vec<OwnedFd>) {
    match set_up(setup, namespaces) {
        Ok((init, handles)) => {
            let borrowed: Vec<_> = handles.iter().map(OwnedFd::as_fd).collect();
            if channel::send(&daemon, &Reply::Ok(()), &borrowed).is_ok() {
                drop(handles);
                init.run(daemon);
            }
        }
        Err(failure) => drop(channel::send(&daemon, &Reply::<()>::Err(failure), &[])),
    }
}

/// Returns init, and what the daemon is owed: its pidfd and the sockets.
fn set_up(mut setup: Setup, namespaces: Vec<OwnedFd>) -> Result<(Init, Vec<OwnedFd>)> {
    setsid().step("leaving the daemon's session")?;
    unshare(CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWIPC).step("creating namespaces")?;
    sethostname(&setup.hostname).step("setting the host name")?;
    let placement = Placement::open(&setup.cgroup)?;

    // A mount inside another must follow it.
    let depth = |mount: &Mount| mount.target.components().count();
    setup.mounts.sort_by_key(depth);
    let mut stage = Stage::enter(&setup.stage)?;
    let (root, detached) = mount_overlays(&mut stage, &setup)?;
    // Some two hundred calls name paths in the root, and each would walk the whole way to it.
    chdir(&root).step("entering the new root")?;
    system::mount_proc()?;

    let shared = match channel::exactly(namespaces) {
        Ok([user, network]) => Shared { user, network },
        Err(_) => Shared::create(Path::new("proc"), setup.owners)?,
    };
    shared.join_network()?;
    let mut handles = vec![pidfd_open(getpid(), PidfdFlags::empty()).step("opening a pidfd")?];
    for &kind in &setup.sockets {
        handles.push(init::open_socket(kind)?);
    }

    // Opened before /proc/sys turns read-only.
    let user_limits = File::open("proc/sys/user").step("opening /proc/sys/user")?;
    system::mount_rest(&mut stage, &setup)?;
    mounts::pivot()?;
    let init = Init::new(placement)?;
    for (mount, detached) in setup.mounts.iter().zip(&detached) {
        mounts::place(detached, &mount.target)?;
    }

    confine::join_user_namespace(shared.user)?;
    confine::forbid_user_namespaces(user_limits)?;
    confine::drop_capabilities()?;
    seccomp::confine_container(setup.owners)?;
    prctl::set_dumpable(false).step("hiding init from its container")?;
    Ok((init, handles))
}

/// Mounts the root, and builds the other overlays, which are placed once the root is `/`.
fn mount_overlays(stage: &mut Stage, setup: &Setup) -> Result<(PathBuf, Vec<OwnedFd>)> {
    let top = TopLayer::new(stage.new_directory()?, &setup.root.layers);
    for directory in ["proc", "sys", "dev", TOOL_DIRECTORY] {
        top.force_directory(directory)?;
    }
    for (path, contents) in &setup.files {
        top.add_file(Path::new(path), contents)?;
    }
    if setup.owners == Owners::Pretended && top.is_directory_below(Path::new(APT_SETTINGS)) {
        top.add_file(&Path::new(APT_SETTINGS).join("00sandlot"), APT_AS_ROOT)?;
    }

    let mut tops: Vec<(&Mount, TopLayer)> = Vec::new();
    for mount in &setup.mounts {
        let enclosing = tops
            .iter()
            .rev()
            .find_map(|(outer, top)| Some((top, mount.target.strip_prefix(&outer.target).ok()?)));
        let (holder, path) = enclosing.unwrap_or((&top, &mount.target));
        holder.add_directory(path)?;
        let own_top = TopLayer::new(stage.new_directory()?, &mount.overlay.layers);
        tops.push((mount, own_top));
    }

    let root = stage.overlay(&setup.root, &[top.path(), &setup.tool_layer])?;
    let detached = tops
        .iter()
        .map(|(mount, top)| stage.detached_overlay(mount, top.path()));
    Ok((root, detached.collect::<Result<_>>()?))
}
