//! A container's PID 1: starts processes, reaps all that end, and exits when the daemon hangs up.
//!
//! It never waits for a child, which the workload could stop or its limits could throttle. As PID 1
//! with no handlers, it cannot be signalled from inside.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::{AddressFamily, SocketFlags, SocketType, netlink, socket_with};
use sandlot_sys::{Notification, SeccompListener};

use crate::children::Children;
use crate::container::cgroup::{ForkResult, Placement};
use crate::failure::{Result, Step, log};
use crate::held_sockets::HeldSockets;
use crate::intercept::Interceptor;
use crate::protocol::{Event, Namespace, ProcessSpec, Progress, Request, SocketKind, SpawnFailure};
use crate::{channel, exec, intercept};

pub const OOM_SCORE: &str = "/proc/self/oom_score_adj";
/// When the host runs out of memory, the kernel picks a workload before anything else.
pub const WORKLOAD_OOM_SCORE: &[u8] = b"1000";

pub struct Init {
    placement: Placement,
    children: Children,
    oom_score: File,
    own_oom_score: Vec<u8>,
    interceptor: Option<Interceptor>,
    held: HeldSockets,
}

/// What a newly forked child has left to do.
struct Child {
    placed: bool,
    task: Task,
}

enum Task {
    Exec {
        process: ProcessSpec,
        progress: OwnedFd,
        streams: Vec<OwnedFd>,
    },
    Help(Notification),
}

impl Init {
    pub fn new(placement: Placement) -> Result<Self> {
        Ok(Self {
            placement,
            children: Children::watch()?,
            oom_score: File::options()
                .write(true)
                .open(OOM_SCORE)
                .step(OOM_SCORE)?,
            own_oom_score: fs::read(OOM_SCORE).step(OOM_SCORE)?,
            interceptor: None,
            held: HeldSockets::default(),
        })
    }

    pub fn intercept(&mut self, listener: Option<SeccompListener>) {
        self.interceptor = listener.map(Interceptor::new);
    }

    pub fn run(mut self, daemon: OwnedFd) {
        let child = match self.serve(&daemon) {
            Ok(Some(child)) => child,
            Err(error) if !channel::has_hung_up(&error) => {
                return log(format_args!("a container's init failed: {error}"));
            }
            _ => return,
        };
        // A path through /proc/self/fd must find nothing of init's, least of all a host's folder.
        drop((daemon, self.children, self.oom_score));
        drop((self.interceptor, self.held));
        match (child.task, self.placement.enter(child.placed)) {
            (Task::Help(call), Ok(())) => intercept::help(&call),
            (Task::Help(_), Err(_)) => sandlot_sys::exit_now(0),
            (
                Task::Exec {
                    process,
                    progress,
                    streams,
                },
                entered,
            ) => {
                let failure = match entered {
                    Ok(()) => exec::run(&process, streams, &progress),
                    Err(failure) => SpawnFailure::Other(failure),
                };
                let _ = channel::send(&progress, &Progress::Failed(failure), &[]);
                sandlot_sys::exit_now(127)
            }
        }
    }

    /// Returns in init when the daemon has gone, and in each child as soon as it is forked.
    fn serve(&mut self, daemon: &OwnedFd) -> std::io::Result<Option<Child>> {
        loop {
            let [called, requested, signalled, has_traffic] = self.wait(daemon)?;
            // First, since a signal can interrupt a call until it has been received.
            if let Some(interceptor) = self.interceptor.as_mut().filter(|_| called) {
                interceptor.receive();
            }
            // Before any exit, so that the daemon can tell what an ended command tried to reach.
            if has_traffic {
                self.held.release(daemon)?;
            }
            if signalled {
                self.reap(daemon)?;
            }
            if requested {
                let Some((request, descriptors)) = channel::receive(daemon)? else {
                    return Ok(None);
                };
                if let Some(child) = self.handle(daemon, request, descriptors)? {
                    return Ok(Some(child));
                }
            }
            if let Some(child) = self.start_helper() {
                return Ok(Some(child));
            }
        }
    }

    /// Whether there is an intercepted call, a request, an ended child, and traffic.
    fn wait(&self, daemon: &OwnedFd) -> std::io::Result<[bool; 4]> {
        let calls = match &self.interceptor {
            Some(interceptor) => PollFd::new(interceptor, PollFlags::IN),
            None => PollFd::new(daemon, PollFlags::empty()),
        };
        let mut watched = vec![
            calls,
            PollFd::new(daemon, PollFlags::IN),
            PollFd::new(&self.children, PollFlags::IN),
        ];
        watched.extend(
            self.held
                .watched()
                .iter()
                .map(|it| PollFd::new(it, PollFlags::IN)),
        );
        retry_on_intr(|| poll(&mut watched, None))?;
        let any = |some: &[PollFd]| some.iter().any(|fd| !fd.revents().is_empty());
        Ok([0..1, 1..2, 2..3, 3..watched.len()].map(|range| any(&watched[range])))
    }

