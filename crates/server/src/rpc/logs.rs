//! Apps' logs: the output of main processes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::{Stream, StreamExt, TryStreamExt, stream};
use sandlot_core::Core;
use sandlot_core::ids::SandboxId;
use sandlot_core::logs::Entry;
use sandlot_core::model;
use sandlot_core::records::RecordFilter;
use sandlot_proto::client::app_count_logs_response::LogBucket;
use sandlot_proto::client::*;
use tokio::time::Instant;

use super::{decode, encode};
use crate::grpc::Access::Functions;
use crate::grpc::Service::Client;
use crate::grpc::{Call, RpcResult, Rpcs};

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.server_streaming(Client, &["AppGetLogs"], follow)
        .access(Functions);
    rpcs.unary(Client, &["AppFetchLogs"], fetch)
        .access(Functions);
    rpcs.unary(Client, &["AppCountLogs"], count)
        .access(Functions);
}

/// An empty text asks for nothing.
struct Filter {
    app_id: String,
    sandbox_id: SandboxId,
    function_id: String,
    search_text: String,
    source: i32,
}

/// The three requests have these fields in common.
macro_rules! filter {
    ($request:expr, $source:ident) => {
        Filter {
            app_id: $request.app_id.clone(),
            sandbox_id: SandboxId::parse(if $request.task_id.is_empty() {
                &$request.sandbox_id
            } else {
                &$request.task_id
            }),
            function_id: $request.function_id.clone(),
            search_text: $request.search_text.to_lowercase(),
            source: $request.$source,
        }
    };
}

impl Filter {
    fn passes(&self, entry: &Entry) -> bool {
        let is = |wanted: &str, actual: &str| wanted.is_empty() || wanted == actual;
        is(&self.app_id, &entry.origin.app_id)
            && is(&self.sandbox_id, &entry.origin.sandbox_id)
            && is(
                &self.function_id,
                entry.origin.function_id.as_deref().unwrap_or_default(),
            )
            && [0, descriptor(entry).into()].contains(&self.source)
            && (self.search_text.is_empty()
                || entry.text.to_lowercase().contains(&self.search_text))
    }

    /// What earlier daemons kept of the app, or of the sandbox.
    async fn earlier(&self, core: &Core) -> RpcResult<Vec<Arc<Entry>>> {
        let filter = RecordFilter {
            app_id: decode::given(self.app_id.clone()).map(Into::into),
            sandbox: decode::given(self.sandbox_id.to_string()),
            ..RecordFilter::default()
        };
        Ok(core.sandboxes().earlier_logs(filter).await?)
    }

    async fn between(
        &self,
        core: &Core,
        since: Option<f64>,
        until: Option<f64>,
    ) -> RpcResult<Vec<Arc<Entry>>> {
        let times = since.unwrap_or(0.0)..until.unwrap_or(f64::MAX);
        let mut entries = [self.earlier(core).await?, core.logs().after(0)].concat();
        entries.retain(|entry| times.contains(&entry.at) && self.passes(entry));
        Ok(entries)
    }

    /// Whether nothing more can come.
    async fn is_done(&self, core: &Arc<Core>) -> RpcResult<bool> {
        if !self.sandbox_id.is_empty() {
            return Ok(core
                .sandboxes()
                .get(&self.sandbox_id)
                .await?
                .status()
                .result()
                .is_some());
        }
        Ok(core
            .workspace()
            .has_finished(&self.app_id.as_str().into())
            .await?)
    }
}

fn descriptor(entry: &Entry) -> FileDescriptor {
    match entry.stream {
        model::Stream::Stdout => FileDescriptor::Stdout,
        model::Stream::Stderr => FileDescriptor::Stderr,
    }
}

fn batch(entry: &Entry) -> TaskLogsBatch {
    let origin = &entry.origin;
    let (container_id, container_name) = origin.sidecar.clone().unwrap_or_default();
    let item = TaskLogs {
        data: entry.text.clone(),
        timestamp: entry.at,
        timestamp_ns: (entry.at * 1e6).round() as u64 * 1000,
        file_descriptor: descriptor(entry).into(),
        container_id: container_id.into(),
        container_name,
        ..Default::default()
    };
    TaskLogsBatch {
        task_id: SandboxId::from(&*origin.sandbox_id).task_id(),
        sandbox_id: if origin.function_id.is_none() {
            origin.sandbox_id.clone()
        } else {
            String::new()
        },
        function_id: origin.function_id.clone().unwrap_or_default().into(),
        entry_id: encode::entry_id(entry.number),
        items: vec![item],
        ..Default::default()
    }
}

