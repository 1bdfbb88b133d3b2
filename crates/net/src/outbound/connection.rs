//! One outbound connection.

use std::fmt::Display;
use std::io;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncWriteExt, copy_bidirectional};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{Proxy, Resolver};
use crate::faults::CutStream;
use crate::intercept::Session;
use crate::policy::{TLS_PORT, Verdict};
use crate::relay::{close_gently, prepare, relay};
use crate::stream::{BoxStream, unread};
use crate::{ConnectionFault, hello};

const HELLO_TIMEOUT: Duration = Duration::from_secs(30);
/// For each of a name's addresses but the last, which gets the kernel's own timeout.
const NEXT_ADDRESS_AFTER: Duration = Duration::from_secs(5);

pub(super) struct Connection {
    proxy: Arc<Proxy>,
    client: TcpStream,
    /// What the container dialled.
    target: SocketAddrV4,
    /// The name in its handshake, or the name that it had looked up, or else the address.
    host: String,
    /// What has been read from the client, which its server is still to get.
    read: Vec<u8>,
    cut_after: Option<u64>,
}

impl Connection {
    pub fn new(
        proxy: Arc<Proxy>,
        client: TcpStream,
        target: SocketAddrV4,
        looked_up: Option<String>,
    ) -> Self {
        Self {
            proxy,
            client,
            target,
            host: looked_up.unwrap_or_else(|| target.ip().to_string()),
            read: Vec::new(),
            cut_after: None,
        }
    }

    pub async fn carry(mut self, verdict: Verdict) -> io::Result<()> {
        let (proxy, target) = (self.proxy.clone(), self.target);
        match verdict {
            Verdict::Allow { .. } | Verdict::Intercept { .. } | Verdict::Sidecar(_) => {
                (proxy.while_allowed(target, None, self.carry_by_address(verdict))).await
            }
            Verdict::NeedsName => self.carry_by_name().await,
            Verdict::Resolver => Resolver(proxy).serve_stream(&mut self.client).await,
            Verdict::Deny(_) | Verdict::NeedsPublication => Ok(()),
        }
    }

    async fn carry_by_address(mut self, verdict: Verdict) -> io::Result<()> {
        let is_named = self.proxy.policy().may_decrypt(self.target) && self.read_name().await;
        self.inject_fault().await?;
        let server = match verdict {
            Verdict::Allow { dial, .. } if is_named && self.has_https_route() => {
                return self.intercept(Some(dial)).await;
            }
            Verdict::Intercept { dial, .. } => return self.intercept(dial).await,
            Verdict::Allow { dial, .. } => TcpStream::connect(dial).await?,
            Verdict::Sidecar(name) => self.proxy.dial_sidecar(&name, self.target).await?,
            _ => return Ok(()),
        };
        self.join(server).await
    }

    /// Dials the name in the TLS handshake, whatever address the sandbox chose.
    async fn carry_by_name(mut self) -> io::Result<()> {
        let proxy = self.proxy.clone();
        if !self.read_name().await {
            let rule = "no TLS server name to match the allowlist";
            proxy.attempts.lock().by_address(self.target, false, rule);
            return Ok(());
        }
        let name = &self.host.clone();
        let record = |allowed, rule: &dyn Display| {
            proxy.attempts.lock().by_name(name, TLS_PORT, allowed, rule);
        };
        let allowed = proxy.policy().may_dial_by_name(name);
        let lookup = match allowed.and_then(|()| proxy.lookup(name)) {
            Ok(lookup) => lookup,
            Err(rule) => {
                record(false, &rule);
                return Ok(());
            }
        };
        let addresses = Resolver(proxy.clone()).addresses(name, lookup).await;
        if addresses.is_empty() {
            record(false, &"the name has no address");
        }
        self.inject_fault().await?;
        for (index, address) in addresses.iter().enumerate() {
            let target = SocketAddrV4::new(*address, TLS_PORT);
            self.target = target;
            let verdict = proxy.decide(&proxy.policy(), target, Some(name));
            if let Some((allowed, rule)) = verdict.outcome() {
                record(allowed, &rule);
            }
            let dial = match verdict {
                Verdict::Allow { dial, .. } if !self.has_https_route() => {
                    let is_last = index + 1 == addresses.len();
                    let wait = if is_last {
                        Duration::MAX
                    } else {
                        NEXT_ADDRESS_AFTER
                    };
                    let Ok(Ok(server)) = timeout(wait, TcpStream::connect(dial)).await else {
                        continue;
                    };
                    return proxy
                        .while_allowed(target, Some(name), self.join(server))
                        .await;
                }
                Verdict::Allow { dial, .. } => Some(dial),
                Verdict::Intercept { dial, .. } => dial,
                _ => continue,
            };
            return proxy
                .while_allowed(target, Some(name), self.intercept(dial))
                .await;
        }
        Ok(())
    }

    /// False unless the client opens with a TLS handshake that names a server.
    async fn read_name(&mut self) -> bool {
        let hello = timeout(HELLO_TIMEOUT, hello::read(&mut self.client, &mut self.read)).await;
        let name = hello.ok().flatten().and_then(|hello| hello.name);
        name.map(|name| self.host = name).is_some()
    }

    fn has_https_route(&self) -> bool {
        let policy = self.proxy.policy();
        policy.https_route(self.target, &self.host).is_some()
    }

    /// Refuses, delays or limits the connection if a fault says so.
    async fn inject_fault(&mut self) -> io::Result<()> {
        let faults = self.proxy.faults.as_ref();
        match faults.and_then(|faults| faults(&self.host, self.target.port())) {
            Some(ConnectionFault::Refuse) => return Err(io::ErrorKind::ConnectionRefused.into()),
            Some(ConnectionFault::CutAfter(bytes)) => self.cut_after = Some(bytes),
            Some(ConnectionFault::Delay(delay)) => delay.await,
            None => {}
        }
        Ok(())
    }

    async fn intercept(self, dial: Option<SocketAddrV4>) -> io::Result<()> {
        // HTTP and TLS mark their own ends.
        close_gently(&self.client);
        let stream = self.client;
        let client: BoxStream = match self.cut_after {
            Some(bytes_left) => Box::new(CutStream { stream, bytes_left }),
            None => Box::new(stream),
        };
        let session = Session::new(self.proxy, self.target, self.host, dial);
        session.serve(unread(self.read, client)).await
    }

    async fn join(self, mut server: TcpStream) -> io::Result<()> {
        prepare(&server)?;
        server.write_all(&self.read).await?;
        let Some(bytes_left) = self.cut_after else {
            relay(&self.client, &server, &self.proxy.pipes).await;
            return Ok(());
        };
        let stream = self.client;
        let mut client = CutStream { stream, bytes_left };
        copy_bidirectional(&mut client, &mut server).await.map(drop)
    }
}
