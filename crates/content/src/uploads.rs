//! The files and blobs that clients upload.
//!
//! An upload lies in its daemon's own folder, and so ends with that daemon at the latest. Only the
//! files of mounts move to the home, where they spare later runs the upload.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use futures::{Stream, StreamExt};
use md5::{Digest, Md5};
use parking_lot::Mutex;
use sandlot_home::unless_missing;

use crate::folder::HashedFolder;
use crate::{ContentHash, Context, Error, Result, Scratch, Staged, blocking};

/// How long an upload waits for whoever sent it, or asked after it, to use it.
const UNUSED_LIFETIME: Duration = Duration::from_secs(3600);
/// How long an upload stays after its last claim, for a download that has yet to start.
const RELEASED_LIFETIME: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Uploads {
    scratch: Scratch,
    own: HashedFolder,
    pub(crate) kept: HashedFolder,
    /// Has each file in `own`. A file is removed only under this lock.
    owners: Arc<Mutex<HashMap<ContentHash, Owners>>>,
}

struct Owners {
    claims: usize,
    /// How many who have sent it or asked after it have yet to claim it.
    expected: usize,
    last_used: Instant,
}

impl Owners {
    fn has_expired(&self, released_lifetime: Duration) -> bool {
        let lifetime = match self.expected {
            0 => released_lifetime,
            _ => UNUSED_LIFETIME,
        };
        self.claims == 0 && self.last_used.elapsed() >= lifetime
    }
}

/// Keeps an upload until shortly after this is dropped.
pub struct Claim {
    uploads: Uploads,
    hash: ContentHash,
    /// False if the daemon had no copy of its own.
    is_counted: bool,
}

impl Claim {
    pub fn hash(&self) -> &ContentHash {
        &self.hash
    }

    /// Keeps the upload for one who has been told of it, until they claim it too.
    pub fn expect_another(&self) {
        self.uploads
            .update(&self.hash, |owners| owners.expected += 1);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.is_counted {
            self.uploads.update(&self.hash, |owners| owners.claims -= 1);
        }
    }
}

pub struct Uploaded {
    pub md5_hex: String,
}

impl Uploads {
    pub(crate) fn new(scratch: Scratch, own: HashedFolder, kept: HashedFolder) -> Self {
        Self {
            scratch,
            own,
            kept,
            owners: Arc::default(),
        }
    }

