//! Apps, and the environments that they live in.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::clock::unix_time;
use crate::sandbox::{Ending, Reason};
use crate::store::{Catalog, Creation, Kind, Object, Store};
use crate::tags::{self, Tags};
use crate::{Core, Error, Result};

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
    pub version: u32,
    pub deployed_at: Option<f64>,
    pub stopped_at: Option<f64>,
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
    pub catalog: Catalog<App>,
    pub environments: Catalog<Environment>,
    daemon: String,
    heartbeats: Mutex<HashMap<String, Arc<Notify>>>,
    stops: AtomicU64,
}

impl Apps {
    pub(crate) fn new(store: Store, daemon: &str) -> Self {
        Self {
            catalog: Catalog::new(store.clone()),
            environments: Catalog::new(store),
            daemon: daemon.to_owned(),
            heartbeats: Mutex::default(),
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
        if let Some(heard) = self.heartbeats.lock().get(id) {
            heard.notify_one();
        }
    }

    pub async fn set_tags(&self, id: &str, tags: Tags) -> Result<()> {
        tags::check(&tags)?;
        let set = |app: &mut Object<App>| {
            app.body.tags = tags;
            Ok(())
        };
        self.catalog.update(id, set).await.map(drop)
    }

    pub(crate) async fn publish(
        &self,
        id: &str,
        deployment: Option<String>,
        functions: BTreeMap<String, String>,
        tags: Tags,
    ) -> Result<Object<App>> {
        self.catalog
            .update(id, |app| {
                check_running(app)?;
                app.body.functions = functions;
                app.body.tags = tags;
                if let Some(name) = deployment {
                    crate::ids::check_name(App::NAME, &name)?;
                    app.name = Some(name);
                    app.body.state = AppState::Deployed;
                    app.body.deployed_at = Some(unix_time());
                    app.body.version += 1;
                }
                Ok(())
            })
            .await
    }

    async fn mark_stopped(&self, id: &str) -> Result<()> {
        let stop = |app: &mut Object<App>| {
            app.name = None;
            app.body.state = AppState::Stopped;
            app.body.stopped_at.get_or_insert_with(unix_time);
            Ok(())
        };
        self.catalog.update(id, stop).await?;
        self.stops.fetch_add(1, Ordering::SeqCst);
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

impl Core {
    /// A nameless app, which is `Ephemeral` or `Detached`.
    pub async fn create_app(
        self: &Arc<Self>,
        environment: &str,
        description: &str,
        state: AppState,
        tags: Tags,
    ) -> Result<Object<App>> {
        tags::check(&tags)?;
        if description.len() > MAX_DESCRIPTION_BYTES {
            return Err(Error::Invalid(
                "An app's description is limited to 64 KiB. Give it a shorter one.".into(),
            ));
        }
        let body = App {
            tags,
            ..self.apps.blank(description, state)
        };
        let app = self
            .apps
            .catalog
            .put(Object::new(environment, None, body))
            .await?;
        let heard = Arc::new(Notify::new());
        self.apps
            .heartbeats
            .lock()
            .insert(app.id.clone(), heard.clone());
        let (core, id) = (Arc::downgrade(self), app.id.clone());
        tokio::spawn(async move {
            while tokio::time::timeout(SILENCE_LIMIT, heard.notified())
                .await
                .is_ok()
            {}
            if let Some(core) = core.upgrade()
                && let Err(error) = core.client_left(&id).await
            {
                tracing::warn!("stopping app {id}, whose client went silent: {error}");
            }
        });
        Ok(app)
    }

    pub async fn client_left(self: &Arc<Self>, app_id: &str) -> Result<()> {
        if self.apps.catalog.get(app_id).await?.body.state == AppState::Ephemeral {
            self.stop_app(app_id).await?;
        }
        Ok(())
    }

    /// Its sandboxes may still be terminating when this returns.
    pub async fn stop_app(self: &Arc<Self>, id: &str) -> Result<()> {
        let app = self.apps.catalog.get(id).await?;
        self.apps.mark_stopped(id).await?;
        self.apps.heartbeats.lock().remove(id);
        for sandbox in self
            .sandboxes
            .running()
            .iter()
            .filter(|sandbox| sandbox.definition().app_id == id)
        {
            sandbox.end(Ending::new(Reason::AppStopped));
        }
        self.logs.wake();
        self.stop_functions(&app).await
    }

    /// Stops the nameless apps of this daemon, at its exit.
    pub(crate) async fn stop_own_apps(&self) -> Result<()> {
        let own = std::mem::take(&mut *self.apps.heartbeats.lock());
        for id in own.keys() {
            if self.apps.catalog.get(id).await?.body.state != AppState::Deployed {
                self.apps.mark_stopped(id).await?;
            }
        }
        Ok(())
    }

    /// Stops the nameless apps of dead daemons, and forgets apps that stopped long ago.
    pub(crate) async fn tidy_apps(&self) -> Result<()> {
        for app in self.apps.catalog.all().await? {
            if app
                .body
                .stopped_at
                .is_some_and(|at| unix_time() - at > STOPPED_APPS_KEPT_SECONDS)
            {
                self.apps.catalog.delete(&app.id).await?;
            } else if matches!(app.body.state, AppState::Ephemeral | AppState::Detached)
                && !sandlot_home::is_alive(&self.config.home, &app.body.daemon)
            {
                self.apps.mark_stopped(&app.id).await?;
            }
        }
        Ok(())
    }
}
