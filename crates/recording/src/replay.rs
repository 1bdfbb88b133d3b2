//! Reads a recording.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use sha2::{Digest as _, Sha256};

use crate::folder::{BODIES, Folder, INDEX, open_file};
use crate::{Body, Digest, Error, Index, MirrorSettings, Result, parse_index};

/// The whole index is held in memory.
const MAX_INDEX_BYTES: u64 = 256 << 20;
const CHUNK_BYTES: u64 = 256 << 10;

pub struct Replay {
    folder: Folder,
    pub mirrors: MirrorSettings,
    pub index: Index,
}

impl Replay {
    pub fn open(path: &Path) -> Result<Self> {
        let (folder, mirrors) = Folder::open(path)?;
        let (mut index, mut room) = (Index::default(), MAX_INDEX_BYTES);
        for path in index_files(&folder.path(INDEX))? {
            let file = open_file(&path)?;
            let length = file.metadata().map_err(Error::io("read", &path))?.len();
            room = (room.checked_sub(length))
                .ok_or_else(|| Error::damaged(&path, "the index is over 256 MiB in all"))?;
            let parsed = parse_index(BufReader::new(file.take(length)));
            index.extend(parsed.map_err(|problem| Error::damaged(&path, problem))?);
        }
        Ok(Self {
            folder,
            mirrors,
            index,
        })
    }

    /// `part` lies within the body.
    pub fn read(&self, body: Body, part: Range<u64>) -> Result<BodyReader> {
        let path = self.folder.path(&format!("{BODIES}/{}", body.sha256));
        let mut file = open_file(&path)?;
        let size = file.metadata().map_err(Error::io("read", &path))?.len();
        if size != body.size {
            let problem = format!("it has {size} bytes, and the index says {}", body.size);
            return Err(Error::damaged(&path, problem));
        }
        (file.seek(SeekFrom::Start(part.start))).map_err(Error::io("read", &path))?;
        Ok(BodyReader {
            file,
            path,
            left: part.end - part.start,
            check: (part == (0..size)).then(|| (Sha256::new(), body.sha256)),
        })
    }
}

/// Oldest run first. git keeps no empty folder, so the folder may be missing.
fn index_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(folder) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(Error::io("list", folder))?,
    };
    let paths: io::Result<Vec<_>> = entries.map(|entry| Ok(entry?.path())).collect();
    let mut paths = paths.map_err(Error::io("list", folder))?;
    let is_hidden = |path: &Path| {
        path.file_name()
            .is_some_and(|it| it.as_encoded_bytes()[0] == b'.')
    };
    paths.retain(|path| path.extension().is_some_and(|end| end == "jsonl") && !is_hidden(path));
    paths.sort();
    Ok(paths)
}

pub struct BodyReader {
    file: File,
    path: PathBuf,
    left: u64,
    /// Only a whole body can be checked.
    check: Option<(Sha256, Digest)>,
}

impl BodyReader {
    pub fn is_finished(&self) -> bool {
        self.left == 0
    }

    /// The last chunk of a damaged body is an error, so no client takes that for complete.
    pub fn next_chunk(&mut self) -> Result<Vec<u8>> {
        let mut chunk = vec![0; self.left.min(CHUNK_BYTES) as usize];
        (self.file.read_exact(&mut chunk)).map_err(Error::io("read", &self.path))?;
        self.left -= chunk.len() as u64;
        if let Some((hasher, _)) = &mut self.check {
            hasher.update(&chunk);
        }
        match self.check.take_if(|_| self.left == 0) {
            Some((hasher, digest)) if Digest::from(hasher.clone()) != digest => Err(
                Error::damaged(&self.path, "its contents do not have this digest"),
            ),
            _ => Ok(chunk),
        }
    }
}
