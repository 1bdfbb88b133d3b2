//! One build, from finding its sources to recording its result.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sandlot_content::{Error, Result, blocking};
use sandlot_dockerfile::shorten;
use sandlot_image::{BuildLog, Image, Origin, Record, Reference, check_platform, key_of};
use sandlot_parity::Difference;

use crate::plan::{Plan, in_step};
use crate::request::cache_name;
use crate::source::{self, Located, Lookup};
use crate::stage::{Built, Stages};
use crate::{Author, BuildRequest, Cache, Services, StepRunner, differences};

/// The name under which a context that is itself a stand-in is listed among the sources.
pub const CONTEXT: &str = "the build context";

/// A build whose inputs have been found, though not yet fetched.
pub struct Build {
    pub services: Arc<Services>,
    pub runner: Arc<dyn StepRunner>,
    pub request: BuildRequest,
    pub plan: Plan,
    /// By the name that the Dockerfile uses.
    pub sources: BTreeMap<String, Located>,
    /// See [`BuildRequest::key`].
    key: String,
    differences: BTreeSet<Difference>,
}

impl Build {
    pub async fn prepare(
        services: Arc<Services>,
        runner: Arc<dyn StepRunner>,
        request: BuildRequest,
        bases: BTreeMap<String, Image>,
        lookup: Lookup,
    ) -> Result<Self> {
        if let Some(platform) = &request.platform {
            check_platform(platform)?;
        }
        let strict = services.config.strict;
        // These go through all of the request, which may be many megabytes.
        let read = blocking(move || {
            let plan = Plan::new(&request.dockerfile, &request.build_args)?;
            let differences = differences_of(&plan, request.author, strict)?;
            Ok((request.key(), plan, differences, request))
        });
        let (key, plan, differences, request) = read.await?;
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
            sources.insert(
                name.clone(),
                source::locate(&services, reference, &lookup).await?,
            );
        }
        if let Some(name) = request.context_stand_in() {
            let missing = || Error::NotFound(format!("there is no mount {name:?}"));
            let stand_in = source::locate_stand_in(&services, name).await?;
            sources.insert(CONTEXT.into(), stand_in.ok_or_else(missing)?);
        }
        Ok(Self {
            services,
            runner,
            request,
            plan,
            sources,
            key,
            differences,
        })
    }

    /// The result, if the cache has it and may answer.
    pub async fn cached(&self) -> Result<Option<Image>> {
        let ready =
            (self.sources.iter()).map(|(name, source)| Some((name, &*source.ready()?.record)));
        let (Cache::Use, Some(ready)) = (self.request.cache, ready.collect::<Option<Vec<_>>>())
        else {
            return Ok(None);
        };
        let name = cache_name(&self.key, ready.into_iter());
        match self.services.must_rerun(&name.name) {
            true => Ok(None),
            false => self.services.images.follow(&name).await,
        }
    }

    /// Equal for builds that may stand in for each other.
    pub fn shared_as(&self) -> Option<String> {
        let sources: Vec<_> = self.sources.values().map(Located::key).collect();
        (self.request.cache == Cache::Use)
            .then(|| key_of(&(&self.key, sources, self.request.is_restricted)))
    }

    pub async fn fetch_sources(&self, log: &BuildLog) -> Result<BTreeMap<String, Image>> {
        let mut images = BTreeMap::new();
        for (name, source) in &self.sources {
            images.insert(
                name.clone(),
                source.fetch(&self.services, &self.runner, log).await?,
            );
        }
        Ok(images)
    }

    pub async fn run(self, id: String, log: &BuildLog) -> Result<Image> {
        let (services, cache) = (&self.services, self.request.cache);
        let sources = self.fetch_sources(log).await?;
        let name = cache_name(
            &self.key,
            sources.iter().map(|(name, image)| (name, &*image.record)),
        );
        let _lock = services
            .images
            .catalog()
            .lock(&name.name, Some(log))
            .await?;
        let cached = match cache {
            Cache::Use => services.images.follow(&name).await?,
            Cache::Replace | Cache::Ignore => None,
        };
        let stages = Stages::new(&self, &id, &sources, log);
        let (built, cached_as) = match cached {
            Some(image) => {
                if services.must_rerun(&name.name) {
                    stages.build().await?;
                }
                (Built::from(&image), None)
            }
            None => (
                stages.build().await?,
                (cache != Cache::Ignore).then(|| name.clone()),
            ),
        };
        if services.config.rerun_cached_steps {
            services.have_run.lock().insert(name.name);
        }
        let mut record = Record::new(id, Origin::Built, built.config);
        let inherited = sources.values().flat_map(|source| &source.differences);
        record.differences = inherited.chain(&self.differences).copied().collect();
        let stand_ins = sources.values().flat_map(|source| source.stand_ins.clone());
        record.stand_ins = Vec::from_iter(BTreeSet::from_iter(stand_ins));
        record.scope = sources
            .values()
            .find_map(|source| source.record.scope.clone());
        (record.root, record.made_by) = (built.root, self.last_step());
        services
            .images
            .commit(record, built.layers, cached_as)
            .await
    }

    fn last_step(&self) -> Option<String> {
        if let Some(function) = &self.request.function {
            return Some(format!("run_function({})", shorten(&function.name)));
        }
        let stage = self.plan.dockerfile.stages.last()?;
        let text = shorten(&stage.steps.last().unwrap_or(&stage.from).text);
        Some((self.request.mask.as_ref()).map_or(text.clone(), |mask| mask(&text)))
    }
}

/// With `strict`, the first is an error.
fn differences_of(plan: &Plan, author: Author, strict: bool) -> Result<BTreeSet<Difference>> {
    let steps = plan
        .dockerfile
        .instructions()
        .filter(|_| author == Author::User);
    let escape = plan.dockerfile.escape;
    let mut found = steps
        .filter_map(|step| Some((step, differences::of(step, escape)?.0)))
        .peekable();
    match found.peek() {
        Some((step, difference)) if strict => {
            let refusal = format!("--strict refuses it. {}", difference.on_modal());
            Err(in_step(step, Error::Invalid(refusal)))
        }
        _ => Ok(found.map(|(_, difference)| difference).collect()),
    }
}
