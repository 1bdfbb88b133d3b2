use std::fmt::Display;
use std::io;

use sandlot_tree::FailureKind;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Unsupported(String),
    #[error("{0}")]
    Failed(String),
    #[error("cannot {action}: {cause}")]
    Io { action: String, cause: io::Error },
    #[error("cannot use the image index: {0}")]
    Index(rusqlite::Error),
    #[error(transparent)]
    Runtime(sandlot_runtime::Error),
    #[error(transparent)]
    Network(#[from] sandlot_net::Error),
    #[error(transparent)]
    Task(#[from] tokio::task::JoinError),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    NotFound,
    Invalid,
    Unsupported,
    Failed,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::NotFound(_) => ErrorKind::NotFound,
            Self::Invalid(_) => ErrorKind::Invalid,
            Self::Unsupported(_) => ErrorKind::Unsupported,
            _ => ErrorKind::Failed,
        }
    }

    /// Says what was being done, and keeps the kind.
    pub(crate) fn during(self, work: impl Display) -> Self {
        let message = format!("{work}: {self}");
        match self.kind() {
            ErrorKind::NotFound => Self::NotFound(message),
            ErrorKind::Invalid => Self::Invalid(message),
            ErrorKind::Unsupported => Self::Unsupported(message),
            ErrorKind::Failed => Self::Failed(message),
        }
    }
}

impl From<sandlot_dockerfile::Error> for Error {
    fn from(error: sandlot_dockerfile::Error) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        Self::Index(error)
    }
}

impl From<sandlot_runtime::Error> for Error {
    fn from(error: sandlot_runtime::Error) -> Self {
        match error {
            sandlot_runtime::Error::Tree(failure) => match failure.kind {
                FailureKind::NotFound => Self::NotFound(failure.message),
                FailureKind::Invalid | FailureKind::Exists => Self::Invalid(failure.message),
                FailureKind::Io => Self::Failed(failure.message),
            },
            other => Self::Runtime(other),
        }
    }
}

pub(crate) trait Context<T> {
    /// Names the step that an I/O error came from.
    fn cannot(self, action: impl Display) -> Result<T>;
}

impl<T> Context<T> for io::Result<T> {
    fn cannot(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| Error::Io {
            action: action.to_string(),
            cause,
        })
    }
}

/// An error with all its causes. HTTP clients keep the useful part at the end of the chain.
pub(crate) fn with_causes(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ")
}
