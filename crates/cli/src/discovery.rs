//! How other commands find a daemon. Each `serve` keeps a file in the home's `serve` folder, and
//! holds a lock on it, so a file that a crash left behind is never mistaken for a live daemon.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use sandlot_home::{Durability, is_held, private_folder};
use sandlot_server::Daemon;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

pub type Variables = BTreeMap<String, String>;

const FORMAT_VERSION: u32 = 1;
const ADDRESS: &str = "address.json";

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u32,
    #[serde(default)]
    variables: Variables,
}

/// The file that tells other commands of a running `serve`. Dropping it removes the file.
pub struct ServeFile {
    path: PathBuf,
    _lock: File,
}

impl ServeFile {
    pub fn publish(home: &Path, variables: &Variables) -> anyhow::Result<Self> {
        let folder = home.join("serve");
        let write = || -> io::Result<Self> {
            private_folder(&folder)?;
            for path in serve_files(home) {
                if !is_held(&path) {
                    let _ = fs::remove_file(path);
                }
            }
            // It gets its real name only once it is locked and complete.
            let mut draft = NamedTempFile::with_suffix_in(".draft", &folder)?;
            draft.as_file().lock()?;
            let contents = Contents {
                version: FORMAT_VERSION,
                variables: variables.clone(),
            };
            draft.write_all(&serde_json::to_vec(&contents)?)?;
            let path = folder.join(format!("{:016x}.json", rand::random::<u64>()));
            let _lock = draft.persist(&path)?;
            Ok(Self { path, _lock })
        };
        write().with_context(|| format!("writing the daemon's record in {}", folder.display()))
    }
}

impl Drop for ServeFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// The variables of the home's `serve`, or of the newest one if several are running.
pub fn newest_serve(home: &Path) -> anyhow::Result<Variables> {
    let (path, file) = serve_files(home)
        .filter(|path| is_held(path))
        .filter_map(|path| File::open(&path).ok().map(|file| (path, file)))
        .max_by_key(|(_, file)| file.metadata().and_then(|about| about.modified()).ok())
        .with_context(|| {
            format!(
                "no daemon is serving the home {}; start one with `sandlot serve`",
                home.display()
            )
        })?;
    let contents: Contents = serde_json::from_reader(BufReader::new(file))
        .with_context(|| format!("reading {}", path.display()))?;
    ensure!(
        contents.version == FORMAT_VERSION,
        "{} is from another version of sandlot; restart `sandlot serve` with this one",
        path.display()
    );
    Ok(contents.variables)
}

/// What each daemon writes into its own folder, so that commands reach the owner of a sandbox.
#[derive(Serialize, Deserialize)]
pub struct Address {
    version: u32,
    /// Whether only this daemon has its records.
    pub is_private: bool,
    pub variables: Variables,
}

impl Address {
    pub fn publish(daemon: &Daemon) -> anyhow::Result<()> {
        let mut variables = daemon.env().clone();
        variables.retain(|name, _| ["MODAL_SERVER_URL", "MODAL_TOKEN_SECRET"].contains(&&**name));
        let address = Self {
            version: FORMAT_VERSION,
            is_private: daemon.core().config().has_private_records(),
            variables,
        };
        let path = daemon.core().folder().join(ADDRESS);
        let written = Durability::Volatile.write(&path, &serde_json::to_vec(&address)?);
        written.with_context(|| format!("writing {}", path.display()))
    }

    /// `None` unless that daemon is running.
    pub fn of(home: &Path, daemon_id: &str) -> Option<Self> {
        let contents = fs::read(sandlot_home::daemon_folder(home, daemon_id).join(ADDRESS)).ok()?;
        let address: Self = serde_json::from_slice(&contents).ok()?;
        (address.version == FORMAT_VERSION && sandlot_home::is_alive(home, daemon_id))
            .then_some(address)
    }

    pub fn all(home: &Path) -> impl Iterator<Item = Self> {
        let ids = sandlot_home::live_daemons(home).unwrap_or_default();
        ids.into_iter().filter_map(|id| Self::of(home, &id))
    }
}

fn serve_files(home: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(home.join("serve")).into_iter().flatten();
    let has_our_name = |entry: &fs::DirEntry| {
        let name = entry.file_name();
        let stem = name.to_str().and_then(|name| name.strip_suffix(".json"));
        stem.is_some_and(|stem| stem.len() == 16 && u64::from_str_radix(stem, 16).is_ok())
    };
    (entries.flatten().filter(has_our_name)).map(|entry| entry.path())
}
