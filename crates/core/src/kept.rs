//! The files of sandboxes that have ended, kept for `sandlot shell`, `cp` and `diff`.
//!
//! Each has a folder with the container's changes, and a note of what those lay on. They keep no
//! image alive, so that deleting one frees it as it would otherwise.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandlot_home::{Durability, Lease, unless_missing};
use sandlot_image::{Image, Images, LayerList, Layers};
use sandlot_runtime::TreeJobs;
use sandlot_tree::{Request, Target, Usage};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use crate::ids::SandboxId;
use crate::{Error, Result};

const KEPT_FOR: Duration = Duration::from_hours(72);
const MOST_BYTES: u64 = 10 << 30;
const MOST_SANDBOXES: usize = 2000;
/// The disk is low when less than this is free, or than a tenth of a small disk.
const LOW_DISK_BYTES: u64 = 1 << 30;
/// What a file takes beside its data.
const ENTRY_BYTES: u64 = 4 << 10;
/// Its name has the format's version.
pub(crate) const FOLDER: &str = "kept-v1";
const NOTE: &str = "note.json";
const CHANGES: &str = "changes";

#[derive(Serialize, Deserialize)]
struct Note {
    image_id: String,
    local_files: LayerList,
    /// The mapping of user ids that its files' owners come from.
    owners: String,
    bytes: u64,
}

pub(crate) struct KeptFiles {
    root: PathBuf,
    jobs: TreeJobs,
    images: Images,
}

/// The root filesystem that a sandbox had at its end. It is not pruned while this lives.
pub(crate) struct KeptRoot {
    pub image: Image,
    pub local_files: Layers,
    pub changes: PathBuf,
    _lease: Lease,
}

/// The folder of a sandbox's kept files, given the folder of its record.
pub(crate) fn folder(state: &Path, id: &SandboxId) -> PathBuf {
    state.join(FOLDER).join(id.file_name())
}

impl KeptFiles {
    pub fn new(state: &Path, jobs: TreeJobs, images: Images) -> Self {
        let root = state.join(FOLDER);
        Self { root, jobs, images }
    }

    /// Takes the changes of a container in which nothing runs any more, by a rename if it can.
    pub async fn keep(
        &self,
        id: &SandboxId,
        image_id: &str,
        local_files: &Layers,
        upper: PathBuf,
    ) -> Result<()> {
        let failed = || Error::during::<io::Error>("keeping its files");
        let folder = self.root.join(id.file_name());
        let made = folder.clone();
        let make = move || {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&made)?;
            sandlot_home::stop_inheritance(&made)?;
            Lease::shared(&made)
        };
        let _lease = spawn_blocking(make).await?.map_err(failed())?;
        let target = Target {
            into: folder.join(CHANGES),
            lowers: Vec::new(),
            limits: Default::default(),
        };
        let usage: Usage = self
            .jobs
            .run(&Request::Keep { upper, target }, None, None)
            .await?;
        let note = serde_json::to_vec(&Note {
            image_id: image_id.to_owned(),
            local_files: local_files.list(),
            owners: self.jobs.identity().key(),
            bytes: usage.bytes + usage.entries * ENTRY_BYTES,
        })?;
        let write = move || Durability::Volatile.write(&folder.join(NOTE), &note);
        spawn_blocking(write).await?.map_err(failed())
    }

    /// `None` if they were never kept, or have been pruned.
    pub async fn open(&self, id: &SandboxId) -> Result<Option<KeptRoot>> {
        let folder = self.root.join(id.file_name());
        let changes = folder.join(CHANGES);
        let open = move || io::Result::Ok(Lease::shared(&folder)?.zip(read_note(&folder)));
        let opened = spawn_blocking(open).await?;
        let Some((_lease, note)) = opened.map_err(Error::during("opening kept files"))? else {
            return Ok(None);
        };
        let gone = |what: String| {
            Error::NotFound(format!(
                "The files of {id} cannot be opened: {what}. Run the sandbox again."
            ))
        };
        if note.owners != self.jobs.identity().key() {
            return Err(gone(
                "they were kept under another mapping of user ids".into(),
            ));
        }
        let image = match self.images.get(&note.image_id).await.map_err(Error::from) {
            Err(Error::NotFound(_)) => {
                return Err(gone(format!(
                    "its image {} has been removed",
                    note.image_id
                )));
            }
            image => image?,
        };
        let local_files = self.images.layers().open_list(note.local_files).await?;
        Ok(Some(KeptRoot {
            image,
            local_files: local_files
                .ok_or_else(|| gone("the local files of its image have been pruned".into()))?,
            changes,
            _lease,
        }))
    }

    /// Removes the oldest, until the rest are within the bounds and the disk is not low.
    pub async fn prune(&self) -> Result<()> {
        let root = self.root.clone();
        let surplus = spawn_blocking(move || surplus(&root)).await?;
        for folder in surplus.map_err(Error::during("listing kept files"))? {
            let taken = folder.clone();
            // Without its note, a folder that is half removed is never opened.
            let take = move || {
                let lease = Lease::exclusive(&taken).ok()??;
                unless_missing(fs::remove_file(taken.join(NOTE)))
                    .ok()
                    .map(|_| lease)
            };
            if let Some(_lease) = spawn_blocking(take).await? {
                self.jobs.remove(&folder).await?;
            }
        }
        Ok(())
    }

    /// Cheap enough to call often.
    pub async fn prune_if_disk_is_low(&self) -> Result<()> {
        let root = self.root.clone();
        match spawn_blocking(move || disk_shortfall(&root)).await? {
            0 => Ok(()),
            _ => self.prune().await,
        }
    }
}

