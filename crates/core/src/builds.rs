//! Image builds, with the secrets, volumes, logs and containers that the builder knows nothing of.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use sandlot_builder::{
    Author, BuildRequest, Builder, Started, Step, StepEnd, StepResults, StepRunner,
};
use sandlot_image::{Credentials, Image};
use sandlot_net::{Attachment, Egress};
use sandlot_runtime::{
    Backend, ContainerSpec, Exit, Limits, Mount, ProcessSpec, Sandbox, SandboxSpec, SpawnError,
};
use tokio::net::unix::pipe;

use crate::logs::Origin;
use crate::model::Stream;
use crate::sandbox::Context;
use crate::secrets::Source;
use crate::volumes::{Layout, VolumeMount};
use crate::{Error, Result};

/// The objects that a build names by id.
pub struct BuildInputs {
    pub secret_ids: Vec<String>,
    pub registry_secret_id: Option<String>,
    pub volumes: Vec<VolumeMount>,
}

#[derive(Clone)]
pub struct Builds {
    pub(crate) context: Arc<Context>,
}

impl Builds {
    /// Answers from the cache or starts the build, whose log is also kept with its app's.
    pub async fn build(&self, mut request: BuildRequest, inputs: BuildInputs) -> Result<Started> {
        let secrets = self
            .context
            .secrets
            .resolve(inputs.secret_ids.into_iter().map(Source::Secret))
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
        let (logs, app_id) = (self.context.logs.clone(), request.app_id.clone());
        request.watcher = Some(Arc::new(move |image_id, text| {
            let origin = Origin {
                app_id: app_id.as_str().into(),
                sandbox_id: image_id.to_owned(),
                ..Origin::default()
            };
            logs.add(&Arc::new(origin), Stream::Stdout, text.to_owned());
        }));
        Ok(self
            .builder()
            .build(request, self.runner(inputs.volumes))
            .await?)
    }

    /// Builds one of sandlot's own Dockerfiles. The inner error is why the build failed.
    pub(crate) async fn build_own(
        &self,
        mut request: BuildRequest,
    ) -> Result<Result<Image, String>> {
        request.author = Author::Sandlot;
        Ok(self
            .builder()
            .build_and_wait(request, self.runner(Vec::new()))
            .await?)
    }

    /// The image with this tag: from the store, its registry or a recipe. With `refresh`, the
    /// registry is asked again for a tag that was pulled before.
    pub async fn resolve(&self, tag: &str, refresh: bool) -> Result<Image> {
        Ok(self
            .builder()
            .resolve(tag, refresh, self.runner(Vec::new()))
            .await?)
    }

    pub fn builder(&self) -> &Builder {
        &self.context.builder
    }

    fn runner(&self, volumes: Vec<VolumeMount>) -> Arc<dyn StepRunner> {
        let context = self.context.clone();
        Arc::new(Steps { context, volumes })
    }
}

struct Steps {
    context: Arc<Context>,
    volumes: Vec<VolumeMount>,
}

impl StepRunner for Steps {
    fn run<'a>(
        &'a self,
        step: Step,
        results: &'a StepResults,
    ) -> BoxFuture<'a, sandlot_content::Result<StepEnd>> {
        (self
            .run_step(step, results)
            .map(|end| end.map_err(sandlot_content::Error::failed)))
        .boxed()
    }
}

impl Steps {
    async fn run_step(&self, step: Step, results: &StepResults) -> Result<StepEnd> {
        let context = &self.context;
        let egress = if step.has_network {
            Egress::Build
        } else {
            Egress::Blocked
        };
        let network = context.network.settings(&egress, false).await?;
        let volumes = match step.author {
            Author::User => &self.volumes[..],
            Author::Sandlot => &[],
        };
        let volumes = context.volumes.mount(&Layout::new(volumes)?).await?;
        let mounts = step.mounts.into_iter().map(|mount| Mount {
            target: mount.target,
            layers: mount.layers,
            read_only: false,
            guarded: false,
            refuse_hard_links: false,
        });
        let container = ContainerSpec {
            layers: step.image.layers.clone(),
            extra_layers: step.extra_layers,
            hostname: "modal".into(),
            files: network.files.into_iter().chain(step.files).collect(),
            mounts: mounts.chain(volumes.mounts()).collect(),
            ..ContainerSpec::default()
        };
        let mut env = std::collections::BTreeMap::from_iter(network.env);
        env.extend(step.env);
        let process = ProcessSpec {
            argv: step.argv,
            env: env.into_iter().collect(),
            workdir: step.workdir,
            create_workdir: true,
            ..ProcessSpec::default()
        };
        let sandbox = context.runtime.create_sandbox(SandboxSpec {
            backend: Backend::Container,
            name: format!("build-{}", sandlot_image::new_image_id()),
            limits: Limits::default(),
            container,
        });
        let sandbox = sandbox.await?;
        let end = self.run_in(&sandbox, egress, process, results).await;
        sandbox.main().kill().await;
        let committed = volumes.commit(sandbox.main()).await;
        sandbox.destroy().await;
        end.and_then(|end| committed.map(|()| end))
    }

    async fn run_in(
        &self,
        sandbox: &Sandbox,
        egress: Egress,
        spec: ProcessSpec,
        results: &StepResults,
    ) -> Result<StepEnd> {
        let main = sandbox.main();
        let attachment = Attachment {
            egress,
            ..Attachment::default()
        };
        let (sockets, source) = (main.take_sockets()?, Arc::new(main.clone()));
        let _network = self
            .context
            .network
            .attach(sockets, source, attachment)
            .await?;
        let program = spec.argv[0].clone();
        let process = main.spawn(spec).await.map_err(|error| match error {
            SpawnError::NotFound => {
                Error::Failed(format!("the image has no executable {program:?}"))
            }
            other => Error::Failed(format!("cannot start {program:?}: {other}")),
        })?;
        drop(process.stdin);
        let end = async {
            let exit = process.handle.wait().await;
            // What the command left running would hold its output open.
            sandbox.kill().await;
            exit
        };
        let log = async |output: Option<OwnedFd>| {
            if let Some(Ok(output)) = output.map(pipe::Receiver::from_owned_fd) {
                results.log_output(output).await;
            }
        };
        let (exit, ..) = tokio::join!(end, log(Some(process.stdout)), log(process.stderr));
        Ok(match exit {
            Exit::Code(0) => results
                .keep_changes(main.changes())
                .await
                .map(|()| StepEnd::Succeeded)?,
            Exit::Code(code) => StepEnd::Failed(format!("exit code {code}")),
            Exit::Signal(signal) => StepEnd::Failed(format!("killed by signal {signal}")),
            Exit::ContainerGone => StepEnd::Failed("its container ended".to_owned()),
        })
    }
}
