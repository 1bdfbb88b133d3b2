//! A root filesystem and an environment to run processes in: the main container, or a sidecar.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use sandlot_image::{Image, Layers, SnapshotSeries};
use sandlot_net::{ContainerNetwork, ContainerSettings, Secret};
use sandlot_parity::Difference;
use sandlot_runtime::{ProcessSpec, SpawnError};
use tokio::sync::{RwLock, watch};

use super::variables::{Platform, for_entrypoint};
use super::{ContainerSpec, Context, Terminal};
use crate::ids::SidecarId;
use crate::mask::Mask;
use crate::model::Ending;
use crate::model::Role;
use crate::record::Attempt;
use crate::secrets::Values;
use crate::volumes::{Layout, Mounted};
use crate::{Error, Result};

/// What exists of a sandbox only while it runs.
pub(super) struct Live {
    pub runtime: sandlot_runtime::Sandbox,
    pub network: Arc<ContainerNetwork>,
    pub main: Arc<Container>,
    /// Work on its files holds this shared, and their removal waits for it.
    pub files_in_use: RwLock<()>,
}

impl Live {
    /// The connections that it has tried so far.
    pub fn attempts(&self) -> Vec<Attempt> {
        self.network.attempts()
    }
}

/// A container's spec with its ids looked up. It keeps what it names from being pruned.
pub(super) struct ContainerConfig {
    pub image: Image,
    /// The user's local files, which belong in a snapshot.
    pub local_files: Layers,
    /// Made by the first snapshot.
    pub snapshots: OnceLock<SnapshotSeries>,
    pub volumes: Mounted,
    pub volume_layout: Layout,
    pub argv: Vec<String>,
    pub env: Values,
    pub workdir: String,
    pub mask: Arc<Mask>,
    secrets: Vec<Secret>,
    /// What would be otherwise on Modal.
    pub differences: Vec<Difference>,
    /// Why Modal would not start it, under `--strict`.
    refusal: Option<String>,
    is_build_step: bool,
    terminal: Option<Terminal>,
    overlays: Vec<Image>,
    extra_layers: Vec<PathBuf>,
    mounts: Vec<sandlot_runtime::Mount>,
    files: Vec<(String, Vec<u8>)>,
}

impl ContainerConfig {
    pub async fn resolve(
        context: &Context,
        spec: ContainerSpec,
        network: ContainerSettings,
        platform: Platform<'_>,
    ) -> Result<Self> {
        spec.check()?;
        let is_build_step = *platform.role == Role::BuildStep;
        let image = match spec.image {
            Some(image) => image,
            None => context.images.get(&spec.image_id).await?,
        };
        let variables = context.secrets.resolve(spec.variables).await?;
        let config = &image.config;
        let from_image = config.env.iter().cloned().collect();
        let overlay = (spec.runs_entrypoint)
            .then(|| for_entrypoint(&from_image, &network.env, &variables.values));
        let given = network.env.into_iter().chain(variables.values).collect();
        let (mut env, difference) = platform.environment(&image.id, from_image, given);
        env.extend(overlay.unwrap_or_default());
        let workdir = spec.workdir.or(config.workdir.clone());
        let mut volume_layout = Layout::new(&spec.volumes)?;
        if context.config.strict {
            volume_layout.make_strict();
        }
        let mut resolved = Self {
            local_files: context
                .images
                .mount_layers(&image.held, &spec.mount_ids)
                .await?,
            volumes: context.volumes.mount(&volume_layout).await?,
            volume_layout,
            refusal: None,
            is_build_step,
            snapshots: OnceLock::new(),
            argv: match spec.without_main_process {
                true => Vec::new(),
                false => main_command(&config.entrypoint, &config.cmd, &spec.command),
            },
            env,
            workdir: workdir.unwrap_or_else(|| "/".into()),
            mask: Arc::new(variables.mask),
            secrets: variables.secrets,
            differences: image
                .differences
                .iter()
                .copied()
                .chain(difference)
                .collect(),
            terminal: spec.terminal,
            overlays: spec.overlays,
            extra_layers: spec.extra_layers,
            mounts: spec.mounts,
            files: network.files.into_iter().chain(spec.files).collect(),
            image,
        };
        resolved.compare_volumes_with_modal(context).await?;
        Ok(resolved)
    }

    async fn compare_volumes_with_modal(&mut self, context: &Context) -> Result<()> {
        let layout = &self.volume_layout;
        if layout.would_show_link(&self.argv) {
            self.differences.push(Difference::VolumeIsLink);
        }
        let layers = [&self.image.layers[..], &self.local_files.paths].concat();
        match layout
            .over_files(context.runtime.tree_jobs(), &layers)
            .await?
        {
            Some(path) if context.config.strict => {
                let why = Difference::VolumeOverFiles.on_modal();
                self.refusal = Some(format!("cannot mount a volume at {path:.200}. {why}"));
            }
            Some(_) => self.differences.push(Difference::VolumeOverFiles),
            None => {}
        }
        Ok(())
    }

    /// It can be taken once.
    pub fn take_runtime_spec(&mut self) -> sandlot_runtime::ContainerSpec {
        let overlays = self.overlays.iter().flat_map(|it| it.layers.iter());
        let extra_layers = self
            .local_files
            .paths
            .iter()
            .chain(overlays)
            .chain(&self.extra_layers);
        sandlot_runtime::ContainerSpec {
            layers: self.image.layers.clone(),
            extra_layers: extra_layers.cloned().collect(),
            hostname: "modal".into(),
            files: std::mem::take(&mut self.files),
            links: self.volume_layout.links.clone(),
            devices: Vec::new(),
            mounts: [std::mem::take(&mut self.mounts), self.volumes.mounts()].concat(),
        }
    }
}

