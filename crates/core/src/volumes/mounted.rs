//! The volumes of one container: what it sees of them, and when its writes are committed.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use sandlot_runtime::{Container, Mount};
use sandlot_tree::volume::{Activity, Change, Job, MAX_DEPTH, Upper, parse_path};
use tempfile::TempDir;
use tokio::sync::Mutex;

use super::Volumes;
use super::folder::Generation;
use crate::text::quoted;
use crate::{Error, Result};

const BACKGROUND_PAUSE: Duration = Duration::from_secs(2);
/// After a slow commit, the pause is this many times as long as the commit took.
const BACKGROUND_REST: u32 = 5;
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
        self.commit_all(container, Activity::Asked).await
    }

    pub async fn commit_one(&self, container: &Container, id: &str) -> Result<()> {
        let (container, id) = (container.clone(), id.to_owned());
        self.alone(|mut places| async move {
            for index in chosen(&places, Some(&id))? {
                places[index].commit(&container, Activity::Asked).await?;
            }
            Ok(())
        })
        .await
    }

    /// Commits, and then shows what others have committed: of one volume, or of all.
    pub async fn reload(&self, container: &Container, id: Option<&str>) -> Result<()> {
        let (container, id) = (container.clone(), id.map(str::to_owned));
        self.alone(|mut places| async move { reload(&mut places, &container, id.as_deref()).await })
            .await
    }

    /// Runs until it is dropped.
    pub async fn commit_in_background(&self, container: &Container) {
        let (mut pause, mut failing) = (BACKGROUND_PAUSE, false);
        while !self.first.is_empty() {
            tokio::time::sleep(pause).await;
            let began = Instant::now();
            let outcome = self.commit_all(container, Activity::Background).await;
            if let Some(error) = outcome.as_ref().err().filter(|_| !failing) {
                tracing::warn!("a background commit failed, and will be tried again: {error}");
            }
            failing = outcome.is_err();
            pause = BACKGROUND_PAUSE.max(began.elapsed() * BACKGROUND_REST);
        }
    }

    /// One volume's failure does not keep the others from being committed.
    async fn commit_all(&self, container: &Container, activity: Activity) -> Result<()> {
        if self.first.is_empty() {
            return Ok(());
        }
        let container = container.clone();
        self.alone(|mut places| async move {
            let mut outcome = Ok(());
            for place in places.iter_mut() {
                let committed = place.commit(&container, activity).await;
                if !place.is_of_deleted_volume(&committed).await {
                    outcome = outcome.and(committed);
                }
            }
            outcome
        })
        .await
    }

    /// Runs to its end even if the caller is cancelled: a commit that was made but not noted in
    /// the ledger would be made again, over what others have committed since.
    async fn alone<F>(&self, work: impl FnOnce(Places) -> F) -> Result<()>
    where
        F: Future<Output = Result<()>> + Send + 'static,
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
        place.commit(container, Activity::Asked).await?;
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

    async fn commit(&mut self, container: &Container, asked: Activity) -> Result<()> {
        self.volumes.heartbeat(&self.spec.volume_id);
        if asked == Activity::Background && !self.spec.background_commits {
            return Ok(());
        }
        let directory = container.mount_changes(&self.spec.path);
        let Some(directory) = directory.filter(|_| self.state != State::Spent) else {
            return Ok(());
        };
        if self.spec.read_only || (self.scratch.is_none() && is_empty(&directory)) {
            return Ok(());
        }
        let has_ended = container.gone().now_or_never().is_some();
        let activity = match has_ended || self.state == State::Detached {
            true => Activity::Unmounted,
            false => asked,
        };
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
            activity,
        };
        let too_deep = self
            .volumes
            .change(&self.spec.volume_id, Change::Upper(upper))
            .await?;
        if activity == Activity::Unmounted {
            self.state = State::Spent;
        } else if next_ledger.exists() {
            std::fs::rename(next_ledger, ledger).map_err(Error::during("noting a commit"))?;
        }
        if too_deep > 0 && !std::mem::replace(&mut self.warned_of_depth, true) {
            tracing::warn!(
                "{} does not keep what lies more than {MAX_DEPTH} levels or 4,095 bytes deep in it",
                self.spec.volume_id
            );
        }
        Ok(())
    }

    async fn is_of_deleted_volume(&self, committed: &Result<()>) -> bool {
        committed.is_err()
            && matches!(
                self.volumes.get(&self.spec.volume_id).await,
                Err(Error::NotFound(_))
            )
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
        self.commit(container, Activity::Unmounted).await?;
        self.state = State::Spent;
        (self.view, self.scratch) = (self.volumes.view(&self.spec).await?, None);
        container.mount(self.mount()).await?;
        self.state = State::Attached;
        Ok(())
    }
}

/// Spares an idle container the tree job. An upper that the daemon cannot read counts as used.
fn is_empty(upper: &Path) -> bool {
    std::fs::read_dir(upper).is_ok_and(|mut entries| entries.next().is_none())
}
