//! Apps.

use std::collections::HashMap;

use sandlot_core::Error;
use sandlot_core::apps::{self, App, Publication, Purpose};
use sandlot_core::store::{self, environment_or_default};
use sandlot_proto::client::app_list_response::AppListItem;
use sandlot_proto::client::*;

use super::decode;
use super::encode::WORKSPACE;
use crate::grpc::Access::Functions;
use crate::grpc::Service::Client;
use crate::grpc::{Call, RpcError, RpcResult, Rpcs};

type Stored = store::Object<App>;

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.unary(Client, &["AppGetOrCreate"], get_or_create)
        .access(Functions);
    rpcs.idempotent(Client, &["AppCreate"], create)
        .access(Functions);
    rpcs.idempotent(Client, &["AppPublish"], publish)
        .access(Functions);
    rpcs.unary(Client, &["AppHeartbeat"], heartbeat)
        .access(Functions);
    rpcs.idempotent(Client, &["AppClientDisconnect"], disconnect)
        .access(Functions);
    rpcs.idempotent(Client, &["AppStop"], stop)
        .access(Functions);
    rpcs.unary(Client, &["AppList"], list).access(Functions);
    rpcs.unary(Client, &["AppGetByDeploymentName"], by_name)
        .access(Functions);
    rpcs.unary(Client, &["AppGetLifecycle"], get_lifecycle)
        .access(Functions);
    rpcs.unary(Client, &["AppGetLayout"], get_layout)
        .access(Functions);
    rpcs.unary(Client, &["AppGetTags"], get_tags)
        .access(Functions);
    rpcs.unary(Client, &["AppSetTags"], set_tags)
        .access(Functions);
}

fn state(app: &Stored) -> AppState {
    match app.body.state {
        apps::AppState::Ephemeral => AppState::Ephemeral,
        apps::AppState::Detached => AppState::Detached,
        apps::AppState::Deployed => AppState::Deployed,
        apps::AppState::Stopped => AppState::Stopped,
    }
}

fn lifecycle(app: &Stored) -> AppLifecycle {
    let by = |at: Option<f64>| at.map(|_| WORKSPACE.to_owned()).unwrap_or_default();
    AppLifecycle {
        app_state: state(app).into(),
        created_at: app.created_at,
        created_by: WORKSPACE.into(),
        deployed_at: app.body.deployed_at.unwrap_or_default(),
        deployed_by: by(app.body.deployed_at),
        version: app.body.version as i32,
        stopped_at: app.body.stopped_at.unwrap_or_default(),
        stopped_by: by(app.body.stopped_at),
    }
}

fn metadata(app: &Stored) -> AppHandleMetadata {
    AppHandleMetadata {
        description: app.body.description.clone(),
        app_id: app.id.clone(),
        environment_name: app.environment.clone(),
        lifecycle: Some(lifecycle(app)),
        functions: app.body.functions.clone(),
    }
}

fn page_url(call: &Call, app_id: &str) -> String {
    crate::dashboard::url(call, &format!("apps/{app_id}"))
}

async fn get_or_create(
    call: Call,
    request: AppGetOrCreateRequest,
) -> RpcResult<AppGetOrCreateResponse> {
    let creation = decode::creation(request.object_creation_type())
        .filter(|creation| *creation != store::Creation::Overwrite);
    let creation = creation.ok_or_else(|| {
        RpcError::invalid("An App can only be looked up, or created if it is missing.")
    })?;
    let app = call
        .core()
        .apps()
        .lookup(&request.environment_name, &request.app_name, creation)
        .await?;
    Ok(AppGetOrCreateResponse {
        handle_metadata: Some(metadata(&app)),
        app_id: app.id,
    })
}

async fn create(call: Call, request: AppCreateRequest) -> RpcResult<AppCreateResponse> {
    let purpose = match request.app_state() {
        AppState::Detached => Purpose::DetachedRun,
        AppState::Initializing => Purpose::Deployment,
        _ => Purpose::Run,
    };
    let app = call
        .core()
        .workspace()
        .create_app(
            &request.environment_name,
            &request.description,
            purpose,
            request.tags,
        )
        .await?;
    let url = page_url(&call, &app.id);
    Ok(AppCreateResponse {
        app_id: app.id,
        app_page_url: url.clone(),
        app_logs_url: url,
    })
}

