//! From the core's values to the parts that many replies share.

use prost_types::Timestamp;
use sandlot_core::model::{Ending, Phase, Reason, Status};
use sandlot_core::sandbox::Sandbox;
use sandlot_core::tags::Tags;
use sandlot_proto::client::generic_result::GenericStatus;
use sandlot_proto::client::sandbox_status::{State, TerminationReason};
use sandlot_proto::client::{self, GenericResult};

/// The one workspace, and its one user.
pub(crate) const WORKSPACE: &str = "sandlot";

pub(crate) fn timestamp(seconds: f64) -> Timestamp {
    Timestamp {
        seconds: seconds as i64,
        nanos: ((seconds.fract() * 1e6).round() as i32).min(999_999) * 1000,
    }
}

/// A place in a stream, in the shape that the SDKs expect.
pub(crate) fn entry_id(number: u64) -> String {
    format!("{number}-0")
}

pub(crate) fn creation_info(created_at: f64) -> client::CreationInfo {
    client::CreationInfo {
        created_at,
        created_by: WORKSPACE.into(),
    }
}

pub(crate) fn tags(tags: Tags) -> Vec<client::SandboxTag> {
    tags.into_iter()
        .map(|(tag_name, tag_value)| client::SandboxTag {
            tag_name,
            tag_value,
        })
        .collect()
}

pub(crate) fn success() -> GenericResult {
    GenericResult {
        status: GenericStatus::Success.into(),
        ..Default::default()
    }
}

pub(crate) fn result(ending: &Ending) -> GenericResult {
    let status = match ending.reason {
        Reason::Exited => return success(),
        Reason::Failed | Reason::MemoryLimit => GenericStatus::Failure,
        Reason::StartFailed | Reason::SchedulingTimeout => GenericStatus::InitFailure,
        Reason::UserTerminated
        | Reason::AppStopped
        | Reason::Preempted
        | Reason::SecurityPolicy
        | Reason::SpendLimit => GenericStatus::Terminated,
        Reason::Timeout => GenericStatus::Timeout,
        Reason::IdleTimeout => GenericStatus::IdleTimeout,
        Reason::MemoryContention => GenericStatus::MemoryManagerEviction,
        Reason::MemoryThrashing => GenericStatus::MemoryThrashingEviction,
        Reason::PlatformError => GenericStatus::InternalFailure,
    };
    GenericResult {
        status: status.into(),
        exitcode: ending.exit_code,
        exception: ending.to_string(),
        ..Default::default()
    }
}

pub(crate) fn handle_metadata(sandbox: &Sandbox) -> client::SandboxHandleMetadata {
    client::SandboxHandleMetadata {
        result: sandbox.status().result().map(result),
        app_id: sandbox.definition().app_id.to_string(),
    }
}

pub(crate) fn status(status: &Status) -> client::SandboxStatus {
    let (state, deadline) = match status.phase {
        Phase::Scheduled => (State::Scheduled, None),
        Phase::Starting => (State::Starting, None),
        Phase::Ready => (State::Ready, None),
        Phase::Terminating { deadline, .. } => (State::Terminating, Some(deadline)),
        Phase::Terminated(_) => (State::Terminated, None),
    };
    let ending = status.result();
    let reason = match &status.phase {
        Phase::Terminating { reason, .. } | Phase::Terminated(Ending { reason, .. }) => {
            reason.to_string()
        }
        _ => String::new(),
    };
    let number =
        TerminationReason::from_str_name(&format!("TERMINATION_REASON_{}", reason.to_uppercase()));
    client::SandboxStatus {
        state: state.into(),
        state_str: status.phase.name().into(),
        termination_reason: number.unwrap_or_default().into(),
        termination_reason_str: reason,
        exit_code: ending.map(|ending| ending.exit_code),
        message: ending.map(ToString::to_string),
        since: Some(timestamp(status.since)),
        deadline: deadline.map(timestamp),
        is_running: !matches!(state, State::Scheduled | State::Terminated),
        terminated_with_error: ending.map(|ending| ending.reason.is_error()),
        ..Default::default()
    }
}

pub(crate) fn task_info(sandbox: &Sandbox) -> client::TaskInfo {
    let status = sandbox.status();
    client::TaskInfo {
        id: sandbox.id.task_id(),
        sandbox_id: sandbox.id.to_string(),
        enqueued_at: sandbox.created_at,
        // `modal container logs` reads from this time, and output can come before a start is noted.
        started_at: status.started_at.map_or(0.0, |_| sandbox.created_at),
        finished_at: status.finished_at().unwrap_or_default(),
        result: status.result().map(result),
    }
}

pub(crate) fn sandbox_info(sandbox: &Sandbox) -> client::SandboxInfo {
    let (definition, labels, now) = (sandbox.definition(), sandbox.labels(), sandbox.status());
    client::SandboxInfo {
        id: sandbox.id.to_string(),
        created_at: sandbox.created_at,
        task_info: Some(task_info(sandbox)),
        app_id: definition.app_id.to_string(),
        tags: tags(labels.tags),
        name: labels.name.unwrap_or_default(),
        image_id: definition.image_id.clone(),
        timeout_secs: definition.timeout.unwrap_or_default() as u32,
        idle_timeout_secs: definition.idle_timeout.map(|seconds| seconds as u32),
        ready_at: now.ready_at,
        metadata: Some(handle_metadata(sandbox)),
        status: Some(status(&now)),
        ..Default::default()
    }
}
