//! Reading and changing how many containers a function has.

use sandlot_core::functions::Scaling;
use sandlot_proto::client::*;

use super::{define, settings};
use crate::grpc::Access::{ContainersOnly, Functions};
use crate::grpc::Service::Client;
use crate::grpc::{Call, RpcResult, Rpcs};

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.unary(Client, &["FunctionUpdateSchedulingParams"], update)
        .access(Functions);
    rpcs.unary(Client, &["FunctionGetSchedulingParams"], get)
        .access(Functions);
    rpcs.unary(Client, &["FunctionGetCurrentStats"], stats)
        .access(Functions);
    rpcs.unary(Client, &["FunctionGetDynamicConcurrency"], concurrency)
        .access(ContainersOnly);
}

async fn update(
    call: Call,
    request: FunctionUpdateSchedulingParamsRequest,
) -> RpcResult<FunctionUpdateSchedulingParamsResponse> {
    let given = request.settings.unwrap_or(AutoscalerSettings {
        min_containers: Some(request.warm_pool_size_override),
        ..Default::default()
    });
    let change = |scaling: &mut Scaling| settings::rescale(scaling, given);
    let scaling = call
        .core()
        .functions()
        .rescale(&request.function_id, change)
        .await?;
    define::warn_of_scaling(&call, &scaling);
    Ok(FunctionUpdateSchedulingParamsResponse {
        current_settings: Some(encode(scaling)),
    })
}

async fn get(
    call: Call,
    request: FunctionGetSchedulingParamsRequest,
) -> RpcResult<FunctionGetSchedulingParamsResponse> {
    let (functions, id) = (call.core().functions(), &request.function_id);
    let configuration = AutoscalerConfiguration {
        settings: Some(encode(functions.stats(id).await?.scaling)),
        static_settings: Some(encode(functions.get(id).await?.settings.scaling)),
    };
    Ok(FunctionGetSchedulingParamsResponse {
        autoscaler_configuration: Some(configuration),
    })
}

async fn stats(call: Call, request: FunctionGetCurrentStatsRequest) -> RpcResult<FunctionStats> {
    let stats = call.core().functions().stats(&request.function_id).await?;
    Ok(FunctionStats {
        backlog: count(stats.backlog),
        num_total_tasks: count(stats.containers),
        num_running_inputs: count(stats.running_inputs),
        input_headroom: count(stats.free_slots),
    })
}

/// A container may always fill up. The scheduler decides when it passes its target.
async fn concurrency(
    call: Call,
    _: FunctionGetDynamicConcurrencyRequest,
) -> RpcResult<FunctionGetDynamicConcurrencyResponse> {
    let limits = call.calling_container()?.function.settings.limits;
    Ok(FunctionGetDynamicConcurrencyResponse {
        concurrency: count(limits.max_jobs),
    })
}

fn encode(scaling: Scaling) -> AutoscalerSettings {
    AutoscalerSettings {
        min_containers: Some(count(scaling.min_containers)),
        max_containers: scaling.max_containers.map(count),
        buffer_containers: Some(count(scaling.buffer_containers)),
        scaledown_window: scaling.idle_timeout.as_secs().try_into().ok(),
        ..Default::default()
    }
}

fn count(number: usize) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}
