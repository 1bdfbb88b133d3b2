//! The home is the folder that holds all state, and several daemons may use it at once.
//!
//! This crate has what every store in it needs: proof that a folder is a home, the folders of
//! running daemons, locks that end with their holder, heartbeats of ephemeral objects, SQLite, and
//! writes that survive a power cut. Every call that takes a path blocks.

mod daemon_dir;
pub mod database;
mod durability;
mod heartbeats;
mod lease;
mod marker;
mod permissions;

use std::io;
use std::path::PathBuf;

pub use daemon_dir::{DaemonDir, daemon_folder, is_alive, live_daemons};
pub use durability::Durability;
pub use heartbeats::Heartbeats;
pub use lease::{Lease, is_held};
pub use marker::{check, create, names_in};
pub use permissions::{private_folder, stop_inheritance};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{} is not a sandlot home, and is not empty: it holds {found:?}; \
         choose an empty or a new folder with --home",
        path.display()
    )]
    NotAHome { path: PathBuf, found: String },
    #[error(
        "{} has format version {found}, and this sandlot reads up to {known}; \
         upgrade sandlot, or use another --home",
        path.display()
    )]
    NewerFormat {
        path: PathBuf,
        found: u32,
        known: u32,
    },
    #[error("cannot use {} as the home: {cause}; {}", path.display(), folder_remedy(cause))]
    Folder { path: PathBuf, cause: io::Error },
    #[error("cannot open {}: {cause}; {}", path.display(), database::remedy(path, cause))]
    Database {
        path: PathBuf,
        cause: rusqlite::Error,
    },
}

const FREE_SPACE: &str = "free some space on that disk, or use another --home";

fn folder_remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => FREE_SPACE,
        _ => "choose a writable folder with --home",
    }
}

/// Turns "no such file" into `None`.
pub fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
