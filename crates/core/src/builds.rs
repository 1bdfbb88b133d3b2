//! Image builds, with the secrets, volumes, logs and containers that the builder knows nothing of.

use std::sync::Arc;

use sandlot_builder::{Author, BuildRequest, Builder, Started};
use sandlot_image::{Credentials, Image};

use crate::Result;
use crate::ids::AppId;
use crate::logs::Origin;
use crate::model::{Parent, Stream};
use crate::sandbox::{Context, Sandboxes};
use crate::secrets::Source;
use crate::steps::Steps;
use crate::volumes::VolumeMount;

/// What a build takes from outside its request.
pub struct BuildInputs {
    pub secret_ids: Vec<String>,
    pub registry_secret_id: Option<String>,
    pub volumes: Vec<VolumeMount>,
    /// The function's container that asks for the build, if one does.
    pub parent: Option<Parent>,
}

#[derive(Clone)]
pub struct Builds {
    pub(crate) context: Arc<Context>,
    pub(crate) sandboxes: Sandboxes,
}

impl Builds {
    /// Answers from the cache or starts the build, whose log is also kept with its app's.
    pub async fn build(&self, mut request: BuildRequest, inputs: BuildInputs) -> Result<Started> {
        let secrets = self
            .context
            .secrets
            .resolve(inputs.secret_ids.iter().cloned().map(Source::Secret))
            .await?;
        request.secrets = secrets.values;
        request.mask = Some(Arc::new(move |line| {
            secrets.mask.end_of_output(line, usize::MAX)
        }));
        if let Some(id) = inputs.registry_secret_id {
            request.credentials = Some(Credentials::from_secret(
                &self.context.secrets.values(&id).await?,
            )?);
        }
        if !inputs.volumes.is_empty() {
            let mounts = inputs.volumes.iter();
            let mounts = mounts.map(|mount| (&mount.volume_id, &mount.path, &mount.sub_path));
            request.volumes = Some(serde_json::json!(mounts.collect::<Vec<_>>()).to_string());
        }
        request.is_restricted = inputs.parent.is_some();
        let steps = Steps {
            sandboxes: self.sandboxes.clone(),
            app_id: request.app_id.as_str().into(),
            secret_ids: inputs.secret_ids,
            volumes: inputs.volumes,
            parent: inputs.parent,
        };
        let (logs, app_id) = (self.context.logs.clone(), request.app_id.clone());
        request.watcher = Some(Arc::new(move |image_id, text| {
            let origin = Origin {
                app_id: app_id.as_str().into(),
                sandbox_id: image_id.to_owned(),
                ..Origin::default()
            };
            logs.add(&Arc::new(origin), Stream::Stdout, text.to_owned());
        }));
        Ok(self.builder().build(request, Arc::new(steps)).await?)
    }

    /// Builds one of sandlot's own Dockerfiles. The inner error is why the build failed.
    pub(crate) async fn build_own(
        &self,
        mut request: BuildRequest,
    ) -> Result<Result<Image, String>> {
        request.author = Author::Sandlot;
        Ok(self
            .builder()
            .build_and_wait(request, self.own_steps())
            .await?)
    }

    /// The image with this tag: from the store, its registry or a recipe. With `refresh`, the
    /// registry is asked again for a tag that was pulled before.
    pub async fn resolve(&self, tag: &str, refresh: bool) -> Result<Image> {
        Ok(self
            .builder()
            .resolve(tag, refresh, self.own_steps())
            .await?)
    }

    pub fn builder(&self) -> &Builder {
        &self.context.builder
    }

    /// The runner of a build that no app asked for.
    fn own_steps(&self) -> Arc<Steps> {
        Arc::new(Steps {
            sandboxes: self.sandboxes.clone(),
            app_id: AppId::default(),
            secret_ids: Vec::new(),
            volumes: Vec::new(),
            parent: None,
        })
    }
}
