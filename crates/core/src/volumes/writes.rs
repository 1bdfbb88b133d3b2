//! What a client changes in a volume. The content of new files has come before, as uploads.

use std::collections::HashSet;
use std::sync::Arc;

use sandlot_content::{ContentHash, Uploads};
use sandlot_tree::volume::{Change, Part, Upload, parse_path};

use super::storage::Storage;
use crate::{Error, Result};

/// The SDKs upload and download in blocks of this size.
pub(super) const BLOCK_BYTES: u64 = 8 << 20;

pub struct NewFile {
    pub path: String,
    pub mode: u32,
    pub content: Content,
}

pub enum Content {
    Whole(ContentHash),
    /// Each block lacks its trailing zeros.
    Blocks {
        size: u64,
        blocks: Vec<ContentHash>,
    },
}

impl NewFile {
    fn hashes(&self) -> &[ContentHash] {
        match &self.content {
            Content::Whole(hash) => std::slice::from_ref(hash),
            Content::Blocks { blocks, .. } => blocks,
        }
    }

    fn check(&self) -> Result<()> {
        parse_path(&self.path)?;
        match &self.content {
            Content::Blocks { size, blocks }
                if size.div_ceil(BLOCK_BYTES) != blocks.len() as u64 =>
            {
                Err(self.mismatch(*size))
            }
            _ => Ok(()),
        }
    }

    fn upload(&self, mut parts: Vec<Part>) -> Result<Upload> {
        let size = match self.content {
            Content::Whole(_) => parts.iter().map(|part| part.length).sum(),
            Content::Blocks { size, .. } => {
                let overflows = |part: &Part| part.length > BLOCK_BYTES.min(size - part.offset);
                if parts.iter().any(overflows) {
                    return Err(self.mismatch(size));
                }
                size
            }
        };
        parts.retain(|part| part.length > 0);
        Ok(Upload {
            path: self.path.clone(),
            mode: self.mode,
            size,
            parts,
        })
    }

    fn mismatch(&self, size: u64) -> Error {
        Error::Invalid(format!(
            "The blocks of {:?} do not make up its {size} bytes. Cut it every 8 MiB.",
            self.path
        ))
    }
}

#[derive(Clone)]
pub struct Writes {
    pub(super) storage: Arc<Storage>,
    pub(super) uploads: Uploads,
}

impl Writes {
    pub async fn remove(&self, id: &str, path: String, recursive: bool) -> Result<()> {
        self.storage
            .change(id, Change::Remove { path, recursive })
            .await
            .map(drop)
    }

    pub async fn copy(
        &self,
        id: &str,
        sources: Vec<String>,
        destination: String,
        recursive: bool,
    ) -> Result<()> {
        let copy = Change::Copy {
            sources,
            destination,
            recursive,
        };
        self.storage.change(id, copy).await.map(drop)
    }

    /// Adds all of the files in one commit, unless content is missing. Returns what is, each hash
    /// once, with the index of its file and of its block.
    pub async fn put(
        &self,
        id: &str,
        files: Vec<NewFile>,
        overwrite: bool,
    ) -> Result<Vec<(usize, usize, ContentHash)>> {
        self.storage.get(id).await?;
        files.iter().try_for_each(NewFile::check)?;
        let hashes = files.iter().flat_map(NewFile::hashes).cloned().collect();
        let mut located = self.uploads.locate_files(hashes).await?.into_iter();
        let (mut uploads, mut missing, mut asked_for) = (Vec::new(), Vec::new(), HashSet::new());
        for (file_index, file) in files.iter().enumerate() {
            let mut parts = Vec::new();
            for (index, (hash, found)) in file.hashes().iter().zip(&mut located).enumerate() {
                match found {
                    Some((content, length)) => parts.push(Part {
                        offset: index as u64 * BLOCK_BYTES,
                        length,
                        content,
                    }),
                    None if asked_for.insert(hash) => {
                        missing.push((file_index, index, hash.clone()))
                    }
                    None => {}
                }
            }
            uploads.push(file.upload(parts)?);
        }
        if missing.is_empty() {
            let used: HashSet<_> = files.iter().flat_map(NewFile::hashes).collect();
            // The volume gets copies, so the uploads go soon after these are dropped.
            let _claims: Vec<_> = used.into_iter().map(|it| self.uploads.claim(it)).collect();
            self.storage
                .change(id, Change::Put { uploads, overwrite })
                .await?;
        }
        Ok(missing)
    }
}
