//! The state that all connections and look-ups of one container share.

use std::io;
use std::net::SocketAddrV4;
use std::pin::pin;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::attempts::Attempts;
use crate::host::Host;
use crate::inbound::HostListeners;
use crate::policy::{Policy, Verdict};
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
            let rule = match verdict {
                Verdict::Allow { .. } => tokio::select! {
                    biased;
                    _ = policy.changed() => continue,
                    outcome = &mut work => return outcome,
                },
                Verdict::Deny(rule) => format!("cut: {rule}"),
                _ => "cut: it was allowed by address".to_owned(),
            };
            let mut attempts = self.attempts.lock();
            match name {
                Some(name) => attempts.by_name(name, target.port(), false, rule),
                None => attempts.by_address(target, false, rule),
            }
            return Ok(());
        }
    }
}
