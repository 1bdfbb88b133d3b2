//! Volumes: named trees of files that sandboxes mount and clients fill.
//!
//! A volume is a series of generations that never change. A container mounts an overlay on one, a
//! commit makes the next, and a reload mounts the newest. All work on the files is a tree job.

mod changes;
mod folder;
mod home_copy;
mod layout;
mod mounted;
mod reads;
mod tidy;
mod uploads;

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use sandlot_content::Uploads;
use sandlot_home::{DaemonDir, Durability, Heartbeats};
use sandlot_runtime::Runtime;
use sandlot_tree::volume::{Job, Tree};
use sandlot_tree::{FailureKind, Request};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio_util::task::TaskTracker;

pub(crate) use home_copy::copy_from_home;
pub(crate) use layout::Layout;
pub use layout::VolumeMount;
pub(crate) use mounted::Mounted;
pub use reads::{Block, Download};
pub use sandlot_tree::volume::{EntryKind, Listed};
pub use uploads::{Content, NewFile};

use crate::store::{Catalog, Creation, Kind, Object, Page, Store};
use crate::{Config, Error, Result, ids};
use folder::Folder;

/// The SDKs choose their calls by it. Both are stored alike.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Version {
    V1,
    V2,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Volume {
    pub version: Version,
    /// An ephemeral volume ends with this daemon, at the latest.
    daemon: Option<String>,
    /// The row then stays, without a name, as the proof that its files are unwanted.
    #[serde(default)]
    is_deleted: bool,
}

impl Volume {
    fn named(version: Version) -> Self {
        Self {
            version,
            daemon: None,
            is_deleted: false,
        }
    }
}

impl Kind for Volume {
    const NAME: &'static str = "Volume";
    const ID_PREFIX: &'static str = "vo";
}

#[derive(Clone)]
pub struct Volumes(Arc<Shared>);

struct Shared {
    catalog: Catalog<Volume>,
    runtime: Runtime,
    files: Uploads,
    home: PathBuf,
    daemon: String,
    /// Holds a folder for each volume that has been written to.
    root: PathBuf,
    scratch: PathBuf,
    /// Volatile under `--fresh`.
    durability: Durability,
    heartbeats: Heartbeats,
    pins: reads::Pins,
    /// The volumes in which this daemon may have been the last to hold an old generation.
    used: Mutex<HashSet<String>>,
    /// Commits and sweeps, which outlive their callers.
    tasks: TaskTracker,
}

impl Volumes {
    pub(crate) fn new(
        config: &Config,
        dir: &DaemonDir,
        store: Store,
        runtime: Runtime,
        files: Uploads,
    ) -> Result<Self> {
        let absolute = |path: &Path| {
            std::path::absolute(path.join("volumes")).map_err(Error::during("finding the home"))
        };
        let scratch = absolute(&dir.path)?;
        Ok(Self(Arc::new(Shared {
            catalog: Catalog::new(store),
            runtime,
            files,
            home: config.home.clone(),
            daemon: dir.id.clone(),
            root: match config.fresh {
                true => scratch.join("fresh"),
                false => absolute(&config.home)?,
            },
            scratch,
            durability: match config.fresh {
                true => Durability::Volatile,
                false => Durability::Durable,
            },
            heartbeats: Heartbeats::new(tidy::EPHEMERAL_SILENCE),
            pins: reads::Pins::default(),
            used: Mutex::default(),
            tasks: TaskTracker::new(),
        })))
    }

    /// `version` is that of a new volume. An existing one keeps its own.
    pub async fn named(
        &self,
        environment: &str,
        name: &str,
        creation: Creation,
        version: Version,
    ) -> Result<Object<Volume>> {
        if creation == Creation::Overwrite {
            let problem = "A Volume cannot be created over another. Delete the old one first.";
            return Err(Error::Invalid(problem.into()));
        }
        let (catalog, volume) = (&self.0.catalog, Volume::named(version));
        catalog
            .get_or_create(environment, name, creation, volume)
            .await
    }

    pub async fn ephemeral(&self, environment: &str, version: Version) -> Result<Object<Volume>> {
        let volume = Volume {
            daemon: Some(self.0.daemon.clone()),
            ..Volume::named(version)
        };
        let volume = Object::new(environment, None, volume);
        self.0.heartbeats.track(&volume.id);
        self.0.catalog.put(volume).await
    }

    /// Keeps an ephemeral volume.
    pub fn heartbeat(&self, id: &str) {
        self.0.heartbeats.beat(id);
    }

    pub async fn get(&self, id: &str) -> Result<Object<Volume>> {
        self.heartbeat(id);
        let volume = self.0.catalog.get(id).await?;
        check_exists(&volume)?;
        Ok(volume)
    }

    pub async fn list(&self, environment: &str, page: Page) -> Result<Vec<Object<Volume>>> {
        self.0.catalog.list(environment, page).await
    }

    pub async fn rename(&self, id: &str, name: String) -> Result<()> {
        ids::check_name(Volume::NAME, &name)?;
        let rename = |volume: &mut Object<Volume>| {
            check_exists(volume)?;
            let refusal = || Error::Invalid("An ephemeral Volume cannot be named.".into());
            volume.name.replace(name).map(drop).ok_or_else(refusal)
        };
        self.0.catalog.update(id, rename).await.map(drop)
    }

    /// Containers that have it mounted keep their view, and their writes go nowhere.
    pub async fn delete(&self, id: &str) -> Result<()> {
        let record_deletion = |volume: &mut Object<Volume>| {
            check_exists(volume)?;
            (volume.name, volume.body.is_deleted) = (None, true);
            Ok(())
        };
        let volume = self.0.catalog.update(id, record_deletion).await?;
        self.0.heartbeats.forget(id);
        self.sweep_later(volume.id);
        Ok(())
    }

    /// `id` becomes a file name, so it must come from the catalog or from the disk.
    fn folder(&self, id: &str) -> Folder {
        Folder::at(self.0.root.join(id))
    }

    async fn job<A: DeserializeOwned>(
        &self,
        tree: Tree,
        job: Job,
        stdout: Option<OwnedFd>,
    ) -> Result<A> {
        let request = Request::Volume { tree, job };
        let answer = self.0.runtime.tree_jobs().run(&request, None, stdout).await;
        answer.map_err(|error| match error {
            sandlot_runtime::Error::Tree(failure) => failure.into(),
            other => other.into(),
        })
    }
}

fn check_exists(volume: &Object<Volume>) -> Result<()> {
    match volume.body.is_deleted {
        true => Err(Error::NotFound(format!(
            "Volume with ID '{}' not found.",
            volume.id
        ))),
        false => Ok(()),
    }
}

impl From<sandlot_tree::Failure> for Error {
    fn from(failure: sandlot_tree::Failure) -> Self {
        match failure.kind {
            FailureKind::NotFound => Self::NotFound(failure.message),
            FailureKind::Exists => Self::AlreadyExists(failure.message),
            FailureKind::Invalid => Self::Invalid(failure.message),
            FailureKind::Io => Self::Failed(failure.message),
        }
    }
}
