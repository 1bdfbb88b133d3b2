//! The builder. As on Modal, the unit of caching is one request, keyed by its definition and bases.

mod copy;
mod plan;
mod run;
mod stage;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::image::{Record, image_id};
use crate::progress::{BuildLog, Outcome};
use crate::reference::Reference;
use crate::source::{Located, Lookup, check_platform, has_recipe};
use crate::store::{Ref, RefKind};
use crate::{
    ContentHash, Credentials, Error, Image, Images, Origin, Pull, Result, key_of, random_key,
};
use plan::Plan;
pub use run::{StepMounts, StepVolumes};

/// How many ended builds keep their log.
const KEPT_LOGS: usize = 64;
/// Changes when the same request would give another image.
const BUILDER_VERSION: u32 = 1;

type Mask = Arc<dyn Fn(&str) -> String + Send + Sync>;
type Watcher = Arc<dyn Fn(&str, &str) + Send + Sync>;

#[derive(Clone, Default)]
pub struct BuildRequest {
    pub dockerfile: String,
    /// Image ids, by the name that FROM or `--from` uses for them.
    pub bases: BTreeMap<String, String>,
    pub context_mount: Option<String>,
    /// More files of the context, by path.
    pub context_files: BTreeMap<String, Bytes>,
    pub build_args: BTreeMap<String, String>,
    /// Variables that only RUN sees.
    pub secrets: BTreeMap<String, String>,
    /// Blots secrets out of a line of a step's output.
    pub mask: Option<Mask>,
    /// Mounted in each RUN step.
    pub volumes: Option<Arc<dyn StepVolumes>>,
    /// For the registry of the first FROM.
    pub credentials: Option<Credentials>,
    /// Such as `linux/amd64`.
    pub platform: Option<String>,
    pub cache: Cache,
    /// The app that asks for the build.
    pub app_id: String,
    /// Is given the image's id and each piece of its log.
    pub watcher: Option<Watcher>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Cache {
    #[default]
    Use,
    /// Build again, and put the result in the cache.
    Replace,
    /// Build again, and leave the cache alone.
    Ignore,
}

pub struct Started {
    pub id: String,
    /// A sentence for each stand-in that the image is, or will be, made from.
    pub stand_ins: Vec<String>,
    /// `None` while the build runs: see [`Images::build_log`].
    pub outcome: Option<Outcome>,
}

/// A build that this daemon is running or ran lately.
pub struct BuildStep {
    pub id: String,
    pub app_id: String,
    pub started: SystemTime,
    pub ended: Option<SystemTime>,
}

#[derive(Default)]
pub(crate) struct Builds(Mutex<VecDeque<Job>>);

struct Job {
    id: String,
    /// Equal for requests that may share one build.
    shared_as: Option<String>,
    base_id: Option<String>,
    app_id: String,
    started: SystemTime,
    log: BuildLog,
}

/// A build whose inputs have been found, though not yet fetched.
pub(crate) struct Build {
    request: BuildRequest,
    /// See [`BuildRequest::key`].
    key: String,
    plan: Plan,
    /// By the name that the Dockerfile uses.
    sources: BTreeMap<String, Located>,
}

/// The name under which a context that is itself a stand-in is listed among the sources.
const CONTEXT: &str = "the build context";

impl BuildRequest {
    /// Stands for all of the request but its bases.
    fn key(&self) -> String {
        let files = self.context_files.iter();
        let files: Vec<_> = files
            .map(|(path, data)| (path, ContentHash::of(data)))
            .collect();
        let inputs = (&self.context_mount, files, &self.build_args, &self.secrets);
        let volumes = self.volumes.as_ref().map(|volumes| volumes.key());
        key_of(&(BUILDER_VERSION, &self.dockerfile, inputs, volumes))
    }
}

/// What a build of a request with this key, from these images, is cached under.
fn cache_name<'a>(key: &str, sources: impl Iterator<Item = (&'a String, &'a Image)>) -> Ref {
    let digests: Vec<_> = sources
        .map(|(name, image)| (name, image.digest()))
        .collect();
    RefKind::Build.named(key_of(&(key, digests)))
}

