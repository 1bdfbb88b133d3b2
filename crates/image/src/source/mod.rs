//! Where a base image comes from: the store, then a registry, then a stand-in.

mod credentials;
mod download;
mod import;
mod oci;
mod recipe;
mod registry;
mod stand_in;

pub use credentials::Credentials;
pub use oci::{ARCHITECTURE, check_platform};
pub use recipe::has_recipe;
pub use registry::Registries;

use crate::progress::BuildLog;
use crate::reference::Reference;
use crate::store::RefKind;
use crate::{Error, Image, Images, Origin, Pull, Result};
use recipe::Recipe;
use registry::{Answer, Remote};

const USER_AGENT: &str = concat!("sandlot/", env!("CARGO_PKG_VERSION"));

#[derive(Default)]
pub struct Lookup {
    pub pull: Pull,
    /// Ask again for an image that was pulled before.
    pub refresh: bool,
    pub credentials: Option<Credentials>,
}

/// An image that has been found. Finding is quick; fetching may take minutes.
pub enum Located {
    Ready(Box<Image>),
    Remote(Box<Remote>),
    StandIn(Box<Recipe>),
}

impl Located {
    pub fn ready(&self) -> Option<&Image> {
        match self {
            Self::Ready(image) => Some(image),
            _ => None,
        }
    }

    /// Equal for sources that will give the same image.
    pub fn key(&self) -> String {
        match self {
            Self::Ready(image) => image.digest(),
            Self::Remote(remote) => remote.image_id(),
            Self::StandIn(recipe) => recipe.stored_as().name,
        }
    }

    pub fn stand_ins(&self) -> Vec<String> {
        match self {
            Self::Ready(image) => image.stand_ins.clone(),
            Self::Remote(_) => Vec::new(),
            Self::StandIn(recipe) => vec![recipe.sentence()],
        }
    }
}

impl Images {
    /// The image with this tag: from the store, its registry or a recipe.
    pub async fn resolve(&self, reference: &str) -> Result<Image> {
        self.obtain(reference, false).await
    }

    /// Like [`Images::resolve`], but asks the registry again for a tag that was pulled before.
    pub async fn pull(&self, reference: &str) -> Result<Image> {
        self.obtain(reference, true).await
    }

    async fn obtain(&self, reference: &str, refresh: bool) -> Result<Image> {
        let lookup = Lookup {
            pull: self.0.config.pull,
            refresh,
            credentials: None,
        };
        let located = self.locate(reference.parse()?, &lookup).await?;
        self.fetch(located, &BuildLog::default()).await
    }

    pub(crate) async fn locate(&self, reference: Reference, lookup: &Lookup) -> Result<Located> {
        let record = self.record_of(&RefKind::Tag.named(&reference)).await?;
        let was_pulled = record
            .as_ref()
            .is_some_and(|record| record.origin == Origin::Pulled);
        let stored = match record {
            Some(record) => self.open_record(record).await?,
            None => None,
        };
        let wants_latest = lookup.pull == Pull::Always || (lookup.refresh && was_pulled);
        let silence = if self.0.config.offline {
            "--offline is set".to_owned()
        } else if lookup.pull == Pull::Never {
            "--pull is set to never".to_owned()
        } else if stored.is_some() && !wants_latest {
            String::new()
        } else {
            match self
                .0
                .registries
                .ask(&reference, lookup.credentials.as_ref())
                .await
            {
                Ok(Answer::Image(remote)) => {
                    let same = stored.filter(|image| image.id == remote.image_id());
                    return Ok(same
                        .map(Box::new)
                        .map_or(Located::Remote(remote), Located::Ready));
                }
                Ok(Answer::Silence(cause)) => format!("its registry does not answer ({cause})"),
                // A tag of the user's own is in no registry.
                Err(_) if stored.is_some() && !was_pulled => String::new(),
                Err(error) => return Err(error.during(format_args!("cannot pull {reference}"))),
            }
        };
        if let Some(image) = stored {
            if lookup.refresh && was_pulled {
                crate::progress::tell_stderr(&format!("using the stored {reference}: {silence}"));
            }
            return Ok(Located::Ready(image.into()));
        }
        self.locate_stand_in(&reference.to_string()).await?.ok_or_else(|| {
            Error::NotFound(format!(
                "the image {reference} is not in the store and has no stand-in, and {silence}. \
                 Import a root filesystem or a saved image with `sandlot image import {reference} \
                 FILE`, or use another image in its place with `sandlot image tag OTHER {reference}`"
            ))
        })
    }

    pub(crate) async fn fetch(&self, located: Located, log: &BuildLog) -> Result<Image> {
        match located {
            Located::Ready(image) => Ok(*image),
            Located::Remote(remote) => {
                let pulled = self.pull_layers(&remote, log).await;
                pulled.map_err(|e| e.during(format_args!("cannot pull {}", remote.reference)))
            }
            Located::StandIn(recipe) => self.make_stand_in(&recipe, log).await,
        }
    }
}
