//! The volumes of one container: what it sees of them, and when its writes are committed.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use sandlot_runtime::{Container, Mount};
use sandlot_tree::volume::{Change, Changed, Job, MAX_DEPTH, Upper, parse_path};
use tempfile::TempDir;
use tokio::sync::Mutex;

use super::Volumes;
use super::folder::Generation;
use crate::text::quoted;
use crate::{Error, Result};

const BACKGROUND_PAUSE: Duration = Duration::from_secs(2);
/// After a costly commit, the pause is this many times its CPU time.
const REST_AFTER_CHANGE: u32 = 5;
/// The same after a search that found no change, up to `LONGEST_REST`.
const REST_AFTER_NONE: u32 = 200;
const LONGEST_REST: Duration = Duration::from_secs(30);
const MAX_MOUNTS: usize = 100;
const LEDGER: &str = "ledger";
const NEXT_LEDGER: &str = "next-ledger";

#[derive(Debug, Clone)]
pub struct VolumeMount {
    pub volume_id: String,
    pub path: String,
    pub read_only: bool,
    pub sub_path: Option<String>,
    pub background_commits: bool,
}

pub(crate) struct Mounted {
    volumes: Volumes,
    /// As the container starts with them.
    first: Vec<Mount>,
    /// A mount inside another comes after it.
    places: Arc<Mutex<Vec<Place>>>,
}

struct Place {
    volumes: Volumes,
    spec: VolumeMount,
    view: View,
    state: State,
    /// Holds the ledger of what has been committed from this view.
    scratch: Option<TempDir>,
    warned_of_depth: bool,
}

/// What an overlay lies on.
struct View {
    layers: Vec<PathBuf>,
    _generation: Generation,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Attached,
    /// A reload has unmounted it, and its last writes are yet to be committed.
    Detached,
    /// Its upper directory shares files with the volume, and is of no more use.
    Spent,
}

#[derive(Clone, Copy, PartialEq)]
enum Occasion {
    Asked,
    Background,
}

impl VolumeMount {
    fn folder(&self) -> &str {
        self.sub_path.as_deref().unwrap_or_default()
    }

    fn lies_in(&self, other: &Self) -> bool {
        Path::new(&self.path).starts_with(&other.path)
    }
}

/// Puts each mount before those inside it.
fn checked(mounts: &[VolumeMount]) -> Result<Vec<VolumeMount>> {
    if mounts.len() > MAX_MOUNTS {
        let problem = format!("A container mounts at most {MAX_MOUNTS} volumes.");
        return Err(Error::Invalid(problem + " Use folders of one volume."));
    }
    let mut mounts = mounts.to_vec();
    mounts.sort_by(|left, right| Path::new(&left.path).cmp(Path::new(&right.path)));
    for (index, mount) in mounts.iter().enumerate() {
        parse_path(mount.folder())?;
        let path = Path::new(&mount.path);
        let outer = mounts[..index].iter().rfind(|outer| mount.lies_in(outer));
        let problem = if !path.is_absolute() || path.file_name().is_none() {
            "give an absolute path below the root"
        } else if path.components().any(|part| part == Component::ParentDir) {
            "give a path without `..`"
        } else if parse_path(&mount.path).is_err() {
            "the path is too long, or holds a NUL"
        } else if outer.is_some_and(|outer| outer.lies_in(mount)) {
            "another volume is mounted there"
        } else if outer.is_some_and(|outer| outer.read_only) {
            "it lies in a read-only volume"
        } else {
            continue;
        };
        return Err(Error::Invalid(format!(
            "Cannot mount a volume at {}: {problem}.",
            quoted(&mount.path)
        )));
    }
    Ok(mounts)
}

impl Volumes {
    /// Fixes what a container will see: the state last committed.
    pub(crate) async fn mount(&self, mounts: &[VolumeMount]) -> Result<Mounted> {
        let mut places = Vec::new();
        for spec in checked(mounts)? {
            places.push(Place {
                volumes: self.clone(),
                view: self.view(&spec).await?,
                spec,
                state: State::Attached,
                scratch: None,
                warned_of_depth: false,
            });
        }
        Ok(Mounted {
            volumes: self.clone(),
            first: places.iter().map(Place::mount).collect(),
            places: Arc::new(Mutex::new(places)),
        })
    }

    async fn view(&self, spec: &VolumeMount) -> Result<View> {
        let head = self.head(&spec.volume_id).await?;
        self.0.used.lock().insert(spec.volume_id.clone());
        let layers = match spec.sub_path.clone() {
            Some(path) => {
                self.job(head.tree.clone(), Job::Narrow { path }, None)
                    .await?
            }
            None => head.tree.paths(),
        };
        Ok(View {
            layers,
            _generation: head,
        })
    }
}

impl Mounted {
    pub fn mounts(&self) -> Vec<Mount> {
        self.first.clone()
    }

    pub fn is_at(&self, path: &str) -> bool {
        self.first
            .iter()
            .any(|mount| Path::new(&mount.target) == Path::new(path))
    }

    /// Commits every volume. For a container that has ended this is the last commit.
    pub async fn commit(&self, container: &Container) -> Result<()> {
        let committed = self.commit_all(container, Occasion::Asked).await;
        committed.map(drop)
    }

    pub async fn commit_one(&self, container: &Container, id: &str) -> Result<()> {
        let (container, id) = (container.clone(), id.to_owned());
        self.exclusively(|mut places| async move {
            for index in chosen(&places, Some(&id))? {
                places[index].commit(&container).await?;
            }
            Ok(())
        })
        .await
    }

    /// Commits, and then shows what others have committed: of one volume, or of all.
    pub async fn reload(&self, container: &Container, id: Option<&str>) -> Result<()> {
        let (container, id) = (container.clone(), id.map(str::to_owned));
        self.exclusively(|mut places| async move { reload(&mut places, &container, id.as_deref()).await })
            .await
    }

