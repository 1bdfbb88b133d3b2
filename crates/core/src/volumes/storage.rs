//! Volumes' files. The one way in which they change is a tree job under the volume's lock, then a rename.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use sandlot_home::{Durability, Heartbeats};
use sandlot_runtime::{Identity, TreeJobs};
use sandlot_tree::Request;
use sandlot_tree::volume::{Change, Changed, Job, Tree};
use serde::de::DeserializeOwned;

use super::folder::{Folder, Generation, Label, NewGeneration};
use super::sweeper::Sweeper;
use super::{Volume, check_exists};
use crate::store::{Catalog, Object};
use crate::{Error, Result, ids};

pub(super) struct Storage {
    pub catalog: Catalog<Volume>,
    pub heartbeats: Heartbeats,
    pub jobs: TreeJobs,
    pub sweeper: Arc<Sweeper>,
    /// Holds a folder for each volume that has been written to.
    pub root: PathBuf,
    /// This daemon's own.
    pub scratch: PathBuf,
    /// Volatile under `--fresh`.
    pub durability: Durability,
}

impl Storage {
    /// Any use of an ephemeral volume keeps it.
    pub async fn get(&self, id: &str) -> Result<Object<Volume>> {
        self.heartbeats.beat(id);
        let volume = self.catalog.get(id).await?;
        check_exists(&volume)?;
        Ok(volume)
    }

    /// `id` becomes a file name, so it must come from the catalog.
    pub fn folder(&self, id: &str) -> Folder {
        Folder::at(self.root.join(id))
    }

    pub async fn job<A: DeserializeOwned>(
        &self,
        tree: Tree,
        job: Job,
        stdout: Option<OwnedFd>,
    ) -> Result<A> {
        let request = Request::Volume { tree, job };
        let answer = self.jobs.run(&request, None, stdout).await;
        answer.map_err(|error| match error {
            sandlot_runtime::Error::Tree(failure) => failure.into(),
            other => other.into(),
        })
    }

    /// The newest generation, fit for this daemon's containers.
    pub async fn head(&self, id: &str) -> Result<Generation> {
        let folder = self.folder(&self.get(id).await?.id);
        let head = folder.head().await?;
        if self.owns(id, &head)? {
            return Ok(head);
        }
        self.commit(id, Change::Reown).await?;
        folder.head().await
    }

    pub async fn change(&self, id: &str, change: Change) -> Result<Changed> {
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
            Some(_) => self.durability,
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
                    owners: self.jobs.identity().key(),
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
            self.sweeper.sweep_later(volume.id);
        }
        outcome
    }

    /// Whether its files have this daemon's ids. An error if they cannot be given them.
    fn owns(&self, id: &str, generation: &Generation) -> Result<bool> {
        let (theirs, ours) = (&generation.owners, self.jobs.identity().key());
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
