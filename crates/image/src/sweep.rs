//! Takes trees and archives out of the store. Every call blocks.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use sandlot_content::{Context, Result, ensure};
use sandlot_home::Lease;

use crate::index::RefKind;
use crate::layers::Summary;
use crate::record::Series;
use crate::uses::Holds;
use crate::{Catalog, Record, random_key};

/// Bounds the descriptors that hold leases.
const BATCH: usize = 256;

/// A set of trees and archives, by their names.
#[derive(Default)]
pub struct Contents {
    names: HashSet<String>,
    /// How many layers of each series are in it.
    series: HashMap<String, u32>,
}

impl Contents {
    /// What these images consist of, and all of each series in `whole` that one of them is of.
    pub fn of<'a>(images: impl IntoIterator<Item = &'a Record>, whole: &HashSet<String>) -> Self {
        let mut contents = Self::default();
        for image in images {
            for layer in &image.layers {
                contents.names.insert(layer.id.clone());
                (contents.names).extend(layer.archive.iter().map(|it| it.hash.to_string()));
            }
            if let Some(Series { id, length }) = &image.series {
                let longest = contents.series.entry(id.clone()).or_default();
                *longest = if whole.contains(id) {
                    u32::MAX
                } else {
                    *length.max(longest)
                };
            }
        }
        contents
    }

    pub fn contains(&self, name: &str) -> bool {
        let is_in_series = |(id, position)| self.series.get(id).is_some_and(|&it| position < it);
        self.names.contains(name) || Series::locate(name).is_some_and(is_in_series)
    }
}

/// A tree or an archive.
pub struct Stored {
    pub name: String,
    pub path: PathBuf,
}

impl Stored {
    pub fn all(catalog: &Catalog) -> Result<Vec<Self>> {
        let archives = &catalog.content().archives;
        let hashes = archives.hashes()?.into_iter();
        let archives = hashes.map(|hash| (hash.to_string(), archives.path_of(&hash)));
        let all = catalog.paths.all_trees()?.into_iter().chain(archives);
        Ok(all.map(|(name, path)| Self { name, path }).collect())
    }

    pub fn size(&self) -> u64 {
        match fs::metadata(&self.path) {
            Ok(metadata) if metadata.is_file() => metadata.len(),
            _ => Summary::size(&self.path),
        }
    }
}

#[derive(Default)]
pub struct Swept {
    pub trees: usize,
    pub bytes: u64,
    /// The names of those that no image needs, but that are open.
    pub in_use: HashSet<String>,
    /// A folder that now holds the trees. Only a tree job can remove it.
    pub trash: Option<PathBuf>,
}

/// Takes those of `candidates` that no image needs and nobody holds.
pub fn sweep(catalog: &Catalog, candidates: &[Stored]) -> Result<Swept> {
    let needed = || {
        let (images, holds) = (catalog.index.live_images()?, Holds::read(&catalog.paths)?);
        Result::<_>::Ok(Contents::of(&images, &holds.series))
    };
    let trash = catalog.content().scratch.path().join(random_key());
    let mut swept = Swept::default();
    if candidates.is_empty() {
        return Ok(swept);
    }
    let first_look = needed()?;
    let unneeded: Vec<_> = candidates
        .iter()
        .filter(|it| !first_look.contains(&it.name))
        .collect();
    for batch in unneeded.chunks(BATCH) {
        let mut held = Vec::new();
        for &stored in batch {
            match Lease::exclusive(&stored.path).cannot("lock a layer")? {
                Some(lease) => held.push((stored, lease)),
                None => _ = swept.in_use.insert(stored.name.clone()),
            }
        }
        // Whoever records an image holds its layers until then, so this second look is final.
        let needed = needed()?;
        for (stored, _lease) in held.iter().filter(|it| !needed.contains(&it.0.name)) {
            swept.bytes += stored.size();
            swept.trees += usize::from(take_out(&stored.path, &trash)?);
        }
    }
    swept.trash = (swept.trees > 0).then_some(trash);
    Ok(swept)
}

/// Says whether it was a tree. One leaves by a rename, so that a kill never leaves half of it.
fn take_out(path: &Path, trash: &Path) -> Result<bool> {
    match path.is_dir() {
        true => fs::rename(path, ensure(trash)?.join(random_key())).map(|()| true),
        false => fs::remove_file(path).map(|()| false),
    }
    .cannot(format_args!("remove {}", path.display()))
}

/// Deletes the images and published names of fresh daemons that have ended.
pub fn end_scopes(catalog: &Catalog, is_running: impl Fn(&str) -> bool) -> Result<()> {
    let (images, refs) = catalog.index.contents()?;
    let has_ended = |scope: &str| !scope.is_empty() && !is_running(scope);
    for row in refs {
        if matches!(&row.name.kind, RefKind::Published { scope, .. } if has_ended(scope)) {
            catalog.index.delete_ref(&row.name)?;
        }
    }
    let ended = images
        .into_iter()
        .filter(|it| it.scope.as_deref().is_some_and(has_ended));
    catalog
        .index
        .mark_deleted(&Vec::from_iter(ended.map(|image| image.id)))
}

pub fn forget(catalog: &Catalog, ids: &[String]) -> Result<()> {
    catalog.index.forget(ids)?;
    ids.iter().for_each(|id| catalog.uses.forget(id));
    Ok(())
}
