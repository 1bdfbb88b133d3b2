//! Errors, by what the caller can do about them. Each text is written for the user.

use std::fmt::Display;

use sandlot_content::ErrorKind;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    AlreadyExists(String),
    /// The request is fine, but not in this state.
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Exhausted(String),
    /// Modal does this; sandlot, or this host, does not.
    #[error("{0}")]
    Unsupported(String),
    /// The daemon or its host failed.
    #[error("{0}")]
    Failed(String),
    /// A fault rule failed the call.
    #[error("{1}")]
    Injected(Code, String),
}

/// gRPC's error codes, with their numbers.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    #[serde(alias = "canceled")]
    Cancelled = 1,
    Unknown,
    InvalidArgument,
    DeadlineExceeded,
    NotFound,
    AlreadyExists,
    PermissionDenied,
    ResourceExhausted,
    FailedPrecondition,
    Aborted,
    OutOfRange,
    Unimplemented,
    Internal,
    Unavailable,
    DataLoss,
    Unauthenticated,
}

impl Error {
    /// For `map_err`: a failure of the host, with the step that met it.
    pub fn during<E: Display>(step: impl Display) -> impl FnOnce(E) -> Self {
        move |cause| Self::Failed(format!("{step}: {cause}"))
    }
}

impl From<sandlot_content::Error> for Error {
    fn from(error: sandlot_content::Error) -> Self {
        let text = error.to_string();
        match error.kind() {
            ErrorKind::NotFound => Self::NotFound(text),
            ErrorKind::Invalid => Self::Invalid(text),
            ErrorKind::Unsupported => Self::Unsupported(text),
            ErrorKind::Failed => Self::Failed(text),
        }
    }
}

impl From<sandlot_home::Error> for Error {
    fn from(error: sandlot_home::Error) -> Self {
        match error {
            sandlot_home::Error::NewerFormat { .. } => Self::Unsupported(error.to_string()),
            _ => Self::Failed(error.to_string()),
        }
    }
}

impl From<sandlot_runtime::Error> for Error {
    fn from(error: sandlot_runtime::Error) -> Self {
        match error {
            sandlot_runtime::Error::Unsupported(text) => Self::Unsupported(text),
            _ => Self::Failed(error.to_string()),
        }
    }
}

impl From<sandlot_net::Error> for Error {
    fn from(error: sandlot_net::Error) -> Self {
        let text = error.to_string();
        match error.kind() {
            sandlot_net::ErrorKind::Invalid => Self::Invalid(text),
            sandlot_net::ErrorKind::Conflict => Self::Conflict(text),
            sandlot_net::ErrorKind::Failed => Self::Failed(text),
        }
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        Self::during("using the home's state.db")(error)
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::during("reading an entry of the home's state.db")(error)
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::during("running a task of the daemon")(error)
    }
}
