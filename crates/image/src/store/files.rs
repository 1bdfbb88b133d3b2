//! Content stored under its SHA-256: layer archives, and the files and blobs that clients upload.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use bytes::Bytes;
use futures::{FutureExt, Stream, StreamExt};
use md5::Md5;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::{NamedTempFile, TempPath};

use super::lease::Lease;
use super::{Store, ensure};
use crate::error::Context;
use crate::{Error, Images, Result, reference};

/// The largest archive, uploaded file or download.
pub const MAX_FILE_BYTES: u64 = 256 << 30;
const CHUNKS_PER_WRITE: usize = 16;

/// A SHA-256 in lower-case hex, and so safe as a file name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ContentHash(String);

impl ContentHash {
    pub fn of(content: &[u8]) -> Self {
        Self(hex::encode(Sha256::digest(content)))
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
        match reference::is_hex(&hex, 64) {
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

/// A whole file in the scratch folder, which is removed unless it is moved into the store.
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
            hash: ContentHash(hex::encode(self.hasher.finalize())),
            size: self.size,
        }
    }
}

/// An archive that cannot be pruned while this lives.
pub struct StoredArchive {
    pub hash: ContentHash,
    pub path: PathBuf,
    _lease: Lease,
}

pub struct Uploaded {
    pub md5_hex: String,
}

impl Store {
    fn staging(&self) -> Result<Staging> {
        let file = NamedTempFile::new_in(ensure(&self.scratch)?).cannot("create a scratch file")?;
        Ok(Staging {
            file,
            hasher: Sha256::new(),
            size: 0,
        })
    }

    pub fn stage(&self, content: impl Read) -> Result<Staged> {
        let mut staging = self.staging()?;
        let mut content = BufReader::with_capacity(256 << 10, content);
        io::copy(&mut content, &mut staging).cannot("copy it into the image store")?;
        Ok(staging.finish())
    }

    pub fn stage_compressed(&self, tar: impl Read) -> Result<Staged> {
        let mut staging = self.staging()?;
        zstd::stream::copy_encode(tar, &mut staging, 1).cannot("compress a layer")?;
        Ok(staging.finish())
    }

    pub fn archive(&self, hash: &ContentHash) -> Result<Option<StoredArchive>> {
        let (hash, path) = (hash.clone(), self.archives.join(hash.as_str()));
        Ok(Lease::shared(&path)?.map(|_lease| StoredArchive { hash, path, _lease }))
    }

    pub fn add_archive(&self, staged: &Staged) -> Result<StoredArchive> {
        let _lease = Lease::shared(&staged.path)?;
        let path = ensure(&self.archives)?.join(staged.hash.as_str());
        loop {
            // A rename would replace a copy that others hold a lease on.
            match fs::hard_link(&staged.path, &path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                linked => linked.cannot("store an archive")?,
            }
            if let Some(archive) = self.archive(&staged.hash)? {
                return Ok(archive);
            }
        }
    }

    pub fn add_file(&self, staged: Staged) -> Result<ContentHash> {
        let path = ensure(&self.files)?.join(staged.hash.as_str());
        staged
            .path
            .persist(path)
            .map_err(|e| e.error)
            .cannot("store a file")?;
        Ok(staged.hash)
    }

    /// Also marks the file as used: pruning goes by its time.
    pub fn open_file(&self, hash: &ContentHash) -> Result<File> {
        let file = File::open(self.files.join(hash.as_str()));
        match file.and_then(|file| file.set_modified(SystemTime::now()).map(|()| file)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Error::NotFound(format!(
                "no uploaded file has the SHA-256 {hash}"
            ))),
            file => file.cannot("open an uploaded file"),
        }
    }
}

impl Images {
    /// Writes a stream to a scratch file. `inspect` sees each chunk, off the async threads.
    ///
    /// No thread waits for the sender: a few hundred stalled ones would take all that there are.
    pub(crate) async fn stage_stream<S: Send + 'static>(
        &self,
        content: impl Stream<Item = Result<Bytes>>,
        mut state: S,
        inspect: fn(&mut S, &[u8]),
    ) -> Result<(Staged, S)> {
        let mut staging = self.blocking(Store::staging).await?;
        let mut batches = std::pin::pin!(content.ready_chunks(CHUNKS_PER_WRITE));
        let mut next = batches.next().await;
        while let Some(batch) = next {
            let write = self.blocking(move |_| {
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

    /// Stores a file, or a blob, if its content has the hash that was announced.
    pub async fn upload(
        &self,
        expected: &ContentHash,
        content: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<Uploaded> {
        let content = content.map(|chunk| chunk.cannot("receive the upload"));
        let (staged, md5) = self
            .stage_stream(content, Md5::new(), |md5, b| md5.update(b))
            .await?;
        staged.verify(expected)?;
        self.blocking(|store| store.add_file(staged)).await?;
        let md5_hex = hex::encode(md5.finalize());
        Ok(Uploaded { md5_hex })
    }

    /// Stores a file, or a blob, that is in memory.
    pub async fn put_file(&self, content: Bytes) -> Result<ContentHash> {
        self.blocking(move |store| store.add_file(store.stage(&content[..])?))
            .await
    }

    /// Opens an uploaded file or blob for reading.
    pub async fn open_file(&self, hash: &ContentHash) -> Result<File> {
        let hash = hash.clone();
        self.blocking(move |store| store.open_file(&hash)).await
    }

    /// Where uploaded files are, for a tree job to read, and how long. `None` for a missing one.
    pub async fn locate_files(
        &self,
        hashes: Vec<ContentHash>,
    ) -> Result<Vec<Option<(PathBuf, u64)>>> {
        self.blocking(move |store| {
            let locate = |hash: &ContentHash| {
                let length = store.open_file(hash).ok()?.metadata().ok()?.len();
                Some((store.files.join(hash.as_str()), length))
            };
            Ok(hashes.iter().map(locate).collect())
        })
        .await
    }

    /// Those of `hashes` that still have to be uploaded.
    pub async fn missing_files(&self, hashes: Vec<ContentHash>) -> Result<Vec<ContentHash>> {
        let missing = |store: &Store| {
            Ok(hashes
                .into_iter()
                .filter(|hash| store.open_file(hash).is_err())
                .collect())
        };
        self.blocking(missing).await
    }
}
