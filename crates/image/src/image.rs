//! An image: what the index records of it, and the opened form that a sandbox starts from.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::store::{Layer, Layers, Ref};
use crate::{Error, Images, Result, key_of, unix_time};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Each is found by a search through all.
const MAX_VARIABLES: usize = 10_000;

/// An opened image. Its layers cannot be pruned while it, or a clone of it, lives.
#[derive(Clone)]
pub struct Image {
    pub id: String,
    /// Bottom first.
    pub layers: Vec<PathBuf>,
    pub config: ImageConfig,
    /// A sentence for each stand-in that it was made from.
    pub stand_ins: Vec<String>,
    pub(crate) held: Layers,
    pub(crate) root: Option<String>,
    pub(crate) scope: Option<String>,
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

pub(crate) fn check_variable_count(count: usize) -> Result<()> {
    match count > MAX_VARIABLES {
        true => Err(Error::Invalid(format!(
            "there are more than the limit of {MAX_VARIABLES} variables"
        ))),
        false => Ok(()),
    }
}

impl ImageConfig {
    pub(crate) fn variable(&self, name: &str) -> Option<&str> {
        let pair = self.env.iter().find(|pair| pair.0 == name);
        pair.map(|pair| pair.1.as_str())
    }

    pub(crate) fn set_variable(&mut self, name: String, value: String) {
        match self.env.iter_mut().find(|pair| pair.0 == name) {
            Some(pair) => pair.1 = value,
            None => self.env.push((name, value)),
        }
    }

    pub(crate) fn with_default_path(mut self) -> Self {
        if self.variable("PATH").is_none() {
            self.env.insert(0, ("PATH".into(), DEFAULT_PATH.into()));
        }
        self
    }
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
pub(crate) struct Record {
    pub id: String,
    pub origin: Origin,
    pub layers: Vec<Layer>,
    pub config: ImageConfig,
    pub stand_ins: Vec<String>,
    /// For a built image, the image that its chain of builds starts from.
    pub root: Option<String>,
    /// Set on snapshots and on what is built from them. See [`Images::scope`].
    pub scope: Option<String>,
    pub created: u64,
    pub expires: Option<u64>,
}

impl Record {
    /// A record with no layers yet.
    pub fn new(id: String, origin: Origin, config: ImageConfig) -> Self {
        Self {
            id,
            origin,
            layers: Vec::new(),
            config,
            stand_ins: Vec::new(),
            root: None,
            scope: None,
            created: unix_time(),
            expires: None,
        }
    }

    pub fn has_expired(&self) -> bool {
        self.expires.is_some_and(|time| time <= unix_time())
    }
}

pub(crate) fn image_id(key: &str) -> String {
    format!("im-{}", &key[..22])
}

impl Image {
    fn new(record: Record, held: Layers) -> Self {
        Self {
            root: match record.origin {
                Origin::Built => record.root,
                _ => Some(record.id.clone()),
            },
            id: record.id,
            layers: held.paths.clone(),
            config: record.config,
            stand_ins: record.stand_ins,
            scope: record.scope,
            held,
        }
    }

    /// An image that is not in the index.
    pub(crate) fn unrecorded(held: Layers) -> Self {
        let config = ImageConfig::default().with_default_path();
        Self::new(Record::new(String::new(), Origin::Built, config), held)
    }

    /// Equal for images with the same layers and settings.
    pub(crate) fn digest(&self) -> String {
        key_of(&(self.held.ids(), &self.config))
    }
}

impl Images {
    pub async fn get(&self, id: &str) -> Result<Image> {
        let missing = || Error::NotFound(format!("Could not find image with ID {id}"));
        let record = self.record(id).await?.ok_or_else(missing)?;
        self.open_record(record).await?.ok_or_else(|| {
            Error::NotFound(format!(
                "{}: its layers were pruned, or were made under another mapping of user ids",
                missing()
            ))
        })
    }

    /// Forgets an image. Sandboxes that run on it and images made from it are not affected.
    pub async fn delete(&self, id: &str) -> Result<()> {
        let missing = || Error::NotFound(format!("No Image with ID {id}"));
        let record = self.record(id).await?.ok_or_else(missing)?;
        self.blocking(|store| store.index.delete_images(&[record.id]))
            .await
    }

    pub(crate) async fn record(&self, id: &str) -> Result<Option<Record>> {
        let id = id.to_owned();
        let record = self.blocking(move |store| store.index.image(&id)).await?;
        Ok(record.filter(|record| self.can_see(record)))
    }

    pub(crate) fn can_see(&self, record: &Record) -> bool {
        !record.has_expired()
            && record
                .scope
                .as_ref()
                .is_none_or(|scope| *scope == self.scope())
    }

    pub(crate) async fn record_of(&self, name: &Ref) -> Result<Option<Record>> {
        let name = name.clone();
        let record = self
            .blocking(move |store| store.index.follow(&name))
            .await?;
        Ok(record.filter(|record| self.can_see(record)))
    }

    /// The image that a name points to, if it can be opened.
    pub(crate) async fn follow(&self, name: &Ref) -> Result<Option<Image>> {
        match self.record_of(name).await? {
            Some(record) => self.open_record(record).await,
            None => Ok(None),
        }
    }

    pub(crate) async fn open_record(&self, record: Record) -> Result<Option<Image>> {
        let layers = self.open_layers(&record.layers).await?;
        Ok(layers.map(|layers| Image::new(record, layers)))
    }

    /// Moves new layers into the store, and records the image and its name in one transaction.
    pub(crate) async fn commit(
        &self,
        mut record: Record,
        layers: Layers,
        name: Option<Ref>,
    ) -> Result<Image> {
        let layers = self.flatten(layers).await?;
        self.blocking(move |store| {
            let layers = store.publish_all(&layers)?;
            record.layers = layers.records();
            let names = name.map(|name| (name, record.id.clone()));
            store
                .index
                .put(std::slice::from_ref(&record), names.as_slice())?;
            Ok(Image::new(record, layers))
        })
        .await
    }
}
