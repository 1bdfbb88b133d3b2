//! Egress rules, tunnels and connect tokens.

use sandlot_net::{Allowlist, ConnectToken, Egress, PortKind, PortSpec, Tunnel};
use sandlot_proto::client;
use sandlot_proto::client::generic_result::GenericStatus;
use sandlot_proto::client::network_access::NetworkAccessType;
use sandlot_proto::client::outbound_policy::redirect::Redirect;
use sandlot_proto::client::outbound_policy::route::Route;
use sandlot_proto::client::outbound_policy::{self, PortRange};
use sandlot_proto::client::sandbox::OpenPortsOneof;
use sandlot_proto::client::{
    GenericResult, SandboxCreateConnectTokenRequest, SandboxCreateConnectTokenResponse,
    SandboxGetTunnelsRequest, SandboxGetTunnelsResponse, SandboxSetOutboundPolicyRequest,
};
use sandlot_proto::router::{
    TaskSetExperimentalOutboundPolicyRequest, TaskSetNetworkAccessRequest,
};

use super::{decode, encode};
use crate::grpc::Access::Functions;
use crate::grpc::Service::{Client, Router};
use crate::grpc::{Call, RpcError, RpcResult, Rpcs};

const DEFAULT_CONNECT_PORT: u32 = 8080;

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.unary(
        Client,
        &["SandboxGetTunnels", "SandboxGetTunnelsV2"],
        tunnels,
    )
    .access(Functions);
    rpcs.unary(
        Client,
        &["SandboxCreateConnectToken", "SandboxCreateConnectTokenV2"],
        connect_token,
    )
    .access(Functions);
    rpcs.idempotent(
        Client,
        &["SandboxSetOutboundPolicy", "SandboxSetOutboundPolicyV2"],
        set_routes,
    )
    .access(Functions);
    rpcs.idempotent(Router, &["TaskSetNetworkAccess"], set_access)
        .access(Functions);
    rpcs.unary(Router, &["TaskSetOutboundPolicy"], set_header_replacements)
        .access(Functions);
}

async fn tunnels(
    call: Call,
    request: SandboxGetTunnelsRequest,
) -> RpcResult<SandboxGetTunnelsResponse> {
    let sandbox = call.sandbox(&request.sandbox_id).await?;
    let tunnels = decode::within(request.timeout, sandbox.tunnels()).await;
    let result = match tunnels {
        Some(_) => encode::success(),
        None => GenericResult {
            status: GenericStatus::Timeout.into(),
            ..Default::default()
        },
    };
    Ok(SandboxGetTunnelsResponse {
        result: Some(result),
        tunnels: tunnels.iter().flatten().map(tunnel_data).collect(),
    })
}

async fn connect_token(
    call: Call,
    request: SandboxCreateConnectTokenRequest,
) -> RpcResult<SandboxCreateConnectTokenResponse> {
    let port = PortSpec::parse_port(request.port.unwrap_or(DEFAULT_CONNECT_PORT))?;
    let link = call.sandbox(&request.sandbox_id).await?.network().await?;
    let ConnectToken { url, token } = link.connect_token(port, &request.user_metadata).await?;
    Ok(SandboxCreateConnectTokenResponse { url, token })
}

async fn set_routes(call: Call, request: SandboxSetOutboundPolicyRequest) -> RpcResult<()> {
    let egress = from_routes(&request.outbound_policy.unwrap_or_default())?;
    let link = call.sandbox(&request.sandbox_id).await?.network().await?;
    Ok(link.set_routes(egress).await?)
}

async fn set_access(call: Call, request: TaskSetNetworkAccessRequest) -> RpcResult<()> {
    let egress = from_access(&request.network_access.unwrap_or_default())?;
    let link = call.sandbox(&request.task_id).await?.network().await?;
    Ok(link.set_egress(egress).await?)
}

async fn set_header_replacements(
    _: Call,
    _: TaskSetExperimentalOutboundPolicyRequest,
) -> RpcResult<()> {
    Err(no_decryption("_experimental_update_outbound_policy"))
}

/// Where a new sandbox may connect.
pub(crate) fn egress(definition: &client::Sandbox) -> RpcResult<Egress> {
    // It has no local meaning, but Modal would refuse a bad entry.
    Allowlist::check_inbound(&definition.inbound_cidr_allowlist)?;
    let access = match &definition.network_access {
        _ if definition.block_network => Egress::Blocked,
        Some(access) => from_access(access)?,
        None => Egress::Open,
    };
    match (&definition.outbound_policy, access) {
        (None, access) => Ok(access),
        (Some(policy), Egress::Open) => from_routes(policy),
        (Some(_), _) => Err(RpcError::invalid(
            "outbound_policy cannot be used with block_network or an outbound allowlist.",
        )),
    }
}

