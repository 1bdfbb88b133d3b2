//! What all of a daemon's sandboxes share.

use std::fmt::Display;
use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV4};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use http::{Request, Response};
use ipnet::IpNet;
use sandlot_sys::{NetworkSockets, SocketKind, SocketSource};
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::attempts::Attempts;
use crate::host::Host;
use crate::inbound::{HostListeners, Inbound};
use crate::intercept::{Interceptor, OpenRecording, Requester, printable};
use crate::outbound::{Outbound, Proxy, Sockets, Wiring, addresses_of};
use crate::policy::{Flags, MirrorAccess, Mode, Policy, Publication, Verdict, ranges};
use crate::relay::Pipes;
use crate::settings::{self, Environment, HostMirrors};
use crate::{
    Attachment, Body, ContainerNetwork, ContainerSettings, Egress, EndpointListener, Error, Layout,
    MAX_CONNECTIONS, Mock, Mocks, Recording, Result, TunnelGroup,
};

const MIRROR_LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Default)]
pub struct NetworkConfig {
    pub home: PathBuf,
    pub daemon_port: u16,
    pub allow_host: Vec<u16>,
    pub allow_net: Vec<IpNet>,
    pub share_mirrors: bool,
    pub offline: bool,
    pub mocks: Vec<Mock>,
    pub recording: Option<Recording>,
}

#[derive(Clone)]
pub struct Network {
    flags: Arc<Flags>,
    authority_folder: Arc<Path>,
    mirrors: Arc<HostMirrors>,
    interceptor: Arc<Interceptor>,
    listeners: Arc<HostListeners>,
    host: Host,
    pipes: Pipes,
}

impl Network {
    /// Blocks, to open the recording.
    pub fn new(mut config: NetworkConfig) -> Result<Self> {
        let authority_folder = config.home.join("ca");
        let has_proxy = Environment::current().has_proxy();
        let mocks = Mocks::new(std::mem::take(&mut config.mocks), config.daemon_port)?;
        let host_settings = || HostMirrors::for_recording(config.share_mirrors);
        let recording = config.recording.as_ref().map(|it| it.open(host_settings));
        let recording = recording.transpose()?;
        let recorded = match &recording {
            Some(OpenRecording::Replay(replay)) => Some(replay.mirrors.clone()),
            _ => None,
        };
        config.share_mirrors |= recorded.as_ref().is_some_and(|it| it.shared);
        let mirrors = Arc::new(HostMirrors::new(recorded));
        Ok(Self {
            flags: Arc::new(flags(config)),
            interceptor: Arc::new(Interceptor::new(mocks, recording, mirrors.clone())),
            listeners: Arc::new(HostListeners::new(authority_folder.clone(), has_proxy)),
            authority_folder: authority_folder.into(),
            mirrors,
            host: Host::default(),
            pipes: Pipes::default(),
        })
    }

    /// The files and variables of a new container. A function's always trusts tunnels and web
    /// endpoints. A sandbox does only if an endpoint is being served.
    pub async fn settings(&self, egress: &Egress, is_function: bool) -> Result<ContainerSettings> {
        let mut settings = ContainerSettings::with_name_files();
        match self.flags.mirror_access(egress) {
            MirrorAccess::None => {}
            MirrorAccess::Anonymous => {
                settings.add_mirrors(&self.mirrors.get().await?.without_credentials());
            }
            MirrorAccess::Full => settings.add_mirrors(self.mirrors.get().await?),
        }
        if *egress != Egress::Blocked && (is_function || self.listeners.has_endpoints()) {
            let authority = self.listeners.authority().await?.certificate_pem();
            settings.trust_listeners(&self.mirrors.get().await?.roots, authority);
        }
        let is_intercepted = matches!(egress, Egress::Decrypting(_))
            || self.flags.mode != Mode::Live
            || !self.mocks().is_empty();
        if *egress != Egress::Blocked && is_intercepted {
            let authority = self.interceptor.certificate_pem().await?;
            settings.trust_decryption(&self.mirrors.get().await?.roots, authority);
            settings.bypass_proxy(|| self.mocks().suffixes().into_iter());
            if self.flags.mode == Mode::Replay {
                settings.accept_old_package_lists();
            }
        }
        Ok(settings)
    }

