//! Why a sandbox or a sidecar ended.

use std::fmt;
use std::str::FromStr;

use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};

use crate::Error;

/// The reasons of Modal's status API.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Exited,
    Failed,
    StartFailed,
    UserTerminated,
    Preempted,
    MemoryContention,
    MemoryThrashing,
    MemoryLimit,
    Timeout,
    IdleTimeout,
    PlatformError,
    SecurityPolicy,
    SpendLimit,
    AppStopped,
    SchedulingTimeout,
}

impl Reason {
    /// The main process gets SIGINT and time to leave.
    pub(crate) fn is_graceful(self) -> bool {
        matches!(self, Self::UserTerminated | Self::AppStopped)
    }

    pub(crate) fn precedes_start(self) -> bool {
        matches!(self, Self::StartFailed | Self::SchedulingTimeout)
    }

    /// Whether waiting for a command that it cut off is an error, and not just exit code 137.
    pub(crate) fn fails_waits(self) -> bool {
        use Reason::*;
        !matches!(
            self,
            Exited | Failed | UserTerminated | AppStopped | Timeout | IdleTimeout
        )
    }

    pub fn is_for_memory(self) -> bool {
        matches!(
            self,
            Self::MemoryLimit | Self::MemoryContention | Self::MemoryThrashing
        )
    }

    pub fn is_error(self) -> bool {
        !matches!(
            self,
            Self::Exited | Self::UserTerminated | Self::AppStopped | Self::IdleTimeout
        )
    }

    fn exit_code(self) -> i32 {
        match self {
            Self::Exited => 0,
            Self::Failed => 1,
            Self::Timeout => 124,
            Self::StartFailed => 128,
            _ => 137,
        }
    }

    fn phrase(self) -> &'static str {
        match self {
            Self::Exited | Self::Failed => "The main process exited",
            Self::StartFailed => "The sandbox could not start",
            Self::UserTerminated => "The sandbox was terminated on request",
            Self::Preempted => "The sandbox was preempted",
            Self::MemoryContention => "The sandbox was killed because its host ran out of memory",
            Self::MemoryThrashing => "The sandbox was killed for thrashing at its memory limit",
            Self::MemoryLimit => "The sandbox was killed for passing its memory limit",
            Self::Timeout => "The sandbox reached the end of its lifetime",
            Self::IdleTimeout => "The sandbox was idle for longer than its idle timeout",
            Self::PlatformError => "The platform failed under the sandbox",
            Self::SecurityPolicy => "The sandbox was stopped by a security policy",
            Self::SpendLimit => "The sandbox was stopped at the workspace's spend limit",
            Self::AppStopped => "The sandbox's app was stopped",
            Self::SchedulingTimeout => "The sandbox was not scheduled in time",
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(out)
    }
}

impl FromStr for Reason {
    type Err = serde::de::value::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::deserialize(text.to_ascii_lowercase().into_deserializer())
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub reason: Reason,
    pub exit_code: i32,
    /// A phrase that follows a colon.
    pub detail: Option<String>,
    /// A fault rule or `sandlot kill` caused it.
    pub injected: bool,
    /// The process that the kernel chose, in a memory kill.
    pub victim: Option<String>,
    /// The start failed because of the host, and not because of the sandbox's command.
    #[serde(default)]
    pub is_host_failure: bool,
}

impl Ending {
    pub fn new(reason: Reason) -> Self {
        Self {
            reason,
            exit_code: reason.exit_code(),
            detail: None,
            injected: false,
            victim: None,
            is_host_failure: false,
        }
    }

    pub fn injected(reason: Reason) -> Self {
        Self {
            injected: true,
            ..Self::new(reason)
        }
    }

    pub(crate) fn exit(exit_code: i32) -> Self {
        Self {
            exit_code,
            ..Self::new(if exit_code == 0 {
                Reason::Exited
            } else {
                Reason::Failed
            })
        }
    }

    pub(crate) fn start_failed(error: &Error) -> Self {
        Self {
            is_host_failure: !matches!(error, Error::Invalid(_)),
            ..Self::new(Reason::StartFailed).because(error)
        }
    }

    pub fn because(self, detail: impl fmt::Display) -> Self {
        Self {
            detail: Some(detail.to_string()),
            ..self
        }
    }

    pub(crate) fn add_detail(&mut self, detail: String) {
        self.detail = Some(match &self.detail {
            Some(earlier) => format!("{}; {detail}", unpunctuated(earlier)),
            None => detail,
        });
    }
}

/// One sentence.
impl fmt::Display for Ending {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.reason.phrase())?;
        if matches!(self.reason, Reason::Exited | Reason::Failed) {
            write!(out, " with code {}", self.exit_code)?;
        }
        if let Some(detail) = &self.detail {
            write!(out, ": {}", unpunctuated(detail))?;
        }
        out.write_str(if self.injected { " (injected)." } else { "." })
    }
}

fn unpunctuated(phrase: &str) -> &str {
    phrase.trim_end().trim_end_matches('.')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reason_reads_back_in_any_letter_case() {
        assert_eq!(Reason::MemoryLimit.to_string(), "memory_limit");
        assert_eq!("Memory_Limit".parse(), Ok(Reason::MemoryLimit));
        assert!(
            "oom"
                .parse::<Reason>()
                .unwrap_err()
                .to_string()
                .contains("`preempted`")
        );
    }

    #[test]
    fn an_ending_is_one_sentence() {
        assert_eq!(
            Ending::exit(3).to_string(),
            "The main process exited with code 3."
        );
        let ending = Ending::injected(Reason::StartFailed).because("no room.\n");
        assert_eq!(
            ending.to_string(),
            "The sandbox could not start: no room (injected)."
        );
    }
}
