//! The one process that a daemon starts, and from which every job is forked.
//!
//! It lives in the *outer* user namespace, where ids are a container's ids and mounts are allowed,
//! so all that follows is the same whoever started the daemon. A fork of this small process costs
//! far less than a program started by a daemon with thousands of descriptors.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;

use nix::mount::MsFlags;
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::signal::SigSet;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Gid, Uid, chdir, dup2_stdin, setresgid, setresuid};
use sandlot_sys::Forked;
use serde::Serialize;

use crate::container::mounts::set_propagation;
use crate::container::seccomp;
use crate::failure::{Result, Step};
use crate::protocol::{Job, Reply};
use crate::{channel, container, worker};

/// Serves the daemon at the other end of standard input.
///
/// The launcher replies once it has its namespace and awaits `()`, which says that the ids are
/// mapped. After that, each `()` carries the socket of a new job.
pub fn run() -> ExitCode {
    let Ok(daemon) = take_channel() else {
        return ExitCode::FAILURE;
    };
    let entered = unshare(CloneFlags::CLONE_NEWUSER).step("creating a user namespace");
    if !report(&daemon, entered) || !matches!(channel::receive(&daemon), Ok(Some(((), _)))) {
        return ExitCode::FAILURE;
    }
    if !report(&daemon, settle_in()) {
        return ExitCode::FAILURE;
    }
    sandlot_sys::reap_children_automatically();
    while let Ok(Some(((), sockets))) = channel::receive(&daemon) {
        let Ok([socket]) = channel::exactly(sockets) else {
            continue;
        };
        match sandlot_sys::fork_init().step("creating a PID namespace") {
            Ok(Forked::Parent(_)) => {}
            Ok(Forked::Child) => {
                drop(daemon);
                run_job(socket);
                sandlot_sys::exit_now(0)
            }
            Err(failure) => {
                // Closing a socket with its job unread would reset it, and lose the reason.
                let _ = channel::receive::<Job>(&socket);
                report::<()>(&socket, Err(failure));
            }
        }
    }
    // Each job ends when its own socket closes. Outliving them leaves no zombie to the host's init.
    let _ = nix::sys::wait::wait();
    ExitCode::SUCCESS
}

fn take_channel() -> io::Result<OwnedFd> {
    sandlot_sys::close_inherited_descriptors()?;
    let daemon = io::stdin().as_fd().try_clone_to_owned()?;
    dup2_stdin(File::open("/dev/null")?)?;
    Ok(daemon)
}

/// Sends the outcome of a step, and says whether it is worth going on.
fn report<T: Serialize>(socket: &OwnedFd, outcome: Reply<T>) -> bool {
    channel::send(socket, &outcome, &[]).is_ok() && outcome.is_ok()
}

fn settle_in() -> Result<()> {
    let (user, group) = (Uid::from_raw(0), Gid::from_raw(0));
    setresgid(group, group, group).step("becoming a container's root group")?;
    setresuid(user, user, user).step("becoming a container's root user")?;
    // A change of user clears this, and would leave our own files in /proc to the host's root.
    prctl::set_dumpable(true).step("taking over our files in /proc")?;
    prctl::set_name(c"sandlot-agent").step("naming the process")?;
    unshare(CloneFlags::CLONE_NEWNS).step("creating a mount namespace")?;
    set_propagation(MsFlags::MS_SLAVE)?;
    SigSet::empty()
        .thread_set_mask()
        .step("unmasking signals")?;
    sandlot_sys::reset_signals();
    umask(Mode::empty());
    chdir("/").step("leaving the daemon's folder")?;
    seccomp::confine_launcher()
}

fn run_job(socket: OwnedFd) {
    sandlot_sys::keep_ended_children();
    let Ok(Some((job, descriptors))) = channel::receive(&socket) else {
        return;
    };
    match job {
        Job::Container(setup) => container::run(socket, *setup, descriptors),
        Job::Tree {
            request,
            stdin,
            stdout,
        } => {
            let outcome = worker::tree(&socket, request, [stdin, stdout], descriptors);
            report(&socket, outcome);
        }
        Job::Attach { stage, mount } => {
            report(&socket, worker::attach(&stage, &mount, descriptors));
        }
        Job::Detach { target } => {
            report(&socket, worker::detach(&target, descriptors));
        }
        Job::Export { path } => {
            report(&socket, worker::export(&socket, &path, descriptors));
        }
        Job::MountDisk { path, bytes } => {
            report(&socket, worker::mount_disk(&path, bytes, descriptors));
        }
    }
}
