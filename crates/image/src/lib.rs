//! The image store, and its sources: registries, archives and snapshots.
//!
//! Several daemons share one store. Whatever is being made stays in its daemon's scratch folder and
//! enters the store by a rename, so a kill at any moment leaves the store whole. Whatever is in use
//! is held by a shared `flock`, which pruning respects and which the kernel drops with its holder.
//!
//! [`Catalog`] works with records and names alone. [`Images`] also opens layers, for which it needs
//! tree jobs.

mod catalog;
mod collector;
mod image;
mod images;
mod import;
mod index;
mod layers;
mod locks;
mod log;
mod oci;
mod paths;
mod prune;
mod record;
mod reference;
mod registry;
mod snapshot;
mod sweep;
mod transfer;
mod uses;

use sha2::{Digest, Sha256};

pub use catalog::{Catalog, CatalogConfig, Listed, Published};
pub use image::{Image, ImageConfig, check_variable_count};
pub use images::Images;
pub use import::import;
pub use index::{Ref, RefKind};
pub use layers::{LayerList, LayerStore, Layers, append_file, from_runtime, pipe};
pub use log::{BuildLog, Echo, LogUpdate, Outcome, tell_stderr};
pub use oci::{ARCHITECTURE, check_platform};
pub use prune::{Prune, Pruned, Space, SpaceKind, prune, space};
pub use record::{Origin, Record};
pub use reference::Reference;
pub use registry::{Answer, Credentials, Registries, Remote, USER_AGENT};
pub use snapshot::{SnapshotSeries, snapshot_directory};
pub use transfer::{load, save};

/// A key that stands for a value.
pub fn key_of(value: &impl serde::Serialize) -> String {
    let json = serde_json::to_vec(value).expect("keys are made of strings, lists and numbers");
    hex::encode(&Sha256::digest(json)[..16])
}

/// An id that no image has had, so that an id's contents never change.
pub fn new_image_id() -> String {
    image_id(&random_key())
}

fn image_id(key: &str) -> String {
    format!("im-{}", &key[..22])
}

fn random_key() -> String {
    hex::encode(rand::random::<[u8; 16]>())
}

fn unix_time() -> u64 {
    let elapsed = std::time::UNIX_EPOCH.elapsed();
    elapsed.unwrap_or_default().as_secs()
}
