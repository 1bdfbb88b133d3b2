//! `sandlot image`: works on the home's store directly, with or without a running daemon.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::bail;
use bytesize::ByteSize;
use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGTERM};
use sandlot_core::report::words::count;
use sandlot_core::{Config, Core};
use sandlot_image::{Image, Listed, Origin, Prune, Pruned, Reference};

use crate::local_store::LocalStore;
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
    #[command(flatten)]
    Layers(LayerAction),
    #[command(flatten)]
    Records(RecordAction),
}

// These unpack, pack or build layers.
#[derive(clap::Subcommand)]
enum LayerAction {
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
    /// Give an image another tag
    Tag {
        /// A tag or an image id
        source: String,
        tag: String,
    },
    /// Write all images, with the build cache, to one file
    Save { file: PathBuf },
}

// These start no launcher, but to remove layers.
#[derive(clap::Subcommand)]
enum RecordAction {
    /// Show the stored images
    List {
        /// Also show the build cache and other images without a tag
        #[arg(long, short)]
        all: bool,
        /// Print one JSON array
        #[arg(long)]
        json: bool,
    },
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
        /// Also drop the build cache that has been unused for this long, such as 7d
        #[arg(long, env = "SANDLOT_OLDER_THAN", value_name = "DURATION", value_parser = humantime::parse_duration)]
        older_than: Option<Duration>,
        /// Also drop build cache, the least recently used first, until it fits in this size
        #[arg(long, env = "SANDLOT_KEEP_SIZE", value_name = "SIZE")]
        keep_size: Option<ByteSize>,
    },
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut signals = Signals::catch(&[SIGHUP, SIGINT, SIGTERM])?;
    let stopped = async {
        Err(anyhow::anyhow!(
            "stopped by {}",
            signals.next().await.signal
        ))
    };
    let (action, config) = (args.action, args.store.config()?);
    let outcome = match action {
        Action::Layers(action) => {
            let core = Core::open(config, 0, sandlot_server::function_api()).await?;
            let outcome = tokio::select! {
                outcome = with_layers(action, &core) => outcome,
                outcome = stopped => outcome,
            };
            core.shutdown().await;
            outcome
        }
        Action::Records(action) => {
            let store = LocalStore::open(&config).await?;
            let outcome = tokio::select! {
                outcome = with_records(action, &store, &config) => outcome,
                outcome = stopped => outcome,
            };
            store.close();
            outcome
        }
    };
    print(&outcome?)
}

pub fn print(text: &str) -> anyhow::Result<()> {
    // A reader such as `head` may leave early.
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Returns what to print.
async fn with_layers(action: LayerAction, core: &Core) -> anyhow::Result<String> {
    let images = core.images();
    Ok(match action {
        LayerAction::Import { tag, file } => {
            id_line(&sandlot_image::import(images, &tag, &or_stdin(file)).await?)
        }
        LayerAction::Pull { tags } => {
            let mut ids = String::new();
            for tag in tags {
                ids += &id_line(&core.builds().resolve(&tag, true).await?);
            }
            ids
        }
        LayerAction::Tag { source, tag } => {
            let tag: Reference = tag.parse()?;
            let image = match images.catalog().record(&source).await? {
                Some(_) => images.get(&source).await?,
                None => core.builds().resolve(&source, false).await?,
            };
            images.tag(&image.id, &tag).await?;
            id_line(&image)
        }
        LayerAction::Save { file } => {
            if file.as_os_str() == "-" {
                bail!("`image save` writes a file, not standard output; give it a path");
            }
            format!(
                "Saved {}.\n",
                count(sandlot_image::save(images, &file).await?, "image")
            )
        }
    })
}

/// Returns what to print.
async fn with_records(
    action: RecordAction,
    store: &LocalStore,
    config: &Config,
) -> anyhow::Result<String> {
    let catalog = &store.catalog;
    Ok(match action {
        RecordAction::List { all, json } => {
            let mut listed = catalog.list().await?;
            listed.retain(|line| all || line.tag.is_some() || line.origin == Origin::Snapshot);
            match json {
                true => serde_json::to_string_pretty(&listed)? + "\n",
                false => table(&listed, all),
            }
        }
        RecordAction::Load { file } => {
            format!(
                "Loaded {}.\n",
                count(
                    sandlot_image::load(catalog, &or_stdin(file)).await?,
                    "image"
                )
            )
        }
        RecordAction::Remove { names } => {
            for name in names {
                catalog
                    .remove(&name, sandlot_builder::stand_in_name(&name))
                    .await?;
            }
            String::new()
        }
        RecordAction::Prune {
            all,
            older_than,
            keep_size,
        } => {
            let options = Prune {
                all,
                older_than,
                keep_size: keep_size.map(|size| size.0),
                needed: store.needs_of_deployed_apps(config).await?,
            };
            let pruned = sandlot_image::prune(catalog, options).await?;
            if let Some(trash) = &pruned.trash {
                store.remove_tree(trash).await?;
            }
            summary(&pruned)
        }
    })
}

fn summary(pruned: &Pruned) -> String {
    let (images, layers) = (count(pruned.images, "image"), count(pruned.layers, "layer"));
    let removed = format!(
        "Removed {images} and {layers}, which freed {}.\n",
        ByteSize(pruned.bytes)
    );
    match pruned.handed_out {
        0 => removed,
        kept => format!(
            "{removed}Kept {} that a running daemon's clients have used in the last 24 hours.\n",
            count(kept, "image")
        ),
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

fn table(listed: &[Listed], with_makers: bool) -> String {
    let tags = listed.iter().flat_map(|line| &line.tag);
    let width = tags.map(String::len).max().unwrap_or(0).max(3);
    let row = |[tag, id, origin, size, created, made_by]: [&str; 6]| {
        let made_by = if with_makers {
            made_by.replace(char::is_control, " ")
        } else {
            String::new()
        };
        let row = format!("{tag:width$}  {id:25}  {origin:8}  {size:>10}  {created:20}  {made_by}");
        format!("{}\n", row.trim_end())
    };
    let mut table = row(["TAG", "ID", "ORIGIN", "SIZE", "CREATED", "MADE BY"]);
    for line in listed {
        let created = UNIX_EPOCH + Duration::from_secs(line.created.min(u32::MAX.into()));
        table += &row([
            line.tag.as_deref().unwrap_or("-"),
            &line.id,
            line.origin.name(),
            &ByteSize(line.size_bytes).to_string(),
            &humantime::format_rfc3339_seconds(created).to_string(),
            line.made_by.as_deref().unwrap_or("-"),
        ]);
    }
    table
}
