//! `modal.Queue`.

use std::time::Duration;

use sandlot_core::collections::{Collection, Item, Kind};
use sandlot_core::faults::Operation;
use sandlot_core::store::environment_or_default;
use sandlot_proto::client::*;

use super::{decode, encode};
use crate::grpc::Access::Functions;
use crate::grpc::Service::Client;
use crate::grpc::{Call, Method, RpcError, RpcResult, Rpcs};

/// The SDKs ask for at most 50 seconds, and then ask again.
const LONGEST_WAIT_SECONDS: f32 = 60.0;

pub(super) fn register(rpcs: &mut Rpcs) {
    fn open(method: &mut Method) {
        method.access(Functions).fault(Operation::Queue);
    }
    open(rpcs.idempotent(Client, &["QueueGetOrCreate"], get_or_create));
    open(rpcs.unary(Client, &["QueueGetById"], get_by_id));
    open(rpcs.unary(Client, &["QueueList"], list));
    open(rpcs.idempotent(Client, &["QueueDelete"], delete));
    open(rpcs.idempotent(Client, &["QueuePut"], put));
    // Not idempotent, since a wait that outlived its client would take an item for nobody.
    open(rpcs.unary(Client, &["QueueGet"], get));
    open(rpcs.unary(Client, &["QueueNextItems"], next_items));
    open(rpcs.unary(Client, &["QueueLen"], len));
    open(rpcs.idempotent(Client, &["QueueClear"], clear));
    rpcs.unary(Client, &["QueueHeartbeat"], heartbeat)
        .access(Functions);
}

fn metadata(queue: &Collection) -> Option<QueueMetadata> {
    Some(QueueMetadata {
        name: queue.name.clone().unwrap_or_default(),
        creation_info: Some(encode::creation_info(queue.created_at)),
    })
}

/// A client whose deadline has passed sends a negative time.
fn patience(seconds: f32) -> Duration {
    Duration::try_from_secs_f32(seconds.clamp(0.0, LONGEST_WAIT_SECONDS)).unwrap_or_default()
}

async fn get_or_create(
    call: Call,
    request: QueueGetOrCreateRequest,
) -> RpcResult<QueueGetOrCreateResponse> {
    let creation = decode::creation(request.object_creation_type());
    let (all, environment) = (call.core().collections(), &request.environment_name);
    let name = request.deployment_name;
    let queue = match creation {
        Some(creation) => all.named(Kind::Queue, environment, name, creation).await?,
        None => all.ephemeral(Kind::Queue, environment).await?,
    };
    Ok(QueueGetOrCreateResponse {
        metadata: metadata(&queue),
        queue_id: queue.id,
    })
}

async fn get_by_id(call: Call, request: QueueGetByIdRequest) -> RpcResult<QueueGetByIdResponse> {
    let all = call.core().collections();
    let queue = all.get(Kind::Queue, &request.queue_id).await?;
    Ok(QueueGetByIdResponse {
        metadata: metadata(&queue),
        queue_id: queue.id,
    })
}

async fn list(call: Call, request: QueueListRequest) -> RpcResult<QueueListResponse> {
    let (environment, page) = (&request.environment_name, decode::page(request.pagination));
    let all = call.core().collections();
    let queues = all.list(Kind::Queue, environment, page).await?;
    let size_limit = match request.total_size_limit {
        ..=0 => i32::MAX,
        limit => limit,
    };
    let item = |queue: Collection| queue_list_response::QueueInfo {
        metadata: metadata(&queue),
        name: queue.name.unwrap_or_default(),
        created_at: queue.created_at,
        num_partitions: queue.partitions as i32,
        total_size: queue.size.min(size_limit.into()) as i32,
        queue_id: queue.id,
    };
    Ok(QueueListResponse {
        queues: queues.into_iter().map(item).collect(),
        environment_name: environment_or_default(environment).into(),
    })
}

async fn heartbeat(call: Call, request: QueueHeartbeatRequest) -> RpcResult<()> {
    call.core().collections().heartbeat(&request.queue_id);
    Ok(())
}

async fn delete(call: Call, request: QueueDeleteRequest) -> RpcResult<()> {
    let all = call.core().collections();
    Ok(all.delete(Kind::Queue, &request.queue_id).await?)
}

async fn put(call: Call, request: QueuePutRequest) -> RpcResult<()> {
    let ttl = match request.partition_ttl_seconds {
        ..0 => return Err(RpcError::invalid("partition_ttl cannot be negative.")),
        0 => None,
        seconds => Some(Duration::from_secs(seconds as u64)),
    };
    let queue = call.core().collections().queue(&request.queue_id);
    Ok(queue
        .put(request.partition_key, request.values, ttl)
        .await?)
}

async fn get(call: Call, request: QueueGetRequest) -> RpcResult<QueueGetResponse> {
    let count @ 1.. = usize::try_from(request.n_values).unwrap_or(0) else {
        return Err(RpcError::invalid("n_values must be at least 1."));
    };
    let queue = call.core().collections().queue(&request.queue_id);
    let items = queue.take(request.partition_key, count, patience(request.timeout));
    let values = items.await?.into_iter().map(|item| item.value.into());
    Ok(QueueGetResponse {
        values: values.collect(),
    })
}

async fn next_items(
    call: Call,
    request: QueueNextItemsRequest,
) -> RpcResult<QueueNextItemsResponse> {
    let unknown = |_| RpcError::invalid("last_entry_id is not the id of an item of a Queue.");
    let after = match &*request.last_entry_id {
        "" => 0,
        id => id.parse().map_err(unknown)?,
    };
    let queue = call.core().collections().queue(&request.queue_id);
    let items = queue.peek(
        request.partition_key,
        after,
        patience(request.item_poll_timeout),
    );
    let encode = |item: Item| QueueItem {
        value: item.value.into(),
        entry_id: item.number.to_string(),
    };
    Ok(QueueNextItemsResponse {
        items: items.await?.into_iter().map(encode).collect(),
    })
}

async fn len(call: Call, request: QueueLenRequest) -> RpcResult<QueueLenResponse> {
    let (all, id) = (call.core().collections(), &request.queue_id);
    let size = match request.total {
        true => all.get(Kind::Queue, id).await?.size,
        false => all.queue(id).partition_size(request.partition_key).await?,
    };
    Ok(QueueLenResponse { len: size as i32 })
}

async fn clear(call: Call, request: QueueClearRequest) -> RpcResult<()> {
    let queue = call.core().collections().queue(&request.queue_id);
    Ok(match request.all_partitions {
        true => queue.clear().await,
        false => queue.clear_partition(request.partition_key).await,
    }?)
}
