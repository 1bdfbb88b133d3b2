//! The static program that does all of sandlot's work inside namespaces.
//!
//! A daemon starts it once, as the [`launcher`], which forks a process for each [`protocol::Job`].
//! A container's job sets the container up and stays as its PID 1; the others end in moments.
//! Inside a container, the same file is the filesystem tool.

pub mod channel;
mod children;
mod container;
mod exec;
mod failure;
pub mod gvisor;
mod held_sockets;
mod init;
mod intercept;
pub mod launcher;
pub mod process_list;
pub mod protocol;
pub mod tool;
mod tree_job;
mod worker;

pub use failure::{Failure, HostFeature};

/// The name under which the agent acts as the launcher.
pub const LAUNCHER_NAME: &str = "sandlot-agent";
/// The folder that holds the filesystem tool in every container.
pub const TOOL_DIRECTORY: &str = "__modal/.bin";
/// The mount points that every container has. The tool's layer holds them.
pub const SYSTEM_DIRECTORIES: [&str; 3] = ["proc", "dev", "sys"];
/// The name by which SDKs run the filesystem tool.
pub const TOOL_NAME: &str = "modal-sandbox-fs-tools";
/// With this argument the tool forks once, and fails if it cannot. That tries a process limit.
pub const TRY_FORK: &str = "--try-fork";
/// With this argument the tool is the PID 1 inside gVisor.
pub const GUEST_INIT: &str = "--guest-init";
/// Where programs are looked for if neither the image nor the user sets `PATH`.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// How many user and group ids a container has, unless it has just one.
pub const ID_COUNT: u32 = 65_536;
