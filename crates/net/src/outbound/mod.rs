//! One container's way out: the task that serves the sockets in its namespace.

mod connection;
mod dns;
mod idle;
mod proxy;
mod sockets;
mod upstream;

use std::io;
use std::net::SocketAddrV4;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with, sockopt};
use sandlot_sys::SocketSource;
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, watch};
use tokio::task::coop::consume_budget;
use tokio::time::sleep;

use crate::attempts::Attempt;
use crate::error::unblock;
use crate::kernel::Refusal;
use crate::policy::ranges::RESOLVER;
use crate::policy::{DNS_PORT, Policy, Verdict};
use crate::{ACCEPT_BACKOFF, DRAIN_TIME, Error, MAX_CONNECTIONS, Result};
use connection::Connection;
use dns::Resolver;
pub(crate) use dns::addresses_of;
use idle::SocketKeeper;
pub(crate) use proxy::Proxy;
pub(crate) use sockets::{Sockets, Wiring};

/// More than either kernel queue holds, so catching up ends even while a sandbox refills them.
const MAX_CATCH_UP: usize = 5000;

pub(crate) struct Outbound {
    pub proxy: Arc<Proxy>,
    /// A container that needs no way out has none on a host without nftables.
    sockets: SocketKeeper,
    connections: Arc<Semaphore>,
    runtime: Handle,
}

impl Outbound {
    pub fn start(
        proxy: Proxy,
        sockets: Option<Sockets>,
        source: Arc<dyn SocketSource>,
    ) -> Arc<Self> {
        let outbound = Arc::new(Self {
            proxy: Arc::new(proxy),
            sockets: SocketKeeper::new(sockets, source),
            connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            runtime: Handle::current(),
        });
        let this = outbound.clone();
        tokio::spawn(async move {
            let serve = this.sockets.run(|sockets| this.clone().serve(sockets));
            this.proxy.closed.run_until_cancelled(serve).await;
            if let Some(sockets) = this.sockets.take() {
                // Netfilter sockets can take an RCU grace period to close.
                tokio::task::spawn_blocking(move || drop(sockets));
            }
        });
        outbound
    }

    /// Returns once the connections that `policy` does not allow have stopped.
    pub async fn replace_policy(self: &Arc<Self>, policy: Policy) -> Result<()> {
        let (this, sockets) = (self.clone(), self.sockets.fetch().await);
        let replaced = unblock(move || {
            if let Some(sockets) = sockets {
                let view = this.proxy.host.view_blocking()?;
                let applied =
                    (sockets.firewall).replace(&policy, &view.addresses, || this.catch_up());
                applied.map_err(Error::Firewall)?;
            }
            let channel = watch::Sender::new(Arc::new(policy));
            let replaced = std::mem::replace(&mut *this.proxy.policy.lock(), channel);
            replaced.send_modify(|_| {});
            Ok(replaced)
        });
        replaced.await?.closed().await;
        Ok(())
    }

    pub fn attempts(&self) -> Vec<Attempt> {
        self.catch_up();
        let sidecars = self.proxy.bridge.get().map(|it| it.sidecars());
        sidecars.iter().flatten().for_each(|it| it.catch_up());
        self.proxy.attempts.lock().entries()
    }

    /// Takes in what the kernel has queued and the serving task has not seen yet.
    pub fn catch_up(&self) {
        let Some(sockets) = self.sockets.if_here() else {
            return;
        };
        let _runtime = self.runtime.enter();
        (0..MAX_CATCH_UP).all(|_| self.record_refusal(&sockets));
        (0..MAX_CATCH_UP).all(|_| self.accept(&sockets).unwrap_or(false));
    }

    async fn serve(self: Arc<Self>, sockets: Arc<Sockets>) {
        let sockets = &*sockets;
        let refusals = async {
            while sockets.firewall.arrival().await.is_ok() {
                while self.record_refusal(sockets) {
                    consume_budget().await;
                }
            }
        };
        let connections = async {
            while let Ok(mut ready) = sockets.listener.readable().await {
                match self.accept(sockets) {
                    Ok(true) => consume_budget().await,
                    Ok(false) => ready.clear_ready(),
                    Err(_) => sleep(ACCEPT_BACKOFF).await,
                }
            }
        };
        let resolver = Resolver(self.proxy.clone());
        let lookups = resolver.serve_datagrams(&sockets.resolver);
        tokio::join!(refusals, connections, lookups);
    }

    /// Takes one connection off the listener's queue. False when there is none.
    fn accept(&self, sockets: &Sockets) -> io::Result<bool> {
        let attempts = self.proxy.attempts.lock();
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let client = match accept_with(&sockets.listener, flags) {
            Ok(client) => client,
            Err(Errno::AGAIN) => return Ok(false),
            Err(errno) => return Err(errno.into()),
        };
        let Ok(target) = sockopt::ip_original_dst(&client) else {
            return Ok(true);
        };
        let Ok(slot) = self.connections.clone().try_acquire_owned() else {
            attempts.by_address(target, false, "too many open connections");
            return Ok(true);
        };
        let verdict = self.proxy.decide(&self.proxy.policy(), target, None);
        if let Some((allowed, rule)) = verdict.outcome() {
            attempts.by_address(target, allowed, rule);
            if !allowed {
                return Ok(true);
            }
        }

        let (client, looked_up) = (
            TcpStream::from_std(client.into())?,
            attempts.name_of(*target.ip()),
        );
        let connection = Connection::new(self.proxy.clone(), client, target, looked_up);
        let closed = self.proxy.closed.clone();
        tokio::spawn(async move {
            let _slot = slot;
            // However it fails, the sandbox sees what it would see of a real peer: a reset.
            tokio::select! {
                _ = connection.carry(verdict) => {}
                () = async { closed.cancelled().await; sleep(DRAIN_TIME).await } => {}
            }
        });
        Ok(true)
    }

    /// False when no refusal was queued.
    fn record_refusal(&self, sockets: &Sockets) -> bool {
        let policy = self.proxy.policy();
        let rule = |target, otherwise: &str| match self.proxy.decide(&policy, target, None) {
            Verdict::Deny(rule) => rule.to_string(),
            _ => otherwise.to_owned(),
        };
        let not_carried = "only TCP and the sandbox's own DNS are carried";
        let attempts = self.proxy.attempts.lock();
        sockets.firewall.read(|refusal| match refusal {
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
            Refusal::Lost => attempts.lost(),
        })
    }
}
