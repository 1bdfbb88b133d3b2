use std::fmt::Display;
use std::io;

use serde::{Deserialize, Serialize};

/// A step that the kernel refused, in a form that can travel to the daemon.
#[derive(Debug, Clone, Serialize, Deserialize, thiserror::Error)]
#[error("{step}: {}", io::Error::from_raw_os_error(*errno))]
pub struct Failure {
    pub step: String,
    pub errno: i32,
}

impl Failure {
    pub fn cause(&self) -> io::Error {
        io::Error::from_raw_os_error(self.errno)
    }
}

pub(crate) type Result<T> = std::result::Result<T, Failure>;

pub(crate) trait Step<T> {
    /// Names what was being done, should it have failed.
    fn step(self, step: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Step<T> for std::result::Result<T, E> {
    fn step(self, step: impl Display) -> Result<T> {
        self.map_err(|error| Failure {
            step: step.to_string(),
            errno: error.into().raw_os_error().unwrap_or(libc::EINVAL),
        })
    }
}
