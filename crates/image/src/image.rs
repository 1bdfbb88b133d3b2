//! An opened image, which a container starts from.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use sandlot_content::{Error, Result};
use sandlot_parity::Difference;
use sandlot_runtime::DEFAULT_PATH;
use serde::{Deserialize, Serialize};

use crate::{Layers, Origin, Record};

/// Each is found by a search through all.
const MAX_VARIABLES: usize = 10_000;

/// Its layers cannot be pruned while it, or a clone of it, lives.
#[derive(Clone)]
pub struct Image {
    pub id: String,
    /// The paths of `held`, bottom first.
    pub layers: Vec<PathBuf>,
    pub held: Layers,
    pub config: ImageConfig,
    /// A sentence for each stand-in that it was made from.
    pub stand_ins: Vec<String>,
    /// What its Dockerfiles do that Modal's builder refuses.
    pub differences: BTreeSet<Difference>,
    pub record: Arc<Record>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ImageConfig {
    pub env: Vec<(String, String)>,
    pub workdir: Option<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// What runs a RUN line in later builds. Empty means `/bin/sh -c`.
    pub shell: Vec<String>,
}

pub fn check_variable_count(count: usize) -> Result<()> {
    match count > MAX_VARIABLES {
        true => Err(Error::Invalid(format!(
            "there are more than the limit of {MAX_VARIABLES} variables"
        ))),
        false => Ok(()),
    }
}

impl ImageConfig {
    pub fn variable(&self, name: &str) -> Option<&str> {
        let pair = self.env.iter().find(|pair| pair.0 == name);
        pair.map(|pair| pair.1.as_str())
    }

    pub fn set_variable(&mut self, name: String, value: String) {
        match self.env.iter_mut().find(|pair| pair.0 == name) {
            Some(pair) => pair.1 = value,
            None => self.env.push((name, value)),
        }
    }

    pub fn with_default_path(mut self) -> Self {
        if self.variable("PATH").is_none() {
            self.env.insert(0, ("PATH".into(), DEFAULT_PATH.into()));
        }
        self
    }
}

impl Image {
    pub(crate) fn new(record: Record, held: Layers) -> Self {
        Self {
            id: record.id.clone(),
            layers: held.paths.clone(),
            held,
            config: record.config.clone(),
            stand_ins: record.stand_ins.clone(),
            differences: record.differences.clone(),
            record: Arc::new(record),
        }
    }

    /// An image that is not in the index.
    pub fn unrecorded(held: Layers, config: ImageConfig) -> Self {
        Self::new(Record::new(String::new(), Origin::Built, config), held)
    }

    /// The image that its chain of builds starts from.
    pub fn root(&self) -> Option<String> {
        match self.record.origin {
            Origin::Built => self.record.root.clone(),
            _ => Some(self.id.clone()),
        }
    }
}
