//! The state that all connections and look-ups of one container share.

use std::io;
use std::net::SocketAddrV4;
use std::pin::pin;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use sandlot_sys::SocketSource;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

use crate::attempts::{Attempts, NOT_RECORDED};
use crate::host::Host;
use crate::inbound::{HostListeners, socket_inside};
use crate::intercept::{ContainerSecrets, Interceptor, printable};
use crate::policy::{Lookup, Mode, Policy, Rule, TLS_PORT, Verdict};
use crate::relay::Pipes;
use crate::{Bridge, ConnectionFaults};

pub(crate) struct Proxy {
    /// Each policy has a channel of its own, which tells its connections that it was replaced and
    /// tells the replacer when they have all reacted.
    pub policy: Mutex<watch::Sender<Arc<Policy>>>,
    /// Held from taking an attempt off a kernel queue until it is on record.
    pub attempts: Mutex<Attempts>,
    pub bridge: OnceLock<Arc<Bridge>>,
    pub faults: Option<ConnectionFaults>,
    pub listeners: Arc<HostListeners>,
    pub sockets: Arc<dyn SocketSource>,
    pub interceptor: Arc<Interceptor>,
    pub secrets: ContainerSecrets,
    /// Bounds the intercepted requests under way, of which HTTP/2 has many in one connection.
    pub requests: Arc<Semaphore>,
    pub host: Host,
    pub pipes: Pipes,
    pub closed: CancellationToken,
}

impl Proxy {
    pub fn policy(&self) -> Arc<Policy> {
        self.policy.lock().borrow().clone()
    }

    /// Asks `policy`, with what is known of the host and of the daemon's listeners.
    pub fn decide(&self, policy: &Policy, target: SocketAddrV4, name: Option<&str>) -> Verdict {
        match policy.decide(target.into(), name, &self.host.last_view().addresses) {
            Verdict::NeedsPublication => {
                policy.decide_published(target, self.listeners.publication(target).as_ref())
            }
            verdict => verdict,
        }
    }

    pub fn lookup(&self, name: &str) -> Result<Lookup, Rule> {
        let is_mocked = self.interceptor.mocks.port_of(name).is_some();
        self.policy().lookup(name, is_mocked)
    }

    /// Connects over the bridge, in place of `target`. With no such sidecar nothing leaves.
    pub async fn dial_sidecar(&self, name: &str, target: SocketAddrV4) -> io::Result<TcpStream> {
        let Some(address) = self.bridge.get().and_then(|it| it.address_of(name)) else {
            let rule = format!("proxy_traffic_via_sidecar: no sidecar named {name} is running");
            self.attempts.lock().by_address(target, false, rule);
            return Err(io::ErrorKind::ConnectionRefused.into());
        };
        let socket = socket_inside(&*self.sockets).await?;
        socket.connect((address, TLS_PORT).into()).await
    }

    /// Puts on record what went wrong with an intercepted connection, and warns of it once.
    pub fn report(&self, host: &str, port: u16, problem: &str) {
        let mode = self.policy().flags.mode;
        let prefix = if mode == Mode::Live { "" } else { NOT_RECORDED };
        let rule = format!("{prefix}{}", printable(problem));
        if (self.attempts.lock()).by_name(&printable(host), port, mode == Mode::Record, &rule) {
            tracing::warn!("{rule}");
        }
    }

    /// Runs `work` for as long as the policy, and each that replaces it, allows `target`.
    pub async fn while_allowed(
        &self,
        target: SocketAddrV4,
        name: Option<&str>,
        work: impl Future<Output = io::Result<()>>,
    ) -> io::Result<()> {
        let mut work = pin!(work);
        loop {
            self.host.view().await.map_err(io::Error::other)?;
            let mut policy = self.policy.lock().subscribe();
            let verdict = self.decide(&policy.borrow(), target, name);
            let rule = match verdict.outcome() {
                Some((true, _)) => tokio::select! {
                    biased;
                    _ = policy.changed() => continue,
                    outcome = &mut work => return outcome,
                },
                Some((false, rule)) => format!("cut: {rule}"),
                None => "cut: it was allowed by address".to_owned(),
            };
            let attempts = self.attempts.lock();
            if let Some(name) = name {
                attempts.by_name(name, target.port(), false, rule);
            } else {
                attempts.by_address(target, false, rule);
            }
            return Ok(());
        }
    }
}
