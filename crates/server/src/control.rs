//! The service behind the `sandlot` commands that need a running daemon.

use std::time::Duration;

use futures::{Stream, StreamExt, TryStreamExt};
use sandlot_core::Error;
use sandlot_core::model::Reason;
use sandlot_core::records::RecordFilter;
use sandlot_proto::control::*;

use crate::dashboard;
use crate::grpc::Service::Control;
use crate::grpc::{Call, RpcError, RpcResult, Rpcs};

const LONGEST_MOVE: Duration = Duration::from_hours(24 * 3653);

pub(crate) fn register(rpcs: &mut Rpcs) {
    // A move that stopped halfway would leave timers asleep past their deadlines.
    rpcs.idempotent(Control, &["AdvanceClock"], advance_clock);
    rpcs.unary(Control, &["LoadFaults"], load_faults);
    rpcs.unary(Control, &["ListFaults"], list_faults);
    rpcs.unary(Control, &["ClearFaults"], clear_faults);
    rpcs.unary(Control, &["AddMock"], add_mock);
    rpcs.unary(Control, &["ClearMocks"], clear_mocks);
    rpcs.unary(Control, &["Kill"], kill);
    rpcs.server_streaming(Control, &["ListRecords"], list_records);
    rpcs.unary(Control, &["Inspect"], inspect);
    rpcs.unary(Control, &["GetOutput"], get_output);
    rpcs.unary(Control, &["GetDashboard"], get_dashboard);
}

async fn advance_clock(call: Call, request: AdvanceClockRequest) -> RpcResult<()> {
    let step = Duration::try_from_secs_f64(request.seconds).ok();
    let step = step.filter(|step| *step <= LONGEST_MOVE).ok_or_else(|| {
        RpcError::invalid("The clock moves only forward, and by at most 10 years at a time.")
    })?;
    call.core().clock().advance(step).await;
    Ok(())
}

async fn load_faults(call: Call, request: LoadFaultsRequest) -> RpcResult<LoadFaultsResponse> {
    let rules = call.core().faults().load(&request.toml)? as u64;
    Ok(LoadFaultsResponse { rules })
}

async fn list_faults(call: Call, (): ()) -> RpcResult<ListFaultsResponse> {
    let listed = call.core().faults().list().into_iter();
    let rules = listed.map(|listed| list_faults_response::Rule {
        toml: listed.rule,
        fired: listed.fired,
    });
    Ok(ListFaultsResponse {
        rules: rules.collect(),
    })
}

async fn clear_faults(call: Call, (): ()) -> RpcResult<()> {
    call.core().faults().clear();
    Ok(())
}

async fn add_mock(call: Call, request: AddMockRequest) -> RpcResult<()> {
    Ok(call.core().network().mocks().add(request.mock.parse()?)?)
}

async fn clear_mocks(call: Call, (): ()) -> RpcResult<()> {
    call.core().network().mocks().clear();
    Ok(())
}

async fn kill(call: Call, request: KillRequest) -> RpcResult<()> {
    let reason = request.reason.parse::<Reason>();
    let reason = reason.map_err(|error| RpcError::invalid(error.to_string()))?;
    let sandbox = call
        .core()
        .sandboxes()
        .by_id_or_name(&request.sandbox)
        .await?;
    Ok(sandbox.inject(reason).await?)
}

async fn list_records(
    call: Call,
    request: ListRecordsRequest,
) -> RpcResult<impl Stream<Item = RpcResult<StoredRecord>>> {
    let filter = RecordFilter {
        sandbox: request.sandbox,
        running_only: request.running_only,
        failed_only: request.failed_only,
        with_running_build_steps: request.with_running_build_steps,
        limit: Some(request.limit).filter(|limit| *limit > 0),
        ..RecordFilter::default()
    };
    let records = call
        .core()
        .sandboxes()
        .search_all(filter)
        .await?
        .map(|record| {
            let json = serde_json::to_vec(&record?)?.into();
            Ok::<_, Error>(StoredRecord { json })
        });
    Ok(records.err_into())
}

async fn inspect(call: Call, request: SandboxRequest) -> RpcResult<StoredRecord> {
    let record = call.core().sandboxes().inspect(&request.sandbox_id).await?;
    let json = serde_json::to_vec(&record).map_err(Error::from)?.into();
    Ok(StoredRecord { json })
}

async fn get_output(call: Call, request: SandboxRequest) -> RpcResult<GetOutputResponse> {
    let (record, folder) = call.core().sandboxes().flush(&request.sandbox_id).await?;
    Ok(GetOutputResponse {
        record: serde_json::to_vec(&record).map_err(Error::from)?.into(),
        folder: folder.into_os_string().into_encoded_bytes().into(),
    })
}

async fn get_dashboard(call: Call, (): ()) -> RpcResult<GetDashboardResponse> {
    Ok(GetDashboardResponse {
        url: dashboard::url(&call, ""),
    })
}
