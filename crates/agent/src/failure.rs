use std::fmt::Display;
use std::io::{self, Write};

use serde::{Deserialize, Serialize};

/// A step that the kernel refused, in a form that can travel to the daemon.
#[derive(Debug, Clone, Serialize, Deserialize, thiserror::Error)]
#[error("{step}: {}", io::Error::from_raw_os_error(*errno))]
pub struct Failure {
    pub step: String,
    pub errno: i32,
    /// With `errno`, this tells the daemon which remedy to offer.
    pub feature: Option<HostFeature>,
}

/// Something that a step needs, and that some hosts lack or restrict.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum HostFeature {
    Namespaces,
    Overlay,
    /// A new procfs or sysfs, which the kernel refuses where parts of the host's are covered.
    SystemMounts,
    /// A runsc that starts. The step tells how it did not, and `errno` means nothing.
    Runsc,
}

impl Failure {
    pub fn cause(&self) -> io::Error {
        io::Error::from_raw_os_error(self.errno)
    }
}

pub(crate) type Result<T> = std::result::Result<T, Failure>;

pub(crate) trait Step<T>: Sized {
    /// Names what was being done, should it have failed.
    fn step(self, step: impl Display) -> Result<T>;

    /// The same for a step that needs a feature of the host.
    fn step_needing(self, feature: Option<HostFeature>, step: impl Display) -> Result<T> {
        self.step(step)
            .map_err(|failure| Failure { feature, ..failure })
    }

    /// The same for a step that creates a namespace.
    fn creating(self, namespace: &str) -> Result<T> {
        let feature = Some(HostFeature::Namespaces);
        self.step_needing(feature, format_args!("creating {namespace}"))
    }
}

impl<T, E: Into<io::Error>> Step<T> for std::result::Result<T, E> {
    fn step(self, step: impl Display) -> Result<T> {
        self.map_err(|error| Failure {
            step: step.to_string(),
            errno: error.into().raw_os_error().unwrap_or(libc::EINVAL),
            feature: None,
        })
    }
}

/// For a failure that no reply can carry. The daemon copies the agent's stderr to its log.
pub(crate) fn log(message: impl Display) {
    // One write, so that the lines of several agents do not mix.
    let _ = io::stderr().write_all(format!("{message}\n").as_bytes());
}