impl Images {
    /// Answers from the cache, or starts the build in the background. A build that cannot start
    /// has a failed outcome, like one that fails later; only an unknown base id is an error.
    pub async fn build(&self, request: BuildRequest) -> Result<Started> {
        let mut bases = BTreeMap::new();
        for (name, id) in &request.bases {
            bases.insert(name.clone(), self.get(id).await?);
        }
        let lookup = Lookup {
            pull: self.0.config.pull,
            refresh: request.cache != Cache::Use,
            credentials: None,
        };
        let build = match self.prepare(request, bases, lookup).await {
            Ok(build) => build,
            Err(error) => {
                return Ok(Started {
                    id: image_id(&random_key()),
                    stand_ins: Vec::new(),
                    outcome: Some(Err(error.to_string())),
                });
            }
        };
        let mut started = Started {
            id: image_id(&random_key()),
            stand_ins: build
                .sources
                .values()
                .flat_map(Located::stand_ins)
                .collect(),
            outcome: None,
        };
        let ready = build
            .sources
            .iter()
            .map(|(name, source)| Some((name, source.ready()?)));
        if let (Cache::Use, Some(ready)) = (build.request.cache, ready.collect::<Option<Vec<_>>>())
        {
            let name = cache_name(&build.key, ready.into_iter());
            if let Some(image) = self.follow(&name).await? {
                (started.id, started.outcome) = (image.id, Some(Ok(image.config)));
                return Ok(started);
            }
            // Daemons that start the same build at once then agree on its id.
            started.id = image_id(&name.name);
        }
        started.id = self.spawn_build(started.id, build);
        Ok(started)
    }

    /// The ids of the images with which the cache answers a request that has no bases: its sources
    /// and its result. Nothing is fetched or built.
    pub async fn cached_for(&self, request: BuildRequest) -> Result<Vec<String>> {
        let lookup = Lookup {
            pull: Pull::Never,
            ..Lookup::default()
        };
        let build = self.prepare(request, BTreeMap::new(), lookup).await?;
        let ready = || {
            build
                .sources
                .iter()
                .filter_map(|(name, source)| Some((name, source.ready()?)))
        };
        let mut ids: Vec<_> = ready().map(|(_, image)| image.id.clone()).collect();
        let name = cache_name(&build.key, ready());
        ids.extend(self.record_of(&name).await?.map(|result| result.id));
        Ok(ids)
    }

    /// The log of a build that this daemon is running or ran lately.
    pub fn build_log(&self, id: &str) -> Option<BuildLog> {
        let jobs = self.0.builds.0.lock();
        jobs.iter()
            .rfind(|job| job.id == id)
            .map(|job| job.log.clone())
    }

    /// The builds that led to an image, oldest first, as far back as their logs are kept.
    pub fn build_chain(&self, id: &str) -> Vec<BuildStep> {
        let jobs = self.0.builds.0.lock();
        let (mut chain, mut wanted) = (Vec::new(), Some(id));
        for job in jobs.iter().rev() {
            if wanted == Some(&job.id) {
                wanted = job.base_id.as_deref();
                chain.push(BuildStep {
                    id: job.id.clone(),
                    app_id: job.app_id.clone(),
                    started: job.started,
                    ended: job.log.ended(),
                });
            }
        }
        chain.reverse();
        chain
    }

    /// Returns the id of the build that the caller is to follow.
    fn spawn_build(&self, id: String, build: Build) -> String {
        let request = &build.request;
        let sources: Vec<_> = build.sources.values().map(Located::key).collect();
        let shared_as = (request.cache == Cache::Use).then(|| key_of(&(&build.key, sources)));
        let mut jobs = self.0.builds.0.lock();
        let same = |job: &&Job| shared_as.is_some() && job.shared_as == shared_as;
        if let Some(job) = jobs.iter().filter(same).find(|job| !job.log.has_ended()) {
            return job.id.clone();
        }
        let mut surplus = jobs
            .iter()
            .filter(|job| job.log.has_ended())
            .count()
            .saturating_sub(KEPT_LOGS);
        jobs.retain(|job| {
            let forget = surplus > 0 && job.log.has_ended();
            surplus -= usize::from(forget);
            !forget
        });
        let log = BuildLog::new(request.watcher.clone().map(|watcher| {
            let id = id.clone();
            Arc::new(move |text: &str| watcher(&id, text)) as _
        }));
        jobs.push_back(Job {
            id: id.clone(),
            shared_as,
            base_id: request.bases.values().next().cloned(),
            app_id: request.app_id.clone(),
            started: SystemTime::now(),
            log: log.clone(),
        });
        let (images, image_id) = (self.clone(), id.clone());
        self.0.tasks.spawn(async move {
            let work = images.build_once(image_id, build, &log);
            log.end(match images.0.stopping.run_until_cancelled(work).await {
                Some(built) => built.map(|image| image.config).map_err(|e| e.to_string()),
                None => Err("the daemon stopped before the build ended".into()),
            });
        });
        id
    }

