//! Gives a fresh daemon its own copy of the home's volumes. The files are hard links.

use sandlot_home::Durability;
use sandlot_tree::{Limits, Request, Target, Usage};

use super::Volumes;
use super::folder::{Folder, Label, NewGeneration};
use crate::Result;

/// The daemon's catalog must be a copy of the home's already.
pub(crate) async fn copy_from_home(volumes: &Volumes) -> Result<()> {
    let storage = &volumes.storage;
    for volume in storage.catalog.all().await? {
        let source = Folder::at(volumes.home.join("volumes").join(&volume.id));
        if volume.name.is_none() {
            continue;
        }
        let head = source.head().await?;
        if head.name.is_empty() {
            continue;
        }
        let folder = storage.folder(&volume.id);
        let (lock, layers) = (folder.lock().await?, folder.head().await?.tree.folder);
        for (layer, path) in head.tree.layers.iter().zip(head.tree.paths()) {
            let target = Target {
                into: layers.join(&layer.name),
                lowers: Vec::new(),
                limits: Limits::default(),
            };
            let request = Request::Link {
                layer: path,
                target,
            };
            storage.jobs.run::<Usage>(&request, None, None).await?;
        }
        let copy = NewGeneration {
            name: head.name.clone(),
            owners: head.owners.clone(),
            layers: head.tree.layers.clone(),
            label: Label {
                environment: volume.environment,
                name: volume.name,
                version: volume.body.version,
            },
        };
        lock.publish(copy, Durability::Volatile).await?;
    }
    Ok(())
}
