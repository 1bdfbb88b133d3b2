//! One outbound connection.

use std::fmt::Display;
use std::io;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncWriteExt, copy_bidirectional};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{Proxy, Resolver, addresses_of, hello};
use crate::ConnectionFault;
use crate::faults::CutStream;
use crate::policy::{TLS_PORT, Verdict};
use crate::relay::{prepare, relay};

const HELLO_TIMEOUT: Duration = Duration::from_secs(30);
/// For each of a name's addresses but the last, which gets the kernel's own timeout.
const NEXT_ADDRESS_AFTER: Duration = Duration::from_secs(5);

pub(super) struct Connection {
    pub proxy: Arc<Proxy>,
    pub client: TcpStream,
    /// What the container dialled.
    pub target: SocketAddrV4,
    /// The name that it had looked up to get that address.
    pub looked_up: Option<String>,
}

impl Connection {
    pub async fn carry(mut self, verdict: Verdict) -> io::Result<()> {
        let (proxy, target) = (self.proxy.clone(), self.target);
        match verdict {
            Verdict::Allow { dial, .. } => {
                let carried = async {
                    let host = self.looked_up.take();
                    let host = host.unwrap_or_else(|| target.ip().to_string());
                    let cut_after = self.inject_fault(&host).await?;
                    self.join(TcpStream::connect(dial).await?, &[], cut_after)
                        .await
                };
                proxy.while_allowed(target, None, carried).await
            }
            Verdict::NeedsName => self.carry_by_name().await,
            Verdict::Resolver => Resolver(proxy).serve_stream(&mut self.client).await,
            Verdict::Deny(_) | Verdict::NeedsPublication => Ok(()),
        }
    }

    /// Dials the name in the TLS handshake, whatever address the sandbox chose.
    async fn carry_by_name(mut self) -> io::Result<()> {
        let proxy = self.proxy.clone();
        let Ok(Some(hello)) = timeout(HELLO_TIMEOUT, hello::read(&mut self.client)).await else {
            let rule = "no TLS server name to match the allowlist";
            proxy.attempts.lock().by_address(self.target, false, rule);
            return Ok(());
        };
        let name = hello.name.as_str();
        let record = |allowed, rule: &dyn Display| {
            proxy.attempts.lock().by_name(name, TLS_PORT, allowed, rule)
        };
        if let Err(rule) = proxy.policy().may_dial_by_name(name) {
            record(false, &rule);
            return Ok(());
        }
        let view = proxy.host.view().await.map_err(io::Error::other)?;
        let addresses = addresses_of(name, &view).await;
        if addresses.is_empty() {
            record(false, &"the name has no address");
        }
        let cut_after = self.inject_fault(name).await?;
        for (index, address) in addresses.iter().enumerate() {
            let target = SocketAddrV4::new(*address, TLS_PORT);
            let dial = match proxy.decide(&proxy.policy(), target, Some(name)) {
                Verdict::Allow { dial, rule } => {
                    record(true, &rule);
                    dial
                }
                Verdict::Deny(rule) => {
                    record(false, &rule);
                    continue;
                }
                _ => continue,
            };
            let wait = if index + 1 < addresses.len() {
                NEXT_ADDRESS_AFTER
            } else {
                Duration::MAX
            };
            if let Ok(Ok(server)) = timeout(wait, TcpStream::connect(dial)).await {
                let joined = self.join(server, &hello.bytes, cut_after);
                return proxy.while_allowed(target, Some(name), joined).await;
            }
        }
        Ok(())
    }

    /// Refuses or delays the connection if a fault says so. Gives the bytes to cut it after.
    async fn inject_fault(&self, host: &str) -> io::Result<Option<u64>> {
        let faults = self.proxy.faults.as_ref();
        match faults.and_then(|faults| faults(host, self.target.port())) {
            Some(ConnectionFault::Refuse) => return Err(io::ErrorKind::ConnectionRefused.into()),
            Some(ConnectionFault::CutAfter(bytes)) => return Ok(Some(bytes)),
            Some(ConnectionFault::Delay(delay)) => delay.await,
            None => {}
        }
        Ok(None)
    }

    async fn join(
        self,
        mut server: TcpStream,
        already_read: &[u8],
        cut_after: Option<u64>,
    ) -> io::Result<()> {
        prepare(&server)?;
        server.write_all(already_read).await?;
        let Some(bytes_left) = cut_after else {
            relay(&self.client, &server, &self.proxy.pipes).await;
            return Ok(());
        };
        let stream = self.client;
        let mut client = CutStream { stream, bytes_left };
        copy_bidirectional(&mut client, &mut server).await.map(drop)
    }
}
