//! The declaration of one RPC: everything that the server knows about it.

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use sandlot_core::faults::Operation;
use tonic::{Status, Streaming};

use super::codec::Reply;
use super::{Access, Call, RpcResult};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Service {
    Client,
    Router,
    Control,
}

impl Service {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Client => "modal.client.ModalClient",
            Self::Router => "modal.task_command_router.TaskCommandRouter",
            Self::Control => "sandlot.control.Control",
        }
    }

    pub(super) fn named(name: &str) -> Option<Self> {
        [Self::Client, Self::Router, Self::Control]
            .into_iter()
            .find(|service| service.name() == name)
    }
}

pub(super) type Replies = BoxStream<'static, Result<Reply, Status>>;
pub(super) type Handler =
    Box<dyn Fn(Call, Streaming<Bytes>) -> BoxFuture<'static, RpcResult<Replies>> + Send + Sync>;

/// The types that a handler was written for. A test compares them with `proto/`.
#[cfg_attr(not(test), expect(dead_code))]
pub(super) struct Signature {
    pub request: fn() -> String,
    pub reply: fn() -> String,
    pub streams_requests: bool,
    pub streams_replies: bool,
}

/// Made by one of [`Rpcs`](super::Rpcs)' functions, which says how retries are treated, and then
/// completed with the functions here. The request's type selects its entry in `fields/`.
pub(crate) struct Method {
    pub(super) handler: Handler,
    #[cfg_attr(not(test), expect(dead_code))]
    pub(super) signature: Signature,
    pub(super) access: Access,
    pub(super) fault: Option<Operation>,
    pub(super) needs_direct_connection: bool,
}

impl Method {
    pub(super) fn new(service: Service, signature: Signature, handler: Handler) -> Self {
        Self {
            handler,
            signature,
            access: Access::Owner,
            fault: None,
            needs_direct_connection: service == Service::Router,
        }
    }

    /// Says who may call it. Without this, no container may.
    pub fn access(&mut self, access: Access) -> &mut Self {
        self.access = access;
        self
    }

    /// Lets fault rules for this operation fail the call before its handler runs. Create, exec and
    /// filesystem need no such mark, since the core consults the rules for those itself.
    pub fn fault(&mut self, operation: Operation) -> &mut Self {
        self.fault = Some(operation);
        self
    }

    /// Marks a call for which the SDK opens a connection of its own, as it does for every call to
    /// the router. On Modal, `block_network=True` may cut that connection.
    pub fn needs_direct_connection(&mut self) -> &mut Self {
        self.needs_direct_connection = true;
        self
    }
}
