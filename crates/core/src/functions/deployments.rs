//! Puts the functions of an app into effect, and keeps them in step with the home.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio_util::sync::DropGuard;

use super::definitions::Definitions;
use super::endpoints::Endpoints;
use super::pool::Pool;
use super::pools::Pools;
use super::scheduled_calls::{self, ScheduleLease};
use super::starter::Starter;
use super::{Definition, Endpoint, Function, Layout, Published, Settings, WebSettings};
use crate::apps::{App, AppState, Apps, Publication};
use crate::store::Object;
use crate::text::quoted;
use crate::{Error, Result};

/// How soon `serve` learns what another daemon of its home has deployed or stopped.
const POLL: Duration = Duration::from_secs(2);

pub struct Deployments {
    apps: Arc<Apps>,
    definitions: Definitions,
    pub(super) pools: Pools,
    endpoints: Endpoints,
    starter: Arc<Starter>,
    /// Where the locks on schedules are.
    locks: PathBuf,
    loaded: Mutex<HashMap<String, Loaded>>,
    /// One app is loaded or unloaded at a time.
    changing: tokio::sync::Mutex<()>,
    /// Whether it runs the schedules and warm containers of apps that others deployed.
    runs_all: AtomicBool,
}

/// An app whose functions have pools.
struct Loaded {
    version: u32,
    layout: Arc<Layout>,
    lease: Arc<ScheduleLease>,
    /// Set if this daemon runs its schedules and warm containers.
    schedules: Option<DropGuard>,
}

impl Deployments {
    pub(super) fn new(
        apps: Arc<Apps>,
        definitions: Definitions,
        starter: Arc<Starter>,
        locks: PathBuf,
    ) -> Self {
        let (api, stopping) = (starter.api.clone(), starter.stopping.clone());
        Self {
            apps,
            definitions,
            pools: Pools::new(starter.clone()),
            endpoints: Endpoints::new(starter.network.clone(), api, stopping),
            starter,
            locks,
            loaded: Mutex::default(),
            changing: tokio::sync::Mutex::default(),
            runs_all: AtomicBool::new(false),
        }
    }

    /// Opens a function's web endpoints ahead of its definition, since other functions may use their URLs.
    pub async fn reserve_endpoints(
        &self,
        app_id: &str,
        function_name: &str,
        web: &BTreeMap<String, WebSettings>,
    ) -> Result<BTreeMap<String, Arc<Endpoint>>> {
        let app = self.apps.running(app_id).await?;
        self.endpoints.open(&app, function_name, web).await
    }

    /// Readies the function's image, and keeps the definition until its app is published.
    pub async fn define(&self, definition: Definition) -> Result<Published> {
        let app = self.apps.running(&definition.app_id).await?;
        let (id, pool) = (&definition.id, self.pools.get(&definition.id));
        let owners = [
            self.definitions
                .deployed(id)
                .await?
                .map(|known| known.app_id),
            self.definitions.staged(id).map(|known| known.app_id),
            pool.map(|pool| pool.function().app_id().to_owned()),
        ];
        if owners.iter().flatten().any(|owner| *owner != app.id) {
            return Err(Error::Invalid(format!(
                "Function {id} belongs to another app."
            )));
        }
        let settings = self.starter.api.settings(&definition.wire, &[])?;
        self.starter
            .sdk
            .prepare(
                &settings.template.image_id,
                &definition.sdk_mount_id,
                &definition.name,
            )
            .await?;
        let published = self.open(&app, definition.clone(), settings).await?;
        self.definitions.stage(definition);
        Ok(published)
    }

    /// The function of an `Image.run_function`, which its app never publishes. It runs one input.
    pub(super) async fn for_build(&self, id: &str) -> Result<Function> {
        let definition = self.definitions.staged(id).ok_or_else(|| gone(id))?;
        let mut settings = self.starter.api.settings(&definition.wire, &[])?;
        (settings.scaling, settings.retries) = Default::default();
        settings.limits.is_single_use = true;
        let environment = self.apps.running(&definition.app_id).await?.environment;
        Ok(Function {
            id: id.to_owned(),
            base: Arc::new(Published {
                definition,
                settings: settings.clone(),
                ..Default::default()
            }),
            layout: Arc::new(Layout {
                environment,
                ..Default::default()
            }),
            settings,
            ..Default::default()
        })
    }