    /// A container trusts their certificates only if there was a mock when it started.
    pub fn mocks(&self) -> &Mocks {
        &self.interceptor.mocks
    }

    /// Variables for clients on the host: `no_proxy`, and trust in the tunnels' certificates.
    pub fn client_env(&self) -> Result<Vec<(String, String)>> {
        settings::client_env(&self.authority_folder, &Environment::current())
    }

    /// Listens for the web endpoint called `label`, at the same URL each time if that is free.
    pub async fn listen_for_endpoint(&self, label: &str) -> Result<EndpointListener> {
        EndpointListener::open(&self.listeners, label).await
    }

    /// Gives a container its network. Call it before the first process starts.
    pub async fn attach(
        &self,
        sockets: NetworkSockets,
        source: Arc<dyn SocketSource>,
        attachment: Attachment,
    ) -> Result<ContainerNetwork> {
        let mut policy = self.policy(attachment.egress).await?;
        let open_to = match &attachment.tunnel_group {
            TunnelGroup::Server(group) => Some(group.clone()),
            TunnelGroup::None | TunnelGroup::Client(_) => None,
        };
        policy.tunnel_group = attachment.tunnel_group;
        let mut attempts = Attempts::default();
        let (wiring, port) = match attachment.layout {
            Layout::Lone => (Wiring::Lone, None),
            Layout::Nested => {
                let inner = source.open_socket(SocketKind::Route).await;
                let inner = inner.map_err(Error::io("reach the nested container's network"))?;
                (Wiring::Nested(inner.into()), None)
            }
            Layout::Sidecar { bridge, name } => {
                attempts = Attempts::of_sidecar(name.clone(), bridge.attempts.clone());
                let port = Arc::new(bridge.reserve(name)?);
                (Wiring::Sidecar(port.clone()), Some(port))
            }
        };
        policy.is_on_bridge = port.is_some();
        let policy = Arc::new(policy);
        let sockets = Sockets::set_up(sockets, wiring, policy.clone(), self.host.clone()).await?;

        let closed = CancellationToken::new();
        let proxy = Proxy {
            policy: watch::Sender::new(policy).into(),
            attempts: attempts.into(),
            bridge: (port.as_ref()).map_or_else(Default::default, |it| it.bridge.clone().into()),
            faults: attachment.faults,
            listeners: self.listeners.clone(),
            sockets: source.clone(),
            interceptor: self.interceptor.clone(),
            secrets: Default::default(),
            requests: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            host: self.host.clone(),
            pipes: self.pipes.clone(),
            closed: closed.clone(),
        };
        let inbound = Inbound {
            sockets: source.clone(),
            listeners: self.listeners.clone(),
            publication: Publication::Tunnel { open_to },
            pipes: self.pipes.clone(),
            open: watch::Sender::new(0),
            closed,
        };
        let outbound = Outbound::start(proxy, sockets, source);
        Ok(ContainerNetwork::new(outbound, inbound, port))
    }

