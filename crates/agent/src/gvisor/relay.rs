//! Passes the daemon's requests into gVisor, and the guest's notices out.
//!
//! The workload shares the guest's kernel, so no notice is trusted. Answers go straight from the
//! guest to the daemon, on the socket that each request carries.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use nix::mount::{MntFlags, umount2};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use serde::{Deserialize, Serialize};

use super::HUB;
use crate::channel;
use crate::failure::{Result, Step, log};
use crate::init::{hand_over, open_namespace, open_socket};
use crate::protocol::{Event, Exited, GuestJob, Namespace, Progress, Request, SpawnFailure};

/// What the guest says unasked.
#[derive(Serialize, Deserialize)]
pub enum Notice {
    Exited(Exited),
    /// It has no more use for this entry of the hub.
    Released(String),
}

pub struct Relay {
    guest: OwnedFd,
    user_namespace: OwnedFd,
}

impl Relay {
    pub fn new(guest: OwnedFd, user_namespace: OwnedFd) -> Self {
        Self {
            guest,
            user_namespace,
        }
    }

    /// Returns the socket on which the guest will answer.
    pub fn ask(&self, job: GuestJob) -> Result<OwnedFd> {
        let (answer, theirs) = channel::pair().step("opening a channel to gVisor")?;
        let sent = channel::send(&self.guest, &Request::Guest(job), &[theirs.as_fd()]);
        sent.step("writing to gVisor").map(|()| answer)
    }

    /// Returns when the daemon or the guest has gone.
    pub fn run(self, daemon: OwnedFd) {
        let ends = Arc::new((self, daemon));
        let shared = ends.clone();
        // In a thread, since a guest that reads nothing must not hide the daemon's end.
        let requests = std::thread::Builder::new().spawn::<_, ()>(move || {
            report(shared.0.pass_requests(&shared.1));
            sandlot_sys::exit_now(0)
        });
        report(requests.and_then(|_| ends.0.pass_notices(&ends.1)));
    }

    fn pass_requests(&self, daemon: &OwnedFd) -> io::Result<()> {
        while let Some((request, mut carried)) = channel::receive(daemon)? {
            let opened = match &request {
                Request::OpenSocket(kind) => open_socket(*kind),
                Request::OpenNamespace(Namespace::User) => {
                    (self.user_namespace.try_clone()).step("opening the user namespace")
                }
                Request::OpenNamespace(kind) => open_namespace(*kind),
                Request::Spawn { process, .. } if process.terminal.is_some() => {
                    if let Some(stream) = carried.first().and_then(open_terminal_stream) {
                        carried.push(stream);
                        self.forward(&request, &carried)?;
                    }
                    continue;
                }
                _ => {
                    self.forward(&request, &carried)?;
                    continue;
                }
            };
            if let Some(asker) = carried.pop() {
                hand_over(asker, opened);
            }
        }
        Ok(())
    }

    fn forward(&self, request: &Request, carried: &[OwnedFd]) -> io::Result<()> {
        let carried: Vec<_> = carried.iter().map(OwnedFd::as_fd).collect();
        channel::send(&self.guest, request, &carried)
    }

    fn pass_notices(&self, daemon: &OwnedFd) -> io::Result<()> {
        loop {
            let mut watched = [
                PollFd::new(&self.guest, PollFlags::IN),
                PollFd::new(daemon, PollFlags::RDHUP),
            ];
            retry_on_intr(|| poll(&mut watched, None))?;
            if !watched[1].revents().is_empty() {
                return Ok(());
            }
            match channel::receive(&self.guest)? {
                Some((Notice::Exited(exited), _)) => {
                    channel::send(daemon, &Event::Exited(exited), &[])?
                }
                Some((Notice::Released(source), _)) => release(&source),
                None => return Ok(()),
            }
        }
    }
}

/// A terminal of the host is none inside gVisor. So the daemon gets a socket in place of the
/// master, and the guest joins the returned end to a terminal of its own.
fn open_terminal_stream(progress: &OwnedFd) -> Option<OwnedFd> {
    match UnixStream::pair().step("opening a terminal") {
        Ok((ours, theirs)) => {
            let sent = channel::send(progress, &Progress::Terminal, &[ours.as_fd()]);
            sent.ok().map(|()| theirs.into())
        }
        Err(failure) => {
            let report = Progress::Failed(SpawnFailure::Other(failure));
            let _ = channel::send(progress, &report, &[]);
            None
        }
    }
}

/// Lazily, because gVisor keeps descriptors of the files that it has seen.
fn release(source: &str) {
    if let Some(name) = Path::new(source).file_name() {
        let point = Path::new("/").join(HUB).join(name);
        let _ = umount2(&point, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW);
        let _ = std::fs::remove_dir(point);
    }
}

fn report(outcome: io::Result<()>) {
    match outcome {
        Err(error) if !channel::has_hung_up(&error) => {
            log(format_args!("the relay to gVisor failed: {error}"));
        }
        _ => {}
    }
}