    /// Sets the app's functions. With a name, it becomes a deployed app, which outlives the daemon.
    pub async fn publish(&self, app_id: &str, publication: Publication) -> Result<Object<App>> {
        publication.check()?;
        let _changing = self.changing.lock().await;
        let before = self.apps.running(app_id).await?;
        let mut staged = self.definitions.take_staged(app_id);
        staged.retain(|each| publication.functions.values().any(|id| *id == each.id));
        if publication.deployment.is_some() {
            for definition in &staged {
                self.starter.make_durable(definition).await?;
                self.definitions
                    .store(&before.environment, definition)
                    .await?;
            }
        }
        let app = self.apps.publish(app_id, publication).await?;
        self.load(&app, staged, Some(self.starter.clock.date()))
            .await?;
        if before.body.state == AppState::Deployed {
            let is_kept = |id: &String| app.body.functions.values().any(|kept| kept == id);
            for id in before.body.functions.values().filter(|id| !is_kept(id)) {
                self.definitions.delete(app_id, id).await?;
            }
        }
        Ok(app)
    }

    /// Fails the calls of an app that has stopped, and forgets its functions.
    pub(crate) async fn stop(&self, app: &Object<App>) -> Result<()> {
        self.definitions.take_staged(&app.id);
        self.unload(&app.id).await;
        if app.body.state == AppState::Deployed {
            for id in app.body.functions.values() {
                self.definitions.delete(&app.id, id).await?;
            }
            drop(tokio::fs::remove_file(scheduled_calls::lock_file(&self.locks, &app.id)).await);
        }
        Ok(())
    }

    /// The ids of the images and mounts that deployed functions need, which pruning must spare.
    pub async fn needs(&self) -> Result<HashSet<String>> {
        let mut ids = HashSet::new();
        for definition in self.definitions.all_deployed().await? {
            ids.extend(self.starter.needs(&definition).await?);
        }
        Ok(ids)
    }

    /// Loads the apps that were deployed earlier, so that their web endpoints answer.
    pub async fn load_deployed(&self) -> Result<()> {
        let apps = self.apps.deployed().await?;
        for app in apps
            .iter()
            .filter(|app| !app.body.functions.is_empty() || self.is_loaded(&app.id))
        {
            if let Err(error) = self.refresh(app).await {
                let name = app.title();
                (self.starter.api).warn(&format!("The deployed app {name} cannot run. {error}"));
            }
        }
        let is_stopped = |(id, loaded): &(&String, &Loaded)| {
            loaded.version > 0 && !apps.iter().any(|app| app.id == **id)
        };
        let ids: Vec<_> = self
            .loaded
            .lock()
            .iter()
            .filter(is_stopped)
            .map(|each| each.0.clone())
            .collect();
        for id in ids {
            // This daemon may have deployed it since the list was read.
            if let Err(Error::Conflict(_) | Error::NotFound(_)) = self.apps.running(&id).await {
                self.unload(&id).await;
            }
        }
        Ok(())
    }

    /// Runs the schedules and warm containers of all deployed apps, until the daemon stops.
    pub async fn run_deployed(self: &Arc<Self>) -> Result<()> {
        self.runs_all.store(true, Ordering::Relaxed);
        self.load_deployed().await?;
        let (this, stopping) = (self.clone(), self.starter.stopping.clone());
        tokio::spawn(stopping.run_until_cancelled_owned(async move {
            loop {
                tokio::time::sleep(POLL).await;
                if let Err(error) = this.load_deployed().await {
                    tracing::debug!("looking for deployed apps: {error}");
                }
                this.endpoints.take_usual_addresses().await;
            }
        }));
        Ok(())
    }

    /// Another daemon of the home may have deployed or stopped the app since the last call.
    pub(super) async fn pool(&self, function_id: &str) -> Result<Arc<Pool>> {
        let app_id = match self.pools.get(function_id) {
            Some(pool) => Some(pool.function().app_id().to_owned()),
            None => self
                .definitions
                .deployed(function_id)
                .await?
                .map(|each| each.app_id),
        };
        if let Some(app_id) = app_id {
            self.refresh(&self.apps.running(&app_id).await?).await?;
        }
        self.pools.get(function_id).ok_or_else(|| gone(function_id))
    }

    pub(super) async fn pool_named(&self, app: &Object<App>, name: &str) -> Result<Arc<Pool>> {
        let id = app.body.functions.get(name).ok_or_else(|| {
            let hint = match app.body.classes.contains_key(name) {
                true => " It has a class of that name: use Cls.from_name.",
                false => "",
            };
            let app = app.title();
            Error::NotFound(format!("App '{app}' has no function '{name:.200}'.{hint}"))
        })?;
        self.refresh(app).await?;
        self.pools.get(id).ok_or_else(|| gone(id))
    }

