use std::io;
use std::path::PathBuf;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("Invalid CIDR: {0}. Write an IPv4 range, such as 203.0.113.0/24.")]
    InvalidCidr(String),
    #[error("Invalid CIDR: {0}. Sandboxes have no IPv6 route, so list IPv4 ranges only.")]
    Ipv6Cidr(String),
    #[error("Invalid domain: {0}. Write a name such as example.com, *.example.com or a bare *.")]
    InvalidDomain(String),
    #[error("There are {count} {what}, and the limit for one sandbox is {limit}.")]
    TooMany {
        what: &'static str,
        count: usize,
        limit: usize,
    },
    #[error("Invalid port: {0}. A port is a number from 1 to 65535.")]
    InvalidPort(u32),
    #[error("Port {0} is listed more than once. Each port can have one tunnel.")]
    DuplicatePort(u16),
    #[error("user_metadata must be under {0} characters, with no control characters.")]
    InvalidMetadata(usize),
    #[error("Invalid header replacement for '{name}': {problem}.")]
    InvalidHeader { name: String, problem: String },
    #[error("write a host name and a port, such as api.example.com=8000 or *.example.com=8000")]
    InvalidMock,
    #[error("Port {0} is the daemon's own, which sandboxes never reach. Give the mock's port.")]
    MockOfDaemon(u16),
    #[error("A daemon has at most {0} mocks. Use a name that starts with *. for many hosts.")]
    TooManyMocks(usize),
    #[error(
        "allow_tls_decryption is fixed when a Sandbox is created. The new policy must keep it {}.",
        if *.0 { "True" } else { "False" }
    )]
    DecryptionIsFixed(bool),
    #[error("HTTPS routes require allow_tls_decryption=True on the OutboundPolicy.")]
    DecryptionNotAllowed,
    #[error(
        "proxy_traffic_via_sidecar cannot be combined with block_network, \
         outbound_domain_allowlist or outbound_policy. It allows outbound_cidr_allowlist."
    )]
    SidecarConflict,
    #[error(
        "proxy_traffic_via_sidecar takes a sidecar's name: up to 64 letters, digits, dashes and \
         underscores, and not 'main'."
    )]
    InvalidSidecarName,
    #[error(transparent)]
    Recording(#[from] sandlot_recording::Error),
    #[error(
        "This sandbox was created with block_network=True, which cannot be changed. \
         Create it with an empty allowlist or a blocking outbound_policy instead."
    )]
    Blocked,
    #[error(
        "This sandbox's network is governed by set_outbound_policy, \
         so its allowlists can no longer be updated."
    )]
    GovernedByRoutes,
    #[error("A build cannot reach {target}: {reason}.")]
    Unreachable { target: String, reason: String },
    #[error("This sandbox has already shut down.")]
    Closed,
    #[error(
        "The kernel refused the sandbox's nftables rules: {0}. Load the modules nf_tables, \
         nft_chain_nat, nft_redir, nft_reject_ipv4, nft_log and nfnetlink_log, \
         or create the sandbox with block_network=True."
    )]
    Firewall(io::Error),
    #[error(
        "The kernel refused a network device, which sidecars and nested containers need: {0}. \
         Load the modules veth and bridge."
    )]
    Veth(io::Error),
    #[error("Could not {step}: {cause}.")]
    Io {
        step: &'static str,
        cause: io::Error,
    },
    #[error("Could not {step} {}: {cause}.", path.display())]
    File {
        step: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
    #[error(
        "The tunnel certificate authority in {} is unusable: {cause}. \
         Remove that file to get a new one.", path.display()
    )]
    Authority { path: PathBuf, cause: String },
}

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The request is wrong in itself.
    Invalid,
    /// The sandbox's state, or the host, rules the request out.
    Conflict,
    Failed,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::InvalidCidr(_)
            | Self::Ipv6Cidr(_)
            | Self::InvalidDomain(_)
            | Self::TooMany { .. }
            | Self::InvalidPort(_)
            | Self::DuplicatePort(_)
            | Self::InvalidHeader { .. }
            | Self::InvalidMock
            | Self::MockOfDaemon(_)
            | Self::TooManyMocks(_)
            | Self::DecryptionIsFixed(_)
            | Self::DecryptionNotAllowed
            | Self::SidecarConflict
            | Self::InvalidSidecarName
            | Self::InvalidMetadata(_) => ErrorKind::Invalid,
            Self::Blocked
            | Self::GovernedByRoutes
            | Self::Unreachable { .. }
            | Self::Closed
            | Self::Firewall(_)
            | Self::Veth(_) => ErrorKind::Conflict,
            Self::Io { .. } | Self::File { .. } | Self::Authority { .. } | Self::Recording(_) => {
                ErrorKind::Failed
            }
        }
    }

    pub(crate) fn io(step: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { step, cause }
    }

    pub(crate) fn file(
        step: &'static str,
        path: &std::path::Path,
    ) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File {
            step,
            path: path.to_owned(),
            cause,
        }
    }
}

/// Runs work that waits on the kernel or the disk away from the async threads.
pub(crate) async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|cause| Error::io("finish setting up the network")(cause.into()))?
}
