//! What a function's container may ask. Its listener says who it is, so it sends no token.

use sandlot_core::functions::Container;
use sandlot_core::sandbox::Sandbox;
use tonic::Status;

use super::{Call, Service};

/// All that `restrict_modal_access=True` leaves. Each acts on the container's own input or mounts.
const OWN_WORK: [&str; 8] = [
    "ContainerHello",
    "ContainerHeartbeat",
    "FunctionGetInputs",
    "FunctionPutOutputs",
    "TaskResult",
    "BlobCreate",
    "BlobGet",
    "VolumeCommit",
];

pub(super) fn admit(call: &Call, container: &Container) -> Result<(), Status> {
    let (function, service, method) = (&container.function, call.service(), call.method());
    if !matches!(service, Some(Service::Client | Service::Router)) {
        return Err(Status::unauthenticated(
            "A function's container can use Modal's API, and nothing else of sandlot.",
        ));
    }
    if function.is_restricted && !(service == Some(Service::Client) && OWN_WORK.contains(&method)) {
        return Err(Status::unauthenticated(format!(
            "Function {} has restrict_modal_access=True, so it cannot use Modal's API ({method:.100}).",
            function.name
        )));
    }
    if function.block_network && (service == Some(Service::Router) || method.starts_with("Blob")) {
        call.warn(
            "A function with block_network=True is using a sandbox's commands or files, or a large value. \
             sandlot allows that, but Modal may not: the SDK makes connections of its own for them.",
        );
    }
    Ok(())
}

/// A command in another function's container could read its inputs, and act as it.
pub(super) fn check_reach(container: &Container, sandbox: &Sandbox) -> Result<(), Status> {
    if sandbox.definition().function_id.is_some() && sandbox.id != container.sandbox_id {
        return Err(Status::permission_denied(
            "A function's container cannot reach another function's container.",
        ));
    }
    Ok(())
}
