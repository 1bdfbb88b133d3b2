//! Makes the sandbox of a function's container, by the same path as any other.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use sandlot_image::Images;
use sandlot_net::{ContainerNetwork, Egress, Network};
use tokio_util::sync::CancellationToken;

use super::{Api, Binding, Container, Definition, Function, Layout, Published, Sdk};
use crate::builds::Builds;
use crate::clock::Clock;
use crate::model::Role;
use crate::sandbox::{ContainerSpec, Context, Sandbox, SandboxSpec, Sandboxes};
use crate::secrets::{Secrets, Source, Values};
use crate::{Error, Result};

const ARGUMENTS_PATH: &str = "/__modal/container-arguments";
const COMMAND: [&str; 4] = ["python", "-u", "-m", "modal._container_entrypoint"];
/// What Modal gives `@modal.exit` methods.
const EXIT_GRACE: Duration = Duration::from_secs(30);

pub(crate) struct Starter {
    pub(super) api: Arc<dyn Api>,
    pub(super) sdk: Sdk,
    pub(super) sandboxes: Sandboxes,
    pub(super) secrets: Arc<Secrets>,
    pub(super) network: Network,
    pub(super) clock: Clock,
    pub(super) stopping: CancellationToken,
    images: Images,
    is_fresh: bool,
}

impl Starter {
    pub(crate) fn new(
        api: Arc<dyn Api>,
        context: &Context,
        sandboxes: Sandboxes,
        builds: Builds,
    ) -> Self {
        Self {
            api,
            sdk: Sdk::new(context.images.clone(), builds),
            sandboxes,
            secrets: context.secrets.clone(),
            network: context.network.clone(),
            clock: context.clock.clone(),
            stopping: context.stopping.clone(),
            images: context.images.clone(),
            is_fresh: context.config.fresh,
        }
    }

    pub(super) fn function(
        &self,
        base: &Arc<Published>,
        layout: &Arc<Layout>,
        binding: Binding,
    ) -> Result<Arc<Function>> {
        let definition = &base.definition;
        let mut settings = match &binding.options[..] {
            [] => base.settings.clone(),
            options => self.api.settings(&definition.wire, options)?,
        };
        if binding != Binding::default() {
            // Each set of parameters that was ever used would otherwise keep containers.
            settings.scaling.min_containers = 0;
        }
        Ok(Arc::new(Function {
            id: binding.id_for(&definition.id),
            base: base.clone(),
            layout: layout.clone(),
            binding,
            settings,
        }))
    }

    /// The ids of the images and mounts that its containers are made from, or that its code names.
    pub(super) async fn needs(&self, definition: &Definition) -> Result<Vec<String>> {
        let template = self.api.settings(&definition.wire, &[])?.template;
        let mut ids = self.sdk.fetched_parts(&definition.sdk_mount_id).await?;
        ids.push(template.image_id);
        ids.extend(template.mount_ids);
        ids.extend(template.dependency_ids);
        Ok(ids)
    }

    /// Makes all that it needs survive a power cut.
    pub(super) async fn make_durable(&self, definition: &Definition) -> Result<()> {
        let catalog = self.images.catalog();
        for id in self.needs(definition).await? {
            match id.split_once('-') {
                Some(("im", _)) => self.images.make_durable(&id).await?,
                Some(("mo", _)) if !self.is_fresh => catalog.content().mounts.sync(&id).await?,
                _ => {}
            }
        }
        Ok(())
    }

    pub(super) async fn start(&self, container: &Container) -> Result<Arc<Sandbox>> {
        let egress = match container.function.settings.template.block_network {
            true => Egress::Blocked,
            false => Egress::default(),
        };
        let created = self
            .sandboxes
            .create(self.spec(container, egress).await?)
            .await?;
        // Whoever built the image has been told of its stand-ins.
        let stand_ins = &created.sandbox.definition().stand_ins;
        let warnings = created
            .warnings
            .iter()
            .filter(|text| !stand_ins.contains(text));
        warnings.for_each(|text| self.api.warn(text));
        Ok(created.sandbox)
    }

    pub(super) async fn spec(&self, container: &Container, egress: Egress) -> Result<SandboxSpec> {
        let function = &container.function;
        let (settings, template) = (&function.settings, function.settings.template.clone());
        let secrets = Vec::from_iter(template.secret_ids.into_iter().map(Source::Secret));
        let arguments = self
            .api
            .entrypoint_arguments(function, &container.sandbox_id.task_id())?;
        let mut spec = SandboxSpec {
            id: container.sandbox_id.clone(),
            app_id: function.app_id().into(),
            role: Role::Function(function.id.as_str().into()),
            container: ContainerSpec {
                image_id: template.image_id,
                mount_ids: template.mount_ids,
                files: vec![(ARGUMENTS_PATH.into(), arguments)],
                volumes: template.volumes,
                command: COMMAND.map(String::from).into(),
                variables: secrets,
                runs_entrypoint: true,
                ..Default::default()
            },
            resources: template.resources,
            runtime: template.runtime,
            skip_thread_variables: template.skip_thread_variables,
            egress,
            exit_grace: settings.has_exit_hooks.then_some(EXIT_GRACE),
            ..Default::default()
        };
        spec.labels
            .tags
            .insert("function".into(), function.name().to_owned());
        self.sdk
            .add_to(
                &mut spec.container,
                &function.base.definition.sdk_mount_id,
                function.name(),
            )
            .await?;
        let (api, container) = (self.api.clone(), container.clone());
        spec.before_start = Some(Box::new(move |network| {
            serve(network, api, container).boxed()
        }));
        Ok(spec)
    }
}

/// Serves the API inside the container, and gives the variables that lead the entrypoint to it.
async fn serve(
    network: Arc<ContainerNetwork>,
    api: Arc<dyn Api>,
    container: Container,
) -> Result<Values> {
    let listener = network.listen_inside().await?;
    let address = listener.local_addr();
    let address = address.map_err(Error::during("listening inside the container"))?;
    let function = &container.function;
    let own = [
        ("MODAL_SERVER_URL", format!("http://{address}")),
        ("MODAL_IS_REMOTE", "1".into()),
        ("MODAL_CONTAINER_ARGUMENTS_PATH", ARGUMENTS_PATH.into()),
        ("MODAL_ENVIRONMENT", function.layout.environment.clone()),
        (
            "MODAL_IMAGE_ID",
            function.settings.template.image_id.clone(),
        ),
    ];
    api.serve_container(listener, container);
    Ok(own.map(|(name, value)| (name.to_owned(), value)).into())
}
