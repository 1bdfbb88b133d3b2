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
            | Self::InvalidMetadata(_) => ErrorKind::Invalid,
            Self::Blocked
            | Self::GovernedByRoutes
            | Self::Unreachable { .. }
            | Self::Closed
            | Self::Firewall(_)
            | Self::Veth(_) => ErrorKind::Conflict,
            Self::Io { .. } | Self::File { .. } | Self::Authority { .. } => ErrorKind::Failed,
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
