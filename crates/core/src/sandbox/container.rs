//! A root filesystem and an environment to run processes in: the main container, or a sidecar.

use std::collections::BTreeMap;
use std::sync::Arc;

use sandlot_image::{Image, Layers};
use sandlot_net::ContainerSettings;
use sandlot_runtime::{DEFAULT_PATH, ProcessSpec, SpawnError};

use super::{ContainerSpec, Terminal};
use crate::mask::Mask;
use crate::secrets::Values;
use crate::volumes::Mounted;
use crate::{Core, Result};

/// A container's spec with its ids looked up. It keeps what it names from being pruned.
pub(super) struct Blueprint {
    pub image: Image,
    /// The user's local files, which belong in a snapshot.
    pub local_files: Layers,
    pub volumes: Mounted,
    pub argv: Vec<String>,
    pub env: Values,
    pub mask: Arc<Mask>,
    workdir: String,
    terminal: Option<Terminal>,
    overlays: Vec<Image>,
    files: Vec<(String, Vec<u8>)>,
}

impl Blueprint {
    pub async fn draw(
        core: &Core,
        spec: ContainerSpec,
        network: ContainerSettings,
    ) -> Result<Self> {
        spec.check()?;
        let image = core.images.get(&spec.image_id).await?;
        let variables = core.secrets.resolve(spec.variables).await?;
        let config = &image.config;
        let command = if spec.command.is_empty() {
            config.cmd.clone()
        } else {
            spec.command
        };
        let mut env: Values = config.env.iter().cloned().chain(network.env).collect();
        env.extend(variables.values);
        let workdir = spec
            .workdir
            .or(config.workdir.clone())
            .unwrap_or_else(|| "/".into());
        let mut blueprint = Self {
            local_files: core.images.mount_layers(&image, &spec.mount_ids).await?,
            volumes: core.volumes.mount(&spec.volumes).await?,
            argv: if spec.without_main_process {
                Vec::new()
            } else {
                [config.entrypoint.clone(), command].concat()
            },
            env,
            mask: Arc::new(variables.mask),
            workdir,
            terminal: spec.terminal,
            overlays: spec.overlays,
            files: network.files.into_iter().chain(spec.files).collect(),
            image,
        };
        blueprint.fill_in([
            ("PATH", DEFAULT_PATH.to_owned()),
            ("HOME", "/root".to_owned()),
        ]);
        Ok(blueprint)
    }

    /// Sets the variables that neither the image nor the user did.
    pub fn fill_in<'a>(&mut self, defaults: impl IntoIterator<Item = (&'a str, String)>) {
        for (name, value) in defaults {
            self.env.entry(name.to_owned()).or_insert(value);
        }
    }

    pub fn runtime_spec(&mut self) -> sandlot_runtime::ContainerSpec {
        let overlays = self
            .overlays
            .iter()
            .flat_map(|overlay| overlay.layers.iter());
        sandlot_runtime::ContainerSpec {
            layers: self.image.layers.clone(),
            extra_layers: self
                .local_files
                .paths
                .iter()
                .chain(overlays)
                .cloned()
                .collect(),
            hostname: "modal".into(),
            files: std::mem::take(&mut self.files),
            links: Vec::new(),
            mounts: self.volumes.mounts(),
        }
    }
}

pub(super) struct Container {
    pub runtime: sandlot_runtime::Container,
    pub blueprint: Blueprint,
    /// A sidecar's.
    pub name: Option<String>,
    /// The images that are mounted in it, by path. An empty one is `None`.
    pub mounted: tokio::sync::Mutex<BTreeMap<String, Option<Image>>>,
}

impl Container {
    pub fn new(
        runtime: sandlot_runtime::Container,
        blueprint: Blueprint,
        name: Option<String>,
    ) -> Arc<Self> {
        Arc::new(Self {
            runtime,
            blueprint,
            name,
            mounted: Default::default(),
        })
    }

    pub fn process(
        &self,
        argv: Vec<String>,
        workdir: Option<String>,
        terminal: Option<&Terminal>,
        own: Values,
    ) -> ProcessSpec {
        let mut env = self.blueprint.env.clone();
        env.extend(
            terminal
                .into_iter()
                .flat_map(|terminal| terminal.variables.clone()),
        );
        env.extend(own);
        ProcessSpec {
            argv,
            env: env.into_iter().collect(),
            workdir: workdir.unwrap_or_else(|| self.blueprint.workdir.clone()),
            create_workdir: false,
            terminal: terminal.map(|terminal| terminal.size),
        }
    }

    /// Makes the workdir, and starts the main process if there is one.
    pub async fn start(&self) -> Result<Option<sandlot_runtime::Process>, String> {
        let Blueprint { argv, terminal, .. } = &self.blueprint;
        if argv.is_empty() && self.blueprint.workdir == "/" {
            return Ok(None);
        }
        let spec = ProcessSpec {
            create_workdir: true,
            ..self.process(argv.clone(), None, terminal.as_ref(), Values::new())
        };
        match self.runtime.spawn(spec.clone()).await {
            Ok(process) => Ok(Some(process)),
            Err(SpawnError::NotFound) if argv.is_empty() => Ok(None),
            Err(error) => Err(self.blueprint.mask.argument(&complaint(&spec, &error))),
        }
    }
}

/// Users' code looks for the phrases that Modal's runtime prints here.
pub(super) fn complaint(spec: &ProcessSpec, error: &SpawnError) -> String {
    let program = spec.argv.first().map_or("", String::as_str);
    match error {
        SpawnError::NotFound if !program.contains('/') => {
            let path = spec
                .env
                .iter()
                .find(|(name, _)| name == "PATH")
                .map_or("", |(_, value)| value);
            format!(
                "error finding executable {program:?} in PATH [{}]: no such file or directory",
                path.replace(':', " ")
            )
        }
        SpawnError::NotFound => format!("failed to load {program}: no such file or directory"),
        SpawnError::NotExecutable(cause) => format!("failed to load {program}: {cause}"),
        SpawnError::Workdir(cause) => format!(
            "failed to find initial working directory {:?}: {cause}",
            spec.workdir
        ),
        other => format!("failed to start {program}: {other}"),
    }
}
