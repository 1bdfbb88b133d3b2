//! The builder. As on Modal, the unit of caching is one request, keyed by its definition and bases.
//!
//! It starts no container itself: each build comes with a [`StepRunner`].

mod build;
mod copy;
mod differences;
mod download;
mod jobs;
mod plan;
mod recipe;
mod request;
mod run;
mod runner;
mod source;
mod stage;
mod stand_in;

use std::collections::{BTreeMap, HashSet};
use std::str::FromStr;
use std::sync::Arc;

use parking_lot::Mutex;
use sandlot_content::{Error, Result};
use sandlot_image::{BuildLog, Image, Images, Outcome, Registries, new_image_id};
use sandlot_net::Network;

pub use jobs::{BuildReader, BuildStep};
pub use recipe::stand_in_name;
pub use request::{BuildRequest, Cache, FunctionStep, cached_for, global_mount};
pub use runner::{Author, Mask, Step, StepEnd, StepMount, StepResults, StepRunner};

use build::Build;
use source::{Located, Lookup};

#[derive(Clone, Debug, Default)]
pub struct BuilderConfig {
    pub pull: Pull,
    pub registry_mirror: Option<String>,
    pub offline: bool,
    /// Refuses what Modal's builder refuses.
    pub strict: bool,
    /// Runs a cached build again, once in this daemon, and keeps the cached result.
    pub rerun_cached_steps: bool,
}

/// When to ask a registry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pull {
    #[default]
    Missing,
    Always,
    Never,
}

impl FromStr for Pull {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "missing" => Ok(Self::Missing),
            "always" => Ok(Self::Always),
            "never" => Ok(Self::Never),
            _ => Err(Error::Invalid("expected missing, always or never".into())),
        }
    }
}

pub struct Started {
    pub id: String,
    /// A sentence for each stand-in that the image is, or will be, made from.
    pub stand_ins: Vec<String>,
    /// `None` while the build runs: see [`Builder::build_log`].
    pub outcome: Option<Outcome>,
}

/// What all the builds of a daemon share.
struct Services {
    config: BuilderConfig,
    images: Images,
    network: Network,
    registries: Registries,
    /// For [`BuilderConfig::rerun_cached_steps`], the cache keys of the builds that have run.
    have_run: Mutex<HashSet<String>>,
}

impl Services {
    fn must_rerun(&self, cache_key: &str) -> bool {
        self.config.rerun_cached_steps && !self.have_run.lock().contains(cache_key)
    }
}

#[derive(Clone)]
pub struct Builder {
    services: Arc<Services>,
    jobs: Arc<jobs::Jobs>,
}

impl Builder {
    pub fn new(config: BuilderConfig, images: Images, network: Network) -> Result<Self> {
        let services = Services {
            registries: Registries::new(config.registry_mirror.as_deref())?,
            have_run: Mutex::default(),
            config,
            images,
            network,
        };
        Ok(Self {
            services: Arc::new(services),
            jobs: Arc::default(),
        })
    }

    /// Answers from the cache, or starts the build in the background. A build that cannot start
    /// has a failed outcome, like one that fails later; only an unknown base id is an error.
    pub async fn build(
        &self,
        request: BuildRequest,
        runner: Arc<dyn StepRunner>,
    ) -> Result<Started> {
        let (services, author) = (&self.services, request.author);
        let mut bases = BTreeMap::new();
        for (name, id) in &request.bases {
            bases.insert(name.clone(), services.images.get(id).await?);
        }
        let lookup = Lookup {
            pull: services.config.pull,
            refresh: request.cache != Cache::Use,
            credentials: None,
        };
        let build = match Build::prepare(services.clone(), runner, request, bases, lookup).await {
            Ok(build) => build,
            Err(error) => {
                return Ok(Started {
                    id: new_image_id(),
                    stand_ins: Vec::new(),
                    outcome: Some(Err(error.to_string())),
                });
            }
        };
        let stand_ins = build
            .sources
            .values()
            .flat_map(Located::stand_ins)
            .collect();
        let (id, outcome) = match build.cached().await? {
            Some(image) => (image.id, Some(Ok(image.config))),
            None => (self.jobs.start(build), None),
        };
        if author == Author::User {
            services.images.catalog().hand_out(&id).await?;
        }
        Ok(Started {
            id,
            stand_ins,
            outcome,
        })
    }

    /// Builds, and waits for the end. The inner error is why the build failed.
    pub async fn build_and_wait(
        &self,
        request: BuildRequest,
        runner: Arc<dyn StepRunner>,
    ) -> Result<Result<Image, String>> {
        let started = self.build(request, runner).await?;
        let mut outcome = started.outcome;
        if let (None, Some(log)) = (&outcome, self.build_log(&started.id)) {
            outcome = Some(log.outcome().await);
        }
        match outcome {
            Some(Err(cause)) => Ok(Err(cause)),
            _ => Ok(Ok(self.services.images.get(&started.id).await?)),
        }
    }

    /// The image with this tag: from the store, its registry or a recipe. With `refresh`, the
    /// registry is asked again for a tag that was pulled before.
    pub async fn resolve(
        &self,
        reference: &str,
        refresh: bool,
        runner: Arc<dyn StepRunner>,
    ) -> Result<Image> {
        let lookup = Lookup {
            pull: self.services.config.pull,
            refresh,
            credentials: None,
        };
        let located = source::locate(&self.services, reference.parse()?, &lookup).await?;
        (located.fetch(&self.services, &runner, &BuildLog::default())).await
    }

    /// The log of a build that this daemon is running or ran lately.
    pub fn build_log(&self, id: &str) -> Option<BuildReader> {
        self.jobs.reader(id)
    }

    /// The builds that led to an image, oldest first, as far back as their logs are kept.
    pub fn build_chain(&self, id: &str) -> Vec<BuildStep> {
        self.jobs.chain(id)
    }

    /// Ends the builds that are running.
    pub async fn shutdown(&self) {
        self.jobs.stop().await;
    }
}
