//! `sandlot cp`. What the sandbox sends is untrusted: its names and links lead nowhere but into DEST.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use sandlot_proto::control::{Chunk, CopyOutRequest};

use super::Purpose;
use crate::inspect::locate::Target;
use crate::options::Home;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    home: Home,
    /// A sandbox's id or name, and a file or folder in it. Without an ID, the newest sandbox
    #[arg(value_name = "ID:PATH")]
    source: String,
    /// The path of the copy, or an existing folder to put it in
    #[arg(value_name = "DEST")]
    destination: PathBuf,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (id, path) = (args.source.split_once(':').filter(|(_, path)| !path.is_empty()))
        .context("name the source as ID:PATH, such as worker:/app/out.log; `sandlot cp` copies only out of a sandbox")?;
    let destination = destination(&args.destination, path)?;
    let parent = destination
        .parent()
        .filter(|it| *it != Path::new(""))
        .unwrap_or(Path::new("."));
    // The copy gets its name only once it is whole.
    let draft = tempfile::Builder::new()
        .prefix(".sandlot-cp-")
        .tempdir_in(parent);
    let draft = draft.with_context(|| format!("cannot write in {}", parent.display()))?;
    let target = Target {
        home: args.home,
        sandbox: Some(id.to_owned()).filter(|id| !id.is_empty()),
    };
    let (reader, mut writer) = io::pipe()?;
    let folder = draft.path().to_owned();
    let unpacked = tokio::task::spawn_blocking(move || sandlot_tree::unpack_named(reader, &folder));
    let received = super::with_daemon(&target, Purpose::Read, async move |daemon, sandbox_id| {
        let request = CopyOutRequest {
            sandbox_id,
            path: path.to_owned(),
        };
        let chunks = daemon.stream("CopyOut", request).await;
        let mut chunks = chunks.map_err(|status| daemon.error_for(status))?;
        while let Some(Chunk { data }) =
            chunks.message().await.map_err(|it| daemon.error_for(it))?
        {
            // If the unpacking has stopped, its own error says why.
            if writer.write_all(&data).is_err() {
                break;
            }
        }
        Ok(())
    });
    let (received, unpacked) = (received.await, unpacked.await?);
    received?;
    let unpacked = unpacked.with_context(|| format!("cannot write {}", destination.display()))?;
    fs::rename(unpacked, &destination).with_context(|| {
        format!(
            "cannot put the copy at {}; remove what is there, or choose another DEST",
            destination.display()
        )
    })
}

/// As with `cp`, an existing folder gets the copy under the source's name.
fn destination(given: &Path, source: &str) -> anyhow::Result<PathBuf> {
    // An earlier copy may have left a link here. With a slash after it, the user has chosen to follow it.
    let Ok(about) = fs::symlink_metadata(given) else {
        return Ok(given.to_owned());
    };
    if about.is_symlink() {
        bail!(
            "{0} is a link; to copy into the folder that it leads to, write {0}/",
            given.display()
        );
    }
    if !about.is_dir() {
        ensure!(
            about.is_file(),
            "{} is no file or folder; choose another DEST",
            given.display()
        );
        return Ok(given.to_owned());
    }
    let name = Path::new(source).file_name().with_context(|| {
        format!("{source} has no name to give the copy; choose a DEST that does not exist yet")
    })?;
    Ok(given.join(name))
}
