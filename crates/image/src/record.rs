//! What the index holds of an image.

use std::collections::BTreeSet;

use sandlot_content::ContentHash;
use sandlot_parity::Difference;
use sandlot_tree::Dialect;
use serde::{Deserialize, Serialize};

use crate::{ImageConfig, key_of, random_key, unix_time};

/// The expiry of a deleted image, whose record stays until its layers have been freed.
pub(crate) const DELETED: u64 = 0;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub origin: Origin,
    pub(crate) layers: Vec<Layer>,
    /// More layers, above those.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) series: Option<Series>,
    pub config: ImageConfig,
    pub stand_ins: Vec<String>,
    /// What its Dockerfiles do that Modal's builder refuses.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub differences: BTreeSet<Difference>,
    /// The step or the sandbox that made it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub made_by: Option<String>,
    /// The digests under which registries have served it.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) digests: BTreeSet<String>,
    /// For a built image, the image that its chain of builds starts from.
    pub root: Option<String>,
    /// Set on snapshots and on what is built from them. See [`crate::Catalog::scope`].
    pub scope: Option<String>,
    pub(crate) created: u64,
    pub(crate) expires: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    Imported,
    Pulled,
    StandIn,
    Built,
    Snapshot,
}

impl Origin {
    pub fn name(self) -> &'static str {
        match self {
            Self::Imported => "imported",
            Self::Pulled => "pulled",
            Self::StandIn => "stand-in",
            Self::Built => "built",
            Self::Snapshot => "snapshot",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Layer {
    /// Names the tree. A tree depends on the layers beneath it, so its id does too.
    pub id: String,
    /// Built layers and snapshots have none, and exist only as trees.
    pub archive: Option<Archive>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Archive {
    pub hash: ContentHash,
    pub dialect: Dialect,
}

/// The first layers of one container's snapshots. A layer's id is the series' id and its position,
/// so that a record's size does not grow with the series.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Series {
    pub id: String,
    pub length: u32,
}

impl Series {
    const ID_LENGTH: usize = 24;

    pub fn new() -> Self {
        let id = random_key()[..Self::ID_LENGTH].to_owned();
        Self { id, length: 0 }
    }

    pub fn layer(&self, position: u32) -> Layer {
        Layer {
            id: format!("{}{position:08x}", self.id),
            archive: None,
        }
    }

    /// The series and the position that a layer has, if it is of a series.
    pub fn locate(layer_id: &str) -> Option<(&str, u32)> {
        let (id, position) = layer_id.split_at_checked(Self::ID_LENGTH)?;
        Some((id, u32::from_str_radix(position, 16).ok()?))
    }
}

impl Record {
    /// A record with no layers yet.
    pub fn new(id: String, origin: Origin, config: ImageConfig) -> Self {
        Self {
            id,
            origin,
            layers: Vec::new(),
            series: None,
            config,
            stand_ins: Vec::new(),
            differences: BTreeSet::new(),
            made_by: None,
            digests: BTreeSet::new(),
            root: None,
            scope: None,
            created: unix_time(),
            expires: None,
        }
    }

    /// Equal for images with the same layers and settings.
    pub fn digest(&self) -> String {
        let ids: Vec<_> = self.all_layers().map(|layer| layer.id).collect();
        match self.differences.is_empty() {
            true => key_of(&(ids, &self.config)),
            // What is built from it inherits them.
            false => key_of(&(ids, &self.config, &self.differences)),
        }
    }

    /// Bottom first.
    pub(crate) fn all_layers(&self) -> impl Iterator<Item = Layer> {
        let series = self.series.iter();
        let above = series.flat_map(|series| (0..series.length).map(|at| series.layer(at)));
        self.layers.iter().cloned().chain(above)
    }

    /// Whether it has expired or was deleted.
    pub(crate) fn has_ended(&self) -> bool {
        self.expires.is_some_and(|time| time <= unix_time())
    }
}