    /// Runs until it is dropped.
    pub async fn commit_in_background(&self, container: &Container) {
        let (mut pause, mut failing) = (BACKGROUND_PAUSE, false);
        while !self.first.is_empty() {
            tokio::time::sleep(pause).await;
            let outcome = self.commit_all(container, Occasion::Background).await;
            if let Some(error) = outcome.as_ref().err().filter(|_| !failing) {
                tracing::warn!("a background commit failed, and will be tried again: {error}");
            }
            failing = outcome.is_err();
            pause = BACKGROUND_PAUSE.max(outcome.unwrap_or_default());
        }
    }

    /// One volume's failure does not keep the others from being committed. Returns how long to rest.
    async fn commit_all(&self, container: &Container, occasion: Occasion) -> Result<Duration> {
        if self.first.is_empty() {
            return Ok(Duration::ZERO);
        }
        let container = container.clone();
        self.exclusively(|mut places| async move {
            let mut outcome = Ok(Duration::ZERO);
            for place in places.iter_mut() {
                place.volumes.heartbeat(&place.spec.volume_id);
                if occasion == Occasion::Background && !place.spec.background_commits {
                    continue;
                }
                let committed = place.commit(&container).await;
                if committed.is_ok() || !place.is_of_deleted_volume().await {
                    outcome = outcome.and_then(|rest| Ok(rest.max(committed?)));
                }
            }
            outcome
        })
        .await
    }

    /// Runs to its end even if the caller is cancelled: a commit that was made but not noted in
    /// the ledger would be made again, over what others have committed since.
    async fn exclusively<T, F>(&self, work: impl FnOnce(Places) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let places = self.places.clone().lock_owned().await;
        self.volumes.0.tasks.spawn(work(places)).await?
    }
}

type Places = tokio::sync::OwnedMutexGuard<Vec<Place>>;

/// The indexes of one volume's mounts and of those inside them, or of all.
fn chosen(places: &[Place], id: Option<&str>) -> Result<Vec<usize>> {
    let named = |place: &&Place| id.is_none_or(|id| place.spec.volume_id == id);
    let within = |&index: &usize| {
        let mut outer = places.iter().filter(named);
        outer.any(|outer| places[index].spec.lies_in(&outer.spec))
    };
    let chosen: Vec<_> = (0..places.len()).filter(within).collect();
    match id {
        Some(id) if chosen.is_empty() => Err(Error::Conflict(format!(
            "Volume {id:.80} is not mounted in this container. Add it to `volumes=`."
        ))),
        _ => Ok(chosen),
    }
}

async fn reload(places: &mut [Place], container: &Container, id: Option<&str>) -> Result<()> {
    let chosen = chosen(places, id)?;
    // While all is still mounted, so that a failure changes nothing and the gap below is short.
    for &index in &chosen {
        let place = &mut places[index];
        place.volumes.get(&place.spec.volume_id).await?;
        place.commit(container).await?;
    }
    let mut outcome = Ok(());
    for &index in chosen.iter().rev() {
        outcome = places[index].detach(container).await;
        if outcome.is_err() {
            break;
        }
    }
    for &index in &chosen {
        if places[index].state != State::Attached {
            outcome = outcome.and(places[index].attach_newest(container).await);
        }
    }
    outcome
}

impl Place {
    fn mount(&self) -> Mount {
        Mount {
            target: self.spec.path.clone(),
            layers: self.view.layers.clone(),
            read_only: self.spec.read_only,
            guarded: true,
            refuse_hard_links: false,
        }
    }

    /// Returns how long to rest before the next background commit.
    async fn commit(&mut self, container: &Container) -> Result<Duration> {
        let directory = container.mount_changes(&self.spec.path);
        let Some(directory) = directory.filter(|_| self.state != State::Spent) else {
            return Ok(Duration::ZERO);
        };
        if self.spec.read_only || (self.scratch.is_none() && is_empty(&directory)) {
            return Ok(Duration::ZERO);
        }
        let has_ended = container.gone().now_or_never().is_some();
        let is_mounted = !has_ended && self.state == State::Attached;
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
            .volumes
            .change(&self.spec.volume_id, Change::Upper(upper))
            .await?;
        if !is_mounted {
            self.state = State::Spent;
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
        let found = self.volumes.get(&self.spec.volume_id).await;
        matches!(found, Err(Error::NotFound(_)))
    }

    fn scratch(&mut self) -> Result<PathBuf> {
        let made = self.scratch.take().map(Ok).unwrap_or_else(|| {
            let parent = &self.volumes.0.scratch;
            std::fs::create_dir_all(parent).and_then(|()| TempDir::new_in(parent))
        });
        let made = made.map_err(Error::during("making a scratch folder"))?;
        Ok(self.scratch.insert(made).path().to_owned())
    }

    async fn detach(&mut self, container: &Container) -> Result<()> {
        if self.state != State::Attached {
            return Ok(());
        }
        match container.unmount(&self.spec.path).await {
            // The Python SDK looks for these first words.
            Err(busy @ sandlot_runtime::Error::Busy(_)) => Err(Error::Conflict(format!(
                "there are open files preventing the operation: {busy}"
            ))),
            detached => {
                detached?;
                self.state = State::Detached;
                Ok(())
            }
        }
    }

    /// If the newest state cannot be had, the place stays empty until a reload succeeds.
    async fn attach_newest(&mut self, container: &Container) -> Result<()> {
        self.commit(container).await?;
        self.state = State::Spent;
        (self.view, self.scratch) = (self.volumes.view(&self.spec).await?, None);
        container.mount(self.mount()).await?;
        self.state = State::Attached;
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
