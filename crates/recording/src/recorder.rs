//! Adds one run's exchanges to a recording.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use sha2::{Digest as _, Sha256};
use tempfile::NamedTempFile;

use crate::exchange::MAX_LINE_BYTES;
use crate::folder::{BODIES, Folder, INDEX, PARTIAL, open_file, temporary_file};
use crate::{Body, Error, Exchange, MirrorSettings, Result};

pub struct Recorder {
    folder: Folder,
    /// Made for the first exchange, so that a run without any leaves no file.
    index: Mutex<Option<IndexFile>>,
}

struct IndexFile {
    file: File,
    path: PathBuf,
    length: u64,
}

/// A response's body on its way to the folder. Dropping it discards it.
#[derive(Default)]
pub struct BodyWriter {
    file: Option<NamedTempFile>,
    hasher: Sha256,
    size: u64,
}

impl Recorder {
    pub fn open(path: &Path, mirrors: &MirrorSettings) -> Result<Self> {
        let folder = Folder::create(path, mirrors)?;
        remove_abandoned(&folder.path(PARTIAL));
        Ok(Self {
            folder,
            index: Mutex::default(),
        })
    }

    pub fn write(&self, body: &mut BodyWriter, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let folder = self.folder.path(PARTIAL);
        let mut write = || {
            let file = match &mut body.file {
                Some(file) => file,
                None => {
                    let file = temporary_file(&folder)?;
                    file.as_file().lock()?;
                    body.file.insert(file)
                }
            };
            file.write_all(bytes)
        };
        write().map_err(Error::io("write a body in", &folder))?;
        body.hasher.update(bytes);
        body.size += bytes.len() as u64;
        Ok(())
    }

    /// Stores `body` as that of the exchange's response, and then the exchange.
    pub fn add(&self, mut exchange: Exchange, body: BodyWriter) -> Result<()> {
        if let Some(file) = body.file {
            let (sha256, size) = (body.hasher.into(), body.size);
            let path = self.folder.path(&format!("{BODIES}/{sha256}"));
            // Replacing an equal body costs nothing, and mends a damaged one.
            (file.persist(&path)).map_err(|lost| Error::io("store", &path)(lost.error))?;
            exchange.response.body = Some(Body { sha256, size });
        }
        let mut index = self.index.lock().unwrap_or_else(PoisonError::into_inner);
        let index = match &mut *index {
            Some(index) => index,
            None => index.insert(IndexFile::create(&self.folder.path(INDEX))?),
        };
        let appended = index.append(&exchange);
        appended.map_err(Error::io("add to", &index.path))
    }
}

impl IndexFile {
    /// Its name sorts after those of earlier runs.
    fn create(folder: &Path) -> Result<Self> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let path = folder.join(format!("{}-{}.jsonl", now.as_nanos(), std::process::id()));
        let file = File::create_new(&path).map_err(Error::io("create", &path))?;
        Ok(Self {
            file,
            path,
            length: 0,
        })
    }

    fn append(&mut self, exchange: &Exchange) -> io::Result<()> {
        let mut line = serde_json::to_vec(exchange)?;
        line.push(b'\n');
        if line.len() > MAX_LINE_BYTES {
            return Err(io::Error::other("the headers are over 1 MiB long"));
        }
        // On a full disk, half a line must not stay in front of the next.
        let written = self.file.write_all_at(&line, self.length);
        written.inspect_err(|_| drop(self.file.set_len(self.length)))?;
        self.length += line.len() as u64;
        Ok(())
    }
}

/// A writer locks its file before the first byte, so one with bytes and no lock is a killed run's.
fn remove_abandoned(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let path = entry.path();
        if entry.metadata().is_ok_and(|found| found.len() > 0)
            && open_file(&path).is_ok_and(|file| file.try_lock().is_ok())
        {
            // Another run may be quicker.
            let _ = fs::remove_file(path);
        }
    }
}
