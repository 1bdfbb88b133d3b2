//! `image prune`, and what `df` says of the store.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use sandlot_content::{ContentHash, Result};

use crate::index::{RefKind, RefRow};
use crate::record::DELETED;
use crate::sweep::{self, Contents, Stored};
use crate::uses::Holds;
use crate::{Catalog, Origin, Record, unix_time};

/// Clients name uploads long after sending them.
const UPLOAD_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);

/// Tags, published names, snapshots and what a running daemon has handed out always stay.
#[derive(Clone, Debug, Default)]
pub struct Prune {
    /// Also drops stand-ins, the build cache and uploaded files.
    pub all: bool,
    /// Drops the build cache that has been unused for this long.
    pub older_than: Option<Duration>,
    /// Drops the least recently used build cache until it takes no more bytes than this.
    pub keep_size: Option<u64>,
    /// The ids of more images to keep, and of mounts whose uploads to keep.
    pub needed: HashSet<String>,
}

#[derive(Debug, Default)]
pub struct Pruned {
    pub images: usize,
    pub layers: usize,
    pub bytes: u64,
    /// How many images stayed only because a running daemon has handed them out.
    pub handed_out: usize,
    /// A folder that holds the layers, which the caller removes with a tree job.
    pub trash: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpaceKind {
    Images,
    Snapshots,
    BuildCache,
    Uploads,
}

/// A layer that several kinds share counts for the first.
pub struct Space {
    pub kind: SpaceKind,
    pub count: usize,
    pub bytes: u64,
    /// By `image prune --all`.
    pub freeable_bytes: u64,
}

pub async fn prune(catalog: &Arc<Catalog>, options: Prune) -> Result<Pruned> {
    catalog
        .blocking(move |catalog| {
            sweep::end_scopes(catalog, |id| {
                sandlot_home::is_alive(&catalog.paths.home, id)
            })?;
            let survey = Survey::take(catalog)?;
            let (kept, handed_out) = survey.kept(&options);
            let unwanted = survey.images.iter().filter(|it| !kept.contains(&*it.id));
            let images = unwanted
                .clone()
                .filter(|it| it.expires != Some(DELETED))
                .count();
            let ids = Vec::from_iter(unwanted.map(|image| image.id.clone()));
            catalog.index.mark_deleted(&ids)?;
            let swept = sweep::sweep(catalog, &survey.stored)?;
            sweep::forget(catalog, &ids)?;

            let uploads = survey.unwanted_uploads(&options)?.into_iter();
            let uploads = uploads.filter(|(hash, _)| catalog.content().uploads.remove(hash));
            Ok(Pruned {
                images,
                layers: swept.trees,
                bytes: swept.bytes + uploads.map(|(_, bytes)| bytes).sum::<u64>(),
                handed_out,
                trash: swept.trash,
            })
        })
        .await
}

/// `needed` is as for [`Prune`].
pub async fn space(catalog: &Arc<Catalog>, needed: HashSet<String>) -> Result<Vec<Space>> {
    let options = Prune {
        all: true,
        needed,
        ..Prune::default()
    };
    catalog
        .blocking(move |catalog| {
            let survey = Survey::take(catalog)?;
            let (kept, _) = survey.kept(&options);
            let staying = survey.contents(|image| kept.contains(&*image.id));
            let named = survey.named_by(|kind| *kind != RefKind::Build);
            let kind_of = |image: &Record| match image.origin {
                Origin::Snapshot => SpaceKind::Snapshots,
                Origin::Built if !named.contains(&*image.id) => SpaceKind::BuildCache,
                _ => SpaceKind::Images,
            };
            let mut rest = Vec::from_iter(&survey.stored);
            let mut space = Vec::new();
            for kind in [
                SpaceKind::Images,
                SpaceKind::Snapshots,
                SpaceKind::BuildCache,
            ] {
                let contents = survey.contents(|image| kind_of(image) == kind);
                let is_ours =
                    |it: &mut &Stored| kind == SpaceKind::BuildCache || contents.contains(&it.name);
                let ours: Vec<_> = rest
                    .extract_if(.., is_ours)
                    .map(|it| (it, it.size()))
                    .collect();
                let freeable = ours.iter().filter(|it| !staying.contains(&it.0.name));
                let images = survey.images.iter().filter(|image| !image.has_ended());
                space.push(Space {
                    kind,
                    count: images.filter(|image| kind_of(image) == kind).count(),
                    bytes: ours.iter().map(|it| it.1).sum(),
                    freeable_bytes: freeable.map(|it| it.1).sum(),
                });
            }
            let uploads = catalog.content().uploads.idle(Duration::ZERO)?;
            space.push(Space {
                kind: SpaceKind::Uploads,
                count: uploads.len(),
                bytes: uploads.iter().map(|it| it.1).sum(),
                freeable_bytes: survey
                    .unwanted_uploads(&options)?
                    .iter()
                    .map(|it| it.1)
                    .sum(),
            });
            Ok(space)
        })
        .await
}

/// The store at one moment.
struct Survey<'a> {
    catalog: &'a Catalog,
    images: Vec<Record>,
    refs: Vec<RefRow>,
    stored: Vec<Stored>,
    holds: Holds,
}