    async fn build_once(&self, id: String, build: Build, log: &BuildLog) -> Result<Image> {
        let sources = self.fetch_all(build.sources, log).await?;
        let (request, cache) = (&build.request, build.request.cache);
        let name = cache_name(&build.key, sources.iter());
        let _turn = self.turn(&name.name, Some(log)).await?;
        let (image, name) = match self.follow(&name).await? {
            Some(image) if cache == Cache::Use => (image, None),
            _ => {
                let image = stage::build(self, request, &build.plan, &sources, log).await?;
                (image, (cache != Cache::Ignore).then_some(name))
            }
        };
        let record = Record {
            stand_ins: image.stand_ins,
            root: image.root,
            scope: image.scope,
            ..Record::new(id, Origin::Built, image.config)
        };
        self.commit(record, image.held, name).await
    }

    /// Builds a stand-in's Dockerfile, outside the cache and the index.
    pub(crate) async fn build_recipe(
        &self,
        dockerfile: &str,
        bases: BTreeMap<String, Image>,
        pull: Pull,
        log: &BuildLog,
    ) -> Result<Image> {
        let request = BuildRequest {
            dockerfile: dockerfile.to_owned(),
            ..BuildRequest::default()
        };
        let lookup = Lookup {
            pull,
            ..Lookup::default()
        };
        let build = self.prepare(request, bases, lookup).await?;
        let sources = self.fetch_all(build.sources, log).await?;
        stage::build(self, &build.request, &build.plan, &sources, log).await
    }

    async fn prepare(
        &self,
        request: BuildRequest,
        bases: BTreeMap<String, Image>,
        lookup: Lookup,
    ) -> Result<Build> {
        if let Some(platform) = &request.platform {
            check_platform(platform)?;
        }
        // Both go through all of the request, which may be many megabytes.
        let read = self.blocking(move |_| {
            let plan = Plan::new(&request.dockerfile, &request.build_args)?;
            Ok((request.key(), plan, request))
        });
        let (key, plan, request) = read.await?;
        let mut sources = BTreeMap::new();
        // The request's login goes to no registry but the first.
        let mut first_registry = None;
        for name in &plan.images {
            if let Some(image) = bases.get(name) {
                sources.insert(name.clone(), Located::Ready(image.clone().into()));
                continue;
            }
            let reference: Reference = name.parse()?;
            let is_first =
                *first_registry.get_or_insert(reference.registry.clone()) == reference.registry;
            let lookup = Lookup {
                credentials: request.credentials.clone().filter(|_| is_first),
                ..lookup
            };
            sources.insert(name.clone(), self.locate(reference, &lookup).await?);
        }
        if let Some(name) = request
            .context_mount
            .as_deref()
            .and_then(stand_in_mount_name)
        {
            let missing = || Error::NotFound(format!("there is no mount {name:?}"));
            sources.insert(
                CONTEXT.into(),
                self.locate_stand_in(name).await?.ok_or_else(missing)?,
            );
        }
        Ok(Build {
            request,
            key,
            plan,
            sources,
        })
    }

    async fn fetch_all(
        &self,
        sources: BTreeMap<String, Located>,
        log: &BuildLog,
    ) -> Result<BTreeMap<String, Image>> {
        let mut images = BTreeMap::new();
        for (name, source) in sources {
            images.insert(name, self.fetch(source, log).await?);
        }
        Ok(images)
    }

    /// The id of a mount that Modal supplies and that has a stand-in: the Python of `add_python=`.
    pub fn global_mount(&self, name: &str) -> Option<String> {
        has_recipe(name).then(|| format!("mo-global-{name}"))
    }
}

fn stand_in_mount_name(mount_id: &str) -> Option<&str> {
    mount_id.strip_prefix("mo-global-")
}
