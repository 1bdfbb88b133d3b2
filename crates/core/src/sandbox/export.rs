//! Moves chosen sandboxes' records, output and files from a fresh daemon's folder into the home.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use sandlot_home::unless_missing;

use super::Context;
use crate::ids::SandboxId;
use crate::records::Records;
use crate::{Error, Result, kept, output};

/// Call it once the sandboxes have ended, and their last saves are done.
pub(super) async fn to_home(context: &Context, ids: Vec<SandboxId>) -> Result<()> {
    if ids.is_empty() {
        return Ok(());
    }
    let (home, own) = (&context.config.home, context.records.folder());
    let records = Records::create(home).await?;
    for id in ids {
        let moves =
            [output::folder, kept::folder].map(|folder| (folder(own, &id), folder(home, &id)));
        let moved = tokio::task::spawn_blocking(move || {
            moves
                .iter()
                .try_for_each(|(from, to)| move_folder(from, to))
        });
        moved
            .await?
            .map_err(Error::during(format!("moving what is kept of {id}")))?;
        records.save(context.records.get(&id).await?.into()).await?;
    }
    Ok(())
}

fn move_folder(from: &Path, to: &Path) -> std::io::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(to.parent().unwrap_or(to))?;
    unless_missing(fs::rename(from, to)).map(drop)
}
