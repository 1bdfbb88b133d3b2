//! Volumes: named trees of files that sandboxes mount and clients fill.
//!
//! A volume is a series of generations that never change. A container mounts an overlay on one, a
//! commit makes the next, and a reload mounts the newest. All work on the files is a tree job.

mod folder;
mod home_copy;
mod layout;
mod mounted;
mod reads;
mod storage;
mod sweeper;
mod writes;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use sandlot_content::Uploads;
use sandlot_home::{DaemonDir, Durability, Heartbeats};
use sandlot_runtime::Runtime;
use sandlot_tree::FailureKind;
use serde::{Deserialize, Serialize};

pub(crate) use home_copy::copy_from_home;
pub(crate) use layout::Layout;
pub use layout::VolumeMount;
pub(crate) use mounted::Mounted;
pub use reads::{Block, Download, Reads};
pub use sandlot_tree::volume::{EntryKind, Listed};
pub use writes::{Content, NewFile, Writes};

use crate::store::{Catalog, Creation, Kind, Object, Page, Store};
use crate::{Config, Error, Result, ids};
use storage::Storage;
use sweeper::Sweeper;

/// The SDKs send a heartbeat every five minutes.
const EPHEMERAL_SILENCE: Duration = Duration::from_secs(15 * 60);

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
pub struct Volumes {
    storage: Arc<Storage>,
    reads: Reads,
    writes: Writes,
    home: PathBuf,
    daemon: String,
}

impl Volumes {
    pub(crate) fn new(
        config: &Config,
        dir: &DaemonDir,
        store: Store,
        runtime: Runtime,
        uploads: Uploads,
    ) -> Result<Self> {
        let absolute = |path: &Path| {
            std::path::absolute(path.join("volumes")).map_err(Error::during("finding the home"))
        };
        let scratch = absolute(&dir.path)?;
        let (root, durability) = match config.fresh {
            true => (scratch.join("fresh"), Durability::Volatile),
            false => (absolute(&config.home)?, Durability::Durable),
        };
        let (catalog, jobs) = (Catalog::new(store), runtime.tree_jobs().clone());
        let sweeper = Sweeper::new(catalog.clone(), jobs.clone(), root.clone(), durability);
        let storage = Arc::new(Storage {
            catalog,
            heartbeats: Heartbeats::new(EPHEMERAL_SILENCE),
            jobs,
            sweeper: Arc::new(sweeper),
            root,
            scratch,
            durability,
        });
        Ok(Self {
            reads: Reads {
                storage: storage.clone(),
                pins: Arc::default(),
            },
            writes: Writes {
                storage: storage.clone(),
                uploads,
            },
            storage,
            home: config.home.clone(),
            daemon: dir.id.clone(),
        })
    }

    pub fn reads(&self) -> &Reads {
        &self.reads
    }

    pub fn writes(&self) -> &Writes {
        &self.writes
    }

    /// Fixes what a container will see: the state last committed.
    pub(crate) async fn mount(&self, layout: &Layout) -> Result<Mounted> {
        Mounted::new(&self.storage, layout).await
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
        let (catalog, volume) = (&self.storage.catalog, Volume::named(version));
        catalog
            .get_or_create(environment, name, creation, volume)
            .await
    }

    pub async fn ephemeral(&self, environment: &str, version: Version) -> Result<Object<Volume>> {
        let volume = Volume {
            daemon: Some(self.daemon.clone()),
            ..Volume::named(version)
        };
        let volume = Object::new(environment, None, volume);
        self.storage.heartbeats.track(&volume.id);
        self.storage.catalog.put(volume).await
    }

    /// Keeps an ephemeral volume.
    pub fn heartbeat(&self, id: &str) {
        self.storage.heartbeats.beat(id);
    }

    pub async fn get(&self, id: &str) -> Result<Object<Volume>> {
        self.storage.get(id).await
    }

    pub async fn list(&self, environment: &str, page: Page) -> Result<Vec<Object<Volume>>> {
        self.storage.catalog.list(environment, page).await
    }

    pub async fn rename(&self, id: &str, name: String) -> Result<()> {
        ids::check_name(Volume::NAME, &name)?;
        let rename = |volume: &mut Object<Volume>| {
            check_exists(volume)?;
            let refusal = || Error::Invalid("An ephemeral Volume cannot be named.".into());
            volume.name.replace(name).map(drop).ok_or_else(refusal)
        };
        self.storage.catalog.update(id, rename).await.map(drop)
    }

    /// Containers that have it mounted keep their view, and their writes go nowhere.
    pub async fn delete(&self, id: &str) -> Result<()> {
        let record_deletion = |volume: &mut Object<Volume>| {
            check_exists(volume)?;
            (volume.name, volume.body.is_deleted) = (None, true);
            Ok(())
        };
        let volume = self.storage.catalog.update(id, record_deletion).await?;
        self.storage.heartbeats.forget(id);
        self.storage.sweeper.sweep_later(volume.id);
        Ok(())
    }

    /// Also clears what dead daemons have left.
    pub(crate) async fn tidy(&self) -> Result<()> {
        self.reads.pins.expire(Instant::now());
        let (heartbeats, mut deleted) = (&self.storage.heartbeats, Vec::new());
        for Object { id, body, .. } in self.storage.catalog.all().await? {
            if body.is_deleted {
                deleted.push(id);
            } else if (body.daemon).is_some_and(|by| heartbeats.is_abandoned(&id, &by, &self.home))
            {
                // Another daemon may have been quicker.
                _ = self.delete(&id).await;
            }
        }
        self.storage.sweeper.sweep_all(deleted).await
    }

    /// Call it once no container is left.
    pub(crate) async fn shutdown(&self) {
        let sweeper = &self.storage.sweeper;
        if self.storage.durability == Durability::Durable {
            self.reads.pins.clear();
            for id in self.storage.heartbeats.take_all() {
                // One that is left goes when the next daemon finds this one dead.
                _ = self.delete(&id).await;
            }
            sweeper.sweep_used();
        }
        sweeper.tasks.close();
        sweeper.tasks.wait().await;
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
