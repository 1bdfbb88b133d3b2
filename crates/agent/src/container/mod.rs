//! Setting a container up: the choice of how, and the steps that all ways share.

pub mod attach;
pub mod cgroup;
pub mod confine;
mod devices;
pub mod mount_table;
pub mod mounts;
pub mod namespaces;
mod nested;
pub mod overlay;
pub mod plain;
pub mod seccomp;
pub mod system;
pub mod top_layer;

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use sandlot_sys::SeccompListener;

use self::overlay::Stage;
use self::top_layer::TopLayer;
use crate::failure::Result;
use crate::init::Init;
use crate::protocol::{Attached, Isolation, Mount, Owners, Setup};
use crate::{TOOL_DIRECTORY, channel, gvisor, intercept};

/// apt checks that it really has become `_apt`, which a pretended switch does not survive.
const APT_SETTINGS: &str = "/etc/apt/apt.conf.d";
const APT_AS_ROOT: &[u8] = b"APT::Sandbox::User \"root\";\n";

/// A container that is set up, and what the daemon is told of it.
struct Started {
    init: Init,
    mounts: Vec<Attached>,
    /// Init's pidfd, and then the sockets of a new network namespace.
    handles: Vec<OwnedFd>,
}

pub fn run(daemon: OwnedFd, setup: Setup) {
    let started = match setup.isolation.clone() {
        Isolation::Namespaces => plain::set_up(&setup),
        Isolation::Nested { docker_state } => nested::set_up(&setup, &docker_state),
        Isolation::Gvisor(gvisor) => return gvisor::run(daemon, setup, &gvisor),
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
    // In the tool's layer it belongs to the daemon's user, whom the container does not know.
    top.force_directory(TOOL_DIRECTORY)?;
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
