//! Where a sandbox stands, in the terms of Modal's status API.

use serde::{Deserialize, Serialize};

use super::{Ending, Reason};

/// Times are seconds since 1970.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub phase: Phase,
    pub since: f64,
    pub started_at: Option<f64>,
    pub ready_at: Option<f64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Scheduled,
    Starting,
    Ready,
    Terminating { deadline: f64, reason: Reason },
    Terminated(Ending),
}

impl Phase {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Scheduled => "scheduled",
            Self::Starting => "starting",
            Self::Ready => "ready",
            Self::Terminating { .. } => "terminating",
            Self::Terminated(_) => "terminated",
        }
    }
}

impl Status {
    pub fn result(&self) -> Option<&Ending> {
        match &self.phase {
            Phase::Terminated(ending) => Some(ending),
            _ => None,
        }
    }

    pub fn finished_at(&self) -> Option<f64> {
        self.result().map(|_| self.since)
    }
}
