//! Where definitions wait for their app to be published, and where deployed ones are stored.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Definition;
use crate::secrets::Secrets;
use crate::store::{Catalog, Object, Store};
use crate::{Error, Result};

pub(super) struct Definitions {
    deployed: Catalog<Definition>,
    /// They take effect when their app is published, so a failed deploy changes nothing.
    staged: Mutex<HashMap<String, Definition>>,
    secrets: Arc<Secrets>,
}

impl Definitions {
    pub fn new(store: Store, secrets: Arc<Secrets>) -> Self {
        Self {
            deployed: Catalog::new(store),
            staged: Mutex::default(),
            secrets,
        }
    }

    pub fn stage(&self, definition: Definition) {
        self.staged.lock().insert(definition.id.clone(), definition);
    }

    pub fn staged(&self, id: &str) -> Option<Definition> {
        self.staged.lock().get(id).cloned()
    }

    pub fn take_staged(&self, app_id: &str) -> Vec<Definition> {
        let mut staged = self.staged.lock();
        let own = staged.extract_if(|_, each| each.app_id == app_id);
        own.map(|(_, definition)| definition).collect()
    }

    pub async fn deployed(&self, id: &str) -> Result<Option<Definition>> {
        match self.deployed.get(id).await {
            Err(Error::NotFound(_)) => Ok(None),
            found => Ok(Some(found?.body)),
        }
    }

    pub async fn all_deployed(&self) -> Result<Vec<Definition>> {
        let all = self.deployed.all().await?;
        Ok(all.into_iter().map(|object| object.body).collect())
    }

    pub async fn store(&self, environment: &str, definition: &Definition) -> Result<()> {
        let old = self.deployed(&definition.id).await?;
        for id in &definition.secret_ids {
            self.secrets.persist(id).await?;
        }
        let object = Object {
            id: definition.id.clone(),
            ..Object::new(environment, None, definition.clone())
        };
        self.deployed.put(object).await?;
        let old_secrets = old.map(|old| old.secret_ids).unwrap_or_default();
        self.drop_unused_secrets(old_secrets).await
    }

    /// Does nothing unless the function is stored, and is that app's.
    pub async fn delete(&self, app_id: &str, id: &str) -> Result<()> {
        let stored = self.deployed(id).await?;
        if let Some(stored) = stored.filter(|each| each.app_id == app_id) {
            self.deployed.delete(id).await?;
            self.drop_unused_secrets(stored.secret_ids).await?;
        }
        Ok(())
    }

    /// A nameless secret is on the disk only for as long as a deployed function has it.
    async fn drop_unused_secrets(&self, mut ids: Vec<String>) -> Result<()> {
        if !ids.is_empty() {
            let all = self.all_deployed().await?;
            ids.retain(|id| !all.iter().any(|each| each.secret_ids.contains(id)));
        }
        for id in ids {
            self.secrets.unpersist(&id).await?;
        }
        Ok(())
    }
}
