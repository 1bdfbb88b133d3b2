//! Who may make a call. The owner proves itself by the token, and a function's container by the
//! listener that it connects to.

use sandlot_core::functions::Container;
use sandlot_core::model::Role;
use sandlot_core::sandbox::Sandbox;
use tonic::Status;

use super::{Call, Caller, Service};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Access {
    /// Only whoever has the daemon's token.
    Owner,
    /// The owner, and functions without `restrict_modal_access=True`.
    Functions,
    /// The owner and every function. The handler must keep a restricted one to its own data.
    AllFunctions,
    /// Every function's container and nobody else: the calls of the SDK's entrypoint.
    ContainersOnly,
}

impl Access {
    pub(super) fn admits_restricted(self) -> bool {
        matches!(self, Self::AllFunctions | Self::ContainersOnly)
    }
}

pub(super) fn authorize(call: &Call) -> Result<(), Status> {
    match call.caller() {
        Caller::Owner => authorize_owner(call),
        Caller::Container(container) => authorize_container(call, container),
    }
}

fn authorize_owner(call: &Call) -> Result<(), Status> {
    let (tokens, headers) = (&call.server().tokens, call.headers());
    let has_token = match call.service() {
        Some(Service::Router) => tokens.admit_to_router(headers),
        _ => tokens.admit(headers),
    };
    if !has_token {
        return Err(Status::unauthenticated(
            "This is a sandlot daemon, and the token is not its own. \
             Run the program under `sandlot run`, or set its variables with: eval \"$(sandlot env)\"",
        ));
    }
    match call.declaration() {
        Some(method) if method.access == Access::ContainersOnly => Err(containers_only(call)),
        _ => Ok(()),
    }
}

fn authorize_container(call: &Call, container: &Container) -> Result<(), Status> {
    let (function, method) = (&container.function, call.declaration());
    // A method of Modal's that is not declared goes on, to be refused by its name.
    let is_closed = match method {
        Some(method) => method.access == Access::Owner,
        None => !matches!(call.service(), Some(Service::Client | Service::Router)),
    };
    if is_closed {
        return Err(Status::unauthenticated(
            "A function's container can use Modal's API, and nothing else of sandlot.",
        ));
    }
    if function.settings.is_restricted
        && !method.is_some_and(|method| method.access.admits_restricted())
    {
        return Err(Status::unauthenticated(format!(
            "Function {} has restrict_modal_access=True, so it cannot use Modal's API ({:.100}).",
            function.name(),
            call.method()
        )));
    }
    if function.settings.template.block_network
        && method.is_some_and(|method| method.needs_direct_connection)
    {
        call.warn(
            "A function with block_network=True is using a sandbox's commands or files, or a large value. \
             sandlot allows that, but Modal may not: the SDK makes connections of its own for them.",
        );
    }
    Ok(())
}

pub(super) fn containers_only(call: &Call) -> Status {
    Status::permission_denied(format!(
        "Only a function's container can call {}.",
        call.method()
    ))
}

/// A command in another function's container could read its inputs, and act as it.
pub(super) fn check_reach(container: &Container, sandbox: &Sandbox) -> Result<(), Status> {
    if sandbox.definition().role != Role::User && sandbox.id != container.sandbox_id {
        return Err(Status::permission_denied(
            "A function's container cannot reach another function's container.",
        ));
    }
    Ok(())
}
