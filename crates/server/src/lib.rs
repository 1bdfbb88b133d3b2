//! The gRPC and HTTP adapters onto the core, all on one port.

mod blobs;
mod daemon;
mod grpc;
mod rpc;
mod tokens;
mod transport;
mod web;

use std::sync::Arc;

use sandlot_core::Core;
use tokio_util::sync::CancellationToken;

pub use daemon::Daemon;

/// What all connections share.
struct Server {
    core: Arc<Core>,
    tokens: tokens::Tokens,
    rpcs: grpc::Rpcs,
    /// Cancelled last, when the daemon stops.
    closed: CancellationToken,
}
