//! The volumes of one container: what it sees of them, and when its writes are committed.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use sandlot_runtime::{Container, Mount};
use sandlot_tree::volume::{Change, Changed, Job, MAX_DEPTH, Upper, parse_path};
use tempfile::TempDir;
use tokio::sync::Mutex;
use tokio::sync::watch::Receiver;
use tokio::time::{sleep, timeout};

use super::folder::Generation;
use super::storage::Storage;
use super::{Layout, Version, VolumeMount};
use crate::{Error, Result};

const BACKGROUND_PAUSE: Duration = Duration::from_secs(2);
/// Writes come in bursts, so a commit waits this long after the first sign of one.
const SETTLING_TIME: Duration = Duration::from_secs(1);
/// A mount keeps an ephemeral volume, as a client does.
const HEARTBEAT_PAUSE: Duration = Duration::from_secs(300);
/// After a costly commit, the pause is this many times its CPU time.
const REST_AFTER_CHANGE: u32 = 5;
/// The same after a search that found no change, up to `LONGEST_REST`.
const REST_AFTER_NONE: u32 = 200;
const LONGEST_REST: Duration = Duration::from_secs(30);
const LEDGER: &str = "ledger";
const NEXT_LEDGER: &str = "next-ledger";

/// All of one container's volumes.
pub(crate) struct Mounted {
    storage: Arc<Storage>,
    /// As the container starts with them.
    first: Vec<Mount>,
    /// A mount inside another comes after it.
    mounts: Arc<Mutex<Vec<MountedVolume>>>,
}

/// One volume at one path of a container.
struct MountedVolume {
    storage: Arc<Storage>,
    spec: VolumeMount,
    view: View,
    state: Attachment,
    /// Holds the ledger of what has been committed from this view.
    scratch: Option<TempDir>,
    refuses_hard_links: bool,
    warned_of_depth: bool,
}

/// What an overlay lies on.
struct View {
    layers: Vec<PathBuf>,
    _generation: Generation,
}

#[derive(Clone, Copy, PartialEq)]
enum Attachment {
    Attached,
    /// A reload has unmounted it, and its last writes are yet to be committed.
    Detached,
    /// Its upper directory shares files with the volume, and is of no more use.
    Consumed,
}

#[derive(Clone, Copy, PartialEq)]
enum Occasion {
    Asked,
    Background,
}

impl Mounted {
    pub(super) async fn new(storage: &Arc<Storage>, layout: &Layout) -> Result<Mounted> {
        let mut mounts = Vec::new();
        for spec in layout.mounts.iter().cloned() {
            mounts.push(MountedVolume {
                storage: storage.clone(),
                view: View::newest(storage, &spec).await?,
                refuses_hard_links: layout.is_strict
                    && storage.get(&spec.volume_id).await?.body.version == Version::V1,
                spec,
                state: Attachment::Attached,
                scratch: None,
                warned_of_depth: false,
            });
        }
        Ok(Self {
            storage: storage.clone(),
            first: mounts.iter().map(MountedVolume::overlay).collect(),
            mounts: Arc::new(Mutex::new(mounts)),
        })
    }

    pub fn mounts(&self) -> Vec<Mount> {
        self.first.clone()
    }

    /// Commits every volume. For a container that has ended this is the last commit.
    pub async fn commit(&self, container: &Container) -> Result<()> {
        let committed = self.commit_all(container, Occasion::Asked).await;
        committed.map(drop)
    }

    pub async fn commit_one(&self, container: &Container, id: &str) -> Result<()> {
        let (container, id) = (container.clone(), id.to_owned());
        self.exclusively(|mut mounts| async move {
            for index in chosen(&mounts, Some(&id))? {
                mounts[index].commit(&container).await?;
            }
            Ok(())
        })
        .await
    }

    /// Commits, and then shows what others have committed: of one volume, or of all.
    pub async fn reload(&self, container: &Container, id: Option<&str>) -> Result<()> {
        let (container, id) = (container.clone(), id.map(str::to_owned));
        self.exclusively(|mut mounts| async move {
            reload(&mut mounts, &container, id.as_deref()).await
        })
        .await
    }

