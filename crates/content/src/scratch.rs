//! The daemon's folder for work in progress. A file enters a store from here, whole, by a link.

use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use futures::{FutureExt, Stream, StreamExt};
use sha2::{Digest, Sha256};
use tempfile::{NamedTempFile, TempPath};

use crate::{ContentHash, Context, Error, Result, blocking, ensure};

/// The largest archive, uploaded file or download.
pub const MAX_FILE_BYTES: u64 = 256 << 30;
const CHUNKS_PER_WRITE: usize = 16;

#[derive(Clone)]
pub struct Scratch(Arc<Path>);

/// A whole file in the scratch folder, which is removed when this is dropped.
pub struct Staged {
    pub path: TempPath,
    pub hash: ContentHash,
    pub size: u64,
}

impl Staged {
    pub fn verify(&self, expected: &ContentHash) -> Result<()> {
        match self.hash == *expected {
            true => Ok(()),
            false => Err(Error::Invalid(format!(
                "the content has the SHA-256 {}, not {expected} as announced",
                self.hash
            ))),
        }
    }
}

/// A file that is being written and hashed.
struct Staging {
    file: NamedTempFile,
    hasher: Sha256,
    size: u64,
}

impl Write for Staging {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.size + bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(io::Error::other("it is larger than the limit of 256 GiB"));
        }
        let written = self.file.as_file().write(bytes)?;
        self.hasher.update(&bytes[..written]);
        self.size += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Staging {
    fn finish(self) -> Staged {
        Staged {
            path: self.file.into_temp_path(),
            hash: ContentHash::finish(self.hasher),
            size: self.size,
        }
    }
}

impl Scratch {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self(path.into())
    }

    /// The folder may not exist yet.
    pub fn path(&self) -> &Path {
        &self.0
    }

    fn staging(&self) -> Result<Staging> {
        let file = NamedTempFile::new_in(ensure(&self.0)?).cannot("create a scratch file")?;
        Ok(Staging {
            file,
            hasher: Sha256::new(),
            size: 0,
        })
    }

    /// Blocks.
    pub fn stage(&self, content: impl Read) -> Result<Staged> {
        let mut staging = self.staging()?;
        let mut content = BufReader::with_capacity(256 << 10, content);
        io::copy(&mut content, &mut staging).cannot("copy it into the image store")?;
        Ok(staging.finish())
    }

    /// Blocks.
    pub fn stage_compressed(&self, tar: impl Read) -> Result<Staged> {
        let mut staging = self.staging()?;
        zstd::stream::copy_encode(tar, &mut staging, 1).cannot("compress a layer")?;
        Ok(staging.finish())
    }

    /// Writes a stream to a scratch file. `inspect` sees each chunk, off the async threads.
    ///
    /// No thread waits for the sender: a few hundred stalled ones would take all that there are.
    pub async fn stage_stream<S: Send + 'static>(
        &self,
        content: impl Stream<Item = Result<Bytes>>,
        mut state: S,
        inspect: fn(&mut S, &[u8]),
    ) -> Result<(Staged, S)> {
        let scratch = self.clone();
        let mut staging = blocking(move || scratch.staging()).await?;
        let mut batches = std::pin::pin!(content.ready_chunks(CHUNKS_PER_WRITE));
        let mut next = batches.next().await;
        while let Some(batch) = next {
            let write = blocking(move || {
                for chunk in batch {
                    let chunk = chunk?;
                    inspect(&mut state, &chunk);
                    let written = staging.write_all(&chunk);
                    written.cannot("write to the image store")?;
                }
                Ok((staging, state))
            });
            ((staging, state), next) = tokio::try_join!(write, batches.next().map(Ok))?;
        }
        Ok((staging.finish(), state))
    }
}
