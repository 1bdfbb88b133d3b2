use std::io::{self, ErrorKind};

use serde::Serialize;

pub type Result<T> = std::result::Result<T, Error>;

/// The SDK picks an exception by the kind, and adds the path to the message.
#[derive(Debug, Serialize)]
pub struct Error {
    error_kind: Kind,
    message: String,
}

#[derive(Debug, Serialize)]
pub enum Kind {
    NotFound,
    IsDirectory,
    NotDirectory,
    PathAlreadyExists,
    DirectoryNotEmpty,
    FileTooLarge,
    PermissionDenied,
    Other,
}

impl Error {
    pub(super) fn new(error_kind: Kind, message: impl Into<String>) -> Self {
        Self {
            error_kind,
            message: message.into(),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let (kind, message) = match error.kind() {
            ErrorKind::NotFound => (Kind::NotFound, "path does not exist"),
            ErrorKind::IsADirectory => (Kind::IsDirectory, "path is a directory"),
            ErrorKind::NotADirectory => (Kind::NotDirectory, "not a directory"),
            ErrorKind::AlreadyExists => (Kind::PathAlreadyExists, "path already exists"),
            ErrorKind::DirectoryNotEmpty => (Kind::DirectoryNotEmpty, "directory is not empty"),
            ErrorKind::PermissionDenied => (Kind::PermissionDenied, "permission denied"),
            ErrorKind::ReadOnlyFilesystem => (Kind::PermissionDenied, "read-only file system"),
            _ => return Self::new(Kind::Other, error.to_string()),
        };
        Self::new(kind, message)
    }
}

impl From<nix::Error> for Error {
    fn from(errno: nix::Error) -> Self {
        io::Error::from(errno).into()
    }
}
