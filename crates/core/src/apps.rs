//! Apps, and the environments that they live in.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use sandlot_home::Heartbeats;
use serde::{Deserialize, Serialize};

use crate::clock::unix_time;
use crate::store::{
    Catalog, Creation, DEFAULT_ENVIRONMENT, Kind, Object, Page, Store, environment_or_default,
};
use crate::tags::{self, Tags};
use crate::{Error, Result};

/// Clients send a heartbeat every 15 s. This runs on real time, as they do.
const SILENCE_LIMIT: Duration = Duration::from_secs(50);
const STOPPED_APPS_KEPT_SECONDS: f64 = 86_400.0;
const MAX_DESCRIPTION_BYTES: usize = 64 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AppState {
    /// Ends with its client.
    Ephemeral,
    /// Nameless too, but outlives its client.
    Detached,
    Deployed,
    Stopped,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct App {
    pub description: String,
    pub state: AppState,
    /// The daemon that an app ends with, unless it is deployed.
    pub daemon: String,
    pub tags: Tags,
    /// Function ids by name, as last published.
    pub functions: BTreeMap<String, String>,
    /// Class ids by name, as last published.
    #[serde(default)]
    pub classes: BTreeMap<String, String>,
    /// `modal deploy` made it, though it may not have been published yet.
    #[serde(default)]
    pub is_being_deployed: bool,
    pub version: u32,
    pub deployed_at: Option<f64>,
    pub stopped_at: Option<f64>,
}

impl App {
    pub(crate) fn is_for_deployment(&self) -> bool {
        self.is_being_deployed || self.state == AppState::Deployed
    }
}

/// Why a client makes a nameless app.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Purpose {
    Run,
    DetachedRun,
    Deployment,
}

/// The contents that a client gives an app.
pub struct Publication {
    /// The name under which it is deployed, if it is.
    pub deployment: Option<String>,
    /// Ids by name, as in [`App`].
    pub functions: BTreeMap<String, String>,
    pub classes: BTreeMap<String, String>,
    pub tags: Tags,
}

impl Publication {
    pub(crate) fn check(&self) -> Result<()> {
        let mut names = self.deployment.iter();
        names.try_for_each(|name| crate::ids::check_name(App::NAME, name))?;
        tags::check(&self.tags)
    }
}

impl Kind for App {
    const NAME: &'static str = "App";
    const ID_PREFIX: &'static str = "ap";
}