async fn follow(
    call: Call,
    request: AppGetLogsRequest,
) -> RpcResult<impl Stream<Item = RpcResult<TaskLogsBatch>>> {
    call.server()
        .has_shown_dashboard
        .store(true, Ordering::Relaxed);
    let filter = Arc::new(filter!(request, file_descriptor));
    let after = decode::entry_id(&request.last_entry_id);
    let deadline = Instant::now() + decode::poll_time(request.timeout);
    // A client that runs a deployed app follows its log, and wants nothing from before.
    let is_over = request.last_entry_id.is_empty() && filter.is_done(call.core()).await?;
    let mut earlier = match is_over {
        true => filter.earlier(call.core()).await?,
        false => Vec::new(),
    };
    earlier.retain(|entry| filter.passes(entry));
    let earlier = stream::iter(earlier).map(|entry| Ok(batch(&entry)));
    let next = move |after: Option<u64>| {
        let (core, filter) = (call.core().clone(), filter.clone());
        async move {
            let Some(mut after) = after else {
                return RpcResult::Ok(None);
            };
            loop {
                // In this order nothing slips between the three.
                let news = core.logs().news();
                let is_done = filter.is_done(&core).await?;
                let entries = core.logs().after(after);
                after = entries.last().map_or(after, |last| last.number);
                let mut batches: Vec<_> = entries
                    .iter()
                    // A client follows its builds by another call, and would print them twice.
                    .filter(|entry| {
                        !filter.sandbox_id.is_empty() || !entry.origin.sandbox_id.starts_with("im-")
                    })
                    .filter(|entry| filter.passes(entry))
                    .map(|entry| batch(entry))
                    .collect();
                batches.extend(is_done.then(|| TaskLogsBatch {
                    app_done: true,
                    ..Default::default()
                }));
                if !batches.is_empty() {
                    return Ok(Some((
                        batches,
                        Some(after).filter(|_| !is_done && Instant::now() < deadline),
                    )));
                }
                if tokio::time::timeout_at(deadline, news).await.is_err() {
                    return Ok(None);
                }
            }
        }
    };
    let later = stream::try_unfold(Some(after), next);
    Ok(earlier.chain(
        later
            .map_ok(|batches| stream::iter(batches).map(Ok))
            .try_flatten(),
    ))
}

/// The latest, up to the limit.
async fn fetch(call: Call, request: AppFetchLogsRequest) -> RpcResult<AppFetchLogsResponse> {
    let entries = filter!(request, source)
        .between(
            call.core(),
            decode::time(request.since),
            decode::time(request.until),
        )
        .await?;
    let surplus = if request.limit == 0 {
        0
    } else {
        entries.len().saturating_sub(request.limit as usize)
    };
    Ok(AppFetchLogsResponse {
        batches: entries[surplus..]
            .iter()
            .map(|entry| batch(entry))
            .collect(),
    })
}

async fn count(call: Call, request: AppCountLogsRequest) -> RpcResult<AppCountLogsResponse> {
    let width = u64::from(request.bucket_secs.max(1));
    let mut buckets = BTreeMap::<u64, LogBucket>::new();
    for entry in filter!(request, source)
        .between(
            call.core(),
            decode::time(request.since),
            decode::time(request.until),
        )
        .await?
    {
        let start = entry.at as u64 / width * width;
        let bucket = buckets.entry(start).or_default();
        bucket.bucket_start_at = Some(encode::timestamp(start as f64));
        match entry.stream {
            model::Stream::Stdout => bucket.stdout_logs += 1,
            model::Stream::Stderr => bucket.stderr_logs += 1,
        }
    }
    Ok(AppCountLogsResponse {
        app_id: request.app_id,
        buckets: buckets.into_values().collect(),
    })
}
