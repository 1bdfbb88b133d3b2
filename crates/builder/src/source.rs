//! Where a base image comes from: the store, then a registry, then a stand-in.

use std::sync::Arc;

use sandlot_content::{Error, Result, blocking};
use sandlot_image::{
    Answer, BuildLog, Credentials, Image, Origin, RefKind, Reference, Remote, tell_stderr,
};

use crate::recipe::Recipe;
use crate::{Pull, Services, StepRunner, stand_in};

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
    Remote(Arc<Remote>),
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
            Self::Ready(image) => image.record.digest(),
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

    pub async fn fetch(
        &self,
        services: &Arc<Services>,
        runner: &Arc<dyn StepRunner>,
        log: &BuildLog,
    ) -> Result<Image> {
        match self {
            Self::Ready(image) => Ok(Image::clone(image)),
            Self::Remote(remote) => pull(services, remote, log).await,
            Self::StandIn(recipe) => stand_in::make(services, runner, recipe, log).await,
        }
    }
}

async fn pull(services: &Services, remote: &Arc<Remote>, log: &BuildLog) -> Result<Image> {
    let pulled = remote.pull(&services.images, log).await;
    pulled.map_err(|error| error.during(format_args!("cannot pull {}", remote.reference)))
}

pub async fn locate(services: &Services, reference: Reference, lookup: &Lookup) -> Result<Located> {
    let stored = services
        .images
        .follow(&RefKind::Tag.named(&reference))
        .await?;
    let was_pulled = (stored.as_ref()).is_some_and(|image| image.record.origin == Origin::Pulled);
    let wants_latest = lookup.pull == Pull::Always || (lookup.refresh && was_pulled);
    let answer = if services.config.offline {
        Err("--offline is set".to_owned())
    } else if lookup.pull == Pull::Never {
        Err("--pull is set to never".to_owned())
    } else if stored.is_some() && !wants_latest {
        Ok(Answer::Unchanged)
    } else {
        let record = stored.as_ref().map(|image| &*image.record);
        Ok((services
            .registries
            .ask(&reference, lookup.credentials.as_ref(), record))
        .await)
    };
    let cannot_pull = |error: Error| Err(error.during(format_args!("cannot pull {reference}")));
    let silence = match answer {
        // The store learns the digest, so that the next refresh needs only a HEAD request.
        Ok(Answer::Image(remote)) if (stored.iter()).any(|image| image.id == remote.image_id()) => {
            return Ok(Located::Ready(
                pull(services, &remote, &BuildLog::default()).await?.into(),
            ));
        }
        Ok(Answer::Image(remote)) => return Ok(Located::Remote(remote)),
        Ok(Answer::Unchanged) => None,
        Ok(Answer::Silence(cause)) => Some(format!("its registry does not answer ({cause})")),
        Ok(Answer::Busy(words)) if stored.is_some() => Some(words),
        Ok(Answer::Busy(words)) => return cannot_pull(Error::Failed(words)),
        // A tag of the user's own is in no registry.
        Ok(Answer::Refusal(..)) if stored.is_some() && !was_pulled => None,
        Ok(Answer::Refusal(kind, words)) => return cannot_pull(kind.with(words)),
        Err(rule) => Some(rule),
    };
    if let Some(image) = stored {
        if let Some(silence) = silence.filter(|_| lookup.refresh && was_pulled) {
            tell_stderr(&format!("using the stored {reference}: {silence}"));
        }
        return Ok(Located::Ready(image.into()));
    }
    let silence = silence.unwrap_or_default();
    locate_stand_in(services, &reference.to_string())
        .await?
        .ok_or_else(|| {
            Error::NotFound(format!(
                "the image {reference} is not in the store and has no stand-in, and {silence}. \
             Import a root filesystem or a saved image with `sandlot image import {reference} \
             FILE`, or use another image in its place with `sandlot image tag OTHER {reference}`"
            ))
        })
}

pub async fn locate_stand_in(services: &Services, name: &str) -> Result<Option<Located>> {
    // The first call compiles the recipes' patterns.
    let name = name.to_owned();
    let Some(recipe) = blocking(move || Ok(Recipe::find(&name))).await? else {
        return Ok(None);
    };
    Ok(Some(
        match stand_in::stored(&services.images, &recipe).await? {
            Some(image) => Located::Ready(image.into()),
            None if services.config.offline => {
                return Err(Error::NotFound(format!(
                    "the image {0} is not in the store, and --offline forbids pulling it or making \
                 a stand-in. Bring it from another machine with `sandlot image save` and \
                 `sandlot image load`, or use `sandlot image import {0} FILE`",
                    recipe.wanted
                )));
            }
            None => Located::StandIn(Box::new(recipe)),
        },
    ))
}
