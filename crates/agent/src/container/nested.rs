//! A container in which Docker runs.
//!
//! Its root has every capability in its user namespace, which owns a mount, a network and a cgroup
//! namespace of its own. What must hold against it lies one level further out: the egress rules in
//! an outer network namespace, the limits on a cgroup above the one that it sees, and read-only
//! mounts on filesystems that belong to the outer user namespace.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::mount::MsFlags;
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::unistd::{chdir, sethostname, setsid};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use super::cgroup::{ForkResult, Placement};
use super::overlay::Stage;
use super::{Started, attach, confine, devices, mount_overlays, mounts, namespaces, system};
use crate::failure::{Result, Step};
use crate::init::{self, Init};
use crate::protocol::{Cgroup, DOCKER_ARCHIVE, NETWORK_SOCKETS, Reply, Setup};
use crate::{TOOL_DIRECTORY, channel};

/// Docker's overlays cannot lie on ours, so this is a plain folder.
const DOCKER_ROOT: &str = "/var/lib/docker";
/// The child of the sandbox's cgroup that the container sees as the root.
const DELEGATED: &str = "workload";
/// On v2, a group that passes controllers on holds no process. Docker's own images use this name.
const LEAF: &str = "workload/init";

pub(super) fn set_up(setup: &Setup, docker_state: &Path) -> Result<Started> {
    let owners = setup.confinement.owners;
    setsid().step("leaving the daemon's session")?;
    let (at_root, leaf) = delegate_cgroup(&setup.cgroup)?;

    let mut stage = Stage::enter(&setup.stage)?;
    let (root, detached) = mount_overlays(&mut stage, setup, &[DOCKER_ROOT])?;
    mounts::make_directory(docker_state)?;
    let docker_state = mounts::clone(docker_state)?;
    let lent = devices::open(&setup.devices)?;
    chdir(&root).step("entering the new root")?;
    system::mount_proc()?;

    unshare(CloneFlags::CLONE_NEWNET).creating("a network namespace")?;
    let mut handles = vec![pidfd_open(getpid(), PidfdFlags::empty()).step("opening a pidfd")?];
    for kind in NETWORK_SOCKETS {
        handles.push(init::open_socket(kind)?);
    }
    let (user, _) = namespaces::enter_network(Path::new("proc"), owners)?;

    system::mount_dev(Path::new("dev"), owners)?;
    // `docker run --privileged` needs a writable one. Its files are the host's root's all the same.
    mounts::filesystem("sysfs", Path::new("sys"), system::INERT, "")
        .or_else(|_| system::mount_sys())?;
    mount_cgroup(Path::new("sys/fs/cgroup"), &setup.cgroup)?;
    mounts::bind_read_only(Path::new(TOOL_DIRECTORY), Path::new(TOOL_DIRECTORY))?;
    let meminfo = (setup.memory_limit).map(|limit| system::write_meminfo(&mut stage, limit));
    let meminfo = meminfo.map(|path| mounts::clone(&path?)).transpose()?;
    mounts::pivot()?;
    // Copies the folder up, so that a snapshot can put Docker's files there.
    let folder = Path::new(DOCKER_ARCHIVE).parent().unwrap_or(Path::new("/"));
    chown(folder, Some(0), None).step("making room for Docker's files")?;
    mounts::place(&docker_state, Path::new(DOCKER_ROOT))?;
    devices::place(&lent, &setup.devices)?;

    // The kernel locks the mounts made so far. A locked mount cannot be replaced, and one over a
    // part of /proc would keep Docker from mounting another.
    confine::join_user_namespace(user)?;
    let own = CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWIPC;
    unshare(own).creating("namespaces")?;
    sethostname(&setup.hostname).step("setting the host name")?;
    if let Some(meminfo) = meminfo {
        mounts::attach(&meminfo, Path::new("/proc/meminfo"))?;
    }
    let mounts = detached.iter().zip(&setup.mounts);
    let mounts = mounts.map(|(tree, mount)| attach::attach(tree, mount));
    let mounts = mounts.collect::<Result<_>>()?;

    let mut init = Init::new(finish_cgroup(&setup.cgroup, at_root, leaf)?)?;
    init.intercept(super::load_filter(setup)?);
    prctl::set_dumpable(false).step("hiding init from its container")?;
    Ok(Started {
        init,
        mounts,
        handles,
    })
}

