//! Egress policy, proxy, DNS and tunnels.
//!
//! A container's network namespace has no link to the host. The runtime opens sockets inside it and
//! passes them out; through them the daemon sets the namespace up (`kernel`), carries the
//! connections that the `policy` allows (`outbound`), reads the HTTP of those that are to be
//! mocked or recorded (`intercept`), and lets clients in (`inbound`).

mod attempts;
mod bridge;
mod container;
mod error;
mod faults;
mod hello;
mod host;
mod inbound;
mod intercept;
mod kernel;
mod network;
mod outbound;
mod policy;
mod relay;
mod settings;
mod stream;

pub use attempts::Attempt;
pub use bridge::Bridge;
pub use container::{Attachment, ContainerNetwork, Layout};
pub use error::{Error, ErrorKind, Result};
pub use faults::{ConnectionFault, ConnectionFaults};
pub use inbound::{ConnectToken, EndpointListener, PortKind, PortSpec, Tunnel};
pub use intercept::{Body, Mock, Mocks, Recording};
pub use ipnet::IpNet;
pub use network::{Network, NetworkConfig};
pub use policy::{Allowlist, Egress, HeaderReplacements, Route, Routes, TunnelGroup};
pub use sandlot_recording::Secret;
pub use settings::ContainerSettings;

/// Open connections of one sandbox, in each direction.
const MAX_CONNECTIONS: usize = 1024;

/// How long connections outlive their sandbox, so that its last bytes arrive.
const DRAIN_TIME: std::time::Duration = std::time::Duration::from_secs(2);

/// The pause after a failed `accept`, which would otherwise spin while descriptors are short.
const ACCEPT_BACKOFF: std::time::Duration = std::time::Duration::from_millis(50);

/// The cryptography behind all of the daemon's TLS.
#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds anywhere"
)]
pub fn crypto_provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}
