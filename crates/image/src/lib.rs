//! The layer store, registries and the Dockerfile builder.
//!
//! Several daemons share one store. Whatever is being made stays in its daemon's scratch folder and
//! enters the store by a rename, so a kill at any moment leaves the store whole. Whatever is in use
//! is held by a shared `flock`, which pruning respects and which the kernel drops with its holder.

mod build;
mod error;
mod image;
mod mounts;
mod names;
mod progress;
mod reference;
mod snapshot;
mod source;
mod store;

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use sandlot_net::Network;
use sandlot_runtime::Runtime;
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use build::{BuildRequest, BuildStep, Cache, Started, StepMounts, StepVolumes};
pub use error::{Error, ErrorKind, Result};
pub use image::{Image, ImageConfig, Origin};
pub use mounts::MountFile;
pub use names::{Listed, Published};
pub use progress::{BuildLog, LogUpdate, Outcome};
pub use source::Credentials;
pub use store::{ContentHash, Layers, MAX_FILE_BYTES, Prune, Pruned, Uploaded};

#[derive(Clone, Debug, Default)]
pub struct ImagesConfig {
    pub home: PathBuf,
    pub daemon_id: String,
    /// A folder inside the daemon's own, for work in progress.
    pub scratch: PathBuf,
    /// Snapshots and published names start empty and end with the daemon.
    pub fresh: bool,
    pub pull: Pull,
    pub registry_mirror: Option<String>,
    pub offline: bool,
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

/// A daemon's handle on the home's images.
#[derive(Clone)]
pub struct Images(Arc<Shared>);

struct Shared {
    config: ImagesConfig,
    runtime: Runtime,
    network: Network,
    store: store::Store,
    registries: source::Registries,
    builds: build::Builds,
    tasks: TaskTracker,
    stopping: CancellationToken,
}

impl Images {
    /// Touches no file: the store is opened by its first use.
    pub fn open(config: ImagesConfig, runtime: Runtime, network: Network) -> Result<Self> {
        Ok(Self(Arc::new(Shared {
            store: store::Store::new(&config, &runtime.identity().key()),
            registries: source::Registries::new(config.registry_mirror.as_deref())?,
            builds: build::Builds::default(),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
            config,
            runtime,
            network,
        })))
    }

    /// Ends the builds that are running, and drops a fresh daemon's snapshots and names.
    pub async fn shutdown(&self) {
        self.0.stopping.cancel();
        self.0.tasks.close();
        self.0.tasks.wait().await;
        if self.0.config.fresh
            && let Err(error) = self.drop_own_images().await
        {
            tracing::warn!("cannot drop this run's snapshots: {error}");
        }
    }

    /// Runs work that waits on the disk.
    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&store::Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let images = self.clone();
        tokio::task::spawn_blocking(move || work(&images.0.store)).await?
    }

    /// Who may see the snapshots and names that this daemon makes: the home, or this daemon alone.
    fn scope(&self) -> String {
        match self.0.config.fresh {
            true => self.0.config.daemon_id.clone(),
            false => String::new(),
        }
    }
}

/// A key that stands for a value.
fn key_of(value: &impl serde::Serialize) -> String {
    let json = serde_json::to_vec(value).expect("keys are made of strings, lists and numbers");
    hex::encode(&Sha256::digest(json)[..16])
}

fn random_key() -> String {
    hex::encode(rand::random::<[u8; 16]>())
}

fn unix_time() -> u64 {
    let elapsed = std::time::UNIX_EPOCH.elapsed();
    elapsed.unwrap_or_default().as_secs()
}
