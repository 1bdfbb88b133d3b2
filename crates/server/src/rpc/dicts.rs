//! `modal.Dict`.

use futures::{Stream, TryStreamExt, stream};
use sandlot_core::collections::{Collection, Entry, Kind};
use sandlot_core::faults::Operation;
use sandlot_core::store::environment_or_default;
use sandlot_proto::client::*;

use super::{decode, encode};
use crate::grpc::Access::Functions;
use crate::grpc::Service::Client;
use crate::grpc::{Call, Method, RpcResult, Rpcs};

pub(super) fn register(rpcs: &mut Rpcs) {
    fn open(method: &mut Method) {
        method.access(Functions).fault(Operation::Dict);
    }
    open(rpcs.idempotent(Client, &["DictGetOrCreate"], get_or_create));
    open(rpcs.unary(Client, &["DictGetById"], get_by_id));
    open(rpcs.unary(Client, &["DictList"], list));
    open(rpcs.idempotent(Client, &["DictDelete"], delete));
    open(rpcs.unary(Client, &["DictGet"], get));
    open(rpcs.unary(Client, &["DictContains"], contains));
    open(rpcs.unary(Client, &["DictLen"], len));
    open(rpcs.idempotent(Client, &["DictUpdate"], update));
    // Not idempotent, since values of any size would stay in memory for the retries.
    open(rpcs.unary(Client, &["DictPop"], pop));
    open(rpcs.idempotent(Client, &["DictClear"], clear));
    open(rpcs.server_streaming(Client, &["DictContents"], contents));
    rpcs.unary(Client, &["DictHeartbeat"], heartbeat)
        .access(Functions);
}

fn metadata(dict: &Collection) -> Option<DictMetadata> {
    Some(DictMetadata {
        name: dict.name.clone().unwrap_or_default(),
        creation_info: Some(encode::creation_info(dict.created_at)),
    })
}

async fn get_or_create(
    call: Call,
    request: DictGetOrCreateRequest,
) -> RpcResult<DictGetOrCreateResponse> {
    let creation = decode::creation(request.object_creation_type());
    let (all, environment) = (call.core().collections(), &request.environment_name);
    let name = request.deployment_name;
    let dict = match creation {
        Some(creation) => all.named(Kind::Dict, environment, name, creation).await?,
        None => all.ephemeral(Kind::Dict, environment).await?,
    };
    Ok(DictGetOrCreateResponse {
        metadata: metadata(&dict),
        dict_id: dict.id,
    })
}

async fn get_by_id(call: Call, request: DictGetByIdRequest) -> RpcResult<DictGetByIdResponse> {
    let all = call.core().collections();
    let dict = all.get(Kind::Dict, &request.dict_id).await?;
    Ok(DictGetByIdResponse {
        metadata: metadata(&dict),
        dict_id: dict.id,
    })
}

async fn list(call: Call, request: DictListRequest) -> RpcResult<DictListResponse> {
    let (environment, page) = (&request.environment_name, decode::page(request.pagination));
    let all = call.core().collections();
    let dicts = all.list(Kind::Dict, environment, page).await?;
    let item = |dict: Collection| dict_list_response::DictInfo {
        metadata: metadata(&dict),
        name: dict.name.unwrap_or_default(),
        created_at: dict.created_at,
        dict_id: dict.id,
    };
    Ok(DictListResponse {
        dicts: dicts.into_iter().map(item).collect(),
        environment_name: environment_or_default(environment).into(),
    })
}

async fn heartbeat(call: Call, request: DictHeartbeatRequest) -> RpcResult<()> {
    call.core().collections().heartbeat(&request.dict_id);
    Ok(())
}

async fn delete(call: Call, request: DictDeleteRequest) -> RpcResult<()> {
    let all = call.core().collections();
    Ok(all.delete(Kind::Dict, &request.dict_id).await?)
}

async fn get(call: Call, request: DictGetRequest) -> RpcResult<DictGetResponse> {
    let dict = call.core().collections().dict(&request.dict_id);
    let value = dict.get(request.key).await?;
    Ok(DictGetResponse {
        found: value.is_some(),
        value: value.map(Into::into),
    })
}

async fn contains(call: Call, request: DictContainsRequest) -> RpcResult<DictContainsResponse> {
    let dict = call.core().collections().dict(&request.dict_id);
    let found = dict.contains(request.key).await?;
    Ok(DictContainsResponse { found })
}

async fn len(call: Call, request: DictLenRequest) -> RpcResult<DictLenResponse> {
    let all = call.core().collections();
    let size = all.get(Kind::Dict, &request.dict_id).await?.size;
    let len = size.try_into().unwrap_or(i32::MAX);
    Ok(DictLenResponse { len })
}

async fn update(call: Call, request: DictUpdateRequest) -> RpcResult<DictUpdateResponse> {
    let dict = call.core().collections().dict(&request.dict_id);
    let entries = request.updates.into_iter().map(|it| (it.key, it.value));
    let created = dict
        .update(entries.collect(), request.if_not_exists)
        .await?;
    Ok(DictUpdateResponse { created })
}

async fn pop(call: Call, request: DictPopRequest) -> RpcResult<DictPopResponse> {
    let dict = call.core().collections().dict(&request.dict_id);
    let value = dict.pop(request.key).await?;
    Ok(DictPopResponse {
        found: value.is_some(),
        value: value.map(Into::into),
    })
}

async fn clear(call: Call, request: DictClearRequest) -> RpcResult<()> {
    let dict = call.core().collections().dict(&request.dict_id);
    Ok(dict.clear().await?)
}

async fn contents(
    call: Call,
    request: DictContentsRequest,
) -> RpcResult<impl Stream<Item = RpcResult<DictEntry>>> {
    let with_keys = request.keys;
    let encode = move |entry: Entry| {
        Ok(DictEntry {
            key: if with_keys { entry.key } else { Vec::new() }.into(),
            value: entry.value.into(),
        })
    };
    let next_page = move |(call, request, after): (Call, DictContentsRequest, i64)| async move {
        let dict = call.core().collections().dict(&request.dict_id);
        let page = dict.page(after, request.values).await?;
        let last = page.last().map(|entry| entry.number);
        let entries = stream::iter(page.into_iter().map(encode));
        RpcResult::Ok(last.map(|last| (entries, (call, request, last))))
    };
    Ok(stream::try_unfold((call, request, 0), next_page).try_flatten())
}
