//! `sandlot df`: what the home holds, by kind.

use std::path::PathBuf;

use bytesize::ByteSize;
use sandlot_core::Config;
use sandlot_image::SpaceKind;
use sandlot_runtime::TreeJobs;
use sandlot_tree::Request;
use serde::Serialize;

use crate::local_store::LocalStore;
use crate::options::Home;

const FORMAT_VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    home: Home,
}

#[derive(Serialize)]
struct Row {
    kind: &'static str,
    #[serde(skip)]
    title: &'static str,
    count: Option<usize>,
    bytes: u64,
    /// By `image prune --all`.
    freeable_bytes: u64,
}

impl Row {
    fn new((kind, title): (&'static str, &'static str), count: Option<usize>, bytes: u64) -> Self {
        Self {
            kind,
            title,
            count,
            bytes,
            freeable_bytes: 0,
        }
    }
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let config = Config {
        home: args.home.path()?,
        ..Config::default()
    };
    let store = LocalStore::open(&config).await?;
    let rows = measure(&store, &config).await;
    store.close();
    crate::image::print(&match args.json {
        true => format!(
            "{:#}\n",
            serde_json::json!({"version": FORMAT_VERSION, "kinds": rows?})
        ),
        false => table(rows?),
    })
}

async fn measure(store: &LocalStore, config: &Config) -> anyhow::Result<Vec<Row>> {
    let needed = store.needs_of_deployed_apps(config).await?;
    let mut rows = Vec::new();
    for space in sandlot_image::space(&store.catalog, needed).await? {
        let names = match space.kind {
            SpaceKind::Images => ("images", "Images"),
            SpaceKind::Snapshots => ("snapshots", "Snapshots"),
            SpaceKind::BuildCache => ("build_cache", "Build cache"),
            SpaceKind::Uploads => ("uploads", "Uploaded files"),
        };
        rows.push(Row {
            freeable_bytes: space.freeable_bytes,
            ..Row::new(names, Some(space.count), space.bytes)
        });
    }

    let paths_in = |folder: PathBuf| {
        let names = sandlot_home::names_in(&folder)?.into_iter();
        anyhow::Ok(names.map(|name| folder.join(name)).collect::<Vec<_>>())
    };
    let volumes = paths_in(config.home.join("volumes"))?;
    let mut daemons = paths_in(config.home.join("daemons"))?;
    daemons.retain(|path| path != store.folder());
    let [volume_bytes, daemon_bytes] = sizes_of_sandboxes_files([&volumes, &daemons]).await?;
    rows.push(Row::new(
        ("volumes", "Volumes"),
        Some(volumes.len()),
        volume_bytes,
    ));

    let top = paths_in(config.home.clone())?;
    let size_of = |prefixes: &[&str]| {
        let is_wanted = |path: &&PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            prefixes.iter().any(|prefix| name.starts_with(prefix))
        };
        (top.iter()
            .filter(is_wanted)
            .map(|path| sandlot_tree::disk_usage(path)))
        .sum::<Result<u64, _>>()
    };
    let (kept_count, kept_bytes) = sandlot_core::kept::space(&config.home)?;
    rows.extend([
        Row::new(
            ("dicts_and_queues", "Dicts and Queues"),
            None,
            size_of(&["collections.db"])?,
        ),
        Row::new(
            ("records", "Records, apps and secrets"),
            None,
            size_of(&["state.db"])?,
        ),
        Row::new(("output", "Kept output"), None, size_of(&["output"])?),
        Row::new(("kept_files", "Kept files"), Some(kept_count), kept_bytes),
        Row::new(
            ("running", "Running daemons"),
            Some(daemons.len()),
            daemon_bytes,
        ),
    ]);
    Ok(rows)
}

/// Only a tree job can enter the folders that a sandbox's users own.
async fn sizes_of_sandboxes_files(groups: [&[PathBuf]; 2]) -> anyhow::Result<[u64; 2]> {
    let mut sizes = [0; 2];
    if groups.iter().all(|paths| paths.is_empty()) {
        return Ok(sizes);
    }
    let jobs = TreeJobs::start().await?;
    let measure = async {
        for (size, paths) in sizes.iter_mut().zip(groups) {
            if let Some(path) = paths.first().and_then(|path| path.parent()) {
                let path = path.to_owned();
                *size = jobs.run(&Request::DiskUsage { path }, None, None).await?;
            }
        }
        anyhow::Ok(())
    };
    let measured = measure.await;
    jobs.stop().await;
    measured.map(|()| sizes)
}

fn table(mut rows: Vec<Row>) -> String {
    rows.push(Row {
        freeable_bytes: rows.iter().map(|row| row.freeable_bytes).sum(),
        ..Row::new(
            ("total", "Total"),
            None,
            rows.iter().map(|row| row.bytes).sum(),
        )
    });
    let line = |[kind, count, size, freeable]: [&str; 4]| {
        format!("{kind:25}  {count:>7}  {size:>10}  {freeable:>10}\n")
    };
    let mut table = line(["KIND", "COUNT", "SIZE", "FREEABLE"]);
    for row in &rows {
        let count = row.count.map_or("-".into(), |count| count.to_string());
        let [size, freeable] = [row.bytes, row.freeable_bytes].map(|it| ByteSize(it).to_string());
        table += &line([row.title, &count, &size, &freeable]);
    }
    if rows.iter().any(|row| row.freeable_bytes > 0) {
        table += "\n`sandlot image prune --all` frees what is freeable.\n";
    }
    table
}
