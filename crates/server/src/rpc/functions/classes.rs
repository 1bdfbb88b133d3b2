//! Classes, and the variants that parameters and `with_options` make of a function.

use prost::Message;
use sandlot_proto::client::*;

use super::settings::decode_definition;
use super::{define, handles, parameters};
use crate::grpc::Access::Functions;
use crate::grpc::Service::Client;
use crate::grpc::{Call, RpcError, RpcResult, Rpcs};
use crate::rpc::create;

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.unary(Client, &["ClassCreate"], create)
        .access(Functions);
    rpcs.unary(Client, &["ClassGet"], get).access(Functions);
    rpcs.unary(Client, &["FunctionBindParams"], bind)
        .access(Functions);
}

/// A class is only an id. All else is in its function, which is named `CLASS.*`.
async fn create(_: Call, request: ClassCreateRequest) -> RpcResult<ClassCreateResponse> {
    Ok(ClassCreateResponse {
        class_id: define::id_or_new("cs", request.existing_class_id)?,
        handle_metadata: Some(ClassHandleMetadata {}),
    })
}

async fn get(call: Call, request: ClassGetRequest) -> RpcResult<ClassGetResponse> {
    let (app, name) = (&request.app_name, &request.object_tag);
    let found = call
        .core()
        .apps()
        .named(&request.environment_name, app)
        .await?;
    let missing = || RpcError::not_found(format!("App '{app}' has no class '{name:.200}'."));
    Ok(ClassGetResponse {
        class_id: found.body.classes.get(name).ok_or_else(missing)?.clone(),
        handle_metadata: Some(ClassHandleMetadata {}),
    })
}

async fn bind(
    call: Call,
    request: FunctionBindParamsRequest,
) -> RpcResult<FunctionBindParamsResponse> {
    let mut options = request.function_options.unwrap_or_default();
    define::check_timeout(options.timeout_secs())?;
    create::check_placement(
        options.cloud_provider_str(),
        options.scheduler_placement.as_ref(),
    )?;
    // The SDKs send this empty when it was not given.
    options
        .resources
        .take_if(|resources| resources.encoded_len() == 0);
    let options = Some(options.encode_to_vec().into()).filter(|_| options.encoded_len() > 0);

    let functions = call.core().functions();
    let function = functions.get(&request.function_id).await?;
    let definition = decode_definition(&function.settings.wire)?;
    let parameters = parameters::normalize(&definition, request.serialized_params);
    let bound = functions.bind(&function, parameters, options)?;
    define::warn_of_scaling(&call, &bound.settings.scaling);
    Ok(FunctionBindParamsResponse {
        bound_function_id: bound.id.clone(),
        handle_metadata: Some(handles::of_function(&bound)?.0),
    })
}
