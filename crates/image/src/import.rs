//! `image import`: a root filesystem, a `docker save` archive or an OCI archive.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use oci_spec::image::Descriptor;
use sandlot_content::{
    ContentHash, ContentStore, Context, Error, Result, Scratch, Staged, StoredArchive, decompress,
    is_hex,
};
use sandlot_tree::TarMeter;
use serde::Deserialize;

use crate::oci::{self, Document};
use crate::reference::Version;
use crate::{
    Catalog, Image, ImageConfig, Images, Layers, Origin, Record, Reference, image_id, key_of,
};

/// A tar with more is taken for a root filesystem.
const MAX_MEMBERS: usize = 100_000;

pub async fn import(images: &Images, tag: &str, file: &Path) -> Result<Image> {
    let tag: Reference = tag.parse()?;
    let import = async {
        let (name, file) = (tag.clone(), file.to_owned());
        let read = move |catalog: &Catalog| read(catalog.content(), &name, &file);
        let (config, archives) = images.catalog().blocking(read).await?;
        let mut layers = Layers::default();
        for archive in &archives {
            images.layers().push_archive(&mut layers, archive).await?;
        }
        let id = image_id(&key_of(&(layers.ids(), &config)));
        let image = images
            .commit(Record::new(id, Origin::Imported, config), layers, None)
            .await?;
        images.tag(&image.id, &tag).await.map(|()| image)
    };
    (import.await).map_err(|error| error.during(format_args!("cannot import {}", file.display())))
}

fn read(
    content: &ContentStore,
    tag: &Reference,
    file: &Path,
) -> Result<(ImageConfig, Vec<StoredArchive>)> {
    // The file may be a pipe, and it is read twice.
    let whole = content.scratch.stage(File::open(file).cannot("open it")?)?;
    let Some(members) = image_members(&content.scratch, &whole)? else {
        let config = ImageConfig::default().with_default_path();
        return Ok((config, vec![content.archives.add(&whole)?]));
    };
    let (config, layers) = match members.files.contains_key("manifest.json") {
        true => members.docker_image(tag)?,
        false => members.oci_image(tag)?,
    };
    let config = oci::parse_config(&members.read(&config)?)?;
    let archives = layers
        .iter()
        .map(|name| content.archives.add(members.get(name)?));
    Ok((config, archives.collect::<Result<_>>()?))
}

/// The files of an image archive. `None` for a root filesystem, which shows at its first member
/// that no image archive would have.
fn image_members(scratch: &Scratch, whole: &Staged) -> Result<Option<Members>> {
    let not_a_tar = |error: std::io::Error| {
        let cause = format!("{:.100}", error.to_string());
        Error::Invalid(format!(
            "not a valid tar archive ({})",
            cause.escape_debug()
        ))
    };
    let content = File::open(&whole.path)
        .and_then(decompress)
        .map_err(not_a_tar)?;
    let meter = TarMeter::default();
    let mut tar = tar::Archive::new(meter.reader(content));
    let mut members = Members::default();
    let mut count = 0;
    for member in tar.entries().map_err(not_a_tar)? {
        let member = member.map_err(not_a_tar)?;
        let kind = member.header().entry_type();
        let name = String::from_utf8_lossy(&member.path_bytes()).into_owned();
        let name = name.trim_start_matches("./").to_owned();
        count += 1;
        if kind.is_pax_global_extensions() {
            continue;
        } else if !belongs_to_image_archive(&name) || count > MAX_MEMBERS {
            return Ok(None);
        } else if let Some(target) = member.link_name_bytes() {
            let target = String::from_utf8_lossy(&target);
            members
                .links
                .insert(name, target.trim_start_matches("../").to_owned());
        } else if kind.is_file() {
            let (size, staged) = (member.size(), meter.exempt(|| scratch.stage(member))?);
            if staged.size < size {
                return Err(Error::Invalid(format!("it is cut short, in {name:?}")));
            }
            if let Some(hex) = name.strip_prefix("blobs/sha256/") {
                staged.verify(&ContentHash::from_hex(hex)?)?;
            }
            members.files.insert(name, staged);
        }
    }
    if count == 0 {
        return Err(Error::Invalid(
            "not a valid tar archive (it is empty)".into(),
        ));
    }
    match ["manifest.json", "index.json"]
        .iter()
        .any(|name| members.files.contains_key(*name))
    {
        true => Ok(Some(members)),
        false if members.files.is_empty() => Ok(None),
        false => Err(Error::Invalid(
            "it is cut short: its list of images is missing".into(),
        )),
    }
}

