//! What a sandbox is for, and what it was given.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::ids::{AppId, FunctionId, SandboxId};
use crate::tags::Tags;

/// The lifetimes that Modal accepts.
pub const LIFETIME_SECONDS: RangeInclusive<u64> = 10..=86_400;
/// The kernel enforces no smaller quota.
pub const CORES: RangeInclusive<f64> = 0.01..=1024.0;

/// What a container is for. Every role starts by the same path.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// The main container of `Sandbox.create`.
    #[default]
    User,
    /// A container beside a sandbox's main one.
    Sidecar,
    Function(FunctionId),
    /// One RUN of an image build.
    BuildStep,
    /// Holds the kept files of an ended sandbox, for `sandlot shell` or `cp`.
    Shell,
}

impl Role {
    pub fn name(&self) -> &'static str {
        match self {
            Self::User => "user",
            Self::Sidecar => "sidecar",
            Self::Function(_) => "function",
            Self::BuildStep => "build_step",
            Self::Shell => "shell",
        }
    }

    /// Whether sandlot runs it for ends of its own. It is then in no list of Modal's API, needs no
    /// running app, does not count towards `--max-sandboxes`, and matches no fault rule for sandboxes.
    pub(crate) fn is_internal(&self) -> bool {
        matches!(self, Self::BuildStep | Self::Shell)
    }

    pub fn function_id(&self) -> Option<&FunctionId> {
        match self {
            Self::Function(id) => Some(id),
            _ => None,
        }
    }
}

/// What is fixed when a sandbox is created.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Definition {
    pub app_id: AppId,
    pub app_name: String,
    pub environment: String,
    pub image_id: String,
    /// A sentence for each stand-in that the image was made from.
    pub stand_ins: Vec<String>,
    /// Where its processes start. Format version 1 did not record it.
    pub workdir: Option<String>,
    /// In seconds. A function's container has none.
    pub timeout: Option<f64>,
    pub idle_timeout: Option<f64>,
    /// With the limits that flags and fault rules added.
    pub resources: Resources,
    /// Whether the host has a cgroup to measure its memory with.
    #[serde(default)]
    pub is_measured: bool,
    pub block_network: bool,
    pub exit_snapshot: bool,
    pub role: Role,
    /// The name of the back end that it runs on.
    pub runtime: String,
    /// The function's container that created it.
    pub parent: Option<Parent>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Parent {
    pub sandbox_id: SandboxId,
    pub block_network: bool,
}

/// Memory in bytes, CPU in cores.
#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Resources {
    pub memory_request: Option<u64>,
    pub memory_limit: Option<u64>,
    pub cpu_request: Option<f64>,
    pub cpu_limit: Option<f64>,
}

impl Resources {
    /// What Modal reserves.
    pub fn memory_reserved(&self) -> u64 {
        self.memory_request.unwrap_or(128 << 20)
    }

    pub fn cpu_reserved(&self) -> f64 {
        self.cpu_request.unwrap_or(0.125)
    }
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Labels {
    pub name: Option<String>,
    pub tags: Tags,
}
