//! Removes what nothing needs any more.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::index::RefRow;
use super::layers::read_usage;
use super::lease::Lease;
use super::{RefKind, Store, ensure};
use crate::error::Context;
use crate::image::{Origin, Record};
use crate::{Images, Result, random_key};

/// Clients name uploads long after sending them.
const UPLOAD_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
/// Bounds the descriptors that hold leases.
const BATCH: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prune {
    /// Keeps tags, published names, snapshots, stand-ins and what the build cache can still use.
    Unused,
    /// Keeps only tags, published names and snapshots.
    All,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Pruned {
    pub images: usize,
    pub layers: usize,
    pub bytes: u64,
}

impl Images {
    /// `needed` has the ids of more images to keep, and of mounts whose uploads to keep.
    pub async fn prune(&self, prune: Prune, needed: HashSet<String>) -> Result<Pruned> {
        let daemons = self.0.config.home.join("daemons");
        let own = self.0.config.daemon_id.clone();
        let work = move |store: &Store, trash: &Path| {
            let running: HashSet<_> = list(&daemons)?
                .iter()
                .filter(|folder| folder.join("lock").exists())
                .filter(|folder| matches!(Lease::exclusive(&folder.join("lock")), Ok(None)))
                .map(|folder| name_of(folder))
                .collect();
            store.drop_scopes(|scope| !scope.is_empty() && !running.contains(scope))?;
            let (images, refs) = store.index.contents()?;
            let unwanted = unwanted_images(&images, &refs, prune, &needed);
            store.index.delete_images(&unwanted)?;

            let mut trees = Vec::new();
            for id_map in list(&store.all_trees)? {
                trees.extend(list(&id_map)?);
            }
            let (layers, tree_bytes) = store.sweep(&trees, trash)?;
            let (_, archive_bytes) = store.sweep(&list(&store.archives)?, trash)?;
            let alone = running.iter().all(|daemon| *daemon == own);
            let all_uploads = prune == Prune::All && alone;
            let mounted = needed.iter().flat_map(|id| store.uploads_of(id)).collect();
            let upload_bytes = store.sweep_uploads(all_uploads, &mounted)?;
            Ok(Pruned {
                images: unwanted.len(),
                layers,
                bytes: tree_bytes + archive_bytes + upload_bytes,
            })
        };
        self.with_trash(work).await
    }

    /// Drops a fresh daemon's snapshots and names, with the layers that only they used.
    pub(crate) async fn drop_own_images(&self) -> Result<()> {
        if !self.0.store.index.is_open() {
            return Ok(());
        }
        let own = self.scope();
        let work = move |store: &Store, trash: &Path| {
            let images = store.drop_scopes(|scope| scope == own)?;
            let layers = images.iter().flat_map(|image| &image.layers);
            let trees: HashSet<_> = layers.map(|layer| store.trees.join(&layer.id)).collect();
            store.sweep(&Vec::from_iter(trees), trash).map(drop)
        };
        self.with_trash(work).await
    }

    /// A tree leaves the store by a rename, so that a kill never leaves half of one there.
    async fn with_trash<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store, &Path) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let trash = self.0.store.scratch.join(random_key());
        let folder = trash.clone();
        let result = self.blocking(move |store| work(store, &folder)).await;
        if tokio::fs::try_exists(&trash).await.unwrap_or(true) {
            self.0.runtime.tree_jobs().remove(&trash).await?;
        }
        result
    }
}

impl Store {
    /// Deletes the images and published names of the scopes that have ended, and returns the images.
    fn drop_scopes(&self, has_ended: impl Fn(&str) -> bool) -> Result<Vec<Record>> {
        let (mut images, refs) = self.index.contents()?;
        for row in refs {
            if matches!(&row.name.kind, RefKind::Published { scope, .. } if has_ended(scope)) {
                self.index.delete_ref(&row.name)?;
            }
        }
        images.retain(|image| image.scope.as_deref().is_some_and(&has_ended));
        if !images.is_empty() {
            self.index
                .delete_images(&Vec::from_iter(images.iter().map(|i| i.id.clone())))?;
        }
        Ok(images)
    }

