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
        let mut settings = self.api.settings(&definition.wire, &binding.options)?;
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
        let stand_ins = self
            .images
            .get(&container.function.settings.template.image_id)
            .await?
            .stand_ins;
        let egress = match container.function.settings.template.block_network {
            true => Egress::Blocked,
            false => Egress::default(),
        };
        let created = self
            .sandboxes
            .create(self.spec(container, egress).await?)
            .await?;
        // Whoever built the image has been told of its stand-ins.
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
        let image = self.images.get(&template.image_id).await?;
        let mut variables = Values::from_iter(image.config.env.clone());
        variables.extend(self.network.settings(&egress, true).await?.env);
        // In a build step the image's variables would otherwise win over these.
        let mut own = self.secrets.resolve(secrets.clone()).await?.values;
        variables.extend(own.clone());
        own.extend(extended_lists(&variables));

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
            serve(network, api, container, own).boxed()
        }));
        Ok(spec)
    }
}

/// Serves the API inside the container, and adds the variables that lead the entrypoint to it.
async fn serve(
    network: Arc<ContainerNetwork>,
    api: Arc<dyn Api>,
    container: Container,
    mut variables: Values,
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
    variables.extend(own.map(|(name, value)| (name.to_owned(), value)));
    api.serve_container(listener, container);
    Ok(variables)
}

/// The variables that are lists, with what the entrypoint needs put before what the user gave.
fn extended_lists(given: &Values) -> Values {
    let proxy_exemptions = given.get("no_proxy").or(given.get("NO_PROXY"));
    let lists = [
        ("PYTHONPATH", "/pkg/:/root/", ":", given.get("PYTHONPATH")),
        ("no_proxy", "127.0.0.1", ",", proxy_exemptions),
    ];
    let has_proxy = given
        .keys()
        .any(|name| name.to_ascii_lowercase().ends_with("_proxy"));
    let mut extended = Values::new();
    for (name, own, separator, before) in lists {
        let list = match before.map(String::as_str) {
            _ if name == "no_proxy" && !has_proxy => continue,
            // It means every host only while it stands alone.
            Some("*") => continue,
            None | Some("") => own.to_owned(),
            Some(before) => [own, before].join(separator),
        };
        extended.insert(name.to_owned(), list);
    }
    extended
}
