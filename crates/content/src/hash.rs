use std::fmt;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Error, Result};

/// A SHA-256 in lower-case hex, and so safe as a file name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ContentHash(String);

impl ContentHash {
    pub fn of(content: &[u8]) -> Self {
        Self::finish(Sha256::new_with_prefix(content))
    }

    pub(crate) fn finish(hasher: Sha256) -> Self {
        Self(hex::encode(hasher.finalize()))
    }

    pub fn from_hex(hex: &str) -> Result<Self> {
        Self::try_from(hex.to_ascii_lowercase())
    }

    /// A blob's id is its hash, so blobs need no index.
    pub fn from_blob_id(id: &str) -> Result<Self> {
        let hash = id
            .strip_prefix("bl-")
            .and_then(|hex| Self::from_hex(hex).ok());
        hash.ok_or_else(|| Error::NotFound(format!("there is no blob {id:?}")))
    }

    pub fn blob_id(&self) -> String {
        format!("bl-{self}")
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for ContentHash {
    type Error = Error;

    fn try_from(hex: String) -> Result<Self> {
        match is_hex(&hex, 64) {
            true => Ok(Self(hex)),
            false => Err(Error::Invalid(format!(
                "{hex:.80?} is not a SHA-256 in hex"
            ))),
        }
    }
}

impl fmt::Display for ContentHash {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Whether `text` is this many lower-case hex digits.
pub fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
}