/// How many sandboxes' files a home keeps, and their size. Blocks.
pub fn space(home: &Path) -> io::Result<(usize, u64)> {
    let all = list(&home.join(FOLDER))?;
    Ok((all.len(), all.iter().filter_map(|it| it.bytes).sum()))
}

fn read_note(folder: &Path) -> Option<Note> {
    serde_json::from_slice(&fs::read(folder.join(NOTE)).ok()?).ok()
}

/// How much must be freed for the disk not to be low.
fn disk_shortfall(root: &Path) -> u64 {
    rustix::fs::statvfs(root).map_or(0, |disk| {
        let wanted = LOW_DISK_BYTES.min(disk.f_blocks * disk.f_frsize / 10);
        wanted.saturating_sub(disk.f_bavail * disk.f_frsize)
    })
}

struct Listed {
    folder: PathBuf,
    age: Duration,
    /// `None` without a note.
    bytes: Option<u64>,
}

fn list(root: &Path) -> io::Result<Vec<Listed>> {
    let entries = unless_missing(fs::read_dir(root))?
        .into_iter()
        .flatten()
        .flatten();
    let ours = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"sb-"));
    let listed = ours.filter_map(|entry| {
        Some(Listed {
            age: entry
                .metadata()
                .ok()?
                .modified()
                .ok()?
                .elapsed()
                .unwrap_or_default(),
            bytes: read_note(&entry.path()).map(|note| note.bytes),
            folder: entry.path(),
        })
    });
    Ok(listed.collect())
}

fn surplus(root: &Path) -> io::Result<Vec<PathBuf>> {
    Ok(choose(list(root)?, disk_shortfall(root)))
}

fn choose(mut all: Vec<Listed>, shortfall: u64) -> Vec<PathBuf> {
    all.sort_by_key(|it| it.age);
    let total: u64 = all.iter().filter_map(|it| it.bytes).sum();
    let most_bytes = MOST_BYTES.min(total.saturating_sub(shortfall));
    let (mut count, mut bytes) = (0, 0);
    all.retain(|it| match it.bytes {
        // One without a note is being made, unless its daemon died over it.
        None => it.age > Duration::from_secs(60) || shortfall > 0,
        // One that is too large by itself must not push out all the others.
        Some(own) if own > MOST_BYTES => true,
        Some(own) => {
            (count, bytes) = (count + 1, bytes + own);
            it.age > KEPT_FOR || count > MOST_SANDBOXES || bytes > most_bytes
        }
    });
    all.into_iter().map(|it| it.folder).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of these, each with its age in hours and its size in GiB, are removed.
    fn removed(all: &[(u64, Option<u64>)], shortfall: u64) -> String {
        let listed = all.iter().zip('a'..).map(|(&(hours, size), name)| Listed {
            folder: name.to_string().into(),
            age: Duration::from_hours(hours),
            bytes: size.map(|size| size << 30),
        });
        choose(listed.collect(), shortfall)
            .iter()
            .map(|it| it.display().to_string())
            .collect()
    }

    #[test]
    fn the_oldest_go_by_age_by_size_and_for_a_low_disk() {
        assert_eq!(removed(&[(71, Some(1)), (73, Some(0))], 0), "b");
        assert_eq!(removed(&[(3, Some(4)), (1, Some(4)), (2, Some(4))], 0), "a");
        assert_eq!(removed(&[(1, Some(11)), (2, Some(4))], 0), "a");
        assert_eq!(
            removed(&[(1, Some(1)), (2, Some(1)), (3, Some(1))], (1 << 30) + 1),
            "bc"
        );
        assert_eq!(removed(&[(0, None), (1, None)], 0), "b");
    }
}
