//! Keeps a container's sockets in the daemon only while they are in use.
//!
//! At three descriptors each, thousands of idle sandboxes would use up the daemon's limit. So from
//! time to time the container's init takes the sockets, and hands them back on the first traffic.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use sandlot_sys::SocketSource;
use tokio::net::UdpSocket;
use tokio::sync::{Mutex, watch};

use super::Sockets;
use crate::kernel::{Firewall, Origin, watch_readable};

const BETWEEN_HANDOVERS: Duration = Duration::from_secs(2);

pub(super) struct SocketKeeper {
    /// `None` while init has them, and after the close.
    here: watch::Sender<Option<Arc<Sockets>>>,
    source: Arc<dyn SocketSource>,
    /// Held through a hand-over, and by whoever needs the sockets back.
    moving: Mutex<()>,
}

impl SocketKeeper {
    pub fn new(sockets: Option<Sockets>, source: Arc<dyn SocketSource>) -> Self {
        Self {
            here: watch::Sender::new(sockets.map(Arc::new)),
            source,
            moving: Mutex::default(),
        }
    }

    /// If init has them, nothing is queued in them. They stay here while the result lives.
    pub fn if_here(&self) -> Option<Arc<Sockets>> {
        self.here.borrow().clone()
    }

    /// `None` only if there are none, or the container has ended.
    pub async fn fetch(&self) -> Option<Arc<Sockets>> {
        let _moving = self.moving.lock().await;
        self.source.release_sockets().await;
        self.if_here()
    }

    pub fn take(&self) -> Option<Arc<Sockets>> {
        self.here.send_replace(None)
    }

    /// Runs `serve` whenever the sockets are here. It is cancelled for each hand-over.
    pub async fn run<F: Future<Output = ()>>(&self, serve: impl Fn(Arc<Sockets>) -> F) {
        let mut changes = self.here.subscribe();
        while changes.wait_for(Option::is_some).await.is_ok() {
            let Some(sockets) = self.if_here() else {
                continue;
            };
            let no_lookup_runs = async {
                tokio::time::sleep(BETWEEN_HANDOVERS).await;
                while Arc::strong_count(&sockets.resolver) > 1 {
                    tokio::time::sleep(BETWEEN_HANDOVERS).await;
                }
            };
            tokio::select! {
                () = serve(sockets.clone()) => return,
                () = no_lookup_runs => {}
            }
            drop(sockets);
            self.hand_over().await;
        }
    }

    async fn hand_over(&self) {
        let _moving = self.moving.lock().await;
        let mut unused = None;
        self.here.send_modify(|here| {
            let is_unused = |it: &mut Arc<Sockets>| {
                Arc::strong_count(it) == 1 && Arc::strong_count(&it.resolver) == 1
            };
            unused = here.take_if(is_unused).and_then(Arc::into_inner);
        });
        let Some((sockets, origin)) = unused.and_then(into_parts) else {
            return;
        };
        let here = self.here.clone();
        let back = move |sockets| match from_parts(sockets, origin) {
            Ok(sockets) => drop(here.send_replace(Some(Arc::new(sockets)))),
            Err(error) => tracing::warn!("a sandbox has lost its way out: {error}"),
        };
        self.source.hold_sockets(sockets, Box::new(back)).await;
    }
}

fn into_parts(sockets: Sockets) -> Option<(Vec<OwnedFd>, Origin)> {
    let (firewall, origin) = sockets.firewall.into_parts();
    let resolver = Arc::into_inner(sockets.resolver)?.into_std().ok()?;
    let listener = sockets.listener.into_inner();
    Some((vec![firewall, listener, resolver.into()], origin))
}

fn from_parts(sockets: Vec<OwnedFd>, origin: Origin) -> io::Result<Sockets> {
    let sockets = <[OwnedFd; 3]>::try_from(sockets);
    let [firewall, listener, resolver] = sockets.or(Err(io::ErrorKind::InvalidData))?;
    Ok(Sockets {
        firewall: Firewall::from_parts(firewall, origin)?,
        listener: watch_readable(listener)?,
        resolver: Arc::new(UdpSocket::from_std(resolver.into())?),
    })
}
