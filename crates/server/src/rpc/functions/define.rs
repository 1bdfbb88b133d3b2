//! Defining a function, and finding a deployed one.

use prost::Message;
use sandlot_core::functions::{Definition, MAX_CONTAINERS, Scaling};
use sandlot_core::ids;
use sandlot_core::text::quoted;
use sandlot_proto::client::*;

use super::{handles, settings};
use crate::grpc::Access::Functions;
use crate::grpc::Service::Client;
use crate::grpc::{Call, RpcError, RpcResult, Rpcs};
use crate::rpc::{create, decode};

const LONGEST_TIMEOUT_SECONDS: u32 = 86_400;
const MAX_NAME_BYTES: usize = 1000;

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.unary(Client, &["FunctionPrecreate"], precreate)
        .access(Functions);
    rpcs.idempotent(Client, &["FunctionCreate"], create)
        .access(Functions);
    rpcs.unary(Client, &["FunctionGet"], get).access(Functions);
    rpcs.unary(Client, &["FunctionGetById"], get_by_id)
        .access(Functions);
}

/// Functions that refer to each other need their ids and URLs before any is defined.
async fn precreate(
    call: Call,
    request: FunctionPrecreateRequest,
) -> RpcResult<FunctionPrecreateResponse> {
    let outline = Function {
        function_name: request.function_name,
        function_type: request.function_type,
        webhook_config: request.webhook_config,
        method_definitions: request.method_definitions,
        supported_input_formats: request.supported_input_formats,
        supported_output_formats: request.supported_output_formats,
        ..Default::default()
    };
    check(&call, &outline)?;
    let web = settings::web(outline.webhook_config.as_ref(), &outline.method_definitions);
    let deployments = call.core().functions().deployments();
    let endpoints = deployments.reserve_endpoints(&request.app_id, &outline.function_name, &web);
    Ok(FunctionPrecreateResponse {
        function_id: id_or_new("fu", request.existing_function_id)?,
        handle_metadata: Some(handles::metadata(
            &request.app_id,
            &outline,
            &endpoints.await?,
        )),
    })
}

async fn create(call: Call, request: FunctionCreateRequest) -> RpcResult<FunctionCreateResponse> {
    // A list of GPUs makes a definition for each, of which the first is used.
    let data = request.function_data.unwrap_or_default();
    let ranked = data
        .ranked_functions
        .into_iter()
        .find_map(|each| each.function);
    let wire = request.function.or(ranked);
    let mut wire = wire.ok_or_else(|| RpcError::invalid("The request defines no function."))?;
    wire.schedule = wire.schedule.or(data.schedule).or(request.schedule);
    check(&call, &wire)?;
    let runtime = super::settings::runtime(&wire);
    call.core().sandboxes().check_runtime(runtime)?;
    let functions = call.core().functions();
    let definition = Definition {
        id: id_or_new("fu", request.existing_function_id)?,
        app_id: request.app_id,
        name: wire.function_name.clone(),
        sdk_mount_id: functions.sdk().find_mount(&wire.mount_ids).await?,
        secret_ids: wire.secret_ids.clone(),
        wire: wire.encode_to_vec().into(),
    };
    let published = functions.deployments().define(definition).await?;
    let shown = handles::with_urls(wire, &published.endpoints);
    Ok(FunctionCreateResponse {
        handle_metadata: Some(handles::metadata(
            &published.definition.app_id,
            &shown,
            &published.endpoints,
        )),
        function_id: published.definition.id,
        function_data: Some(handles::data(shown.clone())),
        function: Some(shown),
        ..Default::default()
    })
}

async fn get(call: Call, request: FunctionGetRequest) -> RpcResult<FunctionGetResponse> {
    let functions = call.core().functions();
    let function = functions.named(
        &request.environment_name,
        &request.app_name,
        &request.object_tag,
    );
    let function = function.await?;
    let (metadata, data) = handles::of_function(&function)?;
    Ok(FunctionGetResponse {
        function_id: function.id.clone(),
        handle_metadata: Some(metadata),
        function: Some(data),
        ..Default::default()
    })
}

async fn get_by_id(
    call: Call,
    request: FunctionGetByIdRequest,
) -> RpcResult<FunctionGetByIdResponse> {
    let function = call.core().functions().get(&request.function_id).await?;
    let (metadata, data) = handles::of_function(&function)?;
    Ok(FunctionGetByIdResponse {
        function: Some(data),
        handle_metadata: Some(metadata),
    })
}

pub(super) fn id_or_new(prefix: &str, existing: String) -> RpcResult<String> {
    let is_id = |(start, rest): (&str, &str)| {
        start == prefix && rest.len() == 22 && rest.chars().all(|c| c.is_ascii_alphanumeric())
    };
    match decode::given(existing) {
        None => Ok(ids::new(prefix)),
        Some(id) if id.split_once('-').is_some_and(is_id) => Ok(id),
        Some(id) => Err(RpcError::invalid(format!(
            "{} is not the id of a function or a class.",
            quoted(&id)
        ))),
    }
}

/// What the field table cannot say, because it depends on a value.
fn check(call: &Call, definition: &Function) -> RpcResult<()> {
    check_timeout(definition.timeout_secs.max(definition.startup_timeout_secs))?;
    let mut names = definition
        .method_definitions
        .keys()
        .chain([&definition.function_name]);
    if names.any(|name| name.len() > MAX_NAME_BYTES) {
        return Err(RpcError::invalid(
            "A function's name can have at most 1000 bytes.",
        ));
    }
    warn_of_scaling(call, &settings::scaling(definition));
    let options = definition.experimental_options.keys().map(String::as_str);
    create::warn_of_options(call, &Vec::from_iter(options));
    create::check_placement(
        &definition.cloud_provider_str,
        definition.scheduler_placement.as_ref(),
    )
}

pub(super) fn check_timeout(seconds: u32) -> RpcResult<()> {
    if seconds > LONGEST_TIMEOUT_SECONDS {
        return Err(RpcError::invalid(
            "A function's timeout and startup_timeout can be at most 86400s.",
        ));
    }
    Ok(())
}

pub(super) fn warn_of_scaling(call: &Call, scaling: &Scaling) {
    if scaling.max_containers.unwrap_or(scaling.min_containers) > MAX_CONTAINERS {
        call.warn(format!(
            "sandlot runs at most {MAX_CONTAINERS} containers of a function, whatever min_containers= and max_containers= say."
        ));
    }
}
