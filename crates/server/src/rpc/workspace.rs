//! The workspace, its token and its environments.

use sandlot_core::apps::Environment;
use sandlot_core::store::{Creation, DEFAULT_ENVIRONMENT, Object};
use sandlot_proto::client::*;

use super::encode::WORKSPACE;
use crate::grpc::Access::Functions;
use crate::grpc::Service::Client;
use crate::grpc::{Call, RpcResult, Rpcs};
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

/// Any name exists: the user's Modal profile may name an environment that only Modal has.
async fn get_environment(
    call: Call,
    request: EnvironmentGetOrCreateRequest,
) -> RpcResult<EnvironmentGetOrCreateResponse> {
    let found = call
        .core()
        .apps()
        .environment(&request.deployment_name, Creation::IfMissing)
        .await?;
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
    let item = |found: Object<Environment>| EnvironmentListItem {
        default: found.name.as_deref() == Some(DEFAULT_ENVIRONMENT),
        name: found.name.unwrap_or_default(),
        created_at: found.created_at,
        environment_id: found.id,
        ..Default::default()
    };
    let all = call.core().apps().environments().await?;
    Ok(EnvironmentListResponse {
        items: all.into_iter().map(item).collect(),
    })
}

async fn create_environment(call: Call, request: EnvironmentCreateRequest) -> RpcResult<()> {
    let apps = call.core().apps();
    apps.environment(&request.name, Creation::FailIfExists)
        .await?;
    Ok(())
}

async fn delete_environment(call: Call, request: EnvironmentDeleteRequest) -> RpcResult<()> {
    call.core()
        .workspace()
        .delete_environment(&request.name)
        .await?;
    call.warn(
        "sandlot keeps the secrets and volumes of a deleted environment. Delete them by name.",
    );
    Ok(())
}