    /// Where the daemon may connect when it downloads from `host` for a build: those of its
    /// addresses that a build step could reach.
    pub async fn resolve_for_build(
        &self,
        host: &str,
        port: u16,
        is_restricted: bool,
    ) -> Result<Vec<SocketAddr>> {
        let egress = if is_restricted {
            Egress::RestrictedBuild
        } else {
            Egress::Build
        };
        let unreachable = |reason: &dyn Display| Error::Unreachable {
            target: format!("{host}:{port}"),
            reason: reason.to_string(),
        };
        let (policy, view) = (self.policy(egress).await?, self.host.view().await?);
        let addresses: Vec<IpAddr> = match host.trim_matches(['[', ']']).parse() {
            Ok(address) => vec![address],
            Err(_) => {
                let name = host.trim_end_matches('.').to_ascii_lowercase();
                policy
                    .lookup(&name, false)
                    .map_err(|rule| unreachable(&rule))?;
                let found = addresses_of(&name, &view).await;
                found.into_iter().map(IpAddr::V4).collect()
            }
        };
        let mut allowed = Vec::new();
        let mut refusal = unreachable(&"the name has no address");
        for address in addresses {
            match policy.decide((address, port).into(), None, &view.addresses) {
                Verdict::Allow { dial, .. }
                | Verdict::Intercept {
                    dial: Some(dial), ..
                } => allowed.push(dial.into()),
                Verdict::Deny(rule) => refusal = unreachable(&rule),
                _ => {}
            }
        }
        if allowed.is_empty() {
            Err(refusal)
        } else {
            Ok(allowed)
        }
    }

    /// Answers a GET that the daemon makes for a build, from a mock or the recording if one
    /// applies, and else by `live`.
    pub async fn download(
        &self,
        url: &str,
        live: impl Future<Output = io::Result<Response<Body>>>,
    ) -> io::Result<Response<Body>> {
        if self.flags.mode == Mode::Live && self.mocks().is_empty() {
            return live.await;
        }
        let request = Request::get(url).body(Body::default());
        let requester = Requester {
            secrets: Arc::default(),
            report: Arc::new(|problem| tracing::warn!("not recorded: {}", printable(problem))),
        };
        let request = request.map_err(io::Error::other)?;
        self.interceptor
            .exchange(request, requester, |_| live)
            .await
    }

    pub fn is_replaying(&self) -> bool {
        self.flags.mode == Mode::Replay
    }

    async fn policy(&self, egress: Egress) -> Result<Policy> {
        let mirrors = match self.flags.mirror_access(&egress) {
            MirrorAccess::None => Vec::new(),
            MirrorAccess::Anonymous if !self.flags.offline => self.resolve_mirrors().await?,
            _ => self.mirrors.get().await?.endpoints.clone(),
        };
        Ok(Policy {
            flags: Flags::clone(&self.flags),
            mirrors,
            egress,
            has_mocks: !self.mocks().is_empty(),
            ..Policy::default()
        })
    }

    /// The addresses of all mirrors, those with a name included.
    async fn resolve_mirrors(&self) -> Result<Vec<SocketAddrV4>> {
        let (mirrors, view) = (self.mirrors.get().await?, self.host.view().await?);
        let look_ups = (mirrors.names.iter())
            .map(|(name, _)| timeout(MIRROR_LOOKUP_TIMEOUT, addresses_of(name, &view)));
        let found = join_all(look_ups.collect::<Vec<_>>()).await;
        let mut endpoints = mirrors.endpoints.clone();
        for ((_, port), addresses) in mirrors.names.iter().zip(found) {
            let addresses = addresses.into_iter().flatten();
            endpoints.extend(addresses.map(|address| SocketAddrV4::new(address, *port)));
        }
        Ok(endpoints)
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
    let mode = match config.recording {
        None => Mode::Live,
        Some(Recording::Record(_)) => Mode::Record,
        Some(Recording::Replay(_)) => Mode::Replay,
    };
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
        offline: offline || mode == Mode::Replay,
        mode,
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
            .resolve_for_build("Host.sandlot.internal", 8000, false)
            .await;
        assert_eq!(allowed.unwrap(), ["127.0.0.1:8000".parse().unwrap()]);
        for (host, reason) in [
            ("127.0.0.1", "loopback"),
            ("[::1]", "no IPv6"),
            ("a.invalid", "--offline"),
        ] {
            let message = network
                .resolve_for_build(host, 8000, false)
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
