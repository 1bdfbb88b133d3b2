//! What functions need from the side that knows the wire.

use std::sync::Arc;

use bytes::Bytes;
use sandlot_net::EndpointListener;
use tokio::net::TcpListener;

use super::{Container, Endpoint, Function, Settings};
use crate::Result;

pub trait Api: Send + Sync {
    /// Decodes a definition, with the options of each `with_options` applied in order.
    fn settings(&self, definition: &Bytes, options: &[Bytes]) -> Result<Settings>;
    /// The file that the SDK's entrypoint reads at its start.
    fn entrypoint_arguments(&self, function: &Function, task_id: &str) -> Result<Vec<u8>>;
    /// The input with which a schedule calls its function.
    fn empty_input(&self) -> Bytes;
    /// Serves whoever connects as that container, until it has ended.
    fn serve_container(&self, listener: TcpListener, container: Container);
    /// Turns requests into calls, until the endpoint is closed.
    fn serve_endpoint(&self, listener: EndpointListener, endpoint: Arc<Endpoint>);
    /// Tells the daemon's user, once.
    fn warn(&self, text: &str);
}