    /// Runs until it is dropped. `has_run` changes when the container may have used the CPU, and
    /// until then this costs nothing.
    pub async fn commit_in_background(&self, container: &Container, mut has_run: Receiver<()>) {
        let (mut pause, mut is_failing) = (BACKGROUND_PAUSE, false);
        has_run.mark_changed();
        while !self.first.is_empty() {
            sleep(pause - SETTLING_TIME).await;
            while !is_failing && timeout(HEARTBEAT_PAUSE, has_run.changed()).await.is_err() {
                for mount in self.mounts.lock().await.iter() {
                    self.storage.heartbeats.beat(&mount.spec.volume_id);
                }
            }
            sleep(SETTLING_TIME).await;
            has_run.mark_unchanged();
            let outcome = self.commit_all(container, Occasion::Background).await;
            if let Some(error) = outcome.as_ref().err().filter(|_| !is_failing) {
                tracing::warn!("a background commit failed, and will be tried again: {error}");
            }
            is_failing = outcome.is_err();
            pause = BACKGROUND_PAUSE.max(outcome.unwrap_or_default());
        }
    }

    /// One volume's failure does not keep the others from being committed. Returns how long to rest.
    async fn commit_all(&self, container: &Container, occasion: Occasion) -> Result<Duration> {
        if self.first.is_empty() {
            return Ok(Duration::ZERO);
        }
        let container = container.clone();
        self.exclusively(|mut mounts| async move {
            let mut outcome = Ok(Duration::ZERO);
            for mount in mounts.iter_mut() {
                mount.storage.heartbeats.beat(&mount.spec.volume_id);
                if occasion == Occasion::Background && !mount.spec.background_commits {
                    continue;
                }
                let committed = mount.commit(&container).await;
                if committed.is_ok() || !mount.is_of_deleted_volume().await {
                    outcome = outcome.and_then(|rest| Ok(rest.max(committed?)));
                }
            }
            outcome
        })
        .await
    }

    /// Runs to its end even if the caller is cancelled: a commit that was made but not noted in
    /// the ledger would be made again, over what others have committed since.
    async fn exclusively<T, F>(&self, work: impl FnOnce(LockedMounts) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let mounts = self.mounts.clone().lock_owned().await;
        self.storage.sweeper.tasks.spawn(work(mounts)).await?
    }
}

type LockedMounts = tokio::sync::OwnedMutexGuard<Vec<MountedVolume>>;

/// The indexes of one volume's mounts and of those inside them, or of all.
fn chosen(mounts: &[MountedVolume], id: Option<&str>) -> Result<Vec<usize>> {
    let named = |mount: &&MountedVolume| id.is_none_or(|id| mount.spec.volume_id == id);
    let within = |&index: &usize| {
        let mut outer = mounts.iter().filter(named);
        outer.any(|outer| mounts[index].spec.lies_in(&outer.spec))
    };
    let chosen: Vec<_> = (0..mounts.len()).filter(within).collect();
    match id {
        Some(id) if chosen.is_empty() => Err(Error::Conflict(format!(
            "Volume {id:.80} is not mounted in this container. Add it to `volumes=`."
        ))),
        _ => Ok(chosen),
    }
}

async fn reload(
    mounts: &mut [MountedVolume],
    container: &Container,
    id: Option<&str>,
) -> Result<()> {
    let chosen = chosen(mounts, id)?;
    // While all is still mounted, so that a failure changes nothing and the gap below is short.
    for &index in &chosen {
        let mount = &mut mounts[index];
        mount.storage.get(&mount.spec.volume_id).await?;
        mount.commit(container).await?;
    }
    let mut outcome = Ok(());
    for &index in chosen.iter().rev() {
        outcome = mounts[index].detach(container).await;
        if outcome.is_err() {
            break;
        }
    }
    for &index in &chosen {
        if mounts[index].state != Attachment::Attached {
            outcome = outcome.and(mounts[index].attach_newest(container).await);
        }
    }
    outcome
}

impl View {
    async fn newest(storage: &Storage, spec: &VolumeMount) -> Result<Self> {
        let head = storage.head(&spec.volume_id).await?;
        storage.sweeper.note_use(&spec.volume_id);
        let layers = match spec.sub_path.clone() {
            Some(path) => {
                storage
                    .job(head.tree.clone(), Job::Narrow { path }, None)
                    .await?
            }
            None => head.tree.paths(),
        };
        Ok(Self {
            layers,
            _generation: head,
        })
    }
}

