//! Which RPCs carry which operation of a fault rule. The core asks for create, exec and filesystem itself.

use sandlot_core::faults::{Operation, Target};

use super::{Answer, Call, wire};

fn operation(method: &str) -> Option<Operation> {
    Some(match method {
        "SandboxWait" | "SandboxWaitV2" | "TaskExecWait" | "TaskContainerWait" => Operation::Wait,
        "SandboxTerminate" | "SandboxTerminateV2" | "ContainerStop" | "TaskContainerTerminate" => {
            Operation::Terminate
        }
        "ImageGetOrCreate" => Operation::ImageBuild,
        "SandboxSnapshotFs" | "TaskSnapshotFilesystem" | "TaskSnapshotDirectory" => {
            Operation::Snapshot
        }
        "VolumeHeartbeat" => return None,
        _ if method.starts_with("Volume") || method.ends_with("ReloadVolumes") => Operation::Volume,
        _ => return None,
    })
}

pub(super) async fn apply(call: &Call, request: &[u8]) -> Answer<()> {
    let core = call.core();
    let Some(operation) = operation(call.method()).filter(|_| !core.faults.is_empty()) else {
        return Ok(());
    };
    let field = |name| wire::text(call, request, name);
    if let Some(id) = field("sandbox_id").or_else(|| field("task_id")) {
        return Ok(call.sandbox(id).await?.fail_call(operation)?);
    }
    let app = match field("app_id") {
        Some(id) => core.apps.catalog.get(id).await.ok(),
        None => None,
    };
    let target = Target {
        app: app.map(|app| app.title().to_owned()),
        ..Target::default()
    };
    Ok(core.faults.fail_call(operation, &target)?)
}