fn belongs_to_image_archive(name: &str) -> bool {
    let known = [
        "",
        ".",
        "blobs",
        "index.json",
        "manifest.json",
        "oci-layout",
        "repositories",
    ];
    let top = name.split('/').next().unwrap_or(name);
    let stem = top
        .trim_start_matches("sha256:")
        .split('.')
        .next()
        .unwrap_or(top);
    known.contains(&top) && !name.starts_with('/') || is_hex(stem, 64)
}

#[derive(Default)]
struct Members {
    files: HashMap<String, Staged>,
    links: HashMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedImage {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

impl Members {
    fn get(&self, name: &str) -> Result<&Staged> {
        let file = self
            .files
            .get(self.links.get(name).map_or(name, String::as_str));
        file.ok_or_else(|| Error::Invalid(format!("it is cut short: {name:?} is missing")))
    }

    fn read(&self, name: &str) -> Result<Vec<u8>> {
        let mut json = Vec::new();
        let file = File::open(&self.get(name)?.path);
        file.and_then(|f| f.take(oci::MAX_DOCUMENT_BYTES).read_to_end(&mut json))
            .cannot("read it")?;
        Ok(json)
    }

    /// The names of the configuration and of the layers.
    fn docker_image(&self, tag: &Reference) -> Result<(String, Vec<String>)> {
        let images: Vec<SavedImage> = oci::parse(&self.read("manifest.json")?, "manifest")?;
        let image = choose(images, tag, |image| {
            image.repo_tags.clone().unwrap_or_default()
        })?;
        oci::check_layer_count(image.layers.len())?;
        Ok((image.config, image.layers))
    }

    fn oci_image(&self, tag: &Reference) -> Result<(String, Vec<String>)> {
        let path =
            |entry: &Descriptor| format!("blobs/{}", entry.digest().to_string().replace(':', "/"));
        let mut name = "index.json".to_owned();
        for depth in 0..=oci::MAX_NESTING {
            let index = match Document::parse(&self.read(&name)?)? {
                Document::Index(index) => index,
                Document::Manifest(manifest) => {
                    return Ok((
                        path(&manifest.config),
                        manifest.layers.iter().map(path).collect(),
                    ));
                }
            };
            let mut fitting = oci::for_this_machine(&index)?;
            fitting.truncate(if depth == 0 { usize::MAX } else { 1 });
            let names = |entry: &&Descriptor| {
                let keys = [
                    "io.containerd.image.name",
                    "org.opencontainers.image.ref.name",
                ];
                let annotations = entry.annotations().as_ref();
                keys.iter()
                    .filter_map(|key| annotations?.get(*key).cloned())
                    .collect()
            };
            name = path(choose(fitting, tag, names)?);
        }
        Err(oci::too_deep())
    }
}

/// The only image of an archive, or the one that has this tag in it.
fn choose<T>(mut images: Vec<T>, tag: &Reference, names: impl Fn(&T) -> Vec<String>) -> Result<T> {
    let is_tag = |name: &String| {
        name.parse().is_ok_and(|name: Reference| name == *tag)
            || tag.version == Version::Tag(name.clone())
    };
    match images
        .iter()
        .position(|image| images.len() == 1 || names(image).iter().any(is_tag))
    {
        Some(index) => Ok(images.swap_remove(index)),
        None => Err(Error::Invalid(format!(
            "it holds {} images, and none is named {tag}; import it under one of {:?}",
            images.len(),
            images.iter().flat_map(names).collect::<Vec<_>>()
        ))),
    }
}
