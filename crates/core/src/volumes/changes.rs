//! The one way in which a volume changes: a tree job under the volume's lock, then a rename.

use sandlot_home::Durability;
use sandlot_runtime::Identity;
use sandlot_tree::volume::{Change, Changed, Job};

use super::Volumes;
use super::folder::{Generation, Label, NewGeneration};
use crate::{Error, Result, ids};

impl Volumes {
    pub async fn remove(&self, id: &str, path: String, recursive: bool) -> Result<()> {
        self.change(id, Change::Remove { path, recursive })
            .await
            .map(drop)
    }

    pub async fn copy(
        &self,
        id: &str,
        sources: Vec<String>,
        destination: String,
        recursive: bool,
    ) -> Result<()> {
        let copy = Change::Copy {
            sources,
            destination,
            recursive,
        };
        self.change(id, copy).await.map(drop)
    }

    /// The newest generation, fit for this daemon's containers.
    pub(super) async fn head(&self, id: &str) -> Result<Generation> {
        let folder = self.folder(&self.get(id).await?.id);
        let head = folder.head().await?;
        if self.owns(id, &head)? {
            return Ok(head);
        }
        self.commit(id, Change::Reown).await?;
        folder.head().await
    }

    pub(super) async fn change(&self, id: &str, change: Change) -> Result<Changed> {
        self.head(id).await?;
        self.commit(id, change).await
    }

    async fn commit(&self, id: &str, change: Change) -> Result<Changed> {
        let folder = self.folder(&self.get(id).await?.id);
        let lock = folder.lock().await?;
        let volume = match self.get(id).await {
            Ok(volume) => volume,
            // It was deleted meanwhile, and taking the lock may have made its folder again.
            Err(error) => return lock.remove_if_empty().await.and(Err(error)),
        };
        let durability = match volume.name {
            Some(_) => self.0.durability,
            None => Durability::Volatile,
        };
        let outcome = async {
            let (head, name) = (folder.head().await?, ids::random(16));
            let job = Job::Change {
                change,
                name: name.clone(),
                durable: durability == Durability::Durable,
            };
            let changed: Changed = self.job(head.tree.clone(), job, None).await?;
            if let Some(layers) = changed.layers.clone() {
                let generation = NewGeneration {
                    name,
                    owners: self.0.runtime.identity().key(),
                    layers,
                    label: Label {
                        environment: volume.environment,
                        name: volume.name,
                        version: volume.body.version,
                    },
                };
                lock.publish(generation, durability).await?;
            }
            Ok(changed)
        };
        let outcome = outcome.await;
        // A job that failed may have left half a layer.
        if !matches!(outcome, Ok(Changed { layers: None, .. })) {
            self.sweep_later(volume.id);
        }
        outcome
    }

    /// Whether its files have this daemon's ids. An error if they cannot be given them.
    fn owns(&self, id: &str, generation: &Generation) -> Result<bool> {
        let (theirs, ours) = (&generation.owners, self.0.runtime.identity().key());
        if theirs.is_empty() || *theirs == ours {
            return Ok(true);
        }
        // A user who has since been given subordinate ids can still reach their own files.
        if *theirs == (Identity::Single { why: String::new() }).key() {
            return Ok(false);
        }
        Err(Error::Conflict(format!(
            "Volume {id} was written with the id map {theirs}, and this daemon has {ours}. \
             Run sandlot as the same user with the same subordinate ids, or use another --home."
        )))
    }
}
