//! A sandbox's events and statistics, from its record.

use std::ops::RangeInclusive;

use sandlot_core::clock::unix_time;
use sandlot_core::record::{Attempt, ProcessRecord, Sample};
use sandlot_core::report::first_at;
use sandlot_proto::client::sandbox_event::EventOneof;
use sandlot_proto::client::sandbox_get_events_request::QueryOneof;
use sandlot_proto::client::sandbox_get_stats_response::ResourceStats;
use sandlot_proto::client::*;

use super::decode;
use super::encode::timestamp;
use crate::grpc::Access::Functions;
use crate::grpc::Service::Client;
use crate::grpc::{Call, RpcResult, Rpcs};

const GIB: f64 = (1u64 << 30) as f64;
const BASIS_POINTS: [u32; 3] = [5000, 9000, 9900];

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.unary(Client, &["SandboxGetEvents"], events)
        .access(Functions);
    rpcs.unary(Client, &["SandboxGetStats"], stats)
        .access(Functions);
}

struct Event {
    at: f64,
    kind: SandboxEventType,
    state: SandboxEventState,
    body: EventOneof,
}

fn exec_event(exec: &ProcessRecord) -> Event {
    let body = SandboxExecEvent {
        command: exec.argv.join(" "),
        exit_code: exec.outcome.map(|outcome| outcome.exit_code()),
        bytes_in: Some(exec.stdin_bytes),
        bytes_stdout: Some(exec.stdout.bytes),
        bytes_stderr: Some(exec.stderr.bytes),
        received_at: Some(timestamp(exec.received_at)),
        started_at: exec.started_at.map(timestamp),
        finished_at: exec.finished_at.map(timestamp),
    };
    let state = if exec.outcome.is_some() {
        SandboxEventState::Completed
    } else {
        SandboxEventState::InProgress
    };
    Event {
        at: exec.received_at,
        kind: SandboxEventType::Exec,
        state,
        body: EventOneof::Exec(body),
    }
}

/// The event has one address, which here is the one that the sandbox dialled.
fn connection_event(attempt: &Attempt) -> Event {
    let at = first_at(attempt);
    let body = SandboxTcpEvent {
        source_ip: attempt.host.to_string(),
        port: attempt.port.into(),
        error_reason: (!attempt.allowed).then(|| format!("blocked: {}", attempt.rule)),
        received_at: Some(timestamp(at)),
        connected_at: attempt.allowed.then(|| timestamp(at)),
        closed_at: Some(timestamp(at)),
        ..Default::default()
    };
    Event {
        at,
        kind: SandboxEventType::Tcp,
        state: SandboxEventState::Completed,
        body: EventOneof::Tcp(body),
    }
}

async fn events(
    call: Call,
    request: SandboxGetEventsRequest,
) -> RpcResult<SandboxGetEventsResponse> {
    let record = call
        .sandbox(&request.sandbox_id)
        .await?
        .fresh_record()
        .await;
    let (times, count) = match request.query_oneof {
        Some(QueryOneof::Range(range)) => (
            decode::time(range.since).unwrap_or(0.0)..decode::time(range.until).unwrap_or(f64::MAX),
            usize::MAX,
        ),
        Some(QueryOneof::Tail(tail)) => (0.0..f64::MAX, tail.count as usize),
        None => (0.0..f64::MAX, usize::MAX),
    };
    let all = record
        .execs
        .iter()
        .map(exec_event)
        .chain(record.history.connections.iter().map(connection_event));
    let is_wanted = |event: &Event| {
        times.contains(&event.at)
            && [0, event.kind.into()].contains(&request.event_type)
            && [0, event.state.into()].contains(&request.state)
    };
    let mut events: Vec<_> = all.filter(is_wanted).collect();
    events.sort_by(|a, b| a.at.total_cmp(&b.at));
    let latest = events
        .drain(events.len().saturating_sub(count)..)
        .map(|event| SandboxEvent {
            event_oneof: Some(event.body),
        });
    Ok(SandboxGetEventsResponse {
        events: latest.collect(),
        next_page_token: String::new(),
    })
}

/// A value, and the seconds for which it held.
type Span = (f64, f64);

