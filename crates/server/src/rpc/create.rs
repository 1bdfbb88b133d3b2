//! `Sandbox.create`, and the calls that lead a client to the router.

use std::sync::Arc;
use std::time::Duration;

use sandlot_core::functions::Container;
use sandlot_core::ids::SandboxId;
use sandlot_core::model::Labels;
use sandlot_core::sandbox::{Check, ContainerSpec, DEFAULT_LIFETIME, Probe, Sandbox, SandboxSpec};
use sandlot_core::text::quoted;
use sandlot_net::Egress;
use sandlot_proto::client::probe::ProbeOneof;
use sandlot_proto::client::sandbox_get_command_router_access_request::Target;
use sandlot_proto::client::{self, *};
use sandlot_runtime::RuntimeRequest;

use super::{decode, egress, encode, network, runtime};
use crate::grpc::Access::Functions;
use crate::grpc::Service::Client;
use crate::grpc::{Call, RpcError, RpcResult, Rpcs};
use crate::tokens::Scope;

const DEFAULT_PROBE_INTERVAL_MS: u32 = 100;
const CLOUDS: [&str; 4] = ["aws", "gcp", "oci", "auto"];
/// Modal's own regions and those of its clouds all begin with one of these.
const AREAS: [&str; 19] = [
    "us",
    "eu",
    "ap",
    "uk",
    "ca",
    "me",
    "sa",
    "af",
    "mx",
    "il",
    "jp",
    "au",
    "europe",
    "asia",
    "australia",
    "northamerica",
    "southamerica",
    "africa",
    "any",
];

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.idempotent(Client, &["SandboxCreate"], create_v1)
        .access(Functions);
    rpcs.idempotent(Client, &["SandboxCreateV2"], create_v2)
        .access(Functions);
    rpcs.unary(Client, &["SandboxGetTaskId", "SandboxGetTaskIdV2"], task_id)
        .access(Functions);
    rpcs.unary(Client, &["TaskGetCommandRouterAccess"], task_router)
        .access(Functions);
    rpcs.unary(Client, &["SandboxGetCommandRouterAccess"], sandbox_router)
        .access(Functions);
}

/// The shape of the id tells the SDKs which family of RPCs to use.
async fn create_v1(call: Call, request: SandboxCreateRequest) -> RpcResult<SandboxCreateResponse> {
    let SandboxCreateRequest {
        app_id,
        definition,
        tags,
        ..
    } = request;
    let sandbox = create(
        &call,
        SandboxId::random(),
        SandboxCreateV2Request {
            app_id,
            definition,
            tags,
            ..Default::default()
        },
    )
    .await?;
    Ok(SandboxCreateResponse {
        sandbox_id: sandbox.id.to_string(),
        metadata: Some(first_metadata(&sandbox)),
    })
}

async fn create_v2(
    call: Call,
    request: SandboxCreateV2Request,
) -> RpcResult<SandboxCreateV2Response> {
    let sandbox = create(&call, SandboxId::ulid(), request).await?;
    Ok(SandboxCreateV2Response {
        sandbox_id: sandbox.id.to_string(),
        task_id: sandbox.id.task_id(),
        metadata: Some(first_metadata(&sandbox)),
        command_router_access: Some(router_access(&call)),
        ..Default::default()
    })
}

/// Without a result, however quickly it ended, so that create always behaves alike.
fn first_metadata(sandbox: &Sandbox) -> SandboxHandleMetadata {
    SandboxHandleMetadata {
        result: None,
        ..encode::handle_metadata(sandbox)
    }
}

async fn create(
    call: &Call,
    id: SandboxId,
    request: SandboxCreateV2Request,
) -> RpcResult<Arc<Sandbox>> {
    let mut definition = request.definition.unwrap_or_default();
    check_placement(
        &definition.cloud_provider_str,
        definition.scheduler_placement.as_ref(),
    )?;
    let mut runtime = runtime::request(
        definition.runtime(),
        definition.resources.as_ref(),
        &definition.ranked_gpus,
    );
    let exit_snapshot = read_options(call, &definition, &mut runtime);
    let resources = definition.resources.take().unwrap_or_default();
    let mut spec = SandboxSpec {
        id,
        app_id: request.app_id.into(),
        labels: Labels {
            name: definition.name.take().and_then(decode::given),
            tags: decode::tags(request.tags),
        },
        resources: decode::resources(&resources),
        skip_thread_variables: resources.skip_num_threads_env_vars,
        timeout: decode::seconds(definition.timeout_secs).or(Some(DEFAULT_LIFETIME)),
        idle_timeout: definition.idle_timeout_secs.and_then(decode::seconds),
        egress: egress::of_sandbox(
            call,
            &definition,
            &request.outbound_policy_ephemeral_secrets,
        )
        .await?,
        ports: network::ports(&definition)?,
        probe: definition.readiness_probe.take().map(probe).transpose()?,
        exit_snapshot,
        runtime,
        container: container(
            definition,
            request.ephemeral_secrets,
            request.secret_sources,
        ),
        parent: call.container().map(Container::as_parent),
        ..Default::default()
    };
    if let Some(container) = call.container()
        && container.function.settings.template.block_network
        && spec.egress != Egress::Blocked
    {
        call.warn(format!(
            "Function {} has block_network=True, but creates a Sandbox without it, which can reach the network. \
             Pass block_network=True to Sandbox.create too.",
            container.function.name()
        ));
    }
    let sdk = call.core().functions().sdk();
    sdk.add_if_mounted(&mut spec.container).await?;
    let created = call.core().sandboxes().create(spec).await?;
    for warning in created.warnings {
        match created.sandbox.definition().stand_ins.contains(&warning) {
            true => call.warn_client_once(warning),
            false => call.warn(warning),
        }
    }
    Ok(created.sandbox)
}

