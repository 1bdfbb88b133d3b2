//! From what a sandbox asks for to what the kernel enforces.

use std::sync::LazyLock;

use sandlot_runtime::{Limit, Limits};

use super::Context;
use crate::faults::Imposed;
use crate::model::Resources;
use crate::{Error, Result};

/// The largest requests that Modal takes.
const MAX_CORES: f64 = 64.0;
const MAX_MEMORY_MIB: u64 = 344_064;
/// Without a limit, Modal throttles this far above the request.
const BURST_CORES: f64 = 16.0;
const DEFAULT_PIDS: u64 = 4096;

static HOST_CORES: LazyLock<f64> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1.0, |cores| cores.get() as f64));

/// Checks what a sandbox asks for. With `enforce_requests`, a request is a limit too.
pub(super) fn requested(asked: Resources, enforce_requests: bool) -> Result<Resources> {
    let problem = if asked.cpu_reserved() > MAX_CORES {
        format!("The CPU request is out of bounds: ask for at most {MAX_CORES} cores.")
    } else if asked.memory_reserved() >> 20 > MAX_MEMORY_MIB {
        format!("The memory request is out of bounds: ask for at most {MAX_MEMORY_MIB} MiB.")
    } else if asked.memory_limit.is_some() && asked.memory_limit < asked.memory_request {
        "The memory limit is below its request: raise the limit, or lower the request.".to_owned()
    } else if asked.cpu_limit.is_some() && asked.cpu_limit < asked.cpu_request {
        "The CPU limit is below its request: raise the limit, or lower the request.".to_owned()
    } else {
        return Ok(Resources {
            memory_limit: (asked.memory_limit)
                .or(asked.memory_request.filter(|_| enforce_requests)),
            cpu_limit: (asked.cpu_limit).or(asked.cpu_request.filter(|_| enforce_requests)),
            ..asked
        });
    };
    Err(Error::Invalid(problem))
}

/// Adds the limits that fault rules put on a sandbox.
pub(super) fn tightened(asked: Resources, imposed: &Imposed) -> Resources {
    Resources {
        memory_limit: asked.memory_limit.into_iter().chain(imposed.memory).min(),
        cpu_limit: asked
            .cpu_limit
            .into_iter()
            .chain(imposed.cpu)
            .reduce(f64::min),
        ..asked
    }
}

/// The limits that a sandbox runs under.
pub(super) struct Bounds {
    /// As its record shows them.
    pub resources: Resources,
    /// As the runtime takes them.
    pub limits: Limits,
    pub warnings: Vec<String>,
}

/// For a build step or a shell. Only the default on processes binds it, unless `is_untrusted`: the
/// flags were chosen for sandboxes, and an ordinary build must not fail under them.
pub(super) fn internal(context: &Context, is_untrusted: bool) -> Result<Bounds> {
    if is_untrusted {
        return enforceable(context, Resources::default());
    }
    let pids = context.config.pids_limit.unwrap_or(0).max(DEFAULT_PIDS);
    Ok(Bounds {
        resources: Resources::default(),
        limits: Limits {
            pids: context.runtime.check_limit(Limit::Pids).ok().map(|()| pids),
            ..Limits::default()
        },
        warnings: Vec::new(),
    })
}

/// Refuses a limit that was asked for and cannot be enforced, unless `--ignore-limits` is set. A
/// default limit only adds a warning.
pub(super) fn enforceable(context: &Context, mut resources: Resources) -> Result<Bounds> {
    let (config, runtime) = (&context.config, &context.runtime);
    let mut warnings = Vec::from_iter(runtime.identity().warning());
    let mut holds = |limit, is_asked: bool| match is_asked.then(|| runtime.check_limit(limit)) {
        Some(Err(error)) if config.ignore_limits => {
            warnings.push(format!(
                "Running without a limit, as --ignore-limits allows: {error}"
            ));
            Ok(false)
        }
        Some(Err(error)) => Err(Error::Unsupported(format!(
            "{}. To run without the limit, pass --ignore-limits.",
            error.to_string().trim_end_matches('.')
        ))),
        _ => Ok(true),
    };
    if !holds(Limit::Memory, resources.memory_limit.is_some())? {
        resources.memory_limit = None;
    }
    if !holds(Limit::Cpu, resources.cpu_limit.is_some())? {
        resources.cpu_limit = None;
    }
    holds(Limit::Pids, config.pids_limit.is_some())?;
    let has_disk_limit = holds(Limit::Disk, config.disk_limit.is_some())?;
    let disk_bytes = config.disk_limit.filter(|_| has_disk_limit);
    warnings.extend(disk_bytes.and_then(|_| runtime.disk_limit_warning()));
    let pids = runtime.check_limit(Limit::Pids);
    if let (Err(error), None) = (&pids, config.pids_limit) {
        warnings.push(format!(
            "Sandboxes have no limit on their number of processes: {error}"
        ));
    }
    let burst = Some(resources.cpu_reserved() + BURST_CORES)
        .filter(|cores| *cores < *HOST_CORES && runtime.check_limit(Limit::Cpu).is_ok());
    let limits = Limits {
        memory_bytes: resources.memory_limit,
        cpu_cores: resources.cpu_limit.or(burst),
        cpu_request: Some(resources.cpu_reserved()),
        pids: pids
            .ok()
            .map(|()| config.pids_limit.unwrap_or(DEFAULT_PIDS)),
        disk_bytes,
    };
    Ok(Bounds {
        resources,
        limits,
        warnings,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const ASKED: Resources = Resources {
        memory_request: Some(100),
        memory_limit: None,
        cpu_request: Some(1.0),
        cpu_limit: Some(2.0),
    };

    fn limits(enforce: bool, memory: Option<u64>, cpu: Option<f64>) -> (Option<u64>, Option<f64>) {
        let imposed = Imposed {
            memory,
            cpu,
            timeout: None,
        };
        let resources = tightened(requested(ASKED, enforce).unwrap(), &imposed);
        (resources.memory_limit, resources.cpu_limit)
    }

    #[test]
    fn a_request_bounds_nothing_unless_requests_are_enforced() {
        assert_eq!(limits(false, None, None), (None, Some(2.0)));
        assert_eq!(limits(true, None, None), (Some(100), Some(2.0)));
    }

    #[test]
    fn a_rule_only_ever_lowers_a_limit() {
        assert_eq!(limits(false, Some(50), Some(0.5)), (Some(50), Some(0.5)));
        assert_eq!(limits(true, Some(500), Some(8.0)), (Some(100), Some(2.0)));
    }
}