/// Cores and GiB between each two samples, within `times`.
fn spans(samples: &[Sample], times: &RangeInclusive<f64>) -> (Vec<Span>, Vec<Span>) {
    let span = |pair: &[Sample]| {
        let (from, to) = (pair[0], pair[1]);
        let seconds = to.at.min(*times.end()) - from.at.max(*times.start());
        let cores = (to.cpu_seconds - from.cpu_seconds) / (to.at - from.at);
        (seconds > 0.0).then_some(((cores, seconds), (to.memory_bytes as f64 / GIB, seconds)))
    };
    samples.windows(2).filter_map(span).unzip()
}

/// Weighted by time, since a quiet sandbox is sampled less often.
fn summary(spans: &[Span]) -> Option<ResourceStats> {
    let mut sorted = spans.to_vec();
    sorted.sort_by(|a, b| a.0.total_cmp(&b.0));
    let max = sorted.last()?.0;
    let total = spans.iter().map(|(_, seconds)| seconds).sum::<f64>();
    let percentile = |percentile_basis_points: u32| {
        let mut left = total * f64::from(percentile_basis_points) / 10_000.0;
        let reached = sorted.iter().find(|(_, seconds)| {
            left -= seconds;
            left <= 0.0
        });
        StatsPercentile {
            percentile_basis_points,
            value: reached.map_or(max, |(value, _)| *value),
        }
    };
    Some(ResourceStats {
        percentiles: BASIS_POINTS.map(percentile).into(),
        mean: billed(spans, 0.0) / total,
        max,
    })
}

/// Modal bills what was used or what was reserved, whichever is more.
fn billed(spans: &[Span], reserved: f64) -> f64 {
    spans
        .iter()
        .map(|(value, seconds)| value.max(reserved) * seconds)
        .sum()
}

async fn stats(call: Call, request: SandboxGetStatsRequest) -> RpcResult<SandboxGetStatsResponse> {
    let record = call
        .sandbox(&request.sandbox_id)
        .await?
        .fresh_record()
        .await;
    let start = record.created_at;
    let end = record.status.finished_at().unwrap_or_else(unix_time);
    let since = decode::time(request.since).unwrap_or(start);
    let until = decode::time(request.until).unwrap_or(end);
    let samples = [
        &[Sample {
            at: start,
            memory_bytes: 0,
            cpu_seconds: 0.0,
        }],
        &record.history.samples[..],
    ]
    .concat();
    let (cpu, memory) = spans(&samples, &(since..=until));
    let resources = record.definition.resources;
    let (cpu_cores, memory_gib) = (summary(&cpu), summary(&memory));
    let named = [
        ("CPU Usage (cores)", "cores", &cpu_cores),
        ("Memory Usage (GiB)", "GiB", &memory_gib),
    ];
    let distributions = named.into_iter().filter_map(|(name, unit, stats)| {
        Some((
            name.into(),
            StatsPercentileDistribution {
                unit: unit.into(),
                percentiles: stats.as_ref()?.percentiles.clone(),
            },
        ))
    });
    Ok(SandboxGetStatsResponse {
        percentile_stats: distributions.collect(),
        num_datapoints: cpu.len() as u64,
        duration_hours: (until.min(end) - since.max(start)).max(0.0) / 3600.0,
        billed_cpu_core_seconds: billed(&cpu, resources.cpu_reserved()),
        billed_memory_gib_seconds: billed(&memory, resources.memory_reserved() as f64 / GIB),
        since: Some(timestamp(since)),
        until: Some(timestamp(until)),
        cpu_cores,
        memory_gib,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_follow_time_and_not_the_number_of_samples() {
        let stats = summary(&[(8.0, 1.0), (8.0, 1.0), (8.0, 1.0), (1.0, 97.0)]).unwrap();
        assert_eq!(
            stats
                .percentiles
                .iter()
                .map(|point| point.value)
                .collect::<Vec<_>>(),
            [1.0, 1.0, 8.0]
        );
        assert_eq!((stats.mean, stats.max), (1.21, 8.0));
        assert_eq!(summary(&[]), None);
    }
}
