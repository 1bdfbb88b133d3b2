//! The folder that `--record` writes and `--replay` reads.
//!
//! ```text
//! recording.json    the format's version, and the package mirrors that were used
//! index/*.jsonl     a file for each run, with a line for each exchange
//! bodies/SHA256     each response body, once
//! partial/          bodies that are still arriving
//! ```
//!
//! A run appends only to its own index, and only after the body is in place. So runs need no lock
//! between them, and a killed one leaves at most an unfinished line. Every call that touches the
//! folder blocks.

mod exchange;
mod folder;
mod matching;
mod recorder;
mod replay;
mod secrets;
pub mod selection;

use std::io;
use std::path::{Path, PathBuf};

pub use exchange::{Body, Digest, Exchange, Request, Response, parse_index};
pub use folder::MirrorSettings;
pub use matching::Index;
pub use recorder::{BodyWriter, Recorder};
pub use replay::{BodyReader, Replay};
pub use secrets::{BodyDigest, Secret, SecretSearch, Secrets};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} is not a recording: it has no recording.json. Make one with --record.", .0.display())]
    NotARecording(PathBuf),
    #[error("{} is neither empty nor a recording. Give --record a new folder.", .0.display())]
    NotEmpty(PathBuf),
    #[error(
        "The recording {} has format version {found}, and this sandlot reads version {}. Upgrade sandlot.",
        path.display(), folder::VERSION
    )]
    Version { path: PathBuf, found: u64 },
    #[error(
        "The recording {} was made with other package mirrors, or another --share-mirrors. \
         Give --record a new folder.", .0.display()
    )]
    OtherMirrors(PathBuf),
    #[error("The recording is damaged: {}: {problem}. Restore it, or record it again.", path.display())]
    Damaged { path: PathBuf, problem: String },
    #[error("Could not {step} {}: {cause}.", path.display())]
    Io {
        step: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
}

impl Error {
    fn io(step: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io {
            step,
            path: path.to_owned(),
            cause,
        }
    }

    fn damaged(path: &Path, problem: impl ToString) -> Self {
        let problem = problem.to_string();
        Self::Damaged {
            path: path.to_owned(),
            // It may quote the folder's own text.
            problem: (problem.chars().filter(|it| !it.is_control()).take(300)).collect(),
        }
    }
}

#[cfg(test)]
mod tests;
