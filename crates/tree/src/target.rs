//! Where a new layer goes, and how much it may hold.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Failure;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Target {
    /// A path that does not exist yet.
    pub into: PathBuf,
    /// The layers that it will lie on, bottom first.
    pub lowers: Vec<PathBuf>,
    pub limits: Limits,
}

/// What a job tells of the layer that it has made.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NewLayer {
    pub usage: Usage,
    pub checksum: String,
}

impl Target {
    pub(crate) fn describe(&self, usage: Usage) -> Result<NewLayer, Failure> {
        let checksum = crate::checksum::of_layer(&self.into)?;
        Ok(NewLayer { usage, checksum })
    }
}

/// The most that one layer may hold.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    pub entries: u64,
    pub bytes: u64,
    /// The extended attributes of directories, which wait in memory until the end.
    pub attribute_bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            entries: 5_000_000,
            bytes: 256 << 30,
            attribute_bytes: 256 << 20,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub entries: u64,
    /// File data, without holes.
    pub bytes: u64,
}

impl Usage {
    pub(crate) fn grow(
        &mut self,
        entries: u64,
        bytes: u64,
        limits: &Limits,
    ) -> Result<(), Failure> {
        self.entries += entries;
        self.bytes = self.bytes.saturating_add(bytes);
        let passed = if self.entries > limits.entries {
            format!("{} files", limits.entries)
        } else if self.bytes > limits.bytes {
            format!("{} bytes", limits.bytes)
        } else {
            return Ok(());
        };
        Err(Failure::invalid(format!(
            "the layer holds more than the limit of {passed}"
        )))
    }
}