    fn start_helper(&mut self) -> Option<Child> {
        loop {
            let call = self.interceptor.as_mut()?.next_call()?;
            let helper = match self.fork() {
                Ok(ForkResult::Child { placed }) => {
                    let task = Task::Help(call);
                    return Some(Child { placed, task });
                }
                Ok(ForkResult::Parent(pid)) => Some(pid),
                Err(_) => None,
            };
            self.interceptor.as_mut()?.forked(call, helper);
        }
    }

    fn fork(&self) -> Result<ForkResult> {
        // The child inherits the score. It could not set its own, as it is not dumpable.
        let _ = self.oom_score.write_at(WORKLOAD_OOM_SCORE, 0);
        let forked = self.placement.fork();
        if !matches!(forked, Ok(ForkResult::Child { .. })) {
            let _ = self.oom_score.write_at(&self.own_oom_score, 0);
        }
        forked
    }

    fn reap(&mut self, daemon: &OwnedFd) -> std::io::Result<()> {
        let helper_ended = |pid, exit| {
            if let Some(interceptor) = &mut self.interceptor {
                interceptor.reaped(pid, exit);
            }
        };
        let ended = self.children.reap(helper_ended)?;
        (ended.into_iter()).try_for_each(|it| channel::send(daemon, &Event::Exited(it), &[]))
    }

    fn handle(
        &mut self,
        daemon: &OwnedFd,
        request: Request,
        descriptors: Vec<OwnedFd>,
    ) -> std::io::Result<Option<Child>> {
        let mut descriptors = descriptors.into_iter();
        let mut asker = || descriptors.next().ok_or(std::io::ErrorKind::InvalidData);
        match request {
            Request::Spawn { id, process } => {
                let progress = asker()?;
                return Ok(self.spawn(id, process, progress, descriptors.collect()));
            }
            Request::SignalGroup { id, pid, signal } => self.children.signal_group(id, pid, signal),
            Request::OpenSocket(kind) => hand_over(asker()?, open_socket(kind)),
            Request::OpenNamespace(kind) => hand_over(asker()?, open_namespace(kind)),
            Request::HoldSockets => self.held = HeldSockets::new(descriptors.collect()),
            Request::ReleaseSockets => self.held.release(daemon)?,
            Request::Guest(_) => {}
        }
        Ok(None)
    }

    fn spawn(
        &mut self,
        id: u64,
        process: ProcessSpec,
        progress: OwnedFd,
        streams: Vec<OwnedFd>,
    ) -> Option<Child> {
        let report = match self.fork() {
            Ok(ForkResult::Child { placed }) => {
                let task = Task::Exec {
                    process,
                    progress,
                    streams,
                };
                return Some(Child { placed, task });
            }
            Ok(ForkResult::Parent(pid)) => {
                self.children.add(pid, id);
                Progress::Forked { pid: pid.as_raw() }
            }
            Err(failure) => Progress::Failed(SpawnFailure::Other(failure)),
        };
        let _ = channel::send(&progress, &report, &[]);
        None
    }
}

/// Whoever asked may have stopped waiting, which is no concern of init's.
pub fn hand_over(asker: OwnedFd, opened: Result<OwnedFd>) {
    channel::reply_with(asker, opened.map(|descriptor| ((), vec![descriptor])));
}

pub fn open_socket(kind: SocketKind) -> Result<OwnedFd> {
    let (family, style, protocol) = match kind {
        SocketKind::NetlinkRoute => (AddressFamily::NETLINK, SocketType::RAW, None),
        SocketKind::NetlinkNetfilter => (
            AddressFamily::NETLINK,
            SocketType::RAW,
            Some(netlink::NETFILTER),
        ),
        SocketKind::Tcp => (AddressFamily::INET, SocketType::STREAM, None),
        SocketKind::Udp => (AddressFamily::INET, SocketType::DGRAM, None),
    };
    socket_with(family, style, SocketFlags::CLOEXEC, protocol)
        .step(format_args!("opening a {kind:?} socket"))
}

pub fn open_namespace(kind: Namespace) -> Result<OwnedFd> {
    let path = match kind {
        Namespace::User => "/proc/self/ns/user",
        Namespace::Network => "/proc/self/ns/net",
        Namespace::Mount => "/proc/self/ns/mnt",
    };
    File::open(path).map(OwnedFd::from).step(path)
}
