//! The workspace, its token and its environments.

use sandlot_core::apps::Environment;
use sandlot_core::store::{Creation, DEFAULT_ENVIRONMENT, Object, Page, environment_or_default};
use sandlot_proto::client::*;

use super::encode::WORKSPACE;
use crate::grpc::Access::Functions;
use crate::grpc::Service::Client;
use crate::grpc::{Call, RpcError, RpcResult, Rpcs};
use crate::tokens::Scope;

const BUILDER_VERSION: &str = "2025.06";

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.unary(Client, &["ClientHello"], hello)
        .access(Functions);
    rpcs.unary(Client, &["AuthTokenGet"], auth_token)
        .access(Functions);
    rpcs.unary(Client, &["TokenInfoGet"], token_info)
        .access(Functions);
    rpcs.unary(Client, &["WorkspaceNameLookup"], name)
        .access(Functions);
    rpcs.unary(Client, &["EnvironmentGetOrCreate"], get_environment)
        .access(Functions);
    rpcs.unary(Client, &["EnvironmentList"], list_environments)
        .access(Functions);
    rpcs.idempotent(Client, &["EnvironmentCreate"], create_environment)
        .access(Functions);
    rpcs.idempotent(Client, &["EnvironmentDelete"], delete_environment)
        .access(Functions);
}

async fn hello(_: Call, (): ()) -> RpcResult<ClientHelloResponse> {
    Ok(ClientHelloResponse {
        image_builder_version: BUILDER_VERSION.into(),
        server_warnings: Vec::new(),
    })
}

async fn auth_token(call: Call, _: AuthTokenGetRequest) -> RpcResult<AuthTokenGetResponse> {
    Ok(AuthTokenGetResponse {
        token: call.server().tokens.jwt(Scope::Session),
    })
}

async fn token_info(call: Call, _: TokenInfoGetRequest) -> RpcResult<TokenInfoGetResponse> {
    Ok(TokenInfoGetResponse {
        token_id: call.server().tokens.id.clone(),
        token_name: WORKSPACE.into(),
        workspace_id: format!("ac-{WORKSPACE}"),
        workspace_name: WORKSPACE.into(),
    })
}

async fn name(_: Call, (): ()) -> RpcResult<WorkspaceNameLookupResponse> {
    Ok(WorkspaceNameLookupResponse {
        workspace_name: WORKSPACE.into(),
        username: WORKSPACE.into(),
    })
}

async fn environment(
    call: &Call,
    name: &str,
    creation: Creation,
) -> RpcResult<Object<Environment>> {
    Ok(call
        .core()
        .apps
        .environments
        .get_or_create("", environment_or_default(name), creation, Environment {})
        .await?)
}

/// Any name exists: the user's Modal profile may name an environment that only Modal has.
async fn get_environment(
    call: Call,
    request: EnvironmentGetOrCreateRequest,
) -> RpcResult<EnvironmentGetOrCreateResponse> {
    let found = environment(&call, &request.deployment_name, Creation::IfMissing).await?;
    let settings = EnvironmentSettings {
        image_builder_version: BUILDER_VERSION.into(),
        ..Default::default()
    };
    let metadata = EnvironmentMetadata {
        name: found.name.unwrap_or_default(),
        settings: Some(settings),
    };
    Ok(EnvironmentGetOrCreateResponse {
        environment_id: found.id,
        metadata: Some(metadata),
    })
}

async fn list_environments(call: Call, (): ()) -> RpcResult<EnvironmentListResponse> {
    environment(&call, DEFAULT_ENVIRONMENT, Creation::IfMissing).await?;
    let item = |found: Object<Environment>| EnvironmentListItem {
        default: found.name.as_deref() == Some(DEFAULT_ENVIRONMENT),
        name: found.name.unwrap_or_default(),
        created_at: found.created_at,
        environment_id: found.id,
        ..Default::default()
    };
    let all = call
        .core()
        .apps
        .environments
        .list("", Page::default())
        .await?;
    Ok(EnvironmentListResponse {
        items: all.into_iter().map(item).collect(),
    })
}

async fn create_environment(call: Call, request: EnvironmentCreateRequest) -> RpcResult<()> {
    environment(&call, &request.name, Creation::FailIfExists)
        .await
        .map(drop)
}

async fn delete_environment(call: Call, request: EnvironmentDeleteRequest) -> RpcResult<()> {
    if environment_or_default(&request.name) == DEFAULT_ENVIRONMENT {
        return Err(RpcError::invalid(
            "The default environment cannot be deleted.",
        ));
    }
    let core = call.core();
    let found = environment(&call, &request.name, Creation::Lookup).await?;
    for app in core
        .apps
        .catalog
        .all()
        .await?
        .iter()
        .filter(|app| app.environment == request.name)
    {
        core.stop_app(&app.id).await?;
    }
    core.apps.environments.delete(&found.id).await?;
    call.warn(
        "sandlot keeps the secrets and volumes of a deleted environment. Delete them by name.",
    );
    Ok(())
}
