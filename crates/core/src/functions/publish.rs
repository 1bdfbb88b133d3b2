//! How a definition comes into effect, is found, and goes.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::schedule::Schedule;
use super::{Function, Functions, Pool, sdk};
use crate::apps::{App, AppState};
use crate::store::Object;
use crate::tags::{self, Tags};
use crate::text::quoted;
use crate::{Error, Result};

impl Functions {
    /// Readies the function's image, and keeps the definition until its app is published.
    pub async fn define_function(&self, function: Function) -> Result<()> {
        self.apps.running(&function.app_id).await?;
        let is_foreign = |known: &Function| known.app_id != function.app_id;
        let stored = self.stored_function(&function.id).await?;
        if stored.is_some_and(|known| is_foreign(&known))
            || self
                .pool(&function.id)
                .is_some_and(|pool| is_foreign(&pool.function()))
            || self.staged.lock().get(&function.id).is_some_and(is_foreign)
        {
            return Err(Error::Invalid(format!(
                "Function {} belongs to another app.",
                function.id
            )));
        }
        sdk::prepare(self, &function).await?;
        self.staged.lock().insert(function.id.clone(), function);
        Ok(())
    }

    /// Sets the app's functions. With a name, it becomes a deployed app, which outlives the daemon.
    pub async fn publish_app(
        self: &Arc<Self>,
        app_id: &str,
        deployment: Option<String>,
        function_ids: BTreeMap<String, String>,
        tags: Tags,
    ) -> Result<Object<App>> {
        tags::check(&tags)?;
        let before = self.apps.running(app_id).await?;
        let mut functions = self.take_staged(app_id);
        functions.retain(|function| function_ids.values().any(|id| *id == function.id));
        for function in &mut functions {
            function.app_version = before.body.version + u32::from(deployment.is_some());
            if deployment.is_some() {
                self.store_function(&before.environment, function).await?;
            }
        }
        let app = self
            .apps
            .publish(app_id, deployment, function_ids, tags)
            .await?;
        for function in functions {
            self.install(function);
        }
        let is_dropped = |id: &&String| !app.body.functions.values().any(|kept| kept == *id);
        let dropped = before
            .body
            .functions
            .values()
            .filter(is_dropped)
            .cloned()
            .collect();
        self.remove_functions(&before, dropped, "The function was removed from its app.")
            .await?;
        Ok(app)
    }

    /// Fails the calls of an app that has stopped, and forgets its functions.
    pub(crate) async fn stop(self: &Arc<Self>, app: &Object<App>) -> Result<()> {
        self.take_staged(&app.id);
        let ids = app.body.functions.values().cloned().collect();
        self.remove_functions(app, ids, "The function's app was stopped.")
            .await
    }

    /// The functions of deployed apps, each with the ids of the images that it runs on.
    pub async fn deployed_functions(&self) -> Result<Vec<(Function, Vec<String>)>> {
        let mut deployed = Vec::new();
        for Object { body: function, .. } in self.catalog.all().await? {
            let mut images = sdk::fetched_parts(self, &function).await?;
            images.push(function.image_id.clone());
            deployed.push((function, images));
        }
        Ok(deployed)
    }

    /// The definition that is in effect.
    pub async fn function(self: &Arc<Self>, id: &str) -> Result<Arc<Function>> {
        Ok(self.current_pool(id).await?.function())
    }

    pub async fn function_named(
        self: &Arc<Self>,
        environment: &str,
        app: &str,
        name: &str,
    ) -> Result<Arc<Function>> {
        let found = self.apps.named(environment, app).await?;
        let id = found.body.functions.get(name).ok_or_else(|| {
            Error::NotFound(format!("App '{app}' has no function '{name:.200}'."))
        })?;
        self.function(id).await
    }

    /// Another daemon of the home may have deployed or stopped the app since the last call.
    pub(super) async fn current_pool(self: &Arc<Self>, id: &str) -> Result<Arc<Pool>> {
        if let Some(pool) = self.pool(id) {
            let function = pool.function();
            if self.apps.running(&function.app_id).await?.body.version <= function.app_version {
                return Ok(pool);
            }
        }
        let function = self.stored_function(id).await?.ok_or_else(|| {
            Error::NotFound(format!(
                "Function {} not found. Its app has stopped, or was deployed again without it.",
                quoted(id)
            ))
        })?;
        self.apps.running(&function.app_id).await?;
        let is_as_new = |pool: &Arc<Pool>| pool.function().app_version >= function.app_version;
        let pool = self.pool(id).filter(is_as_new);
        Ok(pool.unwrap_or_else(|| self.install(function)))
    }

    fn install(self: &Arc<Self>, function: Function) -> Arc<Pool> {
        let function = Arc::new(function);
        let new = || Arc::new(Pool(Mutex::new(Schedule::new(function.clone()))));
        let pool = self
            .pools
            .lock()
            .entry(function.id.clone())
            .or_insert_with(new)
            .clone();
        pool.change(self, |schedule, now| schedule.replace(function, now));
        pool
    }

    fn take_staged(&self, app_id: &str) -> Vec<Function> {
        let mut staged = self.staged.lock();
        let own = staged.extract_if(|_, function| function.app_id == app_id);
        own.map(|(_, function)| function).collect()
    }

    async fn stored_function(&self, id: &str) -> Result<Option<Function>> {
        match self.catalog.get(id).await {
            Err(Error::NotFound(_)) => Ok(None),
            found => Ok(Some(found?.body)),
        }
    }

    async fn store_function(&self, environment: &str, function: &Function) -> Result<()> {
        let old = self.stored_function(&function.id).await?;
        for id in &function.secret_ids {
            self.secrets.persist(id).await?;
        }
        let object = Object {
            id: function.id.clone(),
            ..Object::new(environment, None, function.clone())
        };
        self.catalog.put(object).await?;
        self.drop_unused_secrets(old.map(|old| old.secret_ids).unwrap_or_default())
            .await
    }

    async fn remove_functions(
        self: &Arc<Self>,
        app: &Object<App>,
        ids: Vec<String>,
        why: &str,
    ) -> Result<()> {
        let is_own = |function: &Function| function.app_id == app.id;
        for id in ids {
            if let Some(pool) = self.pool(&id).filter(|pool| is_own(&pool.function())) {
                self.pools.lock().remove(&id);
                pool.change(self, |schedule, now| schedule.close(why, now));
            }
            if app.body.state == AppState::Deployed
                && let Some(stored) = self.stored_function(&id).await?.filter(is_own)
            {
                self.catalog.delete(&id).await?;
                self.drop_unused_secrets(stored.secret_ids).await?;
            }
        }
        Ok(())
    }

    /// A nameless secret is on the disk only for as long as a deployed function has it.
    async fn drop_unused_secrets(&self, mut ids: Vec<String>) -> Result<()> {
        if !ids.is_empty() {
            let functions = self.catalog.all().await?;
            ids.retain(|id| {
                !functions
                    .iter()
                    .any(|each| each.body.secret_ids.contains(id))
            });
        }
        for id in ids {
            self.secrets.unpersist(&id).await?;
        }
        Ok(())
    }
}
