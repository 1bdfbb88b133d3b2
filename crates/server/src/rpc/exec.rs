//! Starting a command, and learning how it ended.

use sandlot_core::faults::Operation;
use sandlot_core::ids::ContainerId;
use sandlot_core::model::Outcome;
use sandlot_core::process::Capture;
use sandlot_core::sandbox::ExecSpec;
use sandlot_proto::router::task_exec_wait_response::ExitStatus;
use sandlot_proto::router::*;

use super::decode;
use crate::grpc::Access::Functions;
use crate::grpc::Service::Router;
use crate::grpc::{Call, RpcError, RpcResult, Rpcs};

const SIGKILL: i32 = 9;

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.unary(Router, &["TaskExecStart"], start)
        .access(Functions);
    rpcs.unary(Router, &["TaskExecWait"], wait)
        .access(Functions)
        .fault(Operation::Wait);
    rpcs.unary(Router, &["TaskExecPoll"], poll)
        .access(Functions);
}

async fn start(call: Call, request: TaskExecStartRequest) -> RpcResult<TaskExecStartResponse> {
    let stdout = match request.stdout_config() {
        TaskExecStdoutConfig::Devnull => Capture::Discard,
        TaskExecStdoutConfig::Pipe => Capture::Keep,
    };
    let stderr = match request.stderr_config() {
        TaskExecStderrConfig::Devnull => Capture::Discard,
        TaskExecStderrConfig::Pipe => Capture::Keep,
        TaskExecStderrConfig::Stdout => {
            return Err(RpcError::unsupported(
                "sandlot does not merge stderr into stdout. Use 2>&1 in a shell, or a terminal.",
            ));
        }
    };
    let spec = ExecSpec {
        id: request.exec_id.into(),
        container: ContainerId::parse(&request.container_id),
        argv: request.command_args,
        workdir: request.workdir.and_then(decode::given),
        timeout: request.timeout_secs.and_then(decode::seconds),
        variables: decode::variables(request.secret_ids, request.env, request.secret_sources),
        terminal: decode::terminal(request.pty_info),
        stdout,
        stderr,
    };
    call.sandbox(&request.task_id).await?.exec(spec).await?;
    Ok(TaskExecStartResponse {})
}

async fn wait(call: Call, request: TaskExecWaitRequest) -> RpcResult<TaskExecWaitResponse> {
    let sandbox = call.sandbox(&request.task_id).await?;
    let (status, reason) = match sandbox
        .wait_for(&*sandbox.process(&request.exec_id)?)
        .await?
    {
        Outcome::Code(code) => (ExitStatus::Code(code), TaskExecStopReason::Unspecified),
        Outcome::Signal(signal) => (ExitStatus::Signal(signal), TaskExecStopReason::Unspecified),
        Outcome::TimedOut => (ExitStatus::Signal(SIGKILL), TaskExecStopReason::Unspecified),
        Outcome::Interrupted => (
            ExitStatus::Signal(SIGKILL),
            TaskExecStopReason::TaskShutdown,
        ),
    };
    Ok(TaskExecWaitResponse {
        exit_status: Some(status),
        stop_reason: reason.into(),
    })
}

async fn poll(call: Call, request: TaskExecPollRequest) -> RpcResult<TaskExecPollResponse> {
    let TaskExecPollRequest { task_id, exec_id } = request;
    if call
        .sandbox(&task_id)
        .await?
        .process(&exec_id)?
        .outcome()
        .is_none()
    {
        return Ok(TaskExecPollResponse::default());
    }
    let ended = wait(call, TaskExecWaitRequest { task_id, exec_id }).await?;
    let exit_status = ended.exit_status.map(|status| match status {
        ExitStatus::Code(code) => task_exec_poll_response::ExitStatus::Code(code),
        ExitStatus::Signal(signal) => task_exec_poll_response::ExitStatus::Signal(signal),
    });
    Ok(TaskExecPollResponse {
        exit_status,
        stop_reason: ended.stop_reason,
    })
}
