//! What all of a daemon's sandboxes share.

use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use ipnet::IpNet;
use sandlot_runtime::{Sandbox, SocketKind};
use tokio_util::sync::CancellationToken;

use crate::error::unblock;
use crate::host::Host;
use crate::inbound::{Front, Inbound};
use crate::outbound::{Outbound, SOCKET_KINDS, Sockets, addresses_of};
use crate::policy::{Flags, Policy, Verdict, ranges};
use crate::relay::Pipes;
use crate::settings::{self, Environment, Mirrors};
use crate::{Egress, Error, Link, Result};

#[derive(Clone, Debug, Default)]
pub struct NetworkConfig {
    pub home: PathBuf,
    pub daemon_port: u16,
    pub allow_host: Vec<u16>,
    pub allow_net: Vec<IpNet>,
    pub share_mirrors: bool,
    pub offline: bool,
}

#[derive(Clone)]
pub struct Network(Arc<Shared>);

struct Shared {
    flags: Flags,
    authority_folder: PathBuf,
    /// Read on first use: most daemons build nothing.
    mirrors: OnceLock<Mirrors>,
    front: Arc<Front>,
    host: Host,
    pipes: Pipes,
}

impl Network {
    pub fn new(config: NetworkConfig) -> Result<Self> {
        let authority_folder = config.home.join("ca");
        Ok(Self(Arc::new(Shared {
            flags: flags(config),
            front: Arc::new(Front::new(authority_folder.clone())),
            authority_folder,
            mirrors: OnceLock::new(),
            host: Host::default(),
            pipes: Pipes::default(),
        })))
    }

    /// The sockets that [`Self::attach`] needs the sandbox to be created with.
    pub fn sockets(&self) -> Vec<SocketKind> {
        SOCKET_KINDS.into()
    }

    /// Absolute paths and contents, to lay over the sandbox's image.
    pub fn files(&self, egress: &Egress) -> Vec<(String, Vec<u8>)> {
        let mut files = settings::name_files();
        files.extend(
            self.mirrors(egress)
                .into_iter()
                .flat_map(|mirrors| mirrors.files.clone()),
        );
        files
    }

    /// Variables for the sandbox's processes. Their own should win over these.
    pub fn env(&self, egress: &Egress) -> Vec<(String, String)> {
        self.mirrors(egress)
            .into_iter()
            .flat_map(|mirrors| mirrors.env.clone())
            .collect()
    }

    /// Variables for clients on the host: `no_proxy`, and trust in the tunnels' certificates.
    pub fn client_env(&self) -> Result<Vec<(String, String)>> {
        settings::client_env(&self.0.authority_folder, &Environment::current())
    }

    /// Gives `sandbox` its network. Call it before the first process starts.
    pub async fn attach(&self, sandbox: &Sandbox, egress: Egress) -> Result<Link> {
        let Shared {
            front, host, pipes, ..
        } = &*self.0;
        let policy = Arc::new(self.policy(egress));
        let sockets = {
            let (sockets, policy, host) = (sandbox.take_sockets(), policy.clone(), host.clone());
            unblock(move || Sockets::set_up(sockets, &policy, &host)).await?
        };
        let closed = CancellationToken::new();
        let outbound =
            Outbound::start(sockets, policy, host.clone(), pipes.clone(), closed.clone());
        let inbound = Inbound::new(
            sandbox.socket_source(),
            front.clone(),
            pipes.clone(),
            closed.clone(),
        );
        Ok(Link::new(outbound, inbound, closed))
    }

    /// Where the daemon may connect when it downloads from `host` for a build: those of its
    /// addresses that a build step could reach.
    pub async fn resolve_for_build(&self, host: &str, port: u16) -> Result<Vec<SocketAddr>> {
        let unreachable = |reason: &dyn Display| Error::Unreachable {
            target: format!("{host}:{port}"),
            reason: reason.to_string(),
        };
        let (policy, view) = (self.policy(Egress::Build), self.0.host.view().await?);
        let addresses: Vec<IpAddr> = match host.trim_matches(['[', ']']).parse() {
            Ok(address) => vec![address],
            Err(_) => {
                let name = host.trim_end_matches('.').to_ascii_lowercase();
                policy
                    .may_resolve(&name)
                    .map_err(|rule| unreachable(&rule))?;
                let found = addresses_of(&name, &view).await;
                found.into_iter().map(IpAddr::V4).collect()
            }
        };
        let mut allowed = Vec::new();
        let mut refusal = unreachable(&"the name has no address");
        for address in addresses {
            match policy.decide((address, port).into(), None, &view.addresses) {
                Verdict::Allow { dial, .. } => allowed.push(dial.into()),
                Verdict::Deny(rule) => refusal = unreachable(&rule),
                Verdict::NeedsName | Verdict::Resolver => {}
            }
        }
        if allowed.is_empty() {
            Err(refusal)
        } else {
            Ok(allowed)
        }
    }

    fn policy(&self, egress: Egress) -> Policy {
        let mirrors = self
            .mirrors(&egress)
            .map(|mirrors| mirrors.endpoints.clone());
        Policy {
            flags: self.0.flags.clone(),
            mirrors: mirrors.unwrap_or_default(),
            egress,
        }
    }

    fn mirrors(&self, egress: &Egress) -> Option<&Mirrors> {
        let read = || Mirrors::read(&Environment::current(), Path::new("/etc"));
        self.0
            .flags
            .shares_mirrors_with(egress)
            .then(|| self.0.mirrors.get_or_init(read))
    }
}

fn flags(config: NetworkConfig) -> Flags {
    let NetworkConfig {
        daemon_port,
        allow_host,
        share_mirrors,
        offline,
        ..
    } = config;
    if allow_host.contains(&daemon_port) {
        tracing::warn!(
            "--allow-host {daemon_port} has no effect: sandboxes never reach the daemon's own port"
        );
    }
    let mut allow_net = Vec::new();
    for range in config.allow_net {
        match range {
            IpNet::V4(range) if ranges::can_be_opened(&range) => allow_net.push(range.trunc()),
            _ => tracing::warn!(
                "--allow-net {range} has no effect: it opens only private IPv4 ranges"
            ),
        }
    }
    Flags {
        daemon_port,
        allow_host,
        allow_net,
        share_mirrors,
        offline,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_download_reaches_what_a_build_step_would() {
        let config = NetworkConfig {
            allow_host: vec![8000],
            offline: true,
            ..NetworkConfig::default()
        };
        let network = Network::new(config).unwrap();
        let allowed = network
            .resolve_for_build("Host.sandlot.internal", 8000)
            .await;
        assert_eq!(allowed.unwrap(), ["127.0.0.1:8000".parse().unwrap()]);
        for (host, reason) in [
            ("127.0.0.1", "loopback"),
            ("[::1]", "no IPv6"),
            ("a.invalid", "--offline"),
        ] {
            let message = network
                .resolve_for_build(host, 8000)
                .await
                .unwrap_err()
                .to_string();
            assert!(
                message.contains(host) && message.contains(reason),
                "{message}"
            );
        }
    }
}
