//! Opaque bytes that pass between a caller and a container.

use std::sync::Arc;

use bytes::Bytes;
use sandlot_content::Claim;

/// The SDK makes a blob of what is larger.
const BLOB_WEIGHT: usize = 2 << 20;
const OVERHEAD: usize = 64;

#[derive(Clone, Default)]
pub struct Payload {
    pub bytes: Bytes,
    /// The upload that the bytes refer to, which is freed after the last payload that does.
    pub blob: Option<Arc<Claim>>,
}

impl Payload {
    /// What it counts for in a stream's buffer.
    pub(super) fn weight(&self) -> usize {
        self.bytes.len() + self.blob.as_ref().map_or(OVERHEAD, |_| BLOB_WEIGHT)
    }
}

impl From<Bytes> for Payload {
    fn from(bytes: Bytes) -> Self {
        Self { bytes, blob: None }
    }
}

impl PartialEq for Payload {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes
    }
}

impl std::fmt::Debug for Payload {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{} bytes", self.bytes.len())
    }
}
