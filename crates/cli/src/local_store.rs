//! The home's image store, for a command that starts no container.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use sandlot_core::{Config, Core};
use sandlot_home::DaemonDir;
use sandlot_image::{Catalog, CatalogConfig};
use sandlot_runtime::TreeJobs;

pub struct LocalStore {
    pub catalog: Arc<Catalog>,
    dir: DaemonDir,
}

impl LocalStore {
    pub async fn open(config: &Config) -> anyhow::Result<Self> {
        sandlot_core::clear_dead_daemons(&config.home).await;
        let dir = DaemonDir::create(&config.home)?;
        let catalog = Catalog::open(CatalogConfig {
            home: config.home.clone(),
            daemon_id: dir.id.clone(),
            fresh: false,
            sees_home: false,
        });
        Ok(Self {
            catalog: catalog?,
            dir,
        })
    }

    /// The folder that this command has among those of daemons.
    pub fn folder(&self) -> &Path {
        &self.dir.path
    }

    /// The ids of the images and mounts that deployed functions start with.
    pub async fn needs_of_deployed_apps(&self, config: &Config) -> anyhow::Result<HashSet<String>> {
        if !sandlot_core::store::has_functions(&config.home).await? {
            return Ok(HashSet::new());
        }
        let core = Core::open(config.clone(), 0, sandlot_server::function_api()).await?;
        let needs = core.functions().deployments().needs().await;
        core.shutdown().await;
        Ok(needs?)
    }

    /// Removes files that a container's users may own.
    pub async fn remove_tree(&self, path: &Path) -> anyhow::Result<()> {
        let jobs = TreeJobs::start().await?;
        let removed = jobs.remove(path).await;
        jobs.stop().await;
        Ok(removed?)
    }

    /// What cannot be removed goes when the next daemon starts.
    pub fn close(self) {
        _ = self.dir.remove();
    }
}