/// Makes the container's groups, which belong to its root since we do. Returns the way into the
/// topmost, and on v2 the way into the one for its processes.
fn delegate_cgroup(cgroup: &Cgroup) -> Result<(Placement, Option<Placement>)> {
    let Cgroup::V2(group) = cgroup else {
        return Ok((Placement::open(cgroup, DELEGATED)?, None));
    };
    let pass_on = || {
        let controllers = fs::read_to_string(group.join("cgroup.controllers"))?;
        let enabled = controllers.split_whitespace().map(|it| format!("+{it} "));
        fs::write(
            group.join("cgroup.subtree_control"),
            String::from_iter(enabled),
        )
    };
    pass_on().step("passing cgroup controllers on")?;
    let at_root = Placement::open(cgroup, DELEGATED)?;
    Ok((at_root, Some(Placement::open(cgroup, LEAF)?)))
}

fn mount_cgroup(target: &Path, cgroup: &Cgroup) -> Result<()> {
    match cgroup {
        Cgroup::V2(group) => mounts::bind(&group.join(DELEGATED), target),
        Cgroup::V1(groups) => {
            mounts::filesystem("tmpfs", target, MsFlags::MS_NOSUID, "mode=755")?;
            groups.iter().try_for_each(|(controller, group)| {
                let point = target.join(controller);
                mounts::make_directory(&point)?;
                mounts::bind(&group.join(DELEGATED), &point)
            })
        }
    }
}

/// Readies the cgroup namespace, and returns the way in for the container's processes.
fn finish_cgroup(cgroup: &Cgroup, root: Placement, leaf: Option<Placement>) -> Result<Placement> {
    let step = "creating a cgroup namespace";
    let (ours, theirs) = channel::pair().step(step)?;
    // A cgroup namespace starts at the group of the process that makes it, so a child goes there.
    if let ForkResult::Child { placed } = root.fork()? {
        let opened = root.enter(placed).and_then(|()| {
            if let Cgroup::V1(delegated) = cgroup {
                show_other_hierarchies(delegated);
            }
            File::open("/proc/self/ns/cgroup").step(step)
        });
        init::hand_over(theirs, opened.map(OwnedFd::from));
        sandlot_sys::exit_now(0)
    }
    drop(theirs);
    let answer = channel::receive::<Reply<()>>(ours).step(step)?;
    let (reply, carried) = answer.ok_or(Errno::ESRCH).step(step)?;
    reply?;
    let [namespace] = channel::exactly(carried).step(step)?;
    Ok(leaf.map_or(root, |leaf| leaf.in_namespace(namespace)))
}

/// containerd measures a container only if every v1 hierarchy is mounted, and runc wants a group in
/// each that is beneath /sys/fs/cgroup. So those that the sandbox has no group in go elsewhere.
/// The freezer must stay among them, since a process that it has frozen cannot be killed.
fn show_other_hierarchies(delegated: &[(String, PathBuf)]) {
    let is_delegated = |name| delegated.iter().any(|(own, _)| own == name);
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let hierarchies = memberships
        .lines()
        .filter_map(|line| line.split(':').nth(1));
    for names in hierarchies.filter(|it| !it.is_empty() && !it.split(',').any(is_delegated)) {
        let point = Path::new("/dev/.cgroup").join(names.trim_start_matches("name="));
        let _ = mounts::make_directory(&point)
            .and_then(|()| mounts::filesystem("cgroup", &point, MsFlags::MS_RDONLY, names));
    }
}
