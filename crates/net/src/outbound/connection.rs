//! The life of one outbound connection.

use std::io;
use std::net::SocketAddrV4;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with, sockopt};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::{Outbound, Sockets, addresses_of, hello};
use crate::DRAIN_TIME;
use crate::policy::{TLS_PORT, Verdict};
use crate::relay::{prepare, relay};

const HELLO_TIMEOUT: Duration = Duration::from_secs(30);
/// For each of a name's addresses but the last, which gets the kernel's own patience.
const NEXT_ADDRESS_AFTER: Duration = Duration::from_secs(5);

impl Outbound {
    /// Takes one connection off the listener's queue. False when there is none.
    pub(super) fn accept(self: &Arc<Self>, sockets: &Sockets) -> io::Result<bool> {
        let Some(proxy) = &sockets.proxy else {
            return Ok(false);
        };
        let mut attempts = self.attempts.lock();
        let client = match accept_with(
            &proxy.listener,
            SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        ) {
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
        let verdict = self
            .policy()
            .decide(target.into(), None, &self.host.last_view().addresses);
        match &verdict {
            Verdict::Deny(rule) => {
                attempts.by_address(target, false, rule);
                return Ok(true);
            }
            Verdict::Allow { rule, .. } => attempts.by_address(target, true, rule),
            Verdict::NeedsName | Verdict::Resolver => {}
        }

        let client = TcpStream::from_std(client.into())?;
        let this = self.clone();
        tokio::spawn(async move {
            let _slot = slot;
            // However it fails, the sandbox sees what it would see of a real peer: a reset.
            tokio::select! {
                _ = this.carry(client, target, verdict) => {}
                () = async { this.closed.cancelled().await; sleep(DRAIN_TIME).await } => {}
            }
        });
        Ok(true)
    }

    async fn carry(
        &self,
        mut client: TcpStream,
        target: SocketAddrV4,
        verdict: Verdict,
    ) -> io::Result<()> {
        match verdict {
            Verdict::Allow { dial, .. } => {
                let carried = async {
                    self.join(&client, TcpStream::connect(dial).await?, &[])
                        .await
                };
                self.while_allowed(target, None, carried).await
            }
            Verdict::NeedsName => self.carry_by_name(&mut client, target).await,
            Verdict::Resolver => self.serve_stream(&mut client).await,
            Verdict::Deny(_) => Ok(()),
        }
    }

    /// Dials the name in the TLS handshake, whatever address the sandbox chose.
    async fn carry_by_name(&self, client: &mut TcpStream, target: SocketAddrV4) -> io::Result<()> {
        let Ok(Some(hello)) = timeout(HELLO_TIMEOUT, hello::read(&mut *client)).await else {
            self.attempts.lock().by_address(
                target,
                false,
                "no TLS server name to match the allowlist",
            );
            return Ok(());
        };
        let name = hello.name.as_str();
        let record = |allowed, rule: &dyn std::fmt::Display| {
            self.attempts.lock().by_name(name, TLS_PORT, allowed, rule)
        };
        if let Err(rule) = self.policy().may_dial_by_name(name) {
            record(false, &rule);
            return Ok(());
        }
        let view = self.host.view().await.map_err(io::Error::other)?;
        let addresses = addresses_of(name, &view).await;
        if addresses.is_empty() {
            record(false, &"the name has no address");
        }
        for (index, address) in addresses.iter().enumerate() {
            let target = SocketAddrV4::new(*address, TLS_PORT);
            let dial = match self
                .policy()
                .decide(target.into(), Some(name), &view.addresses)
            {
                Verdict::Allow { dial, rule } => {
                    record(true, &rule);
                    dial
                }
                Verdict::Deny(rule) => {
                    record(false, &rule);
                    continue;
                }
                Verdict::NeedsName | Verdict::Resolver => continue,
            };
            let patience = if index + 1 < addresses.len() {
                NEXT_ADDRESS_AFTER
            } else {
                Duration::MAX
            };
            if let Ok(Ok(server)) = timeout(patience, TcpStream::connect(dial)).await {
                return self
                    .while_allowed(target, Some(name), self.join(client, server, &hello.bytes))
                    .await;
            }
        }
        Ok(())
    }

    async fn join(
        &self,
        client: &TcpStream,
        mut server: TcpStream,
        already_read: &[u8],
    ) -> io::Result<()> {
        prepare(&server)?;
        server.write_all(already_read).await?;
        relay(client, &server, &self.pipes).await;
        Ok(())
    }

    /// Runs `work` for as long as the policy, and each that replaces it, allows `target`.
    async fn while_allowed(
        &self,
        target: SocketAddrV4,
        name: Option<&str>,
        work: impl Future<Output = io::Result<()>>,
    ) -> io::Result<()> {
        let mut work = pin!(work);
        loop {
            let view = self.host.view().await.map_err(io::Error::other)?;
            let mut policy = self.policy.lock().subscribe();
            let verdict = policy.borrow().decide(target.into(), name, &view.addresses);
            let rule = match verdict {
                Verdict::Allow { .. } => tokio::select! {
                    biased;
                    _ = policy.changed() => continue,
                    outcome = &mut work => return outcome,
                },
                Verdict::Deny(rule) => format!("cut: {rule}"),
                Verdict::NeedsName | Verdict::Resolver => {
                    "cut: it was allowed by address".to_owned()
                }
            };
            match name {
                Some(name) => self
                    .attempts
                    .lock()
                    .by_name(name, target.port(), false, rule),
                None => self.attempts.lock().by_address(target, false, rule),
            }
            return Ok(());
        }
    }
}
