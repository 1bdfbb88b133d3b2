//! What kind of process it is, and how it ended.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::ids::SidecarId;

const FILESYSTEM_TOOL: &str = "/__modal/.bin/modal-sandbox-fs-tools";

/// Whether it is a call of `sb.filesystem`, and no command of the user's.
pub fn is_filesystem_call(argv: &[String]) -> bool {
    argv.first()
        .is_some_and(|program| program == FILESYSTEM_TOOL)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    Stdout,
    Stderr,
}

impl fmt::Display for Stream {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(out)
    }
}

/// The process that printed something. They sort in the order in which they are shown.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Main,
    /// A sidecar's main process.
    Sidecar(SidecarId),
    /// By its number, from 1.
    Command(u64),
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Code(i32),
    Signal(i32),
    /// Killed at its own timeout.
    TimedOut,
    /// Its sandbox ended under it.
    Interrupted,
}

impl Outcome {
    /// As a shell would show it.
    pub fn exit_code(self) -> i32 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal,
            Self::TimedOut | Self::Interrupted => 137,
        }
    }

    /// Whether the command failed by itself. Its sandbox's ending says whether an interruption is one.
    pub fn is_failure(self) -> bool {
        !matches!(self, Self::Code(0) | Self::Interrupted)
    }
}