    /// The names of the trees and archives that images need.
    fn needed(&self) -> Result<HashSet<String>> {
        let layers = self
            .index
            .contents()?
            .0
            .into_iter()
            .flat_map(|image| image.layers);
        let names = layers.flat_map(|l| [Some(l.id), l.archive.map(|a| a.hash.to_string())]);
        Ok(names.flatten().collect())
    }

    /// Takes the trees or archives that no image needs and nobody holds. Returns count and bytes.
    fn sweep(&self, paths: &[PathBuf], trash: &Path) -> Result<(usize, u64)> {
        let needed = self.needed()?;
        let unneeded: Vec<_> = paths
            .iter()
            .filter(|p| !needed.contains(&name_of(p)))
            .collect();
        let (mut count, mut bytes) = (0, 0);
        for batch in unneeded.chunks(BATCH) {
            let mut held = Vec::new();
            for path in batch {
                held.extend(Lease::exclusive(path)?.map(|lease| (path, lease)));
            }
            // Whoever records an image holds its layers until then, so this second look is final.
            let needed = self.needed()?;
            for (path, _lease) in held
                .iter()
                .filter(|(path, _)| !needed.contains(&name_of(path)))
            {
                let metadata = fs::metadata(path).cannot("prune a layer")?;
                count += 1;
                if metadata.is_dir() {
                    bytes += read_usage(path).bytes;
                    fs::rename(path, ensure(trash)?.join(random_key())).cannot("prune a layer")?;
                } else {
                    bytes += metadata.len();
                    fs::remove_file(path).cannot("prune an archive")?;
                }
            }
        }
        Ok((count, bytes))
    }

    fn sweep_uploads(&self, all: bool, kept: &HashSet<String>) -> Result<u64> {
        let mut bytes = 0;
        for path in list(&self.files)? {
            if kept.contains(&name_of(&path)) {
                continue;
            }
            let Ok(metadata) = fs::metadata(&path) else {
                continue;
            };
            let age = metadata
                .modified()
                .ok()
                .and_then(|time| time.elapsed().ok());
            if (all || age > Some(UPLOAD_LIFETIME)) && fs::remove_file(path).is_ok() {
                bytes += metadata.len();
            }
        }
        Ok(bytes)
    }
}

fn unwanted_images(
    images: &[Record],
    refs: &[RefRow],
    prune: Prune,
    needed: &HashSet<String>,
) -> Vec<String> {
    let named_by = |kinds: fn(&RefKind) -> bool| -> HashSet<&str> {
        refs.iter()
            .filter(|row| kinds(&row.name.kind))
            .map(|row| &*row.image)
            .collect()
    };
    let mut kept = named_by(|kind| matches!(kind, RefKind::Tag | RefKind::Published { .. }));
    kept.extend(
        images
            .iter()
            .filter(|i| i.origin == Origin::Snapshot)
            .map(|i| &*i.id),
    );
    kept.extend(needed.iter().map(String::as_str));
    for expired in images.iter().filter(|image| image.has_expired()) {
        kept.remove(&*expired.id);
    }
    if prune == Prune::Unused {
        kept.extend(named_by(|kind| matches!(kind, RefKind::StandIn)));
        // A build is keyed by its base, so it cannot be asked for again once that has gone.
        let cached = named_by(|kind| *kind == RefKind::Build);
        for image in images.iter().filter(|image| cached.contains(&*image.id)) {
            if image.root.as_deref().is_none_or(|root| kept.contains(root)) {
                kept.insert(&image.id);
            }
        }
    }
    let unwanted = images.iter().filter(|image| !kept.contains(&*image.id));
    unwanted.map(|image| image.id.clone()).collect()
}

fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()),
    };
    entries.cannot(format_args!("list {}", folder.display()))
}

fn name_of(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}