impl MountedVolume {
    fn overlay(&self) -> Mount {
        Mount {
            target: self.spec.path.clone(),
            layers: self.view.layers.clone(),
            read_only: self.spec.read_only,
            guarded: true,
            refuse_hard_links: self.refuses_hard_links,
        }
    }

    /// Returns how long to rest before the next background commit.
    async fn commit(&mut self, container: &Container) -> Result<Duration> {
        let directory = container.mount_changes(&self.spec.path);
        let Some(directory) = directory.filter(|_| self.state != Attachment::Consumed) else {
            return Ok(Duration::ZERO);
        };
        if self.spec.read_only || (self.scratch.is_none() && is_empty(&directory)) {
            return Ok(Duration::ZERO);
        }
        let has_ended = container.gone().now_or_never().is_some();
        let is_mounted = !has_ended && self.state == Attachment::Attached;
        let scratch = self.scratch()?;
        let (ledger, next_ledger) = (scratch.join(LEDGER), scratch.join(NEXT_LEDGER));
        // A commit that failed may have left one.
        _ = std::fs::remove_file(&next_ledger);
        let upper = Upper {
            directory,
            base: self.view.layers.clone(),
            under: parse_path(self.spec.folder())?,
            ledger: ledger.clone(),
            next_ledger: next_ledger.clone(),
            is_mounted,
        };
        let changed = self
            .storage
            .change(&self.spec.volume_id, Change::Upper(upper))
            .await?;
        if !is_mounted {
            self.state = Attachment::Consumed;
        } else if next_ledger.exists() {
            std::fs::rename(next_ledger, ledger).map_err(Error::during("noting a commit"))?;
        }
        if changed.too_deep > 0 && !std::mem::replace(&mut self.warned_of_depth, true) {
            tracing::warn!(
                "{} does not keep what lies more than {MAX_DEPTH} levels or 4,095 bytes deep in it",
                self.spec.volume_id
            );
        }
        Ok(rest_after(&changed))
    }

    async fn is_of_deleted_volume(&self) -> bool {
        let found = self.storage.get(&self.spec.volume_id).await;
        matches!(found, Err(Error::NotFound(_)))
    }

    fn scratch(&mut self) -> Result<PathBuf> {
        let made = self.scratch.take().map(Ok).unwrap_or_else(|| {
            let parent = &self.storage.scratch;
            std::fs::create_dir_all(parent).and_then(|()| TempDir::new_in(parent))
        });
        let made = made.map_err(Error::during("making a scratch folder"))?;
        Ok(self.scratch.insert(made).path().to_owned())
    }

    async fn detach(&mut self, container: &Container) -> Result<()> {
        if self.state != Attachment::Attached {
            return Ok(());
        }
        match container.unmount(&self.spec.path).await {
            // The Python SDK looks for these first words.
            Err(busy @ sandlot_runtime::Error::Busy(_)) => Err(Error::Conflict(format!(
                "there are open files preventing the operation: {busy}"
            ))),
            detached => {
                detached?;
                self.state = Attachment::Detached;
                Ok(())
            }
        }
    }

    /// If the newest state cannot be had, the mount stays empty and read-only until a reload succeeds.
    async fn attach_newest(&mut self, container: &Container) -> Result<()> {
        self.commit(container).await?;
        self.state = Attachment::Consumed;
        (self.view, self.scratch) = (View::newest(&self.storage, &self.spec).await?, None);
        container.mount(self.overlay()).await?;
        self.state = Attachment::Attached;
        Ok(())
    }
}

fn rest_after(commit: &Changed) -> Duration {
    let after_change = commit.cost * REST_AFTER_CHANGE;
    match commit.layers {
        Some(_) => after_change,
        None => after_change.max(LONGEST_REST.min(commit.cost * REST_AFTER_NONE)),
    }
}

/// Spares an idle container the tree job. An upper that the daemon cannot read counts as used.
fn is_empty(upper: &Path) -> bool {
    std::fs::read_dir(upper).is_ok_and(|mut entries| entries.next().is_none())
}
