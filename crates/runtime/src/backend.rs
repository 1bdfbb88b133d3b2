//! Which kind of container a sandbox gets.
//!
//! Every back end has the same overlay, cgroup and network namespace, and an agent that speaks the
//! same protocol. They differ in what that agent sets up: its [`Isolation`] and [`Confinement`].

use sandlot_agent::protocol::{Confinement, Isolation};

use crate::{Error, Identity, Result};

/// What the operator has chosen for all of a daemon's sandboxes.
#[derive(Debug, Default, Clone)]
pub struct RuntimeOptions {
    /// For sandboxes that ask for nothing special.
    pub backend: Backend,
}

/// What one sandbox asks for.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct RuntimeRequest {
    pub runtime: Requested,
    /// Whether it wants to run Docker.
    pub docker: bool,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Requested {
    #[default]
    Default,
    Gvisor,
    Vm,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Backend {
    /// Namespaces of the host's kernel.
    #[default]
    Container,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Choice {
    pub backend: Backend,
    /// Where the back end falls short of the request.
    pub warnings: Vec<String>,
}

impl RuntimeOptions {
    pub(crate) fn choose(&self, request: &RuntimeRequest) -> Result<Choice> {
        if request.docker {
            return Err(Error::Unsupported(
                "sandlot does not support Docker inside a sandbox (enable_docker). Run the other \
                 container as a sidecar."
                    .to_owned(),
            ));
        }
        let warning = (request.runtime != Requested::Default)
            .then_some("runtime= has no effect in sandlot: every sandbox is a Linux container.");
        Ok(Choice {
            backend: self.backend,
            warnings: warning.map(String::from).into_iter().collect(),
        })
    }

    /// What the agent is to set up for a container on `backend`.
    pub(crate) fn setup(&self, backend: Backend, identity: &Identity) -> (Isolation, Confinement) {
        let owners = identity.owners();
        match backend {
            Backend::Container => (Isolation::Namespaces, Confinement { owners }),
        }
    }
}

impl Backend {
    /// Whether the workload's processes are the host's too.
    pub(crate) fn shows_processes(self) -> bool {
        self == Self::Container
    }

    /// As reports show it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Container => "container",
        }
    }
}
