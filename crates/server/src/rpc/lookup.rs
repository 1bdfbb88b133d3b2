//! Finding sandboxes: names, tags and lists.

use std::sync::Arc;

use sandlot_core::sandbox::{Listing, Sandbox, Scope};
use sandlot_proto::client::*;

use super::{decode, encode};
use crate::grpc::Access::Functions;
use crate::grpc::Service::Client;
use crate::grpc::{Call, RpcError, RpcResult, Rpcs};

const PAGE: usize = 100;

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.unary(Client, &["SandboxGetByName"], by_name)
        .access(Functions);
    rpcs.unary(
        Client,
        &["SandboxGetFromName", "SandboxGetFromNameV2"],
        from_name,
    )
    .access(Functions);
    rpcs.unary(Client, &["SandboxSetName"], set_name)
        .access(Functions);
    rpcs.unary(Client, &["SandboxTagsSet", "SandboxTagsSetV2"], set_tags)
        .access(Functions);
    rpcs.unary(Client, &["SandboxTagsGet", "SandboxTagsGetV2"], get_tags)
        .access(Functions);
    rpcs.unary(Client, &["SandboxListPage"], list_page)
        .access(Functions);
    rpcs.unary(Client, &["SandboxList", "SandboxListV2"], list)
        .access(Functions);
    rpcs.unary(Client, &["TaskList"], list_tasks)
        .access(Functions);
}

async fn named(call: &Call, request: SandboxGetByNameRequest) -> RpcResult<Arc<Sandbox>> {
    let app = call
        .core()
        .apps()
        .named(&request.environment_name, &request.app_name)
        .await?;
    Ok(call
        .core()
        .sandboxes()
        .named(&app.id.into(), &request.name, request.include_terminated)
        .await?)
}

fn entry(info: SandboxInfo) -> SandboxEntry {
    SandboxEntry {
        kind: Some(sandbox_entry::Kind::Sandbox(info)),
    }
}

async fn by_name(
    call: Call,
    request: SandboxGetByNameRequest,
) -> RpcResult<SandboxGetByNameResponse> {
    Ok(SandboxGetByNameResponse {
        sandbox: Some(entry(encode::sandbox_info(&*named(&call, request).await?))),
    })
}

async fn from_name(
    call: Call,
    request: SandboxGetFromNameRequest,
) -> RpcResult<SandboxGetFromNameResponse> {
    let SandboxGetFromNameRequest {
        sandbox_name: name,
        environment_name,
        app_name,
        include_terminated,
    } = request;
    let sandbox = named(
        &call,
        SandboxGetByNameRequest {
            name,
            app_name,
            environment_name,
            include_terminated,
        },
    )
    .await?;
    Ok(SandboxGetFromNameResponse {
        sandbox_id: sandbox.id.to_string(),
        metadata: Some(encode::handle_metadata(&sandbox)),
    })
}

async fn set_name(call: Call, request: SandboxSetNameRequest) -> RpcResult<SandboxSetNameResponse> {
    call.core()
        .sandboxes()
        .rename(&call.sandbox(&request.sandbox_id).await?, request.name)
        .await?;
    Ok(SandboxSetNameResponse {})
}

async fn set_tags(call: Call, request: SandboxTagsSetRequest) -> RpcResult<()> {
    Ok(call
        .sandbox(&request.sandbox_id)
        .await?
        .set_tags(decode::tags(request.tags))?)
}

async fn get_tags(call: Call, request: SandboxTagsGetRequest) -> RpcResult<SandboxTagsGetResponse> {
    Ok(SandboxTagsGetResponse {
        tags: encode::tags(call.sandbox(&request.sandbox_id).await?.labels().tags),
    })
}

fn scope(app_id: String, environment: String) -> Scope {
    match decode::given(app_id) {
        Some(id) => Scope::App(id.into()),
        None => Scope::Environment(environment),
    }
}

/// One page, newest first. An empty page ends the listing.
async fn list(call: Call, request: SandboxListRequest) -> RpcResult<SandboxListResponse> {
    let listing = Listing {
        scope: scope(request.app_id, request.environment_name),
        tags: decode::tags(request.tags),
        include_ended: request.include_finished,
        created_before: Some(request.before_timestamp).filter(|at| *at > 0.0),
        limit: PAGE as u32,
    };
    let page = call.core().sandboxes().list(listing).await?;
    Ok(SandboxListResponse {
        sandboxes: page.iter().map(|it| encode::sandbox_info(it)).collect(),
    })
}

async fn list_page(
    call: Call,
    request: SandboxListPageRequest,
) -> RpcResult<SandboxListPageResponse> {
    let SandboxListPageRequest {
        app_id,
        tags,
        page_token,
    } = request;
    let before = decode::given(page_token)
        .map(|token| token.parse())
        .transpose();
    let before_timestamp = before
        .map_err(|_| RpcError::invalid("The page token is not one that sandlot gave."))?
        .unwrap_or_default();
    let page = list(
        call,
        SandboxListRequest {
            app_id,
            tags,
            before_timestamp,
            ..Default::default()
        },
    )
    .await?
    .sandboxes;
    let next_page_token = page
        .get(PAGE - 1)
        .map(|last| last.created_at.to_string())
        .unwrap_or_default();
    Ok(SandboxListPageResponse {
        sandboxes: page.into_iter().map(entry).collect(),
        next_page_token,
    })
}

async fn list_tasks(call: Call, request: TaskListRequest) -> RpcResult<TaskListResponse> {
    let task = |sandbox: &Arc<Sandbox>| TaskStats {
        task_id: sandbox.id.task_id(),
        app_id: sandbox.definition().app_id.to_string(),
        app_description: sandbox.definition().app_name.clone(),
        started_at: sandbox.status().started_at.unwrap_or_default(),
        enqueued_at: sandbox.created_at,
    };
    let scope = scope(request.app_id, request.environment_name);
    let running = call.core().sandboxes().running_in(&scope);
    Ok(TaskListResponse {
        tasks: running.iter().map(task).collect(),
    })
}
