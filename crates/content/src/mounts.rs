//! Lists of local files that a client uploaded. A mount's id is the hash of its list.

use std::io::BufReader;

use serde::{Deserialize, Serialize};

use crate::{ContentHash, Error, Result, Scratch, Uploads, blocking};

const FORMAT_VERSION: u32 = 1;
const ID_PREFIX: &str = "mo-";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MountFile {
    /// Where the file goes, from the root.
    pub path: String,
    pub hash: ContentHash,
    pub mode: u32,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    files: Vec<MountFile>,
}

#[derive(Clone)]
pub struct Mounts {
    scratch: Scratch,
    uploads: Uploads,
}

impl Mounts {
    pub(crate) fn new(scratch: Scratch, uploads: Uploads) -> Self {
        Self { scratch, uploads }
    }

    /// Records uploaded files as a mount of the home, and returns its id.
    pub async fn create(&self, mut files: Vec<MountFile>) -> Result<String> {
        if let Some(file) = files.iter().find(|file| !is_file_path(&file.path)) {
            return Err(Error::Invalid(format!(
                "{:?} cannot be the path of a local file: it must name a file, without `..`",
                file.path
            )));
        }
        // Clients list the files in the order in which their uploads ended.
        files.sort_by(|a, b| a.path.cmp(&b.path));
        let Self { scratch, uploads } = self.clone();
        blocking(move || {
            for file in &files {
                let kept = uploads.keep(&file.hash);
                kept.map_err(|error| error.during(&file.path))?;
            }
            let version = FORMAT_VERSION;
            let json = serde_json::json!(Manifest { version, files }).to_string();
            let list = scratch.stage(json.as_bytes())?;
            uploads.kept.add(&list.path, &list.hash)?;
            // A list that was there already counts as used now.
            uploads.open(&list.hash)?;
            Ok(format!("{ID_PREFIX}{}", list.hash))
        })
        .await
    }

    pub async fn files(&self, id: &str) -> Result<Vec<MountFile>> {
        let (mounts, id) = (self.clone(), id.to_owned());
        blocking(move || mounts.read(&id)).await
    }

    /// Blocks.
    pub fn read(&self, id: &str) -> Result<Vec<MountFile>> {
        let read = || {
            let json = BufReader::new(self.uploads.open(&list_of(id)?).ok()?);
            let manifest: Manifest = serde_json::from_reader(json).ok()?;
            (manifest.version == FORMAT_VERSION).then_some(manifest.files)
        };
        read().ok_or_else(|| Error::NotFound(format!("there is no mount {id:?}")))
    }

    /// Blocks. The hashes of a mount's list and of its files. Any other id has none.
    pub fn uploads_of(&self, id: &str) -> Vec<ContentHash> {
        let files = self.read(id).unwrap_or_default().into_iter();
        files.map(|file| file.hash).chain(list_of(id)).collect()
    }

    /// Makes a mount survive a power cut. Any other id is ignored.
    pub async fn sync(&self, id: &str) -> Result<()> {
        let (mounts, id) = (self.clone(), id.to_owned());
        blocking(move || mounts.uploads.kept.sync(&mounts.uploads_of(&id)).map(drop)).await
    }
}

fn list_of(id: &str) -> Option<ContentHash> {
    ContentHash::from_hex(id.strip_prefix(ID_PREFIX)?).ok()
}

fn is_file_path(path: &str) -> bool {
    !matches!(path.rsplit('/').next(), Some("" | "."))
        && !path.contains('\0')
        && path.split('/').all(|part| part != "..")
}
