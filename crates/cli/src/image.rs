//! `sandlot image`: works on the home's store directly, with or without a running daemon.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::bail;
use bytesize::ByteSize;
use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGTERM};
use sandlot_core::Core;
use sandlot_core::report::words::count;
use sandlot_image::{Image, Listed, Origin, Prune, Pruned};

use crate::options::StoreOptions;
use crate::signals::Signals;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    store: StoreOptions,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Store a root filesystem tar, a `docker save` archive or an OCI archive under a tag
    Import {
        /// The name that Image.from_registry and FROM will find it by
        tag: String,
        /// Plain, gzip, zstd, bzip2 or xz. `-` reads standard input
        file: PathBuf,
    },
    /// Fetch images from their registries, or make their stand-ins
    Pull {
        #[arg(required = true, value_name = "TAG")]
        tags: Vec<String>,
    },
    /// Show the stored images
    List {
        /// Also show the build cache and other images without a tag
        #[arg(long, short)]
        all: bool,
        /// Print one JSON array
        #[arg(long)]
        json: bool,
    },
    /// Give an image another tag
    Tag {
        /// A tag or an image id
        source: String,
        tag: String,
    },
    /// Write all images, with the build cache, to one file
    Save { file: PathBuf },
    /// Add the images of a file that `image save` wrote
    Load {
        /// `-` reads standard input
        file: PathBuf,
    },
    /// Remove tags, or images by id. `image prune` then frees the space
    Remove {
        #[arg(required = true, value_name = "TAG|ID")]
        names: Vec<String>,
    },
    /// Free the space of what no image, deployed app or running sandbox needs
    Prune {
        /// Also drop stand-ins, the build cache and uploaded files
        #[arg(long, short)]
        all: bool,
    },
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut signals = Signals::catch(&[SIGHUP, SIGINT, SIGTERM])?;
    let core = Core::open(args.store.config()?, 0).await?;
    let outcome = tokio::select! {
        outcome = args.action.perform(&core) => outcome,
        caught = signals.next() => Err(anyhow::anyhow!("stopped by {}", caught.signal)),
    };
    core.shutdown().await;
    // A reader such as `head` may leave early.
    match std::io::stdout().write_all(outcome?.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

impl Action {
    /// Returns what to print.
    async fn perform(self, core: &Core) -> anyhow::Result<String> {
        let images = core.images();
        Ok(match self {
            Self::Import { tag, file } => id_line(&images.import(&tag, &or_stdin(file)).await?),
            Self::Pull { tags } => {
                let mut ids = String::new();
                for tag in tags {
                    ids += &id_line(&images.pull(&tag).await?);
                }
                ids
            }
            Self::List { all, json } => {
                let mut listed = images.list().await?;
                listed.retain(|line| all || line.tag.is_some() || line.origin == Origin::Snapshot);
                match json {
                    true => serde_json::to_string_pretty(&listed)? + "\n",
                    false => table(&listed),
                }
            }
            Self::Tag { source, tag } => id_line(&images.tag(&source, &tag).await?),
            Self::Save { file } => {
                if file.as_os_str() == "-" {
                    bail!("`image save` writes a file, not standard output; give it a path");
                }
                format!("Saved {}.\n", count(images.save(&file).await?, "image"))
            }
            Self::Load { file } => {
                format!(
                    "Loaded {}.\n",
                    count(images.load(&or_stdin(file)).await?, "image")
                )
            }
            Self::Remove { names } => {
                for name in names {
                    images.remove(&name).await?;
                }
                String::new()
            }
            Self::Prune { all } => {
                let prune = if all { Prune::All } else { Prune::Unused };
                let needed = sandlot_server::needs_of_deployed_apps(core).await?;
                let Pruned {
                    images,
                    layers,
                    bytes,
                } = images.prune(prune, needed).await?;
                let (images, layers) = (count(images, "image"), count(layers, "layer"));
                format!(
                    "Removed {images} and {layers}, which freed {}.\n",
                    ByteSize(bytes)
                )
            }
        })
    }
}

fn or_stdin(file: PathBuf) -> PathBuf {
    if file.as_os_str() == "-" {
        "/dev/stdin".into()
    } else {
        file
    }
}

/// Also warns of the stand-ins in the image.
fn id_line(image: &Image) -> String {
    for sentence in &image.stand_ins {
        tracing::warn!("{sentence}");
    }
    format!("{}\n", image.id)
}

fn table(listed: &[Listed]) -> String {
    let tags = listed.iter().flat_map(|line| &line.tag);
    let width = tags.map(String::len).max().unwrap_or(0).max(3);
    let row = |[tag, id, origin, size, created]: [&str; 5]| {
        format!("{tag:width$}  {id:25}  {origin:8}  {size:>10}  {created}\n")
    };
    let mut table = row(["TAG", "ID", "ORIGIN", "SIZE", "CREATED"]);
    for line in listed {
        let created = UNIX_EPOCH + Duration::from_secs(line.created.min(u32::MAX.into()));
        table += &row([
            line.tag.as_deref().unwrap_or("-"),
            &line.id,
            line.origin.name(),
            &ByteSize(line.size_bytes).to_string(),
            &humantime::format_rfc3339_seconds(created).to_string(),
        ]);
    }
    table
}