/// The tunnels that a new sandbox asks for.
pub(crate) fn ports(definition: &client::Sandbox) -> RpcResult<Vec<PortSpec>> {
    let Some(OpenPortsOneof::OpenPorts(open)) = &definition.open_ports_oneof else {
        return Ok(Vec::new());
    };
    open.ports.iter().map(port_spec).collect()
}

fn tunnel_data(tunnel: &Tunnel) -> client::TunnelData {
    let (unencrypted_host, unencrypted_port) = tunnel.tcp.clone().unzip();
    client::TunnelData {
        host: tunnel.host.clone(),
        port: tunnel.port.into(),
        unencrypted_host,
        unencrypted_port: unencrypted_port.map(u32::from),
        container_port: tunnel.container_port.into(),
    }
}

fn port_spec(spec: &client::PortSpec) -> RpcResult<PortSpec> {
    let kind = match client::TunnelType::try_from(spec.tunnel_type.unwrap_or_default()) {
        Ok(client::TunnelType::Unspecified) if spec.unencrypted => PortKind::Unencrypted,
        Ok(client::TunnelType::Unspecified) => PortKind::Tls,
        Ok(client::TunnelType::H2) => PortKind::H2,
        Ok(client::TunnelType::H3) | Err(_) => {
            return Err(RpcError::unsupported(
                "sandlot does not support h3_ports: it carries no UDP. Use h2_ports.",
            ));
        }
    };
    let port = PortSpec::parse_port(spec.port)?;
    Ok(PortSpec { port, kind })
}

fn from_access(access: &client::NetworkAccess) -> RpcResult<Egress> {
    match NetworkAccessType::try_from(access.network_access_type) {
        Ok(NetworkAccessType::Unspecified | NetworkAccessType::Open) => Ok(Egress::Open),
        Ok(NetworkAccessType::Blocked) => Ok(Egress::Blocked),
        Ok(NetworkAccessType::Allowlist) => {
            let list = Allowlist::parse(&access.allowed_cidrs, &access.allowed_domains);
            Ok(Egress::Only(list?))
        }
        // The getter would read a newer kind of rule as open.
        Err(_) => Err(unsupported_rule("this kind of network_access")),
    }
}

/// Only the last route can block, so the order of the others does not matter: they form a list.
fn from_routes(policy: &client::OutboundPolicy) -> RpcResult<Egress> {
    if policy.tls_decryption.is_some_and(|tls| tls.allowed) {
        return Err(no_decryption("allow_tls_decryption=True"));
    }
    let misplaced =
        || RpcError::invalid("An outbound policy has one OutboundRoute.any(), as its last route.");
    let (last, routes) = policy.routes.split_last().ok_or_else(misplaced)?;
    let (mut cidrs, mut domains) = (Vec::new(), Vec::new());
    for route in routes {
        match &route.route {
            Some(Route::Ip(ip)) => {
                check_plain(ip.transport, &ip.ports, &ip.redirect)?;
                cidrs.extend(&ip.cidrs);
            }
            Some(Route::Tls(tls)) => {
                check_plain(tls.transport, &tls.ports, &tls.redirect)?;
                domains.extend(&tls.domains);
            }
            Some(Route::Https(_)) => return Err(no_decryption("OutboundRoute.https")),
            Some(Route::Any(_)) => return Err(misplaced()),
            None => return Err(unsupported_rule("this kind of outbound route")),
        }
    }
    let list = Allowlist::parse(&cidrs, &domains)?;
    let Some(Route::Any(rest)) = &last.route else {
        return Err(misplaced());
    };
    match rest.redirect.as_ref().map(|to| &to.redirect) {
        None => Ok(Egress::Open),
        Some(Some(Redirect::Block(_))) => Ok(Egress::Only(list.into_routes())),
        Some(_) => Err(unsupported_rule("routing through a proxy or a sidecar")),
    }
}

/// The wire has these options before any SDK does. To ignore one would open more than was asked.
fn check_plain(
    transport: i32,
    ports: &[PortRange],
    redirect: &Option<outbound_policy::Redirect>,
) -> RpcResult<()> {
    let is_unspecified = transport == i32::from(outbound_policy::Transport::Unspecified);
    if is_unspecified && ports.is_empty() && redirect.is_none() {
        Ok(())
    } else {
        Err(unsupported_rule(
            "a transport, ports or a redirect on an ip or tls route",
        ))
    }
}

fn unsupported_rule(what: &str) -> RpcError {
    RpcError::unsupported(format!(
        "sandlot does not support {what}. Use OutboundRoute.ip, .tls and .any().block()."
    ))
}

fn no_decryption(option: &str) -> RpcError {
    RpcError::unsupported(format!(
        "sandlot does not support TLS decryption, which {option} needs. \
         Allow the domain with OutboundRoute.tls, and give the sandbox its secret with secrets=."
    ))
}
