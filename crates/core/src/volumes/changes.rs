//! The one way in which a volume changes: a tree job under the volume's lock, then a rename.

use sandlot_runtime::Identity;
use sandlot_tree::volume::{Change, Changed, Job};

use super::Volumes;
use super::folder::Generation;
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

    /// Returns how many names lay too deep to be taken.
    pub(super) async fn change(&self, id: &str, change: Change) -> Result<u64> {
        self.head(id).await?;
        self.commit(id, change).await
    }

    async fn commit(&self, id: &str, change: Change) -> Result<u64> {
        let volume = self.get(id).await?;
        let folder = self.folder(&volume.id);
        let turn = folder.turn().await?;
        let head = folder.head().await?;
        let (name, durable) = (ids::random(16), !self.0.fresh && volume.name.is_some());
        let job = Job::Change {
            change,
            name: name.clone(),
            durable,
        };
        let outcome = async {
            let changed: Changed = self.job(head.tree.clone(), job, None).await?;
            let wrote = changed.layers.is_some();
            if let Some(layers) = changed.layers {
                let owners = self.0.runtime.identity().key();
                turn.publish(name, owners, layers, durable).await?;
            }
            Ok((wrote, changed.too_deep))
        };
        let outcome = outcome.await;
        drop(head);
        // A job that failed may have left half a layer.
        if !matches!(outcome, Ok((false, _))) {
            self.sweep_later(volume.id);
        }
        outcome.map(|(_, too_deep)| too_deep)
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
