//! Reads a request's rules for outbound traffic.

use std::collections::BTreeMap;
use std::sync::Arc;

use sandlot_net::{Allowlist, Egress, HeaderReplacements, Routes};
use sandlot_proto::client::network_access::NetworkAccessType;
use sandlot_proto::client::outbound_policy::header_replacement::Secret;
use sandlot_proto::client::outbound_policy::redirect::Redirect;
use sandlot_proto::client::outbound_policy::route::Route;
use sandlot_proto::client::outbound_policy::{self, HeaderReplacement, PortRange};
use sandlot_proto::client::{self, StringMap};

use crate::grpc::{Call, RpcError, RpcResult};

/// The experimental option that names a sidecar.
pub(super) const VIA_SIDECAR: &str = "proxy_traffic_via_sidecar";

/// The values of `Secret.from_dict`, which come with the policy that refers to them.
type InlineSecrets = BTreeMap<String, StringMap>;

pub(super) async fn of_sandbox(
    call: &Call,
    definition: &client::Sandbox,
    secrets: &InlineSecrets,
) -> RpcResult<Egress> {
    // It has no local meaning, but Modal would refuse a bad entry.
    Allowlist::check_inbound(&definition.inbound_cidr_allowlist)?;
    let access = from_lists(definition)?;
    // As a plain flag the option names no sidecar, which is refused below.
    let flag =
        (definition.experimental_options.get(VIA_SIDECAR)).and_then(|is_on| is_on.then_some(""));
    let sidecar = definition.experimental_options_v2.get(VIA_SIDECAR);
    match (
        &definition.outbound_policy,
        sidecar.map(String::as_str).or(flag),
    ) {
        (None, None) => Ok(access),
        (None, Some(name)) => Ok(access.via_sidecar(name)?),
        (Some(_), Some(_)) => Err(sandlot_net::Error::SidecarConflict.into()),
        (Some(policy), None) if access == Egress::Open => from_routes(call, policy, secrets).await,
        (Some(_), None) => Err(RpcError::invalid(
            "outbound_policy cannot be used with block_network or an outbound allowlist.",
        )),
    }
}

pub(super) fn of_sidecar(definition: &client::Sandbox) -> RpcResult<Egress> {
    if definition.outbound_policy.is_some() {
        return Err(RpcError::invalid(
            "A sidecar takes no outbound_policy. Use outbound_cidr_allowlist or outbound_domain_allowlist.",
        ));
    }
    from_lists(definition)
}

fn from_lists(definition: &client::Sandbox) -> RpcResult<Egress> {
    match &definition.network_access {
        _ if definition.block_network => Ok(Egress::Blocked),
        Some(access) => from_access(access),
        None => Ok(Egress::Open),
    }
}

pub(super) fn from_access(access: &client::NetworkAccess) -> RpcResult<Egress> {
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

pub(super) async fn from_routes(
    call: &Call,
    policy: &client::OutboundPolicy,
    secrets: &InlineSecrets,
) -> RpcResult<Egress> {
    let misplaced =
        || RpcError::invalid("An outbound policy has one OutboundRoute.any(), as its last route.");
    let (last, earlier) = policy.routes.split_last().ok_or_else(misplaced)?;
    let mut routes = Vec::new();
    for route in earlier {
        let mut read = sandlot_net::Route::default();
        match &route.route {
            Some(Route::Ip(ip)) => {
                check_plain(ip.transport, &ip.ports, &ip.redirect)?;
                read.cidrs.clone_from(&ip.cidrs);
            }
            Some(Route::Tls(tls)) => {
                check_plain(tls.transport, &tls.ports, &tls.redirect)?;
                read.domains.clone_from(&tls.domains);
            }
            Some(Route::Https(https)) => {
                check_plain(https.transport, &https.ports, &https.redirect)?;
                read.domains.clone_from(&https.domains);
                read.replacements = Some(fill_in(call, &https.header_replacements, secrets).await?);
            }
            Some(Route::Any(_)) => return Err(misplaced()),
            None => return Err(unsupported_rule("this kind of outbound route")),
        }
        routes.push(read);
    }
    let Some(Route::Any(rest)) = &last.route else {
        return Err(misplaced());
    };
    let blocks_the_rest = match rest.redirect.as_ref().map(|to| &to.redirect) {
        None => false,
        Some(Some(Redirect::Block(_))) => true,
        Some(_) => return Err(unsupported_rule("routing through a proxy or a sidecar")),
    };
    let routes = Routes::new(routes, blocks_the_rest)?;
    if policy.tls_decryption.is_some_and(|tls| tls.allowed) {
        return Ok(Egress::Decrypting(Arc::new(routes)));
    }
    Ok(routes.into_allowlist()?.map_or(Egress::Open, Egress::Only))
}

/// Puts the secrets' values into the headers' templates.
async fn fill_in(
    call: &Call,
    replacements: &[HeaderReplacement],
    inline: &InlineSecrets,
) -> RpcResult<HeaderReplacements> {
    let mut filled = HeaderReplacements::default();
    for replacement in replacements {
        let values = match &replacement.secret {
            None => &BTreeMap::new(),
            Some(Secret::SecretId(id)) => &call.core().secrets().values(id).await?,
            Some(Secret::EphemeralSecretRef(key)) => {
                let missing = "A header replacement refers to a Secret that the request lacks.";
                &inline
                    .get(key)
                    .ok_or_else(|| RpcError::invalid(missing))?
                    .contents
            }
        };
        for (name, template) in &replacement.headers {
            filled.add(name, template, values)?;
        }
    }
    Ok(filled)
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
            "a transport, ports or a redirect on an ip, tls or https route",
        ))
    }
}

fn unsupported_rule(what: &str) -> RpcError {
    RpcError::unsupported(format!(
        "sandlot does not support {what}. Use OutboundRoute.ip, .tls, .https and .any().block()."
    ))
}
