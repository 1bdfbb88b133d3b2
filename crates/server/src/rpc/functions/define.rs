//! Defining a function, and finding a deployed one.

use std::time::Duration;

use prost::Message;
use sandlot_core::functions::{self, Limits, MAX_CONTAINERS, Retries};
use sandlot_core::ids;
use sandlot_core::text::quoted;
use sandlot_proto::client::function::FunctionType;
use sandlot_proto::client::function_data::RankedFunction;
use sandlot_proto::client::*;

use crate::grpc::Access::Functions;
use crate::grpc::Service::Client;
use crate::grpc::{Call, RpcError, RpcResult, Rpcs};
use crate::rpc::{create, decode};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
const DEFAULT_SCALEDOWN: Duration = Duration::from_secs(60);
const LONGEST_TIMEOUT_SECONDS: u32 = 86_400;
const MAX_NAME_BYTES: usize = 1000;

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.unary(Client, &["FunctionPrecreate"], precreate)
        .access(Functions);
    rpcs.idempotent(Client, &["FunctionCreate"], create)
        .access(Functions);
    rpcs.unary(Client, &["FunctionGet"], get).access(Functions);
}

/// Functions that refer to each other need their ids before any is defined.
async fn precreate(
    _: Call,
    request: FunctionPrecreateRequest,
) -> RpcResult<FunctionPrecreateResponse> {
    check_type(request.function_type())?;
    Ok(FunctionPrecreateResponse {
        function_id: id_or_new(request.existing_function_id)?,
        handle_metadata: Some(FunctionHandleMetadata {
            function_name: request.function_name,
            function_type: request.function_type,
            supported_input_formats: request.supported_input_formats,
            supported_output_formats: request.supported_output_formats,
            app_id: request.app_id,
            ..Default::default()
        }),
    })
}

async fn create(call: Call, request: FunctionCreateRequest) -> RpcResult<FunctionCreateResponse> {
    // A list of GPUs makes a definition for each, and with --ignore-gpu they are all alike.
    let ranked = request
        .function_data
        .into_iter()
        .flat_map(|data| data.ranked_functions);
    let definition = request
        .function
        .into_iter()
        .chain(ranked.filter_map(|each| each.function))
        .next();
    let definition =
        definition.ok_or_else(|| RpcError::invalid("The request defines no function."))?;
    check(&call, &definition)?;
    let function = functions::Function {
        id: id_or_new(request.existing_function_id)?,
        app_id: request.app_id,
        name: definition.function_name.clone(),
        app_version: 0,
        image_id: definition.image_id.clone(),
        sdk_mount_id: call
            .core()
            .functions()
            .sdk_mount(&definition.mount_ids)
            .await?,
        secret_ids: definition.secret_ids.clone(),
        block_network: definition.block_network,
        is_restricted: definition.untrusted,
        limits: limits(&call, &definition),
        retries: definition
            .retry_policy
            .as_ref()
            .map(retries)
            .unwrap_or_default(),
        wire: definition.encode_to_vec().into(),
    };
    let reply = FunctionCreateResponse {
        function_id: function.id.clone(),
        handle_metadata: Some(metadata(&function.app_id, &definition)),
        function_data: Some(data(definition)),
        ..Default::default()
    };
    call.core().functions().define_function(function).await?;
    Ok(reply)
}

async fn get(call: Call, request: FunctionGetRequest) -> RpcResult<FunctionGetResponse> {
    let function = call
        .core()
        .functions()
        .function_named(
            &request.environment_name,
            &request.app_name,
            &request.object_tag,
        )
        .await?;
    let definition = Function::decode(function.wire.clone())?;
    Ok(FunctionGetResponse {
        function_id: function.id.clone(),
        handle_metadata: Some(metadata(&function.app_id, &definition)),
        function: Some(data(definition)),
        ..Default::default()
    })
}

fn id_or_new(existing: String) -> RpcResult<String> {
    let is_id = |rest: &str| rest.len() == 22 && rest.chars().all(|c| c.is_ascii_alphanumeric());
    match decode::given(existing) {
        None => Ok(ids::new("fu")),
        Some(id) if id.strip_prefix("fu-").is_some_and(is_id) => Ok(id),
        Some(id) => Err(RpcError::invalid(format!(
            "{} is not the id of a function.",
            quoted(&id)
        ))),
    }
}

