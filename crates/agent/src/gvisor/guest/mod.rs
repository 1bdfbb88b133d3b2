//! PID 1 inside gVisor: starts processes, reaps all that end, and binds mounts from the hub.

mod bindings;
mod terminal;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;

use nix::mount::umount;
use nix::sys::signal::SigSet;
use nix::unistd::{Pid, dup2_stdin};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};
use sandlot_sys::Forked;

use self::bindings::Bindings;
use super::relay::Notice;
use crate::children::Children;
use crate::container::confine;
use crate::failure::{Result, Step};
use crate::protocol::{GuestJob, ProcessSpec, Progress, Request, SpawnFailure};
use crate::{channel, exec};

struct Guest {
    relay: OwnedFd,
    children: Children,
    bindings: Bindings,
}

/// What a newly forked child is to do.
type Task = Box<dyn FnOnce() -> i32>;

pub fn run() -> ExitCode {
    let mut guest = match Guest::new() {
        Ok(guest) => guest,
        Err(failure) => {
            channel::reply::<()>(io::stdin(), Err(failure));
            return ExitCode::FAILURE;
        }
    };
    channel::reply(&guest.relay, Ok(()));
    match guest.serve() {
        Ok(Some(task)) => {
            drop(guest);
            sandlot_sys::exit_now(task())
        }
        Ok(None) => ExitCode::SUCCESS,
        Err(_) => ExitCode::FAILURE,
    }
}

impl Guest {
    fn new() -> Result<Self> {
        // Unlike Linux, gVisor lets a signal from inside end PID 1.
        SigSet::all().thread_block().step("blocking signals")?;
        // Rust ignores SIGPIPE, and so would every program that we start.
        sandlot_sys::reset_signals();
        // gVisor covers an empty /tmp with a tmpfs, which no snapshot would hold.
        let _ = umount("/tmp");
        let (children, bindings) = (Children::watch()?, Bindings::open()?);
        let dropped = remove_capability_from_bounding_set(CapabilitySet::SYS_ADMIN);
        dropped.step("dropping capabilities")?;
        let take_channel = || {
            let relay = io::stdin().as_fd().try_clone_to_owned()?;
            dup2_stdin(File::open("/dev/null")?)?;
            io::Result::Ok(relay)
        };
        Ok(Self {
            relay: take_channel().step("taking over standard input")?,
            children,
            bindings,
        })
    }

    /// Returns in init when the relay has gone, and in each child as soon as it is forked.
    fn serve(&mut self) -> io::Result<Option<Task>> {
        loop {
            let mut watched = [
                PollFd::new(&self.relay, PollFlags::IN),
                PollFd::new(&self.children, PollFlags::IN),
            ];
            retry_on_intr(|| poll(&mut watched, None))?;
            let [requested, signalled] = watched.map(|fd| !fd.revents().is_empty());
            if signalled {
                for exited in self.children.reap(|_, _| {})? {
                    channel::send(&self.relay, &Notice::Exited(exited), &[])?;
                }
            }
            if requested {
                let Some((request, carried)) = channel::receive(&self.relay)? else {
                    return Ok(None);
                };
                if let Some(task) = self.handle(request, carried) {
                    return Ok(Some(task));
                }
            }
        }
    }

    fn handle(&mut self, request: Request, carried: Vec<OwnedFd>) -> Option<Task> {
        let mut carried = carried.into_iter();
        match request {
            Request::Spawn { id, process } => {
                let progress = carried.next()?;
                return match self.spawn(id, process, &progress, carried.collect()) {
                    Ok(task) => task,
                    Err(failure) => {
                        let report = Progress::Failed(SpawnFailure::Other(failure));
                        let _ = channel::send(progress, &report, &[]);
                        None
                    }
                };
            }
            Request::SignalGroup { id, pid, signal } => self.children.signal_group(id, pid, signal),
            Request::Guest(GuestJob::Bind(binding)) => {
                let unused = Notice::Released(binding.source.clone());
                if !channel::reply(carried.next()?, self.bindings.bind(binding)) {
                    let _ = channel::send(&self.relay, &unused, &[]);
                }
            }
            Request::Guest(GuestJob::Unbind {
                mount,
                inner_guards,
            }) => {
                let outcome = self.bindings.unbind(mount, &inner_guards).map(|source| {
                    let _ = channel::send(&self.relay, &Notice::Released(source), &[]);
                });
                channel::reply(carried.next()?, outcome);
            }
            Request::Guest(GuestJob::Export { path, named }) => {
                let (asker, archive) = (carried.next()?, File::from(carried.next()?));
                match fork() {
                    Ok(Some(_)) => {}
                    Ok(None) => {
                        return Some(Box::new(move || export(asker, &path, named, archive)));
                    }
                    Err(failure) => _ = channel::reply::<()>(asker, Err(failure)),
                }
            }
            Request::OpenSocket(_)
            | Request::OpenNamespace(_)
            | Request::HoldSockets
            | Request::ReleaseSockets => {}
        }
        None
    }

    fn spawn(
        &mut self,
        id: u64,
        process: ProcessSpec,
        progress: &OwnedFd,
        mut streams: Vec<OwnedFd>,
    ) -> Result<Option<Task>> {
        if let Some(size) = process.terminal {
            let [stream] = channel::exactly(streams).step("taking the streams")?;
            let (master, terminal) = terminal::open(size).step("opening a terminal")?;
            if fork()?.is_none() {
                return Ok(Some(Box::new(move || terminal::relay(master, stream))));
            }
            streams = vec![terminal];
        }
        let progress = progress.try_clone().step("starting a process")?;
        if let Some(pid) = fork()? {
            self.children.add(pid, id);
            let _ = channel::send(progress, &Progress::Forked { pid: pid.as_raw() }, &[]);
            return Ok(None);
        }
        Ok(Some(Box::new(move || {
            let failure = exec::run(&process, streams, &progress);
            let _ = channel::send(progress, &Progress::Failed(failure), &[]);
            127
        })))
    }
}

/// The child's pid, or nothing in the child.
fn fork() -> Result<Option<Pid>> {
    Ok(match sandlot_sys::fork().step("starting a process")? {
        Forked::Parent(pid) => Some(pid),
        Forked::Child => None,
    })
}

fn export(asker: OwnedFd, path: &std::path::Path, named: bool, archive: File) -> i32 {
    let prepared = confine::keep_only(confine::KEPT - CapabilitySet::NET_RAW)
        .and_then(|()| Ok(rustix::io::ioctl_fionbio(&archive, false)?));
    let packed = prepared.step("preparing to pack a folder");
    let pack = |()| match named {
        true => sandlot_tree::pack_named(path, archive),
        false => sandlot_tree::pack(path, archive),
    };
    channel::reply(asker, packed.map(pack));
    0
}
