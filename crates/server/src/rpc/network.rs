//! Tunnels, connect tokens, and new egress rules for a running sandbox.

use sandlot_net::{ConnectToken, PortKind, PortSpec, Tunnel};
use sandlot_proto::client;
use sandlot_proto::client::generic_result::GenericStatus;
use sandlot_proto::client::sandbox::OpenPortsOneof;
use sandlot_proto::client::{
    GenericResult, SandboxCreateConnectTokenRequest, SandboxCreateConnectTokenResponse,
    SandboxGetTunnelsRequest, SandboxGetTunnelsResponse, SandboxSetOutboundPolicyRequest,
};
use sandlot_proto::router::{
    TaskSetExperimentalOutboundPolicyRequest, TaskSetNetworkAccessRequest,
};

use super::{decode, egress, encode};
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
    let policy = request.outbound_policy.unwrap_or_default();
    let egress =
        egress::from_routes(&call, &policy, &request.outbound_policy_ephemeral_secrets).await?;
    let link = call.sandbox(&request.sandbox_id).await?.network().await?;
    Ok(link.set_routes(egress).await?)
}

async fn set_access(call: Call, request: TaskSetNetworkAccessRequest) -> RpcResult<()> {
    let egress = egress::from_access(&request.network_access.unwrap_or_default())?;
    let link = call.sandbox(&request.task_id).await?.network().await?;
    Ok(link.set_egress(egress).await?)
}

async fn set_header_replacements(
    _: Call,
    _: TaskSetExperimentalOutboundPolicyRequest,
) -> RpcResult<()> {
    Err(RpcError::unsupported(
        "sandlot does not support TLS decryption by _experimental_update_outbound_policy, which Modal has \
         deprecated. Use set_outbound_policy with OutboundRoute.https.",
    ))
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
