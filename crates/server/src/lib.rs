//! The gRPC and HTTP adapters onto the core, all on one port.

mod blobs;
mod control;
mod daemon;
mod dashboard;
mod failure;
mod gateway;
mod grpc;
mod rpc;
mod tokens;
mod transport;
mod volume_blocks;
mod web;

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use sandlot_core::Core;
use tokio_util::sync::CancellationToken;

pub use daemon::Daemon;

const MAX_LOGGED_WARNINGS: usize = 1000;

/// What all connections share.
struct Server {
    core: Arc<Core>,
    tokens: tokens::Tokens,
    rpcs: grpc::Rpcs,
    /// Cancelled last, when the daemon stops.
    closed: CancellationToken,
}

/// For clients that have no channel for warnings.
fn warn_once(text: &str) {
    static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut logged = LOGGED.lock();
    if logged.len() < MAX_LOGGED_WARNINGS && logged.insert(text.to_owned()) {
        // It may hold a name that a function's container chose.
        tracing::warn!("{}", text.replace(char::is_control, " "));
    }
}
