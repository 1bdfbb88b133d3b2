//! The records of images and their names. Nothing here opens a layer.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use sandlot_content::{ContentStore, Context, Error, MountInstance, Result, blocking};
use sandlot_home::Lease;

use crate::index::{Index, Ref, RefKind};
use crate::layers::Summary;
use crate::locks::WorkLock;
use crate::paths::StorePaths;
use crate::uses::{Holds, Uses};
use crate::{BuildLog, Origin, Record, Reference};

pub struct CatalogConfig {
    /// It must exist.
    pub home: PathBuf,
    pub daemon_id: String,
    /// Snapshots and published names start empty and end with the daemon, and nothing is synced.
    pub fresh: bool,
    /// With `fresh`, those of the home show too, and deleting one only hides it.
    pub sees_home: bool,
}

/// A daemon's view of the home's images.
pub struct Catalog {
    pub(crate) config: CatalogConfig,
    pub(crate) paths: StorePaths,
    pub(crate) index: Index,
    pub(crate) uses: Uses,
    content: ContentStore,
    /// For [`CatalogConfig::sees_home`], the ids and `environment/name`s that were deleted.
    hidden: Mutex<HashSet<String>>,
}

/// A line of `image list`.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Listed {
    pub id: String,
    pub tag: Option<String>,
    pub origin: Origin,
    /// The step or the sandbox.
    pub made_by: Option<String>,
    /// Unpacked, shared layers included.
    pub size_bytes: u64,
    /// Seconds since 1970.
    pub created: u64,
}

pub struct Published {
    pub name: String,
    pub image_id: String,
    pub created: u64,
    pub updated: u64,
}

impl Catalog {
    /// Writes nothing: the index is opened by its first use.
    pub fn open(config: CatalogConfig) -> Result<Arc<Self>> {
        let paths = StorePaths::new(&config.home);
        let scratch = paths.scratch_of(&config.daemon_id);
        Ok(Arc::new(Self {
            content: ContentStore::new(&paths.root, scratch, MountInstance::of(&config.home)?),
            index: Index::new(paths.root.join("index.db"), !config.fresh),
            uses: Uses::new(&paths, &config.daemon_id),
            hidden: Mutex::default(),
            paths,
            config,
        }))
    }

    pub fn content(&self) -> &ContentStore {
        &self.content
    }

    /// Who may see the snapshots and names that this daemon makes: the home, or this daemon alone.
    pub fn scope(&self) -> &str {
        match self.config.fresh {
            true => &self.config.daemon_id,
            false => "",
        }
    }

    /// Waits for whoever is doing the work that `key` names. Look for its result afterwards.
    pub async fn lock(&self, key: &str, log: Option<&BuildLog>) -> Result<WorkLock> {
        WorkLock::acquire(&self.paths.root.join("locks"), key, log).await
    }