    fn is_loaded(&self, app_id: &str) -> bool {
        self.loaded.lock().contains_key(app_id)
    }

    async fn refresh(&self, app: &Object<App>) -> Result<()> {
        let runs_all = self.runs_all.load(Ordering::Relaxed);
        let is_current = || {
            self.loaded.lock().get(&app.id).is_some_and(|loaded| {
                loaded.version >= app.body.version && (loaded.schedules.is_some() || !runs_all)
            })
        };
        if is_current() || app.body.state != AppState::Deployed {
            return Ok(());
        }
        let _changing = self.changing.lock().await;
        if is_current() {
            return Ok(());
        }
        let app = self.apps.running(&app.id).await?;
        let was_run_here = self
            .loaded
            .lock()
            .get(&app.id)
            .is_some_and(|own| own.schedules.is_some());
        let deployed_at =
            Timestamp::from_millisecond((app.body.deployed_at.unwrap_or_default() * 1e3) as i64);
        let start = (runs_all || was_run_here).then(|| deployed_at.unwrap_or_default());
        self.load(&app, Vec::new(), start).await
    }

    /// With a `start`, from which periods count, it also runs the app's schedules and warm containers.
    async fn load(
        &self,
        app: &Object<App>,
        mut staged: Vec<Definition>,
        start: Option<Timestamp>,
    ) -> Result<()> {
        let old = self
            .loaded
            .lock()
            .get(&app.id)
            .map(|old| (old.layout.clone(), old.lease.clone()));
        let (old, lease) = old.unwrap_or_else(|| {
            let path = scheduled_calls::lock_file(&self.locks, &app.id);
            (Arc::default(), ScheduleLease::new(path))
        });
        let mut layout = Layout {
            environment: app.environment.clone(),
            functions: BTreeMap::new(),
            classes: app.body.classes.clone(),
        };
        for (name, id) in &app.body.functions {
            let definition = match staged.iter().position(|each| each.id == *id) {
                Some(place) => Some(staged.swap_remove(place)),
                None => self.definitions.deployed(id).await?,
            };
            if let Some(definition) = definition.filter(|each| each.app_id == app.id) {
                let settings = self.starter.api.settings(&definition.wire, &[])?;
                let published = self.open(app, definition, settings).await?;
                layout.functions.insert(name.clone(), Arc::new(published));
            }
        }
        let layout = Arc::new(layout);
        let install = |base| self.pools.install(base, &layout);
        let pools = layout
            .functions
            .values()
            .map(install)
            .collect::<Result<Vec<_>>>()?;
        for id in old.functions.values().map(|each| &each.definition.id) {
            if !app.body.functions.values().any(|kept| kept == id) {
                self.pools
                    .remove(id, "The function was removed from its app.");
            }
        }
        let endpoints = layout
            .functions
            .values()
            .flat_map(|each| each.endpoints.values());
        self.endpoints
            .close(&app.id, &Vec::from_iter(endpoints))
            .await;
        let schedules = start.map(|start| {
            for pool in &pools {
                pool.change(|scheduler, now| scheduler.keep_warm(now));
            }
            let deployed = pools
                .into_iter()
                .filter(|_| app.body.state == AppState::Deployed);
            scheduled_calls::run(deployed.collect(), start, lease.clone())
        });
        let version = app.body.version;
        let loaded = Loaded {
            version,
            layout,
            lease,
            schedules,
        };
        self.loaded.lock().insert(app.id.clone(), loaded);
        Ok(())
    }

    async fn open(
        &self,
        app: &Object<App>,
        definition: Definition,
        settings: Settings,
    ) -> Result<Published> {
        let endpoints = self
            .endpoints
            .open(app, &definition.name, &settings.web)
            .await?;
        Ok(Published {
            definition,
            settings,
            endpoints,
        })
    }

    async fn unload(&self, app_id: &str) {
        let _changing = self.changing.lock().await;
        let loaded = self.loaded.lock().remove(app_id);
        for each in loaded.iter().flat_map(|own| own.layout.functions.values()) {
            self.pools
                .remove(&each.definition.id, "The function's app was stopped.");
        }
        self.endpoints.close(app_id, &[]).await;
    }
}

pub(super) fn gone(function_id: &str) -> Error {
    Error::NotFound(format!(
        "Function {} not found. Its app has stopped, or was deployed again without it.",
        quoted(function_id)
    ))
}
