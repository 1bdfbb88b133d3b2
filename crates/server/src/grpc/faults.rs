//! Applies fault rules to the calls that are declared with an operation.

use sandlot_core::faults::Target;

use super::{Call, RpcResult, wire};

pub(super) async fn apply(call: &Call, request: &[u8]) -> RpcResult<()> {
    let core = call.core();
    let operation = call.declaration().and_then(|method| method.fault);
    let Some(operation) = operation.filter(|_| !core.faults().is_empty()) else {
        return Ok(());
    };
    let field = |name| wire::text(call, request, name);
    if let Some(id) = field("sandbox_id").or_else(|| field("task_id")) {
        return Ok(call.sandbox(id).await?.fail_call(operation)?);
    }
    let app = match field("app_id") {
        Some(id) => core.apps().get(id).await.ok(),
        None => None,
    };
    let target = Target {
        app: app.map(|app| app.title().to_owned()),
        ..Target::default()
    };
    Ok(core.faults().fail_call(operation, &target)?)
}