pub(super) fn container(
    definition: client::Sandbox,
    inline: Option<StringMap>,
    sources: Vec<SecretSource>,
) -> ContainerSpec {
    let inline = inline
        .into_iter()
        .chain(definition.environment_variables)
        .flat_map(|values| values.contents);
    ContainerSpec {
        image_id: definition.image_id,
        mount_ids: definition.mount_ids,
        volumes: decode::volume_mounts(definition.volume_mounts),
        command: definition.entrypoint_args,
        workdir: definition.workdir.and_then(decode::given),
        variables: decode::variables(definition.secret_ids, inline.collect(), sources),
        terminal: decode::terminal(definition.pty_info),
        ..Default::default()
    }
}

/// Neither has an effect here, but Modal refuses one that it does not have.
pub(super) fn check_placement(
    cloud: &str,
    placement: Option<&SchedulerPlacement>,
) -> RpcResult<()> {
    if !cloud.is_empty() && !CLOUDS.contains(&cloud.to_ascii_lowercase().as_str()) {
        return Err(RpcError::invalid(format!(
            "Invalid cloud provider {}: use one of {}.",
            quoted(cloud),
            CLOUDS.join(", ")
        )));
    }
    let is_unknown = |region: &&String| {
        !AREAS
            .iter()
            .any(|area| region.split('-').next() == Some(area))
    };
    match placement.and_then(|placement| placement.regions.iter().find(is_unknown)) {
        Some(region) => Err(RpcError::invalid(format!(
            "Invalid region {}: use one such as us, us-east-1 or eu-west.",
            quoted(region)
        ))),
        None => Ok(()),
    }
}

fn probe(probe: client::Probe) -> RpcResult<Probe> {
    let check = match probe.probe_oneof {
        Some(ProbeOneof::TcpPort(port)) => Check::Port(sandlot_net::PortSpec::parse_port(port)?),
        Some(ProbeOneof::ExecCommand(command)) => Check::Command(command.argv),
        None => {
            return Err(RpcError::invalid(
                "A readiness probe needs a TCP port or a command.",
            ));
        }
    };
    let interval = probe
        .interval_ms
        .filter(|ms| *ms > 0)
        .unwrap_or(DEFAULT_PROBE_INTERVAL_MS);
    Ok(Probe {
        check,
        interval: Duration::from_millis(interval.into()),
    })
}

/// Goes through the experimental options. Returns whether they ask for an exit snapshot.
fn read_options(call: &Call, definition: &client::Sandbox, request: &mut RuntimeRequest) -> bool {
    let flags = definition
        .experimental_options
        .iter()
        .map(|(name, is_on)| (name, *is_on));
    let texts = definition.experimental_options_v2.iter();
    let texts = texts.map(|(name, value)| {
        (
            name,
            !["false", "0", ""].contains(&value.to_ascii_lowercase().as_str()),
        )
    });
    let (mut is_wanted, mut unknown) = (false, Vec::new());
    for (name, _) in flags.chain(texts).filter(|(_, is_on)| *is_on) {
        match name.as_str() {
            "enable_exit_snapshot" => is_wanted = true,
            egress::VIA_SIDECAR => {}
            name if runtime::apply_option(request, name) => {}
            _ => unknown.push(name.as_str()),
        }
    }
    warn_of_options(call, &unknown);
    is_wanted
}

pub(super) fn warn_of_options(call: &Call, names: &[&str]) {
    if !names.is_empty() {
        call.warn(format!(
            "These experimental_options have no effect in sandlot: {:.300}.",
            names.join(", ")
        ));
    }
}

/// The id stays after the end: without one, a create that has succeeded would raise.
async fn task_id(
    call: Call,
    request: SandboxGetTaskIdRequest,
) -> RpcResult<SandboxGetTaskIdResponse> {
    let sandbox = call.sandbox(&request.sandbox_id).await?;
    Ok(SandboxGetTaskIdResponse {
        task_id: Some(sandbox.id.task_id()),
        task_result: encode::handle_metadata(&sandbox).result,
    })
}

fn router_access(call: &Call) -> CommandRouterAccess {
    // A container's listener admits it, so it is given no token that would work elsewhere.
    let scope = call.container().map_or(Scope::Router, |_| Scope::Session);
    CommandRouterAccess {
        jwt: call.server().tokens.jwt(scope),
        url: call.router_url(),
    }
}

async fn task_router(
    call: Call,
    request: TaskGetCommandRouterAccessRequest,
) -> RpcResult<TaskGetCommandRouterAccessResponse> {
    call.sandbox(&request.task_id).await?;
    let CommandRouterAccess { jwt, url } = router_access(&call);
    Ok(TaskGetCommandRouterAccessResponse { jwt, url })
}

async fn sandbox_router(
    call: Call,
    request: SandboxGetCommandRouterAccessRequest,
) -> RpcResult<SandboxGetCommandRouterAccessResponse> {
    let (Target::SandboxId(id) | Target::TaskId(id)) =
        request.target.unwrap_or(Target::SandboxId(String::new()));
    call.sandbox(&id).await?;
    let CommandRouterAccess { jwt, url } = router_access(&call);
    Ok(SandboxGetCommandRouterAccessResponse { jwt, url })
}
