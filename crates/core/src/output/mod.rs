//! Sandboxes' output, kept in files that outlive the daemon, with secrets masked.
//!
//! Each sandbox that prints anything gets a folder. The start of every stream is appended to the
//! file `starts`. What follows goes into segments, of which only the latest stay. Every file is a
//! series of chunks: a line of JSON, and then the bytes that it describes.

mod keeper;
mod reader;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub(crate) use self::keeper::Keeper;
pub use self::reader::{KeptOutput, Page, Piece};
use crate::ids::SandboxId;
use crate::model::{Source, Stream};

#[derive(Debug, Clone, Serialize, Deserialize)]
struct ChunkHeader {
    source: Source,
    stream: Stream,
    /// The part of the stream that it stands for. Masking may have changed its length.
    from: u64,
    to: u64,
    /// Of the bytes that follow.
    length: u32,
    /// When it was kept, in seconds since 1970.
    at: f64,
}

/// The folder of a sandbox's output, given the folder of its record. Its name has the format's version.
pub fn folder(state: &Path, id: &SandboxId) -> PathBuf {
    state.join("output-v1").join(id.file_name())
}
