//! Setting up a container of namespaces, in the order that the kernel demands.
//!
//! All mounts are made from the outer user namespace, which therefore owns the container's mount
//! namespace: no capability inside the sandbox's own user namespace can change them.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use nix::mount::MsFlags;
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::unistd::{chdir, sethostname, setsid};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use super::cgroup::Placement;
use super::overlay::Stage;
use super::{Started, attach, confine, devices, load_filter, mount_overlays};
use super::{mounts, namespaces, system};
use crate::failure::{HostFeature, Result, Step, log};
use crate::init::Init;
use crate::protocol::{Attached, Job, Owners, Setup};
use crate::{SYSTEM_DIRECTORIES, channel};

const SUBGROUP: &str = "containers";

pub(super) fn set_up(setup: &Setup) -> Result<Started> {
    let (mut prepared, handles) = Prepared::new(&setup.stage, setup.confinement.owners)?;
    let root = prepared.mount_root(setup)?;
    let (init, mounts) = prepared.enter(root, setup)?;
    Ok(Started {
        init,
        mounts,
        handles,
    })
}

/// Does what is the same for every container, and then waits for the job of being one.
pub fn run_spare(daemon: OwnedFd, stage: &Path, owners: Owners) {
    match set_up_spare(&daemon, stage, owners) {
        Ok(Some(init)) => init.run(daemon),
        Ok(None) => {}
        Err(failure) => _ = channel::reply::<()>(&daemon, Err(failure)),
    }
}

fn set_up_spare(daemon: &OwnedFd, stage: &Path, owners: Owners) -> Result<Option<Init>> {
    let (mut prepared, handles) = Prepared::new(stage, owners)?;
    let Ok(Some((Job::Container(setup), _))) = channel::receive(daemon) else {
        return Ok(None);
    };
    let root = prepared.mount_root(&setup)?;
    let reply = |mounts: Vec<Attached>| channel::reply_with(daemon, Ok((mounts, handles)));
    if !(setup.mounts.is_empty() && setup.devices.is_empty()) {
        let (init, mounts) = prepared.enter(root, &setup)?;
        return Ok(reply(mounts).then_some(init));
    }
    // The rest does not depend on the request, and has worked for an earlier container. So the
    // daemon can set the network up meanwhile. Its requests wait until init runs.
    if !reply(Vec::new()) {
        return Ok(None);
    }
    let entered = prepared
        .enter(root, &setup)
        .inspect_err(|failure| log(failure));
    Ok(entered.ok().map(|(init, _)| init))
}

/// The namespaces, and a /proc, /dev and /sys that wait in a folder of the stage.
struct Prepared {
    stage: Stage,
    system: PathBuf,
    user: OwnedFd,
    /// /proc/sys/user, opened before it turned read-only.
    user_limits: File,
}

/// A root that is complete, and is the working directory.
struct Root {
    placement: Placement,
    mounts: Vec<OwnedFd>,
    devices: Vec<OwnedFd>,
}

impl Prepared {
    /// Also returns the handles of [`Started`].
    fn new(stage: &Path, owners: Owners) -> Result<(Self, Vec<OwnedFd>)> {
        unshare(CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWIPC).creating("namespaces")?;
        let mut stage = Stage::enter_following_host(stage)?;
        let system = stage.new_directory()?;
        // Many calls name paths in it, and each would walk the whole way there.
        chdir(&system).step("entering the stage")?;
        for name in SYSTEM_DIRECTORIES {
            mounts::make_directory(Path::new(name))?;
        }
        system::mount_proc()?;
        let (user, sockets) = namespaces::enter_network(Path::new("proc"), owners)?;
        let mut handles = vec![pidfd_open(getpid(), PidfdFlags::empty()).step("opening a pidfd")?];
        handles.extend(sockets);

        let user_limits = File::open("proc/sys/user").step("opening /proc/sys/user")?;
        system::mount_dev(Path::new("dev"), owners)?;
        system::mount_sys()?;
        system::cover_host_files(&mut stage)?;
        let prepared = Self {
            stage,
            system,
            user,
            user_limits,
        };
        Ok((prepared, handles))
    }

    fn mount_root(&mut self, setup: &Setup) -> Result<Root> {
        setsid().step("leaving the daemon's session")?;
        mounts::set_propagation(MsFlags::MS_PRIVATE)?;
        // A container's seccomp filter may let a namespace be made, and then refuse its use.
        let named = sethostname(&setup.hostname);
        named.step_needing(Some(HostFeature::Namespaces), "setting the host name")?;
        let subgroup = if setup.confinement.in_subgroup {
            SUBGROUP
        } else {
            ""
        };
        let placement = Placement::open(&setup.cgroup, subgroup)?;

        let (root, mounts) = mount_overlays(&mut self.stage, setup, &[])?;
        let devices = devices::open(&setup.devices)?;
        chdir(&root).step("entering the new root")?;
        if setup.confinement.may_nest {
            system::mount_uncovered_proc()?;
        }
        for name in SYSTEM_DIRECTORIES {
            mounts::relocate(&self.system.join(name), Path::new(name))?;
        }
        system::mount_rest(&mut self.stage, setup)?;
        Ok(Root {
            placement,
            mounts,
            devices,
        })
    }

    fn enter(self, root: Root, setup: &Setup) -> Result<(Init, Vec<Attached>)> {
        mounts::pivot()?;
        devices::place(&root.devices, &setup.devices)?;
        let mut init = Init::new(root.placement)?;
        let mounts = root.mounts.iter().zip(&setup.mounts);
        let mounts = mounts.map(|(tree, mount)| attach::attach(tree, mount));
        let mounts = mounts.collect::<Result<_>>()?;

        confine::join_user_namespace(self.user)?;
        if !setup.confinement.may_nest {
            confine::forbid_user_namespaces(self.user_limits)?;
        }
        confine::drop_capabilities()?;
        init.intercept(load_filter(setup)?);
        prctl::set_dumpable(false).step("hiding init from its container")?;
        Ok((init, mounts))
    }
}
