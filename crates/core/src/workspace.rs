//! Starting and stopping apps and environments, which reaches into their sandboxes and functions.

use std::sync::Arc;

use crate::apps::{App, AppState, Apps, Purpose};
use crate::functions::Functions;
use crate::ids::AppId;
use crate::logs::Logs;
use crate::sandbox::{Sandboxes, Scope};
use crate::store::{Creation, DEFAULT_ENVIRONMENT, Object, environment_or_default};
use crate::tags::Tags;
use crate::{Error, Result};

#[derive(Clone)]
pub struct Workspace {
    pub(crate) apps: Arc<Apps>,
    pub(crate) sandboxes: Sandboxes,
    pub(crate) functions: Arc<Functions>,
    pub(crate) logs: Logs,
}

impl Workspace {
    /// A nameless app, which is `Ephemeral` or `Detached`.
    pub async fn create_app(
        &self,
        environment: &str,
        description: &str,
        purpose: Purpose,
        tags: Tags,
    ) -> Result<Object<App>> {
        let app = self
            .apps
            .create(environment, description, purpose, tags)
            .await?;
        let (this, id) = (self.clone(), AppId::from(&*app.id));
        tokio::spawn(async move {
            if this.apps.client_falls_silent(&id).await
                && let Err(error) = this.client_left(&id).await
            {
                tracing::warn!("stopping app {id}, whose client went silent: {error}");
            }
        });
        Ok(app)
    }

    pub async fn client_left(&self, id: &AppId) -> Result<()> {
        if self.apps.get(id).await?.body.state == AppState::Ephemeral {
            self.stop_app(id).await?;
        }
        Ok(())
    }

    /// Its sandboxes may still be terminating when this returns.
    pub async fn stop_app(&self, id: &AppId) -> Result<()> {
        let app = self.apps.get(id).await?;
        self.apps.mark_stopped(id).await?;
        self.sandboxes.end_those_of(id);
        self.logs.wake();
        self.functions.deployments().stop(&app).await
    }

    /// Whether the app has stopped and its last container has ended, so that it logs nothing more.
    pub async fn has_finished(&self, id: &AppId) -> Result<bool> {
        Ok(self.apps.get(id).await?.body.state == AppState::Stopped
            && self
                .sandboxes
                .running_in(&Scope::App(id.clone()))
                .is_empty())
    }

    /// Stops its apps. Its secrets and volumes stay.
    pub async fn delete_environment(&self, name: &str) -> Result<()> {
        if environment_or_default(name) == DEFAULT_ENVIRONMENT {
            return Err(Error::Invalid(
                "The default environment cannot be deleted.".into(),
            ));
        }
        let environment = self.apps.environment(name, Creation::Lookup).await?;
        for app in self.apps.list(name).await? {
            self.stop_app(&app.id.into()).await?;
        }
        self.apps.delete_environment(&environment.id).await
    }
}