async fn publish(call: Call, request: AppPublishRequest) -> RpcResult<AppPublishResponse> {
    let publication = Publication {
        deployment: (request.app_state() == AppState::Deployed).then_some(request.name),
        functions: request.function_ids,
        classes: request.class_ids,
        tags: request.tags,
    };
    let deployments = call.core().functions().deployments();
    let app = deployments.publish(&request.app_id, publication).await?;
    let deployed_at = app.body.deployed_at.unwrap_or_default();
    Ok(AppPublishResponse {
        url: page_url(&call, &app.id),
        deployed_at,
        server_warnings: Vec::new(),
    })
}

async fn heartbeat(call: Call, request: AppHeartbeatRequest) -> RpcResult<()> {
    call.core().apps().heartbeat(&request.app_id);
    Ok(())
}

async fn disconnect(call: Call, request: AppClientDisconnectRequest) -> RpcResult<()> {
    Ok(call
        .core()
        .workspace()
        .client_left(&request.app_id.into())
        .await?)
}

async fn stop(call: Call, request: AppStopRequest) -> RpcResult<()> {
    Ok(call
        .core()
        .workspace()
        .stop_app(&request.app_id.into())
        .await?)
}

async fn list(call: Call, request: AppListRequest) -> RpcResult<AppListResponse> {
    let mut running = HashMap::<String, i32>::new();
    for sandbox in call.core().sandboxes().running() {
        *running
            .entry(sandbox.definition().app_id.to_string())
            .or_default() += 1;
    }
    let item = |app: &Stored| AppListItem {
        app_id: app.id.clone(),
        description: app.body.description.clone(),
        state: state(app).into(),
        created_at: app.created_at,
        stopped_at: app.body.stopped_at.unwrap_or_default(),
        n_running_tasks: running.get(&app.id).copied().unwrap_or_default(),
        name: app.name.clone().unwrap_or_default(),
        metadata: Some(metadata(app)),
    };
    let apps = call.core().apps().list(&request.environment_name).await?;
    Ok(AppListResponse {
        apps: apps.iter().map(item).collect(),
    })
}

/// An empty id says that there is none.
async fn by_name(
    call: Call,
    request: AppGetByDeploymentNameRequest,
) -> RpcResult<AppGetByDeploymentNameResponse> {
    let apps = call.core().apps();
    let environment = environment_or_default(&request.environment_name);
    let reply = AppGetByDeploymentNameResponse {
        environment_name: environment.into(),
        ..Default::default()
    };
    match apps.named(environment, &request.name).await {
        Ok(app) => Ok(AppGetByDeploymentNameResponse {
            lifecycle: Some(lifecycle(&app)),
            app_id: app.id,
            ..reply
        }),
        Err(Error::NotFound(_)) => {
            let previous = apps.last_deployed_as(environment, &request.name).await?;
            let (lifecycle, id) = previous.map(|app| (lifecycle(&app), app.id)).unzip();
            Ok(AppGetByDeploymentNameResponse {
                lifecycle,
                previous_app_id: id.unwrap_or_default(),
                ..reply
            })
        }
        Err(error) => Err(error.into()),
    }
}

async fn get_lifecycle(
    call: Call,
    request: AppGetLifecycleRequest,
) -> RpcResult<AppGetLifecycleResponse> {
    let app = call.core().apps().get(&request.app_id).await?;
    Ok(AppGetLifecycleResponse {
        lifecycle: Some(lifecycle(&app)),
    })
}

async fn get_layout(call: Call, request: AppGetLayoutRequest) -> RpcResult<AppGetLayoutResponse> {
    let app = call.core().apps().get(&request.app_id).await?.body;
    Ok(AppGetLayoutResponse {
        app_layout: Some(AppLayout {
            function_ids: app.functions,
            class_ids: app.classes,
            ..Default::default()
        }),
    })
}

async fn get_tags(call: Call, request: AppGetTagsRequest) -> RpcResult<AppGetTagsResponse> {
    Ok(AppGetTagsResponse {
        tags: call.core().apps().get(&request.app_id).await?.body.tags,
    })
}

async fn set_tags(call: Call, request: AppSetTagsRequest) -> RpcResult<()> {
    let apps = call.core().apps();
    Ok(apps.set_tags(&request.app_id, request.tags).await?)
}