    /// Stores a file, or a blob, if its content has the hash that was announced.
    pub async fn upload(
        &self,
        expected: &ContentHash,
        content: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<Uploaded> {
        let content = content.map(|chunk| chunk.cannot("receive the upload"));
        let staged = self
            .scratch
            .stage_stream(content, Md5::new(), |md5, chunk| md5.update(chunk));
        let (staged, md5) = staged.await?;
        staged.verify(expected)?;
        let uploads = self.clone();
        blocking(move || uploads.add(&staged)).await?;
        let md5_hex = hex::encode(md5.finalize());
        Ok(Uploaded { md5_hex })
    }

    /// Stores a file, or a blob, that is in memory.
    pub async fn put_file(&self, content: Bytes) -> Result<ContentHash> {
        let uploads = self.clone();
        blocking(move || uploads.add(&uploads.scratch.stage(&content[..])?)).await
    }

    /// Opens an uploaded file or blob for reading.
    pub async fn open_file(&self, hash: &ContentHash) -> Result<File> {
        let (uploads, hash) = (self.clone(), hash.clone());
        blocking(move || uploads.open(&hash)).await
    }

    /// For the one that a file or blob was uploaded for.
    pub fn claim(&self, hash: &ContentHash) -> Claim {
        let is_counted = self.update(hash, |owners| {
            owners.claims += 1;
            owners.expected = owners.expected.saturating_sub(1);
        });
        Claim {
            uploads: self.clone(),
            hash: hash.clone(),
            is_counted,
        }
    }

    /// Where uploaded files are, for a tree job to read, and how long. `None` for a missing one.
    pub async fn locate_files(
        &self,
        hashes: Vec<ContentHash>,
    ) -> Result<Vec<Option<(PathBuf, u64)>>> {
        let uploads = self.clone();
        let locate = move |hash: &ContentHash| {
            let (path, file) = uploads.find(hash).ok()??;
            Some((path, file.metadata().ok()?.len()))
        };
        blocking(move || Ok(hashes.iter().map(locate).collect())).await
    }

    /// Those of `hashes` that still have to be uploaded.
    pub async fn missing_files(&self, mut hashes: Vec<ContentHash>) -> Result<Vec<ContentHash>> {
        let uploads = self.clone();
        blocking(move || {
            hashes.retain(|hash| {
                let is_own = uploads.update(hash, |owners| owners.expected += 1);
                !is_own && !matches!(uploads.find(hash), Ok(Some(_)))
            });
            Ok(hashes)
        })
        .await
    }

    /// Whether the daemon has no upload of its own.
    pub fn is_idle(&self) -> bool {
        self.owners.lock().is_empty()
    }

    /// Blocks. Removes this daemon's uploads that have served their purpose.
    pub fn free_finished(&self) {
        let hashes: Vec<_> = self.owners.lock().keys().cloned().collect();
        for hash in hashes {
            self.free(&hash, RELEASED_LIFETIME);
        }
    }

    fn free(&self, hash: &ContentHash, released_lifetime: Duration) {
        let mut owners = self.owners.lock();
        if (owners.get(hash)).is_some_and(|owners| owners.has_expired(released_lifetime))
            && unless_missing(fs::remove_file(self.own.path_of(hash))).is_ok()
        {
            owners.remove(hash);
        }
    }

    /// Says whether the daemon has a copy of its own, which then counts as used.
    fn update(&self, hash: &ContentHash, change: impl FnOnce(&mut Owners)) -> bool {
        let mut owners = self.owners.lock();
        let Some(owners) = owners.get_mut(hash) else {
            return false;
        };
        change(owners);
        owners.last_used = Instant::now();
        true
    }

    /// Blocks. Also marks the file as used, since freeing goes by its time.
    pub fn open(&self, hash: &ContentHash) -> Result<File> {
        let found = self.find(hash).cannot("open an uploaded file")?;
        found.map(|found| found.1).ok_or_else(|| missing(hash))
    }

    fn find(&self, hash: &ContentHash) -> io::Result<Option<(PathBuf, File)>> {
        let folder = match self.update(hash, |_| {}) {
            true => &self.own,
            false => &self.kept,
        };
        let Some(file) = folder.open(hash)? else {
            return Ok(None);
        };
        file.set_modified(SystemTime::now())?;
        Ok(Some((folder.path_of(hash), file)))
    }

    fn add(&self, staged: &Staged) -> Result<ContentHash> {
        let mut owners = self.owners.lock();
        self.own.add(&staged.path, &staged.hash)?;
        let last_used = Instant::now();
        let owners = owners.entry(staged.hash.clone()).or_insert(Owners {
            claims: 0,
            expected: 0,
            last_used,
        });
        (owners.expected, owners.last_used) = (owners.expected + 1, last_used);
        Ok(staged.hash.clone())
    }

    /// Blocks. Makes an upload the home's, so that it outlives this daemon.
    pub(crate) fn keep(&self, hash: &ContentHash) -> Result<()> {
        let _claim = self.claim(hash);
        let found = self.find(hash).cannot("open an uploaded file")?;
        let (path, _) = found.ok_or_else(|| missing(hash))?;
        match path.starts_with(&self.own.path) {
            true => self
                .kept
                .add(&path, hash)
                .and_then(|()| self.touch_kept(hash)),
            false => Ok(()),
        }
    }

    fn touch_kept(&self, hash: &ContentHash) -> Result<()> {
        let file = File::open(self.kept.path_of(hash));
        (file.and_then(|file| file.set_modified(SystemTime::now()))).cannot("store a file")
    }

    /// Blocks. The home's uploads that have not been used for `age`, with their sizes.
    pub fn idle(&self, age: Duration) -> Result<Vec<(ContentHash, u64)>> {
        let sized = |hash| idle_size(&self.kept.path_of(&hash), age).map(|size| (hash, size));
        Ok(self.kept.hashes()?.into_iter().filter_map(sized).collect())
    }

    /// Blocks. Removes one of the home's uploads, and says whether it was there.
    pub fn remove(&self, hash: &ContentHash) -> bool {
        fs::remove_file(self.kept.path_of(hash)).is_ok()
    }
}

/// The size of a file that has not been used for `age`.
fn idle_size(path: &Path, age: Duration) -> Option<u64> {
    let metadata = fs::metadata(path).ok()?;
    let idle = metadata.modified().ok()?.elapsed().unwrap_or_default();
    (idle >= age).then_some(metadata.len())
}

fn missing(hash: &ContentHash) -> Error {
    Error::NotFound(format!("no uploaded file has the SHA-256 {hash}"))
}
