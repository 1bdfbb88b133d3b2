//! What a caller asks for, and the bounds that Modal's server puts on it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use sandlot_net::{ContainerNetwork, Egress, PortSpec};
use sandlot_runtime::{RuntimeRequest, TerminalSize};
use tokio::sync::oneshot;

use crate::ids::{AppId, ContainerId, ExecId, SandboxId};
use crate::model::{LIFETIME_SECONDS, Labels, Parent, Resources, Role};
use crate::process::{Capture, Tap};
use crate::secrets::{Source, Values};
use crate::volumes::VolumeMount;
use crate::{Error, Result, ids, tags};

pub const DEFAULT_LIFETIME: Duration = Duration::from_secs(300);
/// The SDKs stop at 65,536 characters, of up to four bytes each.
const MAX_ARGUMENT_BYTES: usize = 256 << 10;
const MAX_ID_BYTES: usize = 256;

#[derive(Default)]
pub struct SandboxSpec {
    pub id: SandboxId,
    pub app_id: AppId,
    pub role: Role,
    pub labels: Labels,
    pub container: ContainerSpec,
    pub runtime: RuntimeRequest,
    pub resources: Resources,
    pub skip_thread_variables: bool,
    pub timeout: Option<Duration>,
    pub idle_timeout: Option<Duration>,
    pub egress: Egress,
    pub ports: Vec<PortSpec>,
    pub probe: Option<Probe>,
    pub exit_snapshot: bool,
    /// Its main process gets SIGINT and this long to exit, also when it idles out or is preempted.
    pub exit_grace: Option<Duration>,
    pub parent: Option<Parent>,
    pub before_start: Option<BeforeStart>,
    pub step: Option<StepHooks>,
}

/// How a build gets the output and the files of its step.
pub struct StepHooks {
    pub(crate) taps: [Tap; 2],
    pub(crate) changes: oneshot::Sender<LastChanges>,
}

/// What a container that has ended changed in its root. The folder stays until this is dropped.
pub(crate) struct LastChanges {
    pub folder: PathBuf,
    pub(super) _in_use: oneshot::Sender<()>,
}

/// Runs once the network is up, and gives more variables for the sandbox's processes.
pub type BeforeStart =
    Box<dyn FnOnce(Arc<ContainerNetwork>) -> BoxFuture<'static, Result<Values>> + Send + Sync>;

/// The main container, or a sidecar.
#[derive(Default)]
pub struct ContainerSpec {
    pub image_id: String,
    /// Takes the place of `image_id`.
    pub image: Option<sandlot_image::Image>,
    pub mount_ids: Vec<String>,
    /// Images to lay over the image and the mounts.
    pub overlays: Vec<sandlot_image::Image>,
    /// More layers over those, bottom first, which the caller keeps in place.
    pub extra_layers: Vec<PathBuf>,
    /// Folders whose changes end with the container.
    pub mounts: Vec<sandlot_runtime::Mount>,
    /// Absolute paths and contents.
    pub files: Vec<(String, Vec<u8>)>,
    pub volumes: Vec<VolumeMount>,
    /// Replaces the image's CMD.
    pub command: Vec<String>,
    /// Not even the image's ENTRYPOINT runs.
    pub without_main_process: bool,
    /// The command is the SDK's entrypoint, for a function or for a build step that runs one.
    pub runs_entrypoint: bool,
    pub workdir: Option<String>,
    pub variables: Vec<Source>,
    pub terminal: Option<Terminal>,
}

#[derive(Default)]
pub struct ExecSpec {
    /// Chosen by the caller. A repeated one starts nothing.
    pub id: ExecId,
    pub container: ContainerId,
    pub argv: Vec<String>,
    pub workdir: Option<String>,
    pub timeout: Option<Duration>,
    pub variables: Vec<Source>,
    pub terminal: Option<Terminal>,
    pub stdout: Capture,
    pub stderr: Capture,
}

#[derive(Clone)]
pub struct Terminal {
    pub size: TerminalSize,
    /// `TERM` and its like.
    pub variables: Values,
}

#[derive(Clone)]
pub struct Probe {
    pub check: Check,
    pub interval: Duration,
}

#[derive(Clone)]
pub enum Check {
    Port(u16),
    Command(Vec<String>),
}

impl SandboxSpec {
    pub(super) fn check(&self) -> Result<()> {
        if self
            .timeout
            .is_some_and(|timeout| !LIFETIME_SECONDS.contains(&timeout.as_secs()))
        {
            return invalid("Timeout must be between 10s and 86400s (inclusive).");
        }
        if self.egress == Egress::Blocked && !self.ports.is_empty() {
            return invalid("A sandbox with block_network cannot have open ports.");
        }
        if let Some(name) = &self.labels.name {
            ids::check_name("Sandbox", name)?;
        }
        if let Some(Probe {
            check: Check::Command(argv),
            ..
        }) = &self.probe
        {
            check_command(argv, &None)?;
        }
        tags::check(&self.labels.tags)?;
        Ok(PortSpec::check_all(&self.ports)?)
    }
}

impl ContainerSpec {
    pub(super) fn check(&self) -> Result<()> {
        check_arguments(&self.command, &self.workdir)
    }
}

impl ExecSpec {
    pub(super) fn check(&self) -> Result<()> {
        if !(1..=MAX_ID_BYTES).contains(&self.id.len()) {
            return invalid("An exec needs an id of 1 to 256 bytes.");
        }
        check_command(&self.argv, &self.workdir)
    }
}

pub(super) fn check_command(argv: &[String], workdir: &Option<String>) -> Result<()> {
    if argv.is_empty() {
        return invalid("The command is empty: give at least the program to run.");
    }
    check_arguments(argv, workdir)
}

fn check_arguments(argv: &[String], workdir: &Option<String>) -> Result<()> {
    let words = || argv.iter().chain(workdir);
    if words().map(|word| word.len() + 1).sum::<usize>() > MAX_ARGUMENT_BYTES {
        return invalid(
            "The arguments are over 256 KiB in all. Pass long input in a file or on stdin.",
        );
    }
    if words().any(|word| word.contains('\0')) {
        return invalid("An argument or the workdir holds a NUL, which no program can receive.");
    }
    match workdir {
        Some(path) if !path.starts_with('/') => invalid(&format!(
            "workdir must be an absolute path, got: {path:.200}"
        )),
        _ => Ok(()),
    }
}

fn invalid(text: &str) -> Result<()> {
    Err(Error::Invalid(text.to_owned()))
}
