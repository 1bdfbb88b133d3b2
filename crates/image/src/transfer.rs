//! `image save` and `image load`: the whole store as one tar, for any machine and any id mapping.
//!
//! The tar holds the index as JSON, then each layer as `archives/SHA256`.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandlot_content::{Context, Error, Result, StoredArchive, blocking, decompress, is_hex};
use sandlot_tree::{Dialect, Request};
use serde::{Deserialize, Serialize};
use tempfile::{NamedTempFile, TempPath};

use crate::layers::{Opened, append_file};
use crate::record::{Archive, Layer};
use crate::{Catalog, Images, Origin, Record, Ref, RefKind, image_id, key_of, tell_stderr};

const INDEX_NAME: &str = "sandlot-images.json";
const FORMAT_VERSION: u32 = 1;
const MAX_INDEX_BYTES: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
struct SavedIndex {
    version: u32,
    images: Vec<Record>,
    names: Vec<(Ref, String)>,
}

/// A layer's archive, kept in place until the save has ended.
enum Packed {
    Stored(StoredArchive),
    Scratch(TempPath),
}

impl Packed {
    fn path(&self) -> &Path {
        match self {
            Self::Stored(archive) => &archive.path,
            Self::Scratch(path) => path,
        }
    }
}

/// Returns how many images were saved. An existing file is replaced only by a whole one.
pub async fn save(images: &Images, file: &Path) -> Result<usize> {
    let catalog = images.catalog();
    let writing = format!("write {}", file.display());
    let (file, action) = (file.to_owned(), writing.clone());
    let (out, file) = blocking(move || begin_file(&file).cannot(action)).await?;

    let (records, refs) = catalog.blocking(|it| it.index.contents()).await?;
    let mut packed: HashMap<String, Option<(Archive, Packed)>> = HashMap::new();
    let mut whole = Vec::new();
    for mut record in records.into_iter().filter(|record| catalog.can_see(record)) {
        (record.layers, record.series) = (record.all_layers().collect(), None);
        for layer in &mut record.layers {
            if !packed.contains_key(&layer.id) {
                packed.insert(layer.id.clone(), pack(images, layer).await?);
            }
            layer.archive = packed[&layer.id]
                .as_ref()
                .map(|(archive, _)| archive.clone());
        }
        match record.layers.iter().all(|layer| layer.archive.is_some()) {
            true => whole.push(record),
            false => tell_stderr(&format!(
                "leaving out {}, which is damaged or was made under another mapping of user ids",
                record.id
            )),
        }
    }
    let saved: HashSet<_> = whole.iter().map(|image| &image.id).collect();
    let of_a_fresh_run =
        |kind: &RefKind| matches!(kind, RefKind::Published { scope, .. } if !scope.is_empty());
    let refs = refs
        .into_iter()
        .filter(|row| saved.contains(&row.image) && !of_a_fresh_run(&row.name.kind));
    let index = SavedIndex {
        version: FORMAT_VERSION,
        names: refs.map(|row| (row.name, row.image)).collect(),
        images: whole,
    };

    blocking(move || {
        let mut tar = tar::Builder::new(BufWriter::with_capacity(1 << 20, out.as_file()));
        let json = serde_json::json!(index).to_string();
        append_file(
            &mut tar,
            INDEX_NAME,
            0o644,
            json.len() as u64,
            json.as_bytes(),
        )?;
        let archives = packed.values().flatten();
        let archives: HashMap<_, _> = archives
            .map(|(a, packed)| (&a.hash, packed.path()))
            .collect();
        for (hash, path) in archives {
            let content = File::open(path).cannot("read a layer")?;
            let size = content.metadata().cannot("read a layer")?.len();
            append_file(&mut tar, &format!("archives/{hash}"), 0o644, size, content)?;
        }
        tar.into_inner()
            .and_then(|mut out| out.flush())
            .cannot(&writing)?;
        out.as_file().sync_all().cannot(&writing)?;
        out.persist(file).map_err(|e| e.error).cannot(&writing)?;
        Ok(index.images.len())
    })
    .await
}

async fn pack(images: &Images, layer: &Layer) -> Result<Option<(Archive, Packed)>> {
    if let Some(archive) = layer.archive.clone() {
        let hash = archive.hash.clone();
        if let Some(stored) = images
            .catalog()
            .blocking(move |it| it.content().archives.get(&hash))
            .await?
        {
            return Ok(Some((archive, Packed::Stored(stored))));
        }
    }
    let Opened::Whole(tree) = images.layers().open_each(vec![layer.clone()]).await? else {
        return Ok(None);
    };
    let layer = tree.paths[0].clone();
    let scratch = images.catalog().content().scratch.clone();
    let ((), staged) = images
        .layers()
        .worker()
        .drain(Request::Pack { layer }, move |tar| {
            scratch.stage_compressed(tar)
        })
        .await?;
    let archive = Archive {
        hash: staged.hash,
        dialect: Dialect::Native,
    };
    Ok(Some((archive, Packed::Scratch(staged.path))))
}

