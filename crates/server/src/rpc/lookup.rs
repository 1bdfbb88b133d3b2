//! Finding sandboxes: names, tags and lists.

use std::sync::Arc;

use sandlot_core::sandbox::Sandbox;
use sandlot_core::store::{RecordFilter, environment_or_default};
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
        .apps
        .catalog
        .named(&request.environment_name, &request.app_name)
        .await?;
    Ok(call
        .core()
        .sandbox_named(&app.id, &request.name, request.include_terminated)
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
        sandbox_id: sandbox.id.clone(),
        metadata: Some(encode::handle_metadata(&sandbox)),
    })
}

async fn set_name(call: Call, request: SandboxSetNameRequest) -> RpcResult<SandboxSetNameResponse> {
    call.core()
        .sandboxes
        .rename(&call.sandbox(&request.sandbox_id).await?, request.name)?;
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

fn is_in(sandbox: &Sandbox, app_id: &str, environment: &str) -> bool {
    match app_id {
        "" => sandbox.definition().environment == environment_or_default(environment),
        _ => sandbox.definition().app_id == app_id,
    }
}

/// One page, newest first.
async fn list(call: Call, request: SandboxListRequest) -> RpcResult<SandboxListResponse> {
    let (core, tags) = (call.core(), decode::tags(request.tags));
    let mut before = Some(request.before_timestamp)
        .filter(|at| *at > 0.0)
        .unwrap_or(f64::MAX);
    let fits = |sandbox: &Sandbox| {
        is_in(sandbox, &request.app_id, &request.environment_name)
            && sandbox.definition().function_id.is_none()
            && tags
                .iter()
                .all(|(name, value)| sandbox.labels().tags.get(name) == Some(value))
    };
    if !request.include_finished {
        let running = core.sandboxes.running();
        let page = running
            .iter()
            .filter(|sandbox| sandbox.created_at < before && fits(sandbox))
            .take(PAGE);
        return Ok(SandboxListResponse {
            sandboxes: page.map(|sandbox| encode::sandbox_info(sandbox)).collect(),
        });
    }
    let mut sandboxes = Vec::new();
    // An empty page ends the listing, so go on past records that do not fit.
    while sandboxes.is_empty() {
        let daemon = Some(core.dir.id.clone());
        let app_id = decode::given(request.app_id.clone());
        let filter = RecordFilter {
            daemon,
            app_id,
            created_before: Some(before),
            limit: Some(PAGE as u32),
            ..Default::default()
        };
        let records = core.records.list(filter).await?;
        let Some(last) = records.last() else { break };
        before = last.created_at;
        for record in records {
            let sandbox = core.sandbox(&record.id).await?;
            sandboxes.extend(fits(&sandbox).then(|| encode::sandbox_info(&sandbox)));
        }
    }
    Ok(SandboxListResponse { sandboxes })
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
        task_id: sandbox.task_id(),
        app_id: sandbox.definition().app_id.clone(),
        app_description: sandbox.definition().app_name.clone(),
        started_at: sandbox.status().started_at.unwrap_or_default(),
        enqueued_at: sandbox.created_at,
    };
    let running = call.core().sandboxes.running();
    let tasks = running
        .iter()
        .filter(|sandbox| is_in(sandbox, &request.app_id, &request.environment_name));
    Ok(TaskListResponse {
        tasks: tasks.map(task).collect(),
    })
}
