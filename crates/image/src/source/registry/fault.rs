//! Which failures of a request are tried again, and which count as silence.

use std::time::Duration;

use oci_client::errors::{OciDistributionError, OciErrorCode};

use crate::error::with_causes;
use crate::{Error, Result};

const RETRY_DELAYS_MS: [u64; 3] = [100, 500, 2000];

/// How one request went wrong.
pub enum Fault {
    /// No connection.
    Unreachable(String),
    /// Broken off, or a server's error: worth another try, and silence if it lasts.
    Broken(String),
    /// The registry asks for patience, or sent other bytes than it promised.
    Passing(String),
    Final(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Unreachable(why) | Fault::Broken(why) | Fault::Passing(why) => Self::Failed(why),
            Fault::Final(error) => error,
        }
    }
}

impl From<OciDistributionError> for Fault {
    fn from(error: OciDistributionError) -> Self {
        use OciDistributionError as Oci;
        let denied = || {
            Self::Final(Error::Failed(
                "the registry denied access. If the image exists, pass a secret with \
                 REGISTRY_USERNAME and REGISTRY_PASSWORD to Image.from_registry, or log in with Docker"
                    .into(),
            ))
        };
        let not_found = || Self::Final(Error::NotFound("not found in the registry".into()));
        let text = with_causes(&error).replace(char::is_control, " ");
        let text = text[..text.floor_char_boundary(500)].to_owned();
        match error {
            Oci::RequestError(error) if error.is_connect() => Self::Unreachable(text),
            Oci::RequestError(_) | Oci::ServerError { code: 500.., .. } => Self::Broken(text),
            Oci::ServerError { code: 429, .. } | Oci::DigestError(_) => Self::Passing(text),
            Oci::ServerError { code: 404, .. } => not_found(),
            Oci::ServerError { code: 403, .. } => denied(),
            Oci::UnauthorizedError { .. } | Oci::AuthenticationFailure(_) => denied(),
            Oci::RegistryError { envelope, .. } => match envelope.errors.first().map(|e| &e.code) {
                Some(
                    OciErrorCode::ManifestUnknown
                    | OciErrorCode::NameUnknown
                    | OciErrorCode::NotFound,
                ) => not_found(),
                Some(OciErrorCode::Denied | OciErrorCode::Unauthorized) => denied(),
                Some(OciErrorCode::Toomanyrequests) => Self::Passing(text),
                _ => Self::Final(Error::Failed(text)),
            },
            _ => Self::Final(Error::Failed(text)),
        }
    }
}

pub async fn with_retries<T, F: Future<Output = Result<T, Fault>>>(
    request: impl Fn() -> F,
) -> Result<T, Fault> {
    for delay in RETRY_DELAYS_MS {
        match request().await {
            Err(Fault::Broken(_) | Fault::Passing(_)) => {}
            result => return result,
        }
        tokio::time::sleep(Duration::from_millis(delay)).await;
    }
    request().await
}
