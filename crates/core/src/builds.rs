//! Image builds, with the secrets, volumes and logs that the image crate knows nothing of.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use sandlot_image::{BuildRequest, Credentials, Images, Started, StepMounts, StepVolumes};
use sandlot_runtime::{Container, Mount};

use crate::logs::{Logs, Origin};
use crate::model::Stream;
use crate::secrets::{Secrets, Source};
use crate::volumes::{Layout, Mounted, VolumeMount, Volumes};
use crate::{Error, Result};

/// The objects that a build names by id.
pub struct BuildInputs {
    pub secret_ids: Vec<String>,
    pub registry_secret_id: Option<String>,
    pub volumes: Vec<VolumeMount>,
}

#[derive(Clone)]
pub struct Builds {
    pub(crate) images: Images,
    pub(crate) secrets: Arc<Secrets>,
    pub(crate) volumes: Volumes,
    pub(crate) logs: Logs,
}

impl Builds {
    /// Answers from the cache or starts the build, whose log is also kept with its app's.
    pub async fn build(&self, mut request: BuildRequest, inputs: BuildInputs) -> Result<Started> {
        let secrets = self
            .secrets
            .resolve(inputs.secret_ids.into_iter().map(Source::Secret))
            .await?;
        request.secrets = secrets.values;
        request.mask = Some(Arc::new(move |line| {
            secrets.mask.end_of_output(line, usize::MAX)
        }));
        if let Some(id) = inputs.registry_secret_id {
            request.credentials = Some(Credentials::from_secret(&self.secrets.values(&id).await?)?);
        }
        if !inputs.volumes.is_empty() {
            request.volumes = Some(Arc::new(BuildVolumes {
                volumes: self.volumes.clone(),
                mounts: inputs.volumes,
            }));
        }
        let (logs, app_id) = (self.logs.clone(), request.app_id.clone());
        request.watcher = Some(Arc::new(move |image_id, text| {
            let origin = Origin {
                app_id: app_id.as_str().into(),
                sandbox_id: image_id.to_owned(),
                ..Origin::default()
            };
            logs.add(&Arc::new(origin), Stream::Stdout, text.to_owned());
        }));
        Ok(self.images.build(request).await?)
    }
}

struct BuildVolumes {
    volumes: Volumes,
    mounts: Vec<VolumeMount>,
}

impl StepVolumes for BuildVolumes {
    fn key(&self) -> String {
        let mounts = self
            .mounts
            .iter()
            .map(|mount| (&mount.volume_id, &mount.path, &mount.sub_path));
        serde_json::json!(mounts.collect::<Vec<_>>()).to_string()
    }

    fn mount(&self) -> BoxFuture<'_, sandlot_image::Result<Box<dyn StepMounts>>> {
        async {
            let layout = Layout::new(&self.mounts).map_err(in_step)?;
            Ok(Box::new(self.volumes.mount(&layout).await.map_err(in_step)?) as _)
        }
        .boxed()
    }
}

impl StepMounts for Mounted {
    fn mounts(&self) -> Vec<Mount> {
        self.mounts()
    }

    fn commit<'a>(&'a self, container: &'a Container) -> BoxFuture<'a, sandlot_image::Result<()>> {
        async {
            // The step's command has ended. With nothing else running, its files need no copying.
            container.kill().await;
            self.commit(container).await.map_err(in_step)
        }
        .boxed()
    }
}

fn in_step(error: Error) -> sandlot_image::Error {
    sandlot_image::Error::Failed(error.to_string())
}