impl Object<App> {
    /// What users and fault rules know it by: its name, or else its description.
    pub fn title(&self) -> &str {
        self.name.as_ref().unwrap_or(&self.body.description)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Environment {}

impl Kind for Environment {
    const NAME: &'static str = "Environment";
    const ID_PREFIX: &'static str = "en";
}

pub struct Apps {
    catalog: Catalog<App>,
    environments: Catalog<Environment>,
    home: PathBuf,
    daemon: String,
    /// Of this daemon's nameless apps.
    heartbeats: Heartbeats,
    stops: AtomicU64,
}

impl Apps {
    pub(crate) fn new(store: Store, home: &Path, daemon: &str) -> Self {
        Self {
            catalog: Catalog::new(store.clone()),
            environments: Catalog::new(store),
            home: home.to_owned(),
            daemon: daemon.to_owned(),
            heartbeats: Heartbeats::new(SILENCE_LIMIT),
            stops: AtomicU64::new(0),
        }
    }

    fn blank(&self, description: &str, state: AppState) -> App {
        App {
            description: description.to_owned(),
            state,
            daemon: self.daemon.clone(),
            tags: Tags::new(),
            functions: BTreeMap::new(),
            classes: BTreeMap::new(),
            is_being_deployed: false,
            version: 0,
            deployed_at: (state == AppState::Deployed).then(unix_time),
            stopped_at: None,
        }
    }

    pub async fn lookup(
        &self,
        environment: &str,
        name: &str,
        creation: Creation,
    ) -> Result<Object<App>> {
        self.catalog
            .get_or_create(
                environment,
                name,
                creation,
                self.blank(name, AppState::Deployed),
            )
            .await
    }

    /// A nameless app. `Workspace` stops it when its client goes.
    pub(crate) async fn create(
        &self,
        environment: &str,
        description: &str,
        purpose: Purpose,
        tags: Tags,
    ) -> Result<Object<App>> {
        tags::check(&tags)?;
        if description.len() > MAX_DESCRIPTION_BYTES {
            return Err(Error::Invalid(
                "An app's description is limited to 64 KiB. Give it a shorter one.".into(),
            ));
        }
        let state = match purpose {
            Purpose::DetachedRun => AppState::Detached,
            Purpose::Run | Purpose::Deployment => AppState::Ephemeral,
        };
        let body = App {
            tags,
            is_being_deployed: purpose == Purpose::Deployment,
            ..self.blank(description, state)
        };
        let app = self
            .catalog
            .put(Object::new(environment, None, body))
            .await?;
        self.heartbeats.track(&app.id);
        Ok(app)
    }

    pub async fn get(&self, id: &str) -> Result<Object<App>> {
        self.catalog.get(id).await
    }

    pub async fn named(&self, environment: &str, name: &str) -> Result<Object<App>> {
        self.catalog.named(environment, name).await
    }

    /// Newest first, with those that have no name or have stopped.
    pub async fn list(&self, environment: &str) -> Result<Vec<Object<App>>> {
        let mut apps = self.catalog.all().await?;
        apps.retain(|app| app.environment == environment_or_default(environment));
        Ok(apps)
    }

    /// In every environment.
    pub(crate) async fn deployed(&self) -> Result<Vec<Object<App>>> {
        self.catalog.all_named().await
    }

    /// The latest app that was deployed under this name, even if it has stopped since.
    pub async fn last_deployed_as(
        &self,
        environment: &str,
        name: &str,
    ) -> Result<Option<Object<App>>> {
        let had_name =
            |app: &Object<App>| app.body.deployed_at.is_some() && app.body.description == name;
        Ok(self.list(environment).await?.into_iter().find(had_name))
    }

    pub async fn environment(&self, name: &str, creation: Creation) -> Result<Object<Environment>> {
        let name = environment_or_default(name);
        (self.environments)
            .get_or_create("", name, creation, Environment {})
            .await
    }

    pub async fn environments(&self) -> Result<Vec<Object<Environment>>> {
        self.environment(DEFAULT_ENVIRONMENT, Creation::IfMissing)
            .await?;
        self.environments.list("", Page::default()).await
    }

    pub(crate) async fn delete_environment(&self, id: &str) -> Result<()> {
        self.environments.delete(id).await.map(drop)
    }

    /// An app that can take new work.
    pub async fn running(&self, id: &str) -> Result<Object<App>> {
        let app = self.catalog.get(id).await?;
        check_running(&app)?;
        Ok(app)
    }

    /// How many apps this daemon has stopped. While it stays the same, one that ran still runs.
    pub(crate) fn stops(&self) -> u64 {
        self.stops.load(Ordering::SeqCst)
    }

    pub fn heartbeat(&self, id: &str) {
        self.heartbeats.beat(id);
    }

    /// Waits until the app's heartbeats end. Returns false if it has been stopped by then.
    pub(crate) async fn client_falls_silent(&self, id: &str) -> bool {
        while let Some(left) = self.heartbeats.time_left(id) {
            if left.is_zero() {
                return true;
            }
            tokio::time::sleep(left).await;
        }
        false
    }

    pub async fn set_tags(&self, id: &str, tags: Tags) -> Result<()> {
        tags::check(&tags)?;
        let set = |app: &mut Object<App>| {
            app.body.tags = tags;
            Ok(())
        };
        self.catalog.update(id, set).await.map(drop)
    }

    pub(crate) async fn publish(&self, id: &str, publication: Publication) -> Result<Object<App>> {
        self.catalog
            .update(id, |app| {
                check_running(app)?;
                app.body.functions = publication.functions;
                app.body.classes = publication.classes;
                app.body.tags = publication.tags;
                if let Some(name) = publication.deployment {
                    app.name = Some(name);
                    app.body.state = AppState::Deployed;
                    app.body.deployed_at = Some(unix_time());
                    app.body.version += 1;
                }
                Ok(())
            })
            .await
    }

    pub(crate) async fn mark_stopped(&self, id: &str) -> Result<()> {
        let stop = |app: &mut Object<App>| {
            app.name = None;
            app.body.state = AppState::Stopped;
            app.body.stopped_at.get_or_insert_with(unix_time);
            Ok(())
        };
        self.catalog.update(id, stop).await?;
        self.heartbeats.forget(id);
        self.stops.fetch_add(1, Ordering::SeqCst);
        Ok(())
    }

    /// Stops the nameless apps of this daemon, at its exit.
    pub(crate) async fn stop_own(&self) -> Result<()> {
        for id in self.heartbeats.take_all() {
            if self.get(&id).await?.body.state != AppState::Deployed {
                self.mark_stopped(&id).await?;
            }
        }
        Ok(())
    }

    /// Stops the nameless apps of dead daemons, and forgets apps that stopped long ago.
    pub(crate) async fn prune(&self) -> Result<()> {
        // In this order, so that the daemon of every listed app has started.
        let (apps, home) = (self.catalog.all().await?, self.home.clone());
        let living = tokio::task::spawn_blocking(move || sandlot_home::live_daemons(&home)).await?;
        let living = living.map_err(Error::during("listing the home's daemons"))?;
        for Object { id, body: app, .. } in apps {
            let is_nameless = matches!(app.state, AppState::Ephemeral | AppState::Detached);
            if (app.stopped_at).is_some_and(|at| unix_time() - at > STOPPED_APPS_KEPT_SECONDS) {
                self.catalog.delete(&id).await?;
            } else if is_nameless && !living.contains(&app.daemon) {
                self.mark_stopped(&id).await?;
            }
        }
        Ok(())
    }
}

fn check_running(app: &Object<App>) -> Result<()> {
    if app.body.state == AppState::Stopped {
        return Err(Error::Conflict(format!(
            "App {} has been stopped. Look it up or run it again.",
            app.id
        )));
    }
    Ok(())
}