fn main_command(entrypoint: &[String], cmd: &[String], asked: &[String]) -> Vec<String> {
    // As in Docker, `ENTRYPOINT [""]` removes the base image's.
    let entrypoint = if entrypoint == [""] { &[] } else { entrypoint };
    [entrypoint, if asked.is_empty() { cmd } else { asked }].concat()
}

pub(super) struct Container {
    pub runtime: sandlot_runtime::Container,
    pub network: Arc<ContainerNetwork>,
    pub config: ContainerConfig,
    /// A sidecar's id and name.
    pub sidecar: Option<(SidecarId, String)>,
    /// The images that are mounted in it, by path. An empty one is `None`.
    pub mounted: tokio::sync::Mutex<BTreeMap<String, Option<Image>>>,
    /// The configured mask, and the named secrets that commands have had since.
    mask: parking_lot::Mutex<Arc<Mask>>,
}

impl Container {
    pub fn new(
        runtime: sandlot_runtime::Container,
        network: Arc<ContainerNetwork>,
        mut config: ContainerConfig,
        sidecar: Option<(SidecarId, String)>,
    ) -> Arc<Self> {
        network.hide_secrets(&std::mem::take(&mut config.secrets));
        Arc::new(Self {
            runtime,
            network,
            mask: config.mask.clone().into(),
            config,
            sidecar,
            mounted: Default::default(),
        })
    }

    /// The mask of a new command. Its named secrets stay hidden from then on, since it may leave them
    /// in a file that a later command prints. Inline values do not: each command may have new ones.
    pub fn mask_with(&self, own: Mask) -> Arc<Mask> {
        let (mut lasting, named) = (self.mask.lock(), own.named());
        if !named.is_empty() {
            Arc::make_mut(&mut lasting).extend(named);
        }
        let mut mask = lasting.clone();
        if !own.is_empty() {
            Arc::make_mut(&mut mask).extend(own);
        }
        mask
    }

    pub fn sidecar_name(&self) -> Option<String> {
        self.sidecar.as_ref().map(|(_, name)| name.clone())
    }

    pub fn process(
        &self,
        argv: Vec<String>,
        workdir: Option<String>,
        terminal: Option<&Terminal>,
        own: Values,
    ) -> ProcessSpec {
        let mut env = self.config.env.clone();
        env.extend(terminal.into_iter().flat_map(|it| it.variables.clone()));
        env.extend(own);
        ProcessSpec {
            argv,
            env: env.into_iter().collect(),
            workdir: workdir.unwrap_or_else(|| self.config.workdir.clone()),
            create_workdir: false,
            terminal: terminal.map(|terminal| terminal.size),
        }
    }

    /// Makes the workdir, and starts the main process if there is one.
    pub async fn spawn_main(&self) -> Result<Option<sandlot_runtime::Process>> {
        if let Some(refusal) = &self.config.refusal {
            return Err(Error::Invalid(refusal.clone()));
        }
        let ContainerConfig { argv, terminal, .. } = &self.config;
        if argv.is_empty() && self.config.workdir == "/" {
            return Ok(None);
        }
        let spec = ProcessSpec {
            create_workdir: true,
            ..self.process(argv.clone(), None, terminal.as_ref(), Values::new())
        };
        match self.runtime.spawn(spec.clone()).await {
            Ok(process) => Ok(Some(process)),
            Err(SpawnError::NotFound) if argv.is_empty() => Ok(None),
            Err(SpawnError::NotFound) if self.config.is_build_step => Err(Error::Invalid(format!(
                "the image has no executable {:?}",
                argv[0]
            ))),
            Err(error) => {
                let message = self.config.mask.argument(&spawn_failure(&spec, &error));
                Err(match error {
                    SpawnError::Other(_) => Error::Failed(message),
                    _ => Error::Invalid(message),
                })
            }
        }
    }

    /// Runs until it is dropped.
    pub async fn commit_in_background(&self, has_run: watch::Receiver<()>) {
        let volumes = &self.config.volumes;
        volumes.commit_in_background(&self.runtime, has_run).await;
    }

    /// Its last commit of volumes. No caller waits for the result, so a failure goes into the ending.
    pub async fn commit_at_end(&self, sandbox_id: &str, ending: &mut Ending) {
        if let Err(error) = self.config.volumes.commit(&self.runtime).await {
            tracing::error!("the last writes of {sandbox_id} to its volumes are lost: {error}");
            ending.add_detail(format!("its last writes to volumes are lost: {error}"));
        }
    }
}

/// Why a process did not start. Users' code looks for the phrases that Modal's runtime prints here.
pub(super) fn spawn_failure(spec: &ProcessSpec, error: &SpawnError) -> String {
    let program = spec.argv.first().map_or("", String::as_str);
    match error {
        SpawnError::NotFound if !program.contains('/') => {
            let path = spec.env.iter().find(|(name, _)| name == "PATH");
            format!(
                "error finding executable {program:?} in PATH [{}]: no such file or directory",
                path.map_or("", |(_, value)| value).replace(':', " ")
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
