//! The daemon's side of a container's PID 1.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Signal, pidfd_send_signal};
use sandlot_agent::channel::exactly;
use sandlot_agent::protocol::{Event, Exit, Exited, GuestJob, Namespace, Request};
use sandlot_sys::SocketsBack;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::cgroup::Group;
use crate::channel::Channel;
use crate::error::{Error, Result, Step};

/// Init sends the signal, and on a busy host may not have done so by the first check.
const KILL_CHECKS: [Duration; 3] = [
    Duration::from_millis(20),
    Duration::from_millis(200),
    Duration::from_secs(1),
];

const SHORTAGE_PAUSE: Duration = Duration::from_millis(100);

pub struct Init {
    pub channel: Channel,
    pidfd: AsyncFd<OwnedFd>,
    /// `None` once the container has gone.
    waiters: Mutex<Option<Waiters>>,
    pub gone: CancellationToken,
    group: Arc<Group>,
    held: Mutex<Option<Held>>,
}

/// Who gets the sockets that init holds.
struct Held {
    back: SocketsBack,
    released: DropGuard,
}

/// Who waits for each process's exit.
#[derive(Default)]
struct Waiters {
    last_id: u64,
    by_id: HashMap<u64, watch::Sender<Option<Exit>>>,
}

impl Init {
    pub fn watch(channel: Channel, pidfd: OwnedFd, group: Arc<Group>) -> Result<Arc<Self>> {
        let init = Arc::new(Self {
            channel,
            pidfd: crate::watch(pidfd, Interest::READABLE).step("watching init")?,
            waiters: Mutex::new(Some(Waiters::default())),
            gone: CancellationToken::new(),
            group,
            held: Mutex::default(),
        });
        tokio::spawn(init.clone().listen());
        Ok(init)
    }

    /// Passes events on, until init ends or says something that it should not.
    async fn listen(self: Arc<Self>) {
        loop {
            match self.channel.receive().await {
                Ok(Some((Event::Exited(Exited { id, exit }), _))) => {
                    if let Some(waiter) = self.take_waiter(id) {
                        waiter.send_replace(Some(exit));
                    }
                }
                Ok(Some((Event::SocketsReleased, sockets))) => self.give_back(sockets),
                // The daemon had no descriptors for the sockets.
                Err(Error::Host { .. }) => {
                    tokio::time::sleep(SHORTAGE_PAUSE).await;
                    let _ = self.channel.send(&Request::ReleaseSockets, &[]).await;
                }
                _ => break,
            }
        }
        self.start_kill();
        // The kernel lets a PID 1 end only after every other process of its namespace.
        let _ = self.pidfd.readable().await;
        self.waiters.lock().take();
        self.held.lock().take();
        self.gone.cancel();
    }

    pub async fn hold_sockets(&self, sockets: Vec<OwnedFd>, back: SocketsBack) {
        let released = CancellationToken::new().drop_guard();
        *self.held.lock() = Some(Held { back, released });
        let carried: Vec<_> = sockets.iter().map(OwnedFd::as_fd).collect();
        if (self.channel.send(&Request::HoldSockets, &carried).await).is_err() {
            self.give_back(sockets);
        }
    }

    pub async fn release_sockets(&self) {
        let released = (self.held.lock().as_ref()).map(|held| held.released.token().clone());
        if let Some(released) = released {
            let _ = self.channel.send(&Request::ReleaseSockets, &[]).await;
            self.gone.run_until_cancelled(released.cancelled()).await;
        }
    }

    fn give_back(&self, sockets: Vec<OwnedFd>) {
        let held = self.held.lock().take();
        if let Some(Held { back, released }) = held {
            back(sockets);
            drop(released);
        }
    }

    /// An id for a new process, and where its exit will show.
    pub fn add_waiter(&self) -> Result<(u64, watch::Receiver<Option<Exit>>)> {
        let (sender, receiver) = watch::channel(None);
        let mut waiters = self.waiters.lock();
        let waiters = waiters.as_mut().ok_or(Error::Gone)?;
        waiters.last_id += 1;
        waiters.by_id.insert(waiters.last_id, sender);
        Ok((waiters.last_id, receiver))
    }

    pub fn take_waiter(&self, id: u64) -> Option<watch::Sender<Option<Exit>>> {
        self.waiters.lock().as_mut()?.by_id.remove(&id)
    }

    pub fn pidfd(&self) -> std::io::Result<OwnedFd> {
        self.pidfd.get_ref().try_clone()
    }

    pub fn start_kill(&self) {
        if pidfd_send_signal(&self.pidfd, Signal::KILL).is_err() {
            self.channel.hang_up();
        }
        self.hasten_kills();
    }

    pub async fn signal_group(&self, id: u64, pid: i32, signal: i32) {
        let request = Request::SignalGroup { id, pid, signal };
        // If init has gone, so has the group.
        let _ = self.channel.send(&request, &[]).await;
        if signal == Signal::KILL.as_raw() {
            self.hasten_kills();
        }
    }

    /// Sees to it that a CPU quota does not delay the exit of the processes just killed.
    fn hasten_kills(&self) {
        if !self.group.has_quota() {
            return;
        }
        let (group, gone) = (self.group.clone(), self.gone.clone());
        tokio::spawn(gone.run_until_cancelled_owned(async move {
            for pause in KILL_CHECKS {
                tokio::time::sleep(pause).await;
                let group = group.clone();
                let _ = tokio::task::spawn_blocking(move || group.unthrottle_killed()).await;
            }
        }));
    }

    pub async fn namespace(&self, kind: Namespace) -> Result<OwnedFd> {
        self.open(Request::OpenNamespace(kind)).await
    }

    /// Has the PID 1 inside gVisor do `job`.
    pub async fn run_in_guest<T: DeserializeOwned>(
        &self,
        job: GuestJob,
        carried: Option<OwnedFd>,
    ) -> Result<T> {
        let (answer, theirs) = Channel::pair()?;
        let borrowed = Vec::from_iter([&theirs].into_iter().chain(&carried).map(OwnedFd::as_fd));
        self.channel.send(&Request::Guest(job), &borrowed).await?;
        drop((theirs, carried));
        Ok(answer.reply().await?.0)
    }

    pub async fn open(&self, request: Request) -> Result<OwnedFd> {
        let (answer, theirs) = Channel::pair()?;
        self.channel.send(&request, &[theirs.as_fd()]).await?;
        drop(theirs);
        let ((), carried) = answer.reply().await?;
        let [opened] = exactly(carried).step("reading init's answer")?;
        Ok(opened)
    }
}