fn check_type(kind: FunctionType) -> RpcResult<()> {
    if kind == FunctionType::Generator {
        return Err(RpcError::unsupported(
            "sandlot does not support generator functions. Return a list.",
        ));
    }
    Ok(())
}

/// What the field table cannot say, because it depends on a value.
fn check(call: &Call, definition: &Function) -> RpcResult<()> {
    check_type(definition.function_type())?;
    if definition.max_concurrent_inputs > 1 {
        return Err(RpcError::unsupported(
            "sandlot does not support concurrent inputs (@modal.concurrent). Raise max_containers.",
        ));
    }
    if definition.timeout_secs.max(definition.startup_timeout_secs) > LONGEST_TIMEOUT_SECONDS {
        return Err(RpcError::invalid(
            "A function's timeout and startup_timeout can be at most 86400s.",
        ));
    }
    if definition.function_name.len() > MAX_NAME_BYTES {
        return Err(RpcError::invalid(
            "A function's name can have at most 1000 bytes.",
        ));
    }
    let options = definition.experimental_options.keys().map(String::as_str);
    create::warn_of_options(call, &Vec::from_iter(options));
    create::check_placement(
        &definition.cloud_provider_str,
        definition.scheduler_placement.as_ref(),
    )
}

fn limits(call: &Call, definition: &Function) -> Limits {
    let scaling = definition.autoscaler_settings.unwrap_or_default();
    let timeout = decode::seconds(definition.timeout_secs).unwrap_or(DEFAULT_TIMEOUT);
    let most = scaling
        .max_containers
        .unwrap_or(definition.concurrency_limit) as usize;
    if most > MAX_CONTAINERS {
        call.warn(format!("sandlot runs at most {MAX_CONTAINERS} inputs of a function at once, whatever max_containers= says."));
    }
    let scaledown = scaling
        .scaledown_window
        .unwrap_or(definition.task_idle_timeout_secs);
    Limits {
        timeout,
        startup_timeout: decode::seconds(definition.startup_timeout_secs).unwrap_or(timeout),
        idle_timeout: decode::seconds(scaledown).unwrap_or(DEFAULT_SCALEDOWN),
        max_containers: Some(most).filter(|most| *most > 0),
        is_single_use: definition.single_use_containers || definition.max_inputs == 1,
    }
}

fn retries(policy: &FunctionRetryPolicy) -> Retries {
    Retries {
        count: policy.retries,
        first_delay: Duration::from_millis(policy.initial_delay_ms.into()),
        longest_delay: Duration::from_millis(policy.max_delay_ms.into()),
        // A stored definition is JSON, which has no NaN or infinity.
        backoff: Some(policy.backoff_coefficient)
            .filter(|factor| factor.is_finite())
            .unwrap_or(1.0),
    }
}

/// It names no input plane, which would make callers use another family of RPCs.
pub(super) fn metadata(app_id: &str, definition: &Function) -> FunctionHandleMetadata {
    FunctionHandleMetadata {
        function_name: definition.function_name.clone(),
        function_type: definition.function_type,
        supported_input_formats: definition.supported_input_formats.clone(),
        supported_output_formats: definition.supported_output_formats.clone(),
        app_id: app_id.to_owned(),
        ..Default::default()
    }
}

/// What `Function.info()` is made from.
fn data(definition: Function) -> FunctionData {
    FunctionData {
        module_name: definition.module_name.clone(),
        function_name: definition.function_name.clone(),
        function_type: definition.function_type,
        timeout_secs: definition.timeout_secs,
        startup_timeout_secs: definition.startup_timeout_secs,
        autoscaler_settings: definition.autoscaler_settings,
        untrusted: definition.untrusted,
        ranked_functions: vec![RankedFunction {
            rank: 0,
            function: Some(Function {
                function_serialized: Default::default(),
                ..definition
            }),
        }],
        ..Default::default()
    }
}
