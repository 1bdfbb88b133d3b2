//! Local files that a client uploaded, as layers. A mount's id is the hash of its list of files.

use std::collections::BTreeMap;
use std::io::BufReader;

use sandlot_tree::Dialect;
use serde::{Deserialize, Serialize};

use crate::error::Context;
use crate::store::{Layer, Store, append_file};
use crate::{ContentHash, Error, Image, Images, Layers, Result, key_of};

const FORMAT_VERSION: u32 = 1;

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

impl Images {
    /// Records uploaded files as a mount, and returns its `mo-` id.
    pub async fn create_mount(&self, mut files: Vec<MountFile>) -> Result<String> {
        if let Some(file) = files.iter().find(|file| !is_file_path(&file.path)) {
            return Err(Error::Invalid(format!(
                "{:?} cannot be the path of a local file: it must name a file, without `..`",
                file.path
            )));
        }
        // Clients list the files in the order in which their uploads ended.
        files.sort_by(|a, b| a.path.cmp(&b.path));
        self.blocking(move |store| {
            for file in &files {
                store
                    .open_file(&file.hash)
                    .map_err(|error| error.during(&file.path))?;
            }
            let version = FORMAT_VERSION;
            let json = serde_json::json!(Manifest { version, files }).to_string();
            Ok(format!(
                "mo-{}",
                store.add_file(store.stage(json.as_bytes())?)?
            ))
        })
        .await
    }

    pub async fn mount_files(&self, id: &str) -> Result<Vec<MountFile>> {
        let id = id.to_owned();
        self.blocking(move |store| store.mount(&id)).await
    }

    /// The mounts as one layer for `base`, whose directories keep their modes and links. Of two
    /// files with one path, the later wins.
    pub async fn mount_layers(&self, base: &Image, mount_ids: &[String]) -> Result<Layers> {
        self.mounts_over(&base.held, mount_ids).await
    }

    pub(crate) async fn mounts_over(&self, base: &Layers, mount_ids: &[String]) -> Result<Layers> {
        if mount_ids.is_empty() {
            return Ok(Layers::default());
        }
        let layer = Layer {
            id: key_of(&(base.ids(), mount_ids)),
            archive: None,
        };
        let (mut stack, mount_ids) = (base.clone(), mount_ids.to_vec());
        self.push_once(&mut stack, &layer, Dialect::Native, move |store, out| {
            let mut files = BTreeMap::new();
            for id in &mount_ids {
                files.extend(
                    store
                        .mount(id)?
                        .into_iter()
                        .map(|file| (file.path.clone(), file)),
                );
            }
            let mut tar = tar::Builder::new(out);
            for file in files.values() {
                let content = store.open_file(&file.hash)?;
                let size = content.metadata().cannot("read an uploaded file")?.len();
                append_file(&mut tar, &file.path, file.mode & 0o7777, size, content)?;
            }
            tar.finish().cannot("send the local files")
        })
        .await?;
        Ok(stack.slice(base.paths.len()..stack.paths.len()))
    }
}

impl Store {
    /// The hashes of a mount's list and of its files. Any other id has none.
    pub(crate) fn uploads_of(&self, id: &str) -> Vec<String> {
        let files = self.mount(id).unwrap_or_default().into_iter();
        let list = id.strip_prefix("mo-").map(str::to_owned);
        files
            .map(|file| file.hash.to_string())
            .chain(list)
            .collect()
    }

    fn mount(&self, id: &str) -> Result<Vec<MountFile>> {
        let read = || {
            let hash = ContentHash::from_hex(id.strip_prefix("mo-")?).ok()?;
            let json = BufReader::new(self.open_file(&hash).ok()?);
            let manifest: Manifest = serde_json::from_reader(json).ok()?;
            (manifest.version == FORMAT_VERSION).then_some(manifest.files)
        };
        read().ok_or_else(|| Error::NotFound(format!("there is no mount {id:?}")))
    }
}

fn is_file_path(path: &str) -> bool {
    !matches!(path.rsplit('/').next(), Some("" | "."))
        && !path.contains('\0')
        && path.split('/').all(|part| part != "..")
}
