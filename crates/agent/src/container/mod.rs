//! Setting a container up, in the order that the kernel demands.
//!
//! All mounts are made from the outer user namespace, which therefore owns the container's mount
//! namespace: no capability inside the sandbox's own user namespace can change them.

pub mod attach;
pub mod cgroup;
pub mod confine;
mod devices;
pub mod mount_table;
pub mod mounts;
pub mod namespaces;
mod nested;
pub mod overlay;
pub mod seccomp;
pub mod system;
pub mod top_layer;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::unistd::{chdir, sethostname, setsid};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use sandlot_sys::SeccompListener;

use self::cgroup::Placement;
use self::overlay::Stage;
use self::top_layer::TopLayer;
use crate::failure::{HostFeature, Result, Step};
use crate::init::Init;
use crate::protocol::{Attached, Confinement, Isolation, Mount, Owners, Setup};
use crate::{TOOL_DIRECTORY, channel, gvisor, intercept};

/// apt checks that it really has become `_apt`, which a pretended switch does not survive.
const APT_SETTINGS: &str = "/etc/apt/apt.conf.d";
const APT_AS_ROOT: &[u8] = b"APT::Sandbox::User \"root\";\n";

const SUBGROUP: &str = "containers";

/// A container that is set up, and what the daemon is told of it.
struct Started {
    init: Init,
    mounts: Vec<Attached>,
    /// Init's pidfd, and then the sockets of a new network namespace.
    handles: Vec<OwnedFd>,
}

pub fn run(daemon: OwnedFd, setup: Setup, namespaces: Vec<OwnedFd>) {
    let started = match setup.isolation.clone() {
        Isolation::Namespaces => set_up(&setup, namespaces),
        Isolation::Nested { docker_state } => nested::set_up(&setup, &docker_state),
        Isolation::Gvisor(gvisor) => return gvisor::run(daemon, setup, &gvisor, namespaces),
    };
    drop(setup);
    match started {
        Ok(started) => {
            if channel::reply_with(&daemon, Ok((started.mounts, started.handles))) {
                started.init.run(daemon);
            }
        }
        Err(failure) => _ = channel::reply::<()>(&daemon, Err(failure)),
    }
}

fn set_up(setup: &Setup, namespaces: Vec<OwnedFd>) -> Result<Started> {
    let Confinement {
        owners,
        may_nest,
        in_subgroup,
    } = setup.confinement;
    setsid().step("leaving the daemon's session")?;
    unshare(CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWIPC).creating("namespaces")?;
    // Docker's default seccomp filter may let a namespace be made, and then refuse its use.
    let named = sethostname(&setup.hostname);
    named.step_needing(Some(HostFeature::Namespaces), "setting the host name")?;
    let placement = Placement::open(&setup.cgroup, if in_subgroup { SUBGROUP } else { "" })?;

    let mut stage = Stage::enter(&setup.stage)?;
    let (root, detached) = mount_overlays(&mut stage, setup, &[])?;
    let lent = devices::open(&setup.devices)?;
    // Some two hundred calls name paths in the root, and each would walk the whole way to it.
    chdir(&root).step("entering the new root")?;
    system::mount_proc()?;

    let (user, sockets) = namespaces::enter_network(namespaces, Path::new("proc"), owners)?;
    let mut handles = vec![pidfd_open(getpid(), PidfdFlags::empty()).step("opening a pidfd")?];
    handles.extend(sockets);

    // Opened before /proc/sys turns read-only.
    let user_limits = File::open("proc/sys/user").step("opening /proc/sys/user")?;
    system::mount_rest(&mut stage, setup)?;
    mounts::pivot()?;
    devices::place(&lent, &setup.devices)?;
    let mut init = Init::new(placement)?;
    let mounts = detached.iter().zip(&setup.mounts);
    let mounts = mounts.map(|(tree, mount)| attach::attach(tree, mount));
    let mounts = mounts.collect::<Result<_>>()?;

    confine::join_user_namespace(user)?;
    if !may_nest {
        confine::forbid_user_namespaces(user_limits)?;
    }
    confine::drop_capabilities()?;
    init.intercept(load_filter(setup)?);
    prctl::set_dumpable(false).step("hiding init from its container")?;
    Ok(Started {
        init,
        mounts,
        handles,
    })
}

fn load_filter(setup: &Setup) -> Result<Option<SeccompListener>> {
    let mut intercepted = intercept::RENAMES.to_vec();
    if setup.mounts.iter().any(|mount| mount.refuse_hard_links) {
        intercepted.extend(intercept::LINKS);
    }
    seccomp::confine_container(setup.confinement, &intercepted)
}

/// Mounts the root, and builds the other overlays, which are placed once the root is `/`.
/// Of the `mount_points`, only an absolute one follows the image's links.
pub fn mount_overlays(
    stage: &mut Stage,
    setup: &Setup,
    mount_points: &[&str],
) -> Result<(PathBuf, Vec<OwnedFd>)> {
    let top = TopLayer::create(&setup.root)?;
    for directory in ["proc", "sys", "dev", TOOL_DIRECTORY] {
        top.force_directory(directory)?;
    }
    for path in mount_points {
        match path.starts_with('/') {
            true => top.add_directory(Path::new(path))?,
            false => top.force_directory(path)?,
        }
    }
    devices::add_mount_points(&top, &setup.devices)?;
    let hostname = format!("{}\n", setup.hostname);
    top.add_file(Path::new("/etc/hostname"), hostname.as_bytes())?;
    for (path, contents) in &setup.files {
        top.add_file(Path::new(path), contents)?;
    }
    for (path, target) in &setup.links {
        top.add_link(Path::new(path), target)?;
    }
    if setup.confinement.owners == Owners::Pretended
        && top.is_directory_below(Path::new(APT_SETTINGS))
    {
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
        tops.push((mount, TopLayer::create(&mount.overlay)?));
    }

    let root = stage.overlay(
        overlay::SOURCE,
        &setup.root,
        &[top.path(), &setup.tool_layer],
    )?;
    let detached = tops
        .iter()
        .map(|(mount, top)| stage.detached_overlay(mount, top.path()));
    Ok((root, detached.collect::<Result<_>>()?))
}
