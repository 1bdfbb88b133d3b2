//! From what a sandbox asks for to what the kernel enforces.

use std::sync::LazyLock;

use sandlot_runtime::{Limit, Limits};

use crate::faults::Imposed;
use crate::record::Resources;
use crate::{Core, Error, Result};

/// The largest requests that Modal takes.
const MAX_CORES: f64 = 64.0;
const MAX_MEMORY_MIB: u64 = 344_064;
/// Without a limit, Modal throttles this far above the request.
const BURST_CORES: f64 = 16.0;
const DEFAULT_PIDS: u64 = 4096;

static HOST_CORES: LazyLock<f64> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1.0, |cores| cores.get() as f64));

/// Adds the limits that the daemon's flags and fault rules put on a sandbox.
pub(super) fn tighten(
    asked: Resources,
    enforce_requests: bool,
    imposed: &Imposed,
) -> Result<Resources> {
    check(&asked)?;
    let memory_limit = asked
        .memory_limit
        .or(asked.memory_request.filter(|_| enforce_requests));
    let cpu_limit = asked
        .cpu_limit
        .or(asked.cpu_request.filter(|_| enforce_requests));
    Ok(Resources {
        memory_limit: memory_limit.into_iter().chain(imposed.memory).min(),
        cpu_limit: cpu_limit.into_iter().chain(imposed.cpu).reduce(f64::min),
        ..asked
    })
}

fn check(asked: &Resources) -> Result<()> {
    let problem = if asked.cpu_reserved() > MAX_CORES {
        format!("The CPU request is out of bounds: ask for at most {MAX_CORES} cores.")
    } else if asked.memory_reserved() >> 20 > MAX_MEMORY_MIB {
        format!("The memory request is out of bounds: ask for at most {MAX_MEMORY_MIB} MiB.")
    } else if asked.memory_limit.is_some() && asked.memory_limit < asked.memory_request {
        "The memory limit is below its request: raise the limit, or lower the request.".to_owned()
    } else if asked.cpu_limit.is_some() && asked.cpu_limit < asked.cpu_request {
        "The CPU limit is below its request: raise the limit, or lower the request.".to_owned()
    } else {
        return Ok(());
    };
    Err(Error::Invalid(problem))
}

/// Refuses a limit that was asked for and cannot be enforced. A default one only adds a warning.
pub(super) fn enforceable(
    core: &Core,
    resources: &Resources,
    warnings: &mut Vec<String>,
) -> Result<Limits> {
    let (config, runtime) = (&core.config, &core.runtime);
    for (limit, asked) in [
        (Limit::Memory, resources.memory_limit.is_some()),
        (Limit::Cpu, resources.cpu_limit.is_some()),
        (Limit::Pids, config.pids_limit.is_some()),
        (Limit::Disk, config.disk_limit.is_some()),
    ] {
        if asked {
            runtime
                .check_limit(limit)
                .map_err(|error| Error::Unsupported(error.to_string()))?;
        }
    }
    let pids = match runtime.check_limit(Limit::Pids) {
        Ok(()) => Some(config.pids_limit.unwrap_or(DEFAULT_PIDS)),
        Err(error) => {
            warnings.push(format!(
                "Sandboxes have no limit on their number of processes: {error}"
            ));
            None
        }
    };
    warnings.extend(runtime.identity().warning());
    warnings.extend(config.disk_limit.and_then(|_| runtime.disk_limit_warning()));
    let burst = Some(resources.cpu_reserved() + BURST_CORES)
        .filter(|cores| *cores < *HOST_CORES && runtime.check_limit(Limit::Cpu).is_ok());
    Ok(Limits {
        memory_bytes: resources.memory_limit,
        cpu_cores: resources.cpu_limit.or(burst),
        cpu_request: Some(resources.cpu_reserved()),
        pids,
        disk_bytes: config.disk_limit,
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

    fn limits(
        enforce_requests: bool,
        memory: Option<u64>,
        cpu: Option<f64>,
    ) -> (Option<u64>, Option<f64>) {
        let resources = tighten(
            ASKED,
            enforce_requests,
            &Imposed {
                memory,
                cpu,
                timeout: None,
            },
        )
        .unwrap();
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
