//! A container under gVisor.
//!
//! No descriptor can leave gVisor, so the agent has two halves. This one stays outside as PID 1: it
//! makes the overlays and the network namespace, starts runsc, and answers the requests that need
//! a descriptor. The [`guest`] is PID 1 inside, and gets all others through the [`relay`].
//!
//! runsc has no more rights than a container's root, and a root folder that holds little besides
//! the container's files.

mod bundle;
pub mod guest;
mod relay;
mod runsc;

use std::fs::{self, File, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::mount::MsFlags;
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::unistd::{chdir, setsid};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

pub use self::relay::Notice;
use self::relay::Relay;
use crate::container::cgroup::Placement;
use crate::container::overlay::Stage;
use crate::container::{mount_overlays, mounts, namespaces, system};
use crate::failure::{Result, Step};
use crate::protocol::{Attached, Binding, Cgroup, GuestJob, Gvisor, Setup};
use crate::{TOOL_DIRECTORY, channel};

/// What runsc finds in its root folder.
const PROGRAM: &str = "runsc";
const ROOT: &str = "rootfs";
const CGROUP: &str = "cgroup";
/// Every volume and mounted image, each in a folder that the guest binds to its target.
const HUB: &str = "mounts";

/// Where the guest finds the hub, and its limits.
const GUEST_HUB: &str = "__modal/.mounts";
const GUEST_CGROUP: &str = "sys/fs/cgroup";

pub fn run(daemon: OwnedFd, setup: Setup, gvisor: &Gvisor) {
    let started = set_up(&daemon, &setup, gvisor);
    drop(setup);
    match started {
        Ok((relay, mounts, handles)) => {
            if channel::reply_with(&daemon, Ok((mounts, handles))) {
                relay.run(daemon);
            }
        }
        Err(failure) => _ = channel::reply::<()>(&daemon, Err(failure)),
    }
}

/// Attaches a detached overlay for `binding`, from within the mount namespace of the outer half.
pub fn add_to_hub(tree: &OwnedFd, binding: &Binding) -> Result<()> {
    mounts::place(tree, &Path::new("/").join(HUB).join(&binding.source))
}

fn set_up(
    daemon: &OwnedFd,
    setup: &Setup,
    gvisor: &Gvisor,
) -> Result<(Relay, Vec<Attached>, Vec<OwnedFd>)> {
    let owners = setup.confinement.owners;
    setsid().step("leaving the daemon's session")?;
    unshare(CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWIPC).creating("namespaces")?;
    let placement = Placement::open(&setup.cgroup, "")?;

    let mut stage = Stage::enter(&setup.stage)?;
    let (root, detached) = mount_overlays(&mut stage, setup, &[GUEST_HUB, GUEST_CGROUP])?;
    enter_folder_for_runsc(&mut stage, &root, &gvisor.runsc)?;
    system::mount_proc()?;
    let (user, sockets) = namespaces::enter_network(Path::new("proc"), owners)?;
    system::mount_dev(Path::new("dev"), owners)?;
    system::mount_sys()?;
    system::mount_cgroup(Path::new(CGROUP), &setup.cgroup, &mut stage)?;
    show_asked_limits(&mut stage, setup, gvisor)?;
    mounts::pivot()?;

    let bindings: Vec<_> = setup.mounts.iter().map(Binding::new).collect();
    for (tree, binding) in detached.iter().zip(&bindings) {
        add_to_hub(tree, binding)?;
    }
    drop(detached);
    bundle::write(setup, gvisor)?;
    let guest = runsc::start(setup, placement, &user)?;
    prctl::set_dumpable(false).step("hiding the agent from gVisor")?;
    runsc::answer::<()>(&guest, daemon)?;

    let relay = Relay::new(guest, user);
    let bind = |binding| {
        let answer = relay.ask(GuestJob::Bind(binding))?;
        runsc::answer::<(Attached, Vec<()>)>(&answer, daemon).map(|(attached, _)| attached)
    };
    let attached = bindings.into_iter().map(bind).collect::<Result<_>>()?;
    let mut handles = vec![pidfd_open(getpid(), PidfdFlags::empty()).step("opening a pidfd")?];
    handles.extend(sockets);
    Ok((relay, attached, handles))
}

/// Makes what will be runsc's root the working directory.
fn enter_folder_for_runsc(stage: &mut Stage, root: &Path, runsc: &Path) -> Result<()> {
    let folder = stage.new_directory()?;
    mounts::filesystem("tmpfs", &folder, MsFlags::MS_NOSUID, "mode=755,size=8m")?;
    chdir(&folder).step("entering runsc's root")?;
    for name in ["proc", "sys", "dev", "tmp", ROOT, CGROUP, HUB] {
        mounts::make_directory(Path::new(name))?;
    }
    File::create(PROGRAM).step("making room for runsc")?;
    mounts::bind_read_only(runsc, Path::new(PROGRAM))?;

    mounts::bind(root, Path::new(ROOT))?;
    let tool = PathBuf::from_iter([ROOT, TOOL_DIRECTORY]);
    mounts::bind_read_only(&tool, &tool)?;
    // gVisor makes up a missing /tmp, and then nothing written there reaches the overlay.
    let tmp = PathBuf::from_iter([ROOT, "tmp"]);
    if fs::create_dir(&tmp).is_ok() {
        fs::set_permissions(tmp, Permissions::from_mode(0o1777)).step("creating /tmp")?;
    }

    mounts::filesystem(
        "tmpfs",
        Path::new(HUB),
        MsFlags::MS_NOSUID,
        "mode=700,size=4k",
    )?;
    mounts::share(Path::new(HUB))
}

/// The cgroup's own figures also allow for gVisor's memory and threads.
fn show_asked_limits(stage: &mut Stage, setup: &Setup, gvisor: &Gvisor) -> Result<()> {
    let names = match setup.cgroup {
        Cgroup::V1(_) => ["memory/memory.limit_in_bytes", "pids/pids.max"],
        Cgroup::V2(_) => ["memory.max", "pids.max"],
    };
    for (name, limit) in names
        .into_iter()
        .zip([setup.memory_limit, gvisor.processes])
    {
        if let Some(limit) = limit {
            let shown = stage.new_path();
            fs::write(&shown, format!("{limit}\n")).step(format_args!("writing {name}"))?;
            mounts::bind_read_only(&shown, &Path::new(CGROUP).join(name))?;
        }
    }
    Ok(())
}
