//! The errors of the content store, the image store and the builder. Each text is for the user.

use std::fmt::Display;
use std::io;

pub type Result<T, E = Error> = std::result::Result<T, E>;

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Unsupported(String),
    /// A build step, a tool or a server failed, and said why.
    #[error("{0}")]
    Failed(String),
    /// One step failed on the host.
    #[error("cannot {step}: {cause}")]
    Step { step: String, cause: Cause },
    /// Another error, with the larger piece of work that it ended.
    #[error("{work}: {cause}")]
    During { work: String, cause: Box<Error> },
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

impl ErrorKind {
    pub fn with(self, message: String) -> Error {
        match self {
            Self::NotFound => Error::NotFound(message),
            Self::Invalid => Error::Invalid(message),
            Self::Unsupported => Error::Unsupported(message),
            Self::Failed => Error::Failed(message),
        }
    }
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::NotFound(_) => ErrorKind::NotFound,
            Self::Invalid(_) => ErrorKind::Invalid,
            Self::Unsupported(_) => ErrorKind::Unsupported,
            Self::During { cause, .. } => cause.kind(),
            _ => ErrorKind::Failed,
        }
    }

    /// For `map_err`, where the cause says what is wrong with the user's input.
    pub fn invalid(cause: impl Display) -> Self {
        Self::Invalid(cause.to_string())
    }

    /// For `map_err`, where the cause names its own step.
    pub fn failed(cause: impl Display) -> Self {
        Self::Failed(cause.to_string())
    }

    /// Says what was being done, and keeps the kind.
    pub fn during(self, work: impl Display) -> Self {
        Self::During {
            work: work.to_string(),
            cause: self.into(),
        }
    }

    pub fn is_broken_pipe(&self) -> bool {
        let is_broken = |cause: &io::Error| cause.kind() == io::ErrorKind::BrokenPipe;
        matches!(self, Self::Step { cause, .. } if cause.downcast_ref().is_some_and(is_broken))
    }
}

pub trait Context<T> {
    /// Names the step that an error came from.
    fn cannot(self, step: impl Display) -> Result<T>;
}

impl<T, E: Into<Cause>> Context<T> for Result<T, E> {
    fn cannot(self, step: impl Display) -> Result<T> {
        self.map_err(|cause| Error::Step {
            step: step.to_string(),
            cause: cause.into(),
        })
    }
}

/// An error with all its causes. HTTP clients keep the useful part at the end of the chain.
pub fn with_causes(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ")
}