/// Returns how many images were loaded. Their layers are unpacked by their first use.
pub async fn load(catalog: &Arc<Catalog>, file: &Path) -> Result<usize> {
    let path = file.to_owned();
    let loaded = catalog
        .blocking(move |catalog| load_file(catalog, &path))
        .await;
    loaded.map_err(|error| error.during(format_args!("cannot load {}", file.display())))
}

/// A scratch file, and the path that it is to be renamed to. That must not put it in the place of a
/// link or a device, such as /dev/stdout.
fn begin_file(file: &Path) -> io::Result<(NamedTempFile, PathBuf)> {
    let file = match fs::metadata(file) {
        Ok(found) if found.is_file() => fs::canonicalize(file)?,
        Ok(_) => return Err(io::Error::other("it is not a regular file")),
        Err(_) => std::path::absolute(file)?,
    };
    Ok((NamedTempFile::new_in(file.parent().unwrap_or(&file))?, file))
}

fn load_file(catalog: &Catalog, file: &Path) -> Result<usize> {
    let content = File::open(file).and_then(decompress).cannot("open it")?;
    let mut tar = tar::Archive::new(content);
    // Raw entries are not read into memory, and `save` writes no long names.
    let mut members = tar.entries().cannot("read it")?.raw(true);
    let mut index = match members.next() {
        Some(Ok(first)) if *first.path_bytes() == *INDEX_NAME.as_bytes() => read_index(first)?,
        _ => {
            return Err(Error::Invalid(
                "it was not made by `sandlot image save`; other archives go to \
                     `sandlot image import TAG FILE`"
                    .into(),
            ));
        }
    };
    let layers = index.images.iter().flat_map(|image| &image.layers);
    let mut wanted: HashSet<_> = layers.flat_map(|l| &l.archive).map(|a| &a.hash).collect();
    let mut held = Vec::new();
    let damaged = |cause: String| Error::Invalid(format!("it is cut short or damaged: {cause}"));
    for member in members {
        let member = member.map_err(|e| damaged(e.to_string().escape_debug().to_string()))?;
        let staged = catalog.content().scratch.stage(member)?;
        if wanted.remove(&staged.hash) {
            held.push(catalog.content().archives.add(&staged)?);
        }
    }
    if let Some(hash) = wanted.iter().next() {
        return Err(damaged(format!("the layer {hash} is missing")));
    }
    for archive in &held {
        catalog.content().archives.sync(&archive.hash)?;
    }
    rename_clashes(catalog, &mut index)?;
    catalog
        .index
        .put_synced(&Vec::from_iter(&index.images), &index.names)?;
    Ok(index.images.len())
}

/// Format 1 gave a build the same id wherever it ran, and an id's contents must never change.
fn rename_clashes(catalog: &Catalog, index: &mut SavedIndex) -> Result<()> {
    let mut renamed = HashMap::new();
    for image in index
        .images
        .iter_mut()
        .filter(|image| image.origin == Origin::Built)
    {
        if (catalog.index.image(&image.id)?).is_some_and(|ours| ours.digest() != image.digest()) {
            let id = image_id(&key_of(&(&image.id, image.digest())));
            renamed.insert(std::mem::replace(&mut image.id, id.clone()), id);
        }
    }
    for (_, id) in &mut index.names {
        *id = renamed.get(id).unwrap_or(id).clone();
    }
    Ok(())
}

fn read_index(member: impl Read) -> Result<SavedIndex> {
    let damaged =
        |cause: &dyn std::fmt::Display| Error::Invalid(format!("its index is damaged: {cause}"));
    let json: serde_json::Value =
        serde_json::from_reader(BufReader::new(member.take(MAX_INDEX_BYTES)))
            .map_err(|error| damaged(&error))?;
    if json["version"] != FORMAT_VERSION {
        return Err(Error::Unsupported(format!(
            "it has format {}, and this sandlot reads format {FORMAT_VERSION}; upgrade sandlot",
            json["version"]
        )));
    }
    let index: SavedIndex = serde_json::from_value(json).map_err(|error| damaged(&error))?;
    // The ids of images and layers become the names of files.
    let is_id = |id: &str| id.strip_prefix("im-").is_some_and(|hex| is_hex(hex, 22));
    if let Some(image) = index
        .images
        .iter()
        .find(|it| !is_id(&it.id) || it.series.is_some())
    {
        return Err(damaged(&format!("{:.100?} is not an image", image.id)));
    }
    let mut layers = index.images.iter().flat_map(|image| &image.layers);
    match layers.find(|layer| !is_hex(&layer.id, 32) || layer.archive.is_none()) {
        Some(layer) => Err(damaged(&format!("{:?} is not a layer", layer.id))),
        None => Ok(index),
    }
}
