//! Why a job failed, in a form that can travel from the worker to the daemon.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    NotFound,
    Exists,
    /// The archive, tree or request is at fault.
    Invalid,
    /// The host is at fault: a full disk, for example.
    Io,
}

impl Failure {
    pub fn invalid(message: impl Into<String>) -> Self {
        Self {
            kind: FailureKind::Invalid,
            message: message.into(),
        }
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self {
            kind: FailureKind::NotFound,
            message: message.into(),
        }
    }
}

pub(crate) trait Context<T> {
    /// Names the step and the path that an error came from.
    fn at(self, action: &str, path: impl AsRef<Path>) -> Result<T, Failure>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn at(self, action: &str, path: impl AsRef<Path>) -> Result<T, Failure> {
        self.map_err(|error| {
            use io::ErrorKind::{InvalidData, InvalidFilename, NotADirectory, NotFound};
            let error = error.into();
            Failure {
                kind: match error.kind() {
                    NotFound => FailureKind::NotFound,
                    InvalidData | InvalidFilename | NotADirectory => FailureKind::Invalid,
                    _ => FailureKind::Io,
                },
                message: format!("cannot {action} {:?}: {error}", path.as_ref()),
            }
        })
    }
}
