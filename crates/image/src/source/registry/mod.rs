//! Asks registries for images, and remembers which ones are silent.

mod endpoint;
mod fault;
mod pull;
mod session;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Credentials;
use super::oci::Manifest;
use crate::image::image_id;
use crate::reference::{DOCKER_HUB, Reference};
use crate::{Result, key_of};
use endpoint::Endpoint;
use fault::Fault;
use session::Session;

/// After a wait this long for nothing, a registry is left alone for [`QUIET_TIME`].
const SLOW_SILENCE: Duration = Duration::from_secs(1);
const QUIET_TIME: Duration = Duration::from_secs(60);

pub struct Registries {
    /// Asked in place of Docker Hub.
    mirror: Option<Endpoint>,
    /// Since when each host has been silent, and why.
    silent: Mutex<HashMap<String, (Instant, String)>>,
}

pub enum Answer {
    Image(Box<Remote>),
    /// Why nothing answered. A refusal is an error instead.
    Silence(String),
}

/// An image whose manifest has been read.
pub struct Remote {
    pub reference: Reference,
    session: Session,
    manifest: Manifest,
}

impl Remote {
    pub fn image_id(&self) -> String {
        let blobs = self.manifest.layers.iter().chain([&self.manifest.config]);
        image_id(&key_of(&blobs.map(|blob| &blob.digest).collect::<Vec<_>>()))
    }
}

impl Registries {
    pub fn new(mirror: Option<&str>) -> Result<Self> {
        Ok(Self {
            mirror: mirror
                .filter(|url| !url.is_empty())
                .map(Endpoint::of_mirror)
                .transpose()?,
            silent: Mutex::default(),
        })
    }

    pub(super) async fn ask(
        &self,
        reference: &Reference,
        login: Option<&Credentials>,
    ) -> Result<Answer> {
        let endpoint = self
            .mirror
            .clone()
            .filter(|_| reference.registry == DOCKER_HUB);
        let endpoint = endpoint.unwrap_or_else(|| Endpoint::of(&reference.registry));
        if let Some((since, cause)) = self.silent.lock().get(&endpoint.host)
            && since.elapsed() < QUIET_TIME
        {
            return Ok(Answer::Silence(cause.clone()));
        }
        let session = Session::new(&endpoint, reference, login).await?;
        let start = Instant::now();
        match session.manifest().await {
            Ok(manifest) => Ok(Answer::Image(Box::new(Remote {
                reference: reference.clone(),
                session,
                manifest,
            }))),
            Err(Fault::Unreachable(cause) | Fault::Broken(cause)) => {
                if start.elapsed() > SLOW_SILENCE {
                    self.silent
                        .lock()
                        .insert(endpoint.host, (Instant::now(), cause.clone()));
                }
                Ok(Answer::Silence(cause))
            }
            Err(fault) => Err(fault.into()),
        }
    }
}