impl<'a> Survey<'a> {
    fn take(catalog: &'a Catalog) -> Result<Self> {
        let (images, refs) = catalog.index.contents()?;
        Ok(Self {
            catalog,
            images,
            refs,
            stored: Stored::all(catalog)?,
            holds: Holds::read(&catalog.paths)?,
        })
    }

    fn named_by(&self, kinds: fn(&RefKind) -> bool) -> HashSet<&str> {
        let rows = self.refs.iter().filter(|row| kinds(&row.name.kind));
        rows.map(|row| &*row.image).collect()
    }

    fn contents(&self, which: impl Fn(&Record) -> bool) -> Contents {
        Contents::of(
            self.images.iter().filter(|it| which(it)),
            &self.holds.series,
        )
    }

    /// The ids of the images that stay, and how many of them only for having been handed out.
    fn kept(&self, options: &Prune) -> (HashSet<&str>, usize) {
        let live = || self.images.iter().filter(|image| !image.has_ended());
        let mut named = self.named_by(|it| matches!(it, RefKind::Tag | RefKind::Published { .. }));
        if !options.all {
            named.extend(self.named_by(|kind| *kind == RefKind::StandIn));
        }
        let is_wanted = |image: &&Record| {
            image.origin == Origin::Snapshot
                || named.contains(&*image.id)
                || options.needed.contains(&image.id)
        };
        let mut kept: HashSet<_> = live().filter(is_wanted).map(|image| &*image.id).collect();
        if !options.all {
            // A build is keyed by its base, so it cannot be asked for again once that has gone.
            let cached = self.named_by(|kind| *kind == RefKind::Build);
            let is_usable = |image: &&Record| {
                cached.contains(&*image.id)
                    && !kept.contains(&*image.id)
                    && image.root.as_deref().is_none_or(|root| kept.contains(root))
            };
            let cache = self.trim(live().filter(is_usable).collect(), &kept, options);
            kept.extend(cache.into_iter().map(|image| &*image.id));
        }
        let before = kept.len();
        kept.extend(
            live()
                .map(|image| &*image.id)
                .filter(|id| self.holds.images.contains(*id)),
        );
        let handed_out = kept.len() - before;
        (kept, handed_out)
    }

    /// The part of the build cache that the limits on its age and size let stay.
    fn trim<'r>(
        &self,
        mut cache: Vec<&'r Record>,
        kept: &HashSet<&str>,
        options: &Prune,
    ) -> Vec<&'r Record> {
        if options.older_than.is_none() && options.keep_size.is_none() {
            return cache;
        }
        let permanent = self.contents(|image| kept.contains(&*image.id));
        let own_layers =
            |image: &'r Record| image.layers.iter().filter(|it| !permanent.contains(&it.id));
        let own_use = |image: &Record| {
            self.catalog
                .uses
                .last_use(&image.id)
                .unwrap_or(image.created)
        };
        // A step is found only through those before it, so it counts as a use of them.
        let mut layer_uses = HashMap::<&str, u64>::new();
        for &image in &cache {
            let time = own_use(image);
            for layer in own_layers(image) {
                let latest = layer_uses.entry(&layer.id).or_default();
                *latest = time.max(*latest);
            }
        }
        let last_use = |image: &'r Record| match own_layers(image).next_back() {
            Some(top) => layer_uses[&*top.id],
            None => own_use(image),
        };
        cache.sort_by_cached_key(|image| (u64::MAX - last_use(image), image.layers.len()));

        let sizes: HashMap<_, _> = self.stored.iter().map(|it| (&*it.name, it)).collect();
        let (mut counted, mut total) = (HashSet::new(), 0);
        let fits = |&image: &&'r Record| {
            let new = own_layers(image).filter(|layer| counted.insert(&*layer.id));
            total += new
                .filter_map(|it| sizes.get(&*it.id))
                .map(|it| it.size())
                .sum::<u64>();
            let idle = Duration::from_secs(unix_time().saturating_sub(last_use(image)));
            options.older_than.is_none_or(|limit| idle < limit)
                && options.keep_size.is_none_or(|limit| total <= limit)
        };
        cache.into_iter().take_while(fits).collect()
    }

    /// Each with its size.
    fn unwanted_uploads(&self, options: &Prune) -> Result<Vec<(ContentHash, u64)>> {
        let content = self.catalog.content();
        let is_alone = (self.holds.daemons.iter()).all(|id| *id == self.catalog.config.daemon_id);
        let age = match options.all && is_alone {
            true => Duration::ZERO,
            false => UPLOAD_LIFETIME,
        };
        let mounted = options
            .needed
            .iter()
            .flat_map(|id| content.mounts.uploads_of(id));
        let mounted: HashSet<_> = mounted.collect();
        let mut uploads = content.uploads.idle(age)?;
        uploads.retain(|(hash, _)| !mounted.contains(hash));
        Ok(uploads)
    }
}
