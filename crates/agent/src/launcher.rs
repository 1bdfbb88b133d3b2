//! The one process that a daemon starts, and from which every job is forked.
//!
//! It lives in the *outer* user namespace, where ids are a container's ids and mounts are allowed,
//! so all that follows is the same whoever started the daemon. A fork of this small process costs
//! far less than a program started by a daemon with thousands of descriptors.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;

use nix::errno::Errno;
use nix::mount::MsFlags;
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Gid, Uid, chdir, dup2_stdin, setresgid, setresuid};
use sandlot_sys::Forked;

use crate::channel::{self, reply, reply_with};
use crate::container::mounts::set_propagation;
use crate::container::seccomp;
use crate::failure::{Result, Step, log};
use crate::protocol::{Job, Namespace};
use crate::{container, init, worker};

/// A service manager sends these to all of a service's processes at once. The daemon still needs
/// jobs then, to commit volumes, and it ends the launcher afterwards.
const STOP_SIGNALS: [Signal; 4] = [
    Signal::SIGTERM,
    Signal::SIGINT,
    Signal::SIGHUP,
    Signal::SIGQUIT,
];

/// Serves the daemon at the other end of standard input. Each message is `()`.
///
/// 1. The first carries the user and mount namespace of the launcher that this one replaces, if
///    there was one. The launcher replies once it is in its user namespace.
/// 2. The second says that the ids are mapped, and carries the queue of jobs. The reply carries the
///    two namespaces.
/// 3. From then on, each message in the queue carries the socket of a new job.
pub fn run() -> ExitCode {
    match start().and_then(serve) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            log(format_args!("the launcher failed: {failure}"));
            ExitCode::FAILURE
        }
    }
}

/// Returns the queue, or nothing if the daemon has given up or been told of a failure.
fn start() -> Result<Option<OwnedFd>> {
    let daemon = take_channel().step("taking over standard input")?;
    let receive = || channel::receive::<()>(&daemon).step("reading from the daemon");
    let Some(((), namespaces)) = receive()? else {
        return Ok(None);
    };
    let [user, mounts] = channel::exactly(namespaces).map_or([None, None], |both| both.map(Some));
    let entered = match user {
        Some(user) => setns(user, CloneFlags::CLONE_NEWUSER).step("joining the user namespace"),
        None => unshare(CloneFlags::CLONE_NEWUSER).creating("a user namespace"),
    };
    if !reply(&daemon, entered) {
        return Ok(None);
    }
    let Some(((), mut queue)) = receive()? else {
        return Ok(None);
    };
    let is_ready = reply_with(&daemon, set_up(mounts).map(|namespaces| ((), namespaces)));
    Ok(queue.pop().filter(|_| is_ready))
}

fn take_channel() -> io::Result<OwnedFd> {
    sandlot_sys::close_inherited_descriptors()?;
    let daemon = io::stdin().as_fd().try_clone_to_owned()?;
    dup2_stdin(File::open("/dev/null")?)?;
    Ok(daemon)
}

/// Returns the launcher's user and mount namespace.
fn set_up(mounts: Option<OwnedFd>) -> Result<Vec<OwnedFd>> {
    let (user, group) = (Uid::from_raw(0), Gid::from_raw(0));
    setresgid(group, group, group).step("becoming a container's root group")?;
    setresuid(user, user, user).step("becoming a container's root user")?;
    // A change of user clears this, and would leave our own files in /proc to the host's root.
    prctl::set_dumpable(true).step("taking over our files in /proc")?;
    prctl::set_name(c"sandlot-agent").step("naming the process")?;
    if let Some(mounts) = mounts {
        container::mounts::join(mounts)?;
    } else {
        unshare(CloneFlags::CLONE_NEWNS).creating("a mount namespace")?;
        set_propagation(MsFlags::MS_SLAVE)?;
    }
    let masked = SigSet::from_iter(STOP_SIGNALS).thread_set_mask();
    masked.step("masking signals")?;
    sandlot_sys::reset_signals();
    umask(Mode::empty());
    chdir("/").step("leaving the daemon's folder")?;
    seccomp::confine_launcher()?;
    let namespaces = [Namespace::User, Namespace::Mount];
    namespaces.into_iter().map(init::open_namespace).collect()
}

fn serve(queue: Option<OwnedFd>) -> Result<()> {
    let Some(queue) = queue else {
        return Ok(());
    };
    sandlot_sys::reap_children_automatically();
    while let Some(((), sockets)) = channel::receive(&queue).step("reading the queue of jobs")? {
        let [socket] = channel::exactly(sockets).step("reading the queue of jobs")?;
        match sandlot_sys::fork_init().creating("a PID namespace") {
            Ok(Forked::Parent(_)) => {}
            Ok(Forked::Child) => {
                drop(queue);
                run_job(socket);
                sandlot_sys::exit_now(0)
            }
            Err(failure) => {
                // The job may not have been sent yet. Closing the socket with it unread would reset
                // the socket and lose the reason, so it is refused from now on, and dropped.
                let _ = rustix::net::shutdown(&socket, rustix::net::Shutdown::Read);
                let _ = channel::receive::<Job>(&socket);
                reply::<()>(&socket, Err(failure));
            }
        }
    }
    // Each job ends when its own socket closes. Outliving them leaves no zombie to the host's init.
    while nix::sys::wait::wait() == Err(Errno::EINTR) {}
    Ok(())
}

fn run_job(socket: OwnedFd) {
    sandlot_sys::keep_ended_children();
    match channel::receive(&socket).step("reading a job") {
        Ok(Some((job, descriptors))) => dispatch(socket, job, descriptors),
        Ok(None) => {}
        Err(failure) => log(failure),
    }
}

fn dispatch(socket: OwnedFd, job: Job, descriptors: Vec<OwnedFd>) {
    match job {
        Job::Container(setup) => container::run(socket, *setup),
        Job::Prepare { stage, owners } => container::plain::run_spare(socket, &stage, owners),
        Job::Tree {
            request,
            stdin,
            stdout,
        } => {
            let outcome = worker::tree(&socket, request, [stdin, stdout], descriptors);
            reply(&socket, outcome);
        }
        Job::Mount(job) => _ = reply(&socket, worker::mount(&job, descriptors)),
        Job::MountForGuest(job) => _ = reply(&socket, worker::mount_for_guest(&job, descriptors)),
        Job::Unmount {
            mount,
            inner_guards,
        } => _ = reply(&socket, worker::unmount(mount, &inner_guards, descriptors)),
        Job::Export { path, named } => {
            _ = reply(&socket, worker::export(&socket, &path, named, descriptors))
        }
        Job::ListProcesses => _ = reply(&socket, worker::list_processes(&socket, descriptors)),
        Job::MountDisk { path, bytes } => {
            reply(&socket, worker::mount_disk(&path, bytes, descriptors));
        }
        Job::SaveDockerState { state, upper } => {
            reply(
                &socket,
                worker::save_docker_state(&socket, state.as_deref(), &upper),
            );
        }
        Job::RemoveSubgroups(groups) => {
            let remove = |group: &std::path::PathBuf| container::cgroup::remove_subgroups(group);
            reply(&socket, groups.iter().try_for_each(remove));
        }
        Job::OpenRouteSocket => {
            let opened = worker::open_route_socket(descriptors);
            reply_with(&socket, opened.map(|socket| ((), vec![socket])));
        }
    }
}
