//! One sandbox's way out: the sockets in its namespace, its policy and its record.

mod connection;
mod dns;
mod hello;
mod sockets;
mod upstream;

use std::net::SocketAddrV4;
use std::sync::{Arc, Weak};

use futures::future::OptionFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, watch};
use tokio::task::coop::consume_budget;
use tokio_util::sync::CancellationToken;

use crate::attempts::{Attempt, Attempts};
use crate::error::unblock;
use crate::host::Host;
use crate::kernel::Refusal;
use crate::policy::ranges::RESOLVER;
use crate::policy::{DNS_PORT, Policy, Verdict};
use crate::relay::Pipes;
use crate::{ACCEPT_BACKOFF, Error, MAX_CONNECTIONS, Result};
pub(crate) use dns::addresses_of;
pub(crate) use sockets::{SOCKET_KINDS, Sockets};

/// More than either kernel queue holds, so catching up ends even while a sandbox refills them.
const MAX_CATCH_UP: usize = 5000;
const MAX_LOOKUPS: usize = 128;

pub(crate) struct Outbound {
    /// Each policy has a channel of its own, which tells its connections that it was replaced and
    /// tells the replacer when they have all reacted.
    policy: Mutex<watch::Sender<Arc<Policy>>>,
    /// Held from taking an attempt off a kernel queue until it is on record.
    attempts: Mutex<Attempts>,
    /// The serving task owns them, so that they close when it ends.
    sockets: Weak<Sockets>,
    connections: Arc<Semaphore>,
    lookups: Arc<Semaphore>,
    host: Host,
    pipes: Pipes,
    closed: CancellationToken,
    runtime: Handle,
}

impl Outbound {
    pub fn start(
        sockets: Sockets,
        policy: Arc<Policy>,
        host: Host,
        pipes: Pipes,
        closed: CancellationToken,
    ) -> Arc<Self> {
        let sockets = Arc::new(sockets);
        let outbound = Arc::new(Self {
            policy: Mutex::new(watch::Sender::new(policy)),
            attempts: Mutex::default(),
            sockets: Arc::downgrade(&sockets),
            connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            lookups: Arc::new(Semaphore::new(MAX_LOOKUPS)),
            host,
            pipes,
            closed,
            runtime: Handle::current(),
        });
        let this = outbound.clone();
        tokio::spawn(async move {
            this.closed.run_until_cancelled(this.serve(&sockets)).await;
            // Netfilter sockets can take an RCU grace period to close.
            tokio::task::spawn_blocking(move || drop(sockets));
        });
        outbound
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.lock().borrow().clone()
    }

    /// Returns once the connections that `policy` does not allow have stopped.
    pub async fn replace_policy(self: &Arc<Self>, policy: Policy) -> Result<()> {
        let sockets = self.sockets.upgrade().ok_or(Error::Closed)?;
        let this = self.clone();
        let replaced = unblock(move || {
            this.catch_up();
            if let Some(firewall) = &sockets.firewall {
                let view = this.host.view_blocking()?;
                firewall
                    .replace(&policy, &view.addresses)
                    .map_err(Error::Firewall)?;
            }
            let replaced = std::mem::replace(
                &mut *this.policy.lock(),
                watch::Sender::new(Arc::new(policy)),
            );
            replaced.send_modify(|_| {});
            Ok(replaced)
        });
        replaced.await?.closed().await;
        Ok(())
    }

    pub fn attempts(self: &Arc<Self>) -> Vec<Attempt> {
        self.catch_up();
        self.attempts.lock().entries()
    }

    /// Takes in what the kernel has queued and the serving task has not seen yet.
    pub fn catch_up(self: &Arc<Self>) {
        let Some(sockets) = self.sockets.upgrade() else {
            return;
        };
        let _runtime = self.runtime.enter();
        (0..MAX_CATCH_UP).all(|_| self.record_refusal(&sockets));
        (0..MAX_CATCH_UP).all(|_| self.accept(&sockets).unwrap_or(false));
    }

    async fn serve(self: &Arc<Self>, sockets: &Sockets) {
        let refusals = sockets.refusals.as_ref().map(|log| async {
            while log.arrival().await.is_ok() {
                while self.record_refusal(sockets) {
                    consume_budget().await;
                }
            }
        });
        let connections = sockets.proxy.as_ref().map(|proxy| async {
            while let Ok(mut ready) = proxy.listener.readable().await {
                match self.accept(sockets) {
                    Ok(true) => consume_budget().await,
                    Ok(false) => ready.clear_ready(),
                    Err(_) => tokio::time::sleep(ACCEPT_BACKOFF).await,
                }
            }
        });
        let lookups = sockets
            .proxy
            .as_ref()
            .map(|proxy| self.serve_datagrams(&proxy.resolver));
        tokio::join!(
            OptionFuture::from(refusals),
            OptionFuture::from(connections),
            OptionFuture::from(lookups)
        );
        std::future::pending().await
    }

    /// False when no refusal was queued.
    fn record_refusal(&self, sockets: &Sockets) -> bool {
        let Some(log) = &sockets.refusals else {
            return false;
        };
        let (policy, view) = (self.policy(), self.host.last_view());
        let rule = |target: SocketAddrV4, otherwise: &str| match policy.decide(
            target.into(),
            None,
            &view.addresses,
        ) {
            Verdict::Deny(rule) => rule.to_string(),
            _ => otherwise.to_owned(),
        };
        let not_carried = "only TCP and the sandbox's own DNS are carried";
        let mut attempts = self.attempts.lock();
        log.read(|refusal| match refusal {
            Refusal::Tcp(target) => {
                attempts.by_address(target, false, rule(target, "an earlier policy"))
            }
            Refusal::Udp(target, payload) => match dns::queried_name(payload) {
                Some(name) if target == SocketAddrV4::new(RESOLVER, DNS_PORT) => {
                    attempts.by_name(&name, DNS_PORT, false, rule(target, not_carried));
                }
                _ => attempts.by_address(target, false, rule(target, not_carried)),
            },
            Refusal::Other(address) => {
                let target = SocketAddrV4::new(address, 0);
                attempts.by_address(target, false, rule(target, not_carried));
            }
            Refusal::Lost => attempts.unlisted(false),
        })
    }
}
