//! The gRPC and HTTP adapters onto the core, all on one port.

mod blobs;
mod control;
mod daemon;
mod dashboard;
mod gateway;
mod grpc;
mod http_error;
mod inspect;
mod routes;
mod rpc;
mod tokens;
mod transport;
mod volume_blocks;
mod web;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use sandlot_core::Core;
use tokio_util::sync::CancellationToken;

pub use daemon::Daemon;
pub use dashboard::serve_dashboard;
pub use gateway::Spend;

const MAX_LOGGED_WARNINGS: usize = 1000;

/// What all connections share.
struct Server {
    core: Arc<Core>,
    tokens: tokens::Tokens,
    rpcs: grpc::Rpcs,
    /// A client has followed an app's logs, and so has printed that app's address on the dashboard.
    has_shown_dashboard: AtomicBool,
    /// With `--gateway-price`.
    payments: Option<gateway::Payments>,
    /// Cancelled last, when the daemon stops.
    closed: CancellationToken,
}

/// For a core that serves nobody, and only reads the definitions of deployed functions.
pub fn function_api() -> Arc<dyn sandlot_core::functions::Api> {
    Arc::new(rpc::functions::FunctionApi::new().0)
}

/// For clients that have no channel for warnings.
fn warn_once(text: &str) {
    static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if is_first_time(&mut LOGGED.lock(), text) {
        // It may hold a name that a function's container chose.
        tracing::warn!("{}", text.replace(char::is_control, " "));
    }
}

fn is_first_time(logged: &mut BTreeSet<String>, text: &str) -> bool {
    logged.len() < MAX_LOGGED_WARNINGS && logged.insert(text.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thousand_warnings_are_logged_once_each() {
        let mut logged = BTreeSet::new();
        let twice = (0..2000).flat_map(|number| [number, number]);
        let news = twice.filter(|number| is_first_time(&mut logged, &number.to_string()));
        assert!(news.eq(0..1000));
    }
}