    pub(crate) async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let catalog = self.clone();
        blocking(move || work(&catalog)).await
    }

    pub(crate) fn can_see(&self, record: &Record) -> bool {
        let is_in_scope =
            |scope: &String| scope == self.scope() || (scope.is_empty() && self.config.sees_home);
        !record.has_ended()
            && record.scope.iter().all(is_in_scope)
            && !self.hidden.lock().contains(&record.id)
    }

    /// Counts as a use of the image.
    pub async fn record(self: &Arc<Self>, id: &str) -> Result<Option<Record>> {
        let id = id.to_owned();
        self.blocking(move |catalog| {
            let record = catalog.index.image(&id)?.filter(|it| catalog.can_see(it));
            let is_cache = |record: &Record| record.origin == Origin::Built;
            Ok(record.inspect(|record| catalog.uses.note_use(&record.id, is_cache(record))))
        })
        .await
    }

    pub async fn follow(self: &Arc<Self>, name: &Ref) -> Result<Option<Record>> {
        let name = name.clone();
        let record = self.blocking(move |catalog| catalog.index.follow(&name));
        Ok(record.await?.filter(|record| self.can_see(record)))
    }

    /// Keeps an image from being pruned while the client that is given its id may come back with it.
    pub async fn hand_out(self: &Arc<Self>, image_id: &str) -> Result<()> {
        let id = image_id.to_owned();
        self.blocking(move |catalog| {
            catalog.uses.hand_out(&id);
            Ok(())
        })
        .await?;
        self.record(image_id).await.map(drop)
    }

    /// Every image once for each of its tags, or once if it has none.
    pub async fn list(self: &Arc<Self>) -> Result<Vec<Listed>> {
        self.blocking(|catalog| {
            let (records, refs) = catalog.index.contents()?;
            let mut tags = HashMap::<_, Vec<_>>::new();
            for row in refs {
                let tag = match row.name.kind {
                    RefKind::Tag => row.name.name,
                    RefKind::StandIn => row.name.name.split(' ').next().unwrap_or_default().into(),
                    RefKind::Build | RefKind::Published { .. } => continue,
                };
                tags.entry(row.image).or_default().push(Some(tag));
            }
            let trees = catalog.paths.all_trees()?.into_iter();
            let sizes: HashMap<_, _> = trees.map(|(id, path)| (id, Summary::size(&path))).collect();
            let mut listed = Vec::new();
            for record in records.iter().filter(|record| catalog.can_see(record)) {
                let size_bytes = record.all_layers().filter_map(|it| sizes.get(&it.id)).sum();
                let tags = tags.remove(&record.id).unwrap_or(vec![None]);
                listed.extend(tags.into_iter().map(|tag| Listed {
                    id: record.id.clone(),
                    tag,
                    origin: record.origin,
                    made_by: record.made_by.clone(),
                    size_bytes,
                    created: record.created,
                }));
            }
            listed.sort_by_key(|line| (line.tag.is_none(), line.tag.clone(), line.created));
            Ok(listed)
        })
        .await
    }

    /// Removes the image with this id, or a tag, or the stand-in that is stored under `stand_in`.
    pub async fn remove(self: &Arc<Self>, name: &str, stand_in: Option<Ref>) -> Result<()> {
        if self.record(name).await?.is_some() {
            return self.delete(name).await;
        }
        let tag = name
            .parse()
            .ok()
            .map(|tag: Reference| RefKind::Tag.named(tag));
        for name in tag.into_iter().chain(stand_in) {
            if let Some(image) = self.follow(&name).await? {
                return (self.blocking(move |catalog| catalog.untag(&name, &image))).await;
            }
        }
        Err(Error::NotFound(format!(
            "no image has the tag or id {name:?}; `sandlot image list --all` shows them"
        )))
    }

    /// A user who removes an image that nothing runs on also gives up what was built from it.
    fn untag(&self, name: &Ref, image: &Record) -> Result<()> {
        self.index.delete_ref(name)?;
        let top = image.layers.last().map(|layer| &layer.id);
        for (_, tree) in self
            .paths
            .all_trees()?
            .iter()
            .filter(|it| Some(&it.0) == top)
        {
            if Lease::exclusive(tree).cannot("lock a layer")?.is_none() {
                return Ok(());
            }
        }
        let (records, refs) = self.index.contents()?;
        if refs.iter().all(|row| row.image != image.id) {
            let holds = Holds::read(&self.paths)?;
            let built = records
                .iter()
                .filter(|it| it.root.as_ref() == Some(&image.id));
            built.for_each(|record| holds.release(&self.paths, &record.id));
        }
        Ok(())
    }

    pub(crate) async fn delete(self: &Arc<Self>, id: &str) -> Result<()> {
        let missing = || Error::NotFound(format!("No Image with ID {id}"));
        let record = self.record(id).await?.ok_or_else(missing)?;
        if self.config.sees_home && record.scope.as_deref() != Some(self.scope()) {
            self.hidden.lock().insert(record.id);
            return Ok(());
        }
        (self.blocking(|catalog| catalog.index.mark_deleted(&[record.id]))).await
    }

    pub(crate) async fn point(self: &Arc<Self>, name: Ref, id: &str) -> Result<()> {
        let names = [(name, id.to_owned())];
        (self.blocking(move |catalog| catalog.index.put_synced(&[], &names))).await
    }

    /// The id of the image that was published under this name.
    pub async fn published(self: &Arc<Self>, environment: &str, name: &str) -> Result<String> {
        for kind in self.kinds_that_show(environment, name) {
            if let Some(record) = self.follow(&kind.named(name)).await? {
                return Ok(record.id);
            }
        }
        Err(not_published(environment, name))
    }

    pub async fn unpublish(self: &Arc<Self>, environment: &str, name: &str) -> Result<()> {
        self.published(environment, name).await?;
        if self.config.sees_home {
            self.hidden.lock().insert(format!("{environment}/{name}"));
        }
        let published = self.published_kind(environment).named(name);
        (self.blocking(move |catalog| catalog.index.delete_ref(&published).map(drop))).await
    }

    /// In the order of their names.
    pub async fn list_published(self: &Arc<Self>, environment: &str) -> Result<Vec<Published>> {
        let (_, mut rows) = self.blocking(|catalog| catalog.index.contents()).await?;
        let rank = |name: &Ref| {
            (self.kinds_that_show(environment, &name.name)).position(|it| it == name.kind)
        };
        rows.retain(|row| rank(&row.name).is_some());
        rows.sort_by_cached_key(|row| (row.name.name.clone(), rank(&row.name)));
        rows.dedup_by(|a, b| a.name.name == b.name.name);
        let published = rows.into_iter().map(|row| Published {
            name: row.name.name,
            image_id: row.image,
            created: row.created,
            updated: row.updated,
        });
        Ok(published.collect())
    }

    /// Where a published name is looked for, in order.
    fn kinds_that_show(
        &self,
        environment: &str,
        name: &str,
    ) -> impl Iterator<Item = RefKind> + use<> {
        let shows_homes = self.config.sees_home
            && !self
                .hidden
                .lock()
                .contains(&format!("{environment}/{name}"));
        let homes = shows_homes.then(|| RefKind::Published {
            scope: String::new(),
            environment: environment.to_owned(),
        });
        [self.published_kind(environment)].into_iter().chain(homes)
    }

    pub(crate) fn published_kind(&self, environment: &str) -> RefKind {
        RefKind::Published {
            scope: self.scope().to_owned(),
            environment: environment.to_owned(),
        }
    }
}

fn not_published(environment: &str, name: &str) -> Error {
    Error::NotFound(format!(
        "Image '{name}' not found in environment '{environment}'"
    ))
}
