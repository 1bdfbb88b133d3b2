//! Which kind of container a sandbox gets.
//!
//! Every back end has the same overlay, cgroup and network namespace, and an agent that speaks the
//! same protocol. They differ in what that agent sets up: its [`Isolation`] and [`Confinement`].

use std::env;
use std::path::{Path, PathBuf};

use sandlot_agent::protocol::{Confinement, Gvisor, Isolation, Owners};

use crate::cgroup::Shape;
use crate::container::SandboxContext;
use crate::{Error, GpuRequest, Limits, Result, Runtime};

/// gVisor needs this many threads of the host for itself, and up to this many for each of the guest's.
const GVISOR_THREADS: (u64, u64) = (512, 4);
/// About what an idle gVisor is charged, so that a memory limit leaves the workload as much as asked.
const GVISOR_BYTES: u64 = 24 << 20;
const WHERE_TO_GET_RUNSC: &str = "Install it with `apt install runsc` on Debian 13, \
     or from https://gvisor.dev/docs/user_guide/install, and put it on PATH or name it with --runsc";

/// What the operator has chosen for all of a daemon's sandboxes.
#[derive(Debug, Default, Clone)]
pub struct RuntimeOptions {
    /// For sandboxes that ask for nothing special.
    pub backend: Backend,
    /// By default it is looked for on `PATH`.
    pub runsc: Option<PathBuf>,
    pub allow_nesting: bool,
    /// The CDI names of the devices to lend.
    pub gpus: Vec<String>,
    /// By default, the standard folders.
    pub cdi_dirs: Vec<PathBuf>,
}

/// What one sandbox asks for.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct RuntimeRequest {
    pub runtime: Requested,
    /// The option by which it asks to run Docker.
    pub docker: Option<String>,
    /// Best first. It gets the first that this daemon has enough devices for.
    pub gpus: Vec<GpuRequest>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Requested {
    #[default]
    Default,
    Gvisor,
    /// By this option.
    Vm(&'static str),
    Unknown,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Backend {
    /// Namespaces of the host's kernel.
    #[default]
    Container,
    Gvisor,
    /// A container in which Docker runs.
    Nested,
}

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Choice {
    pub backend: Backend,
    /// How many it must lease before it starts.
    pub gpus: u32,
    /// Where the back end falls short of the request.
    pub warnings: Vec<String>,
}

impl RuntimeOptions {
    /// Finds runsc, if it is needed.
    pub(crate) fn resolved(self) -> Result<Self> {
        if self.backend != Backend::Gvisor {
            return Ok(self);
        }
        if !self.gpus.is_empty() {
            return Err(Error::host(
                "sandlot cannot lend a GPU under gVisor",
                "Leave out --gpu or --runtime gvisor",
            ));
        }
        let runsc = Some(self.find_runsc()?);
        Ok(Self { runsc, ..self })
    }

    /// The error says where to get it.
    pub fn find_runsc(&self) -> Result<PathBuf> {
        let usable = |path: &Path| path.canonicalize().ok().filter(|found| found.is_file());
        let (found, problem) = match &self.runsc {
            Some(path) => (
                usable(path),
                format!("gVisor's runsc is not at {}", path.display()),
            ),
            None => {
                let folders = env::var_os("PATH").unwrap_or_default();
                let found = env::split_paths(&folders).find_map(|it| usable(&it.join("runsc")));
                (found, "gVisor's runsc is not on PATH".to_owned())
            }
        };
        found.ok_or_else(|| Error::host(problem, WHERE_TO_GET_RUNSC))
    }
}

impl Backend {
    /// Whether the workload's processes are the host's too.
    pub(crate) fn shows_processes(self) -> bool {
        self != Self::Gvisor
    }

    /// As reports show it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Container => "container",
            Self::Gvisor => "gvisor",
            Self::Nested => "nested",
        }
    }

    /// What the sandbox's cgroup enforces, of `asked`.
    pub(crate) fn cgroup_limits(self, asked: &Limits) -> Limits {
        let mut limits = asked.clone();
        if self == Self::Gvisor {
            limits.memory_bytes = (asked.memory_bytes).map(|it| it.saturating_add(GVISOR_BYTES));
            // gVisor counts for each user. This still bounds a workload that spreads over many.
            let (own, each) = GVISOR_THREADS;
            limits.pids = (asked.pids).map(|count| count.saturating_mul(each).saturating_add(own));
        }
        limits
    }
}

pub(crate) fn choose(runtime: &Runtime, request: &RuntimeRequest) -> Result<Choice> {
    let options = runtime.options();
    let mut warnings = Vec::new();
    let backend = match (request.runtime, &request.docker) {
        (Requested::Vm(_), _) | (_, Some(_)) if options.allow_nesting => {
            check_nested(runtime).map_err(|error| Error::Unsupported(format!("{error}.")))?;
            Backend::Nested
        }
        (_, Some(option)) => {
            return Err(Error::Unsupported(format!(
                "Docker inside a sandbox ({option}) needs a weaker boundary. Start sandlot with \
                 --allow-nesting, or run the other container as a sidecar."
            )));
        }
        (Requested::Vm(option), None) => {
            warnings.push(format!(
                "{option} has no effect in sandlot, which has no virtual machines. Start it with \
                 --allow-nesting to get a container in which Docker runs."
            ));
            options.backend
        }
        (Requested::Gvisor, None) if options.backend != Backend::Gvisor => {
            warnings.push(
                "runtime=\"gvisor\" has no effect: this is a Linux container. Start sandlot with \
                 --runtime gvisor to get gVisor."
                    .to_owned(),
            );
            options.backend
        }
        (Requested::Unknown, None) => {
            warnings.push("runtime= has no effect: sandlot knows gvisor and vm.".to_owned());
            options.backend
        }
        _ => options.backend,
    };
    let fits = |gpus: &&GpuRequest| gpus.count as usize <= options.gpus.len();
    let gpus = request.gpus.iter().find(fits).or(request.gpus.first());
    if let Some(gpus) = gpus {
        warnings.extend(runtime.gpus().check(gpus)?);
    }
    Ok(Choice {
        backend,
        gpus: gpus.map_or(0, |gpus| gpus.count),
        warnings,
    })
}

fn check_nested(runtime: &Runtime) -> Result<()> {
    if let Some(warning) = runtime.identity().warning() {
        let warning = warning.trim_end_matches('.');
        let problem = format!("Docker in a sandbox needs a range of user ids. {warning}");
        return Err(Error::Unsupported(problem));
    }
    runtime.0.cgroups.check_docker()
}

pub(crate) fn cgroup_shape(runtime: &Runtime, backend: Backend) -> Shape {
    // With one id, a container's root owns the files of its cgroup, and in a user namespace of its
    // own it could mount them.
    let could_lift_limits =
        runtime.options().allow_nesting && runtime.identity().owners() == Owners::Pretended;
    match backend {
        Backend::Nested => Shape::Docker,
        Backend::Container if could_lift_limits => Shape::Delegated,
        _ => Shape::Flat,
    }
}

/// What the agent is to set up. Docker runs only in the main container, not in a sidecar.
pub(crate) fn setup(sandbox: &SandboxContext, is_main: bool) -> Result<(Isolation, Confinement)> {
    let options = sandbox.runtime.options();
    let isolation = match sandbox.backend {
        Backend::Gvisor => Isolation::Gvisor(Gvisor {
            runsc: options.find_runsc()?,
            processes: sandbox.limits.pids,
        }),
        Backend::Nested if is_main => Isolation::Nested {
            docker_state: sandbox.disk.join("docker"),
        },
        Backend::Container | Backend::Nested => Isolation::Namespaces,
    };
    let confinement = Confinement {
        owners: sandbox.runtime.identity().owners(),
        may_nest: options.allow_nesting,
        in_subgroup: sandbox.group.shape() != Shape::Flat,
    };
    Ok((isolation, confinement))
}
