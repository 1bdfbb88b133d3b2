//! Setting limits. Each is read back, since a write can succeed and change nothing.

use std::path::Path;

use cgroups_rs::fs::MaxValue;
use cgroups_rs::fs::cpu::CpuController;
use cgroups_rs::fs::memory::MemController;
use cgroups_rs::fs::pid::PidController;

use super::files;
use crate::error::{Error, Result};

/// The kernel's default, in microseconds, and the least quota that it takes.
const CPU_PERIOD: f64 = 100_000.0;
const MIN_CPU_QUOTA: u64 = 1_000;
/// No machine can have more processes, and the kernel refuses a higher limit.
const MAX_PIDS: u64 = 1 << 22;

pub fn memory(group: &Path, unified: bool, bytes: u64) -> Result<()> {
    let page = rustix::param::page_size() as u64;
    let bytes = bytes.min(1 << 62) / page * page;
    let controller = MemController::new(group.into(), group.into(), unified);
    let (file, swap_file, swap) = match unified {
        true => ("memory.max", "memory.swap.max", 0),
        // On v1 the second limit is for memory and swap together.
        false => (
            "memory.limit_in_bytes",
            "memory.memsw.limit_in_bytes",
            bytes,
        ),
    };
    confirm(group, file, bytes, controller.set_limit(bytes as i64))?;
    if group.join(swap_file).exists() {
        let set = controller.set_memswap_limit(swap as i64);
        confirm(group, swap_file, swap, set)
    } else if unified {
        Ok(())
    } else {
        confirm(group, "memory.swappiness", 0, controller.set_swappiness(0))
    }
}

pub fn cpu_quota(group: &Path, unified: bool, cores: f64) -> Result<()> {
    let quota = ((cores * CPU_PERIOD).round() as u64).clamp(MIN_CPU_QUOTA, 1 << 40);
    let controller = CpuController::new(group.into(), group.into(), unified);
    let file = if unified {
        "cpu.max"
    } else {
        "cpu.cfs_quota_us"
    };
    let set = controller.set_cfs_quota(quota as i64);
    // v1 refuses a quota above an ancestor's, which then is the one that binds.
    let tighter = |above: &Path| {
        let period = files::number(above, "cpu.cfs_period_us").unwrap_or(1) as f64;
        files::number(above, file).is_some_and(|quota| quota as f64 / period <= cores)
    };
    if set.is_err() && !unified && group.ancestors().skip(1).any(tighter) {
        return Ok(());
    }
    confirm(group, file, quota, set)
}

/// One core weighs as much as an ordinary group.
pub fn cpu_weight(group: &Path, unified: bool, cores: f64) -> Result<()> {
    let (file, weight) = match unified {
        true => ("cpu.weight", ((cores * 100.0) as u64).clamp(1, 10_000)),
        false => ("cpu.shares", ((cores * 1024.0) as u64).clamp(2, 262_144)),
    };
    let controller = CpuController::new(group.into(), group.into(), unified);
    confirm(group, file, weight, controller.set_shares(weight))
}

pub fn pids(group: &Path, unified: bool, count: u64) -> Result<()> {
    let count = count.min(MAX_PIDS);
    let controller = PidController::new(group.into(), group.into(), unified);
    let set = controller.set_pid_max(MaxValue::Value(count as i64));
    confirm(group, "pids.max", count, set)
}

fn confirm(
    group: &Path,
    file: &str,
    value: u64,
    set: cgroups_rs::fs::error::Result<()>,
) -> Result<()> {
    let cause = match set {
        Ok(()) if files::number(group, file) == Some(value) => return Ok(()),
        Ok(()) => format!("it reads {:?}", files::read(group, file).trim()),
        Err(error) => error.to_string(),
    };
    let path = group.join(file);
    let problem = format!("{} was not set to {value}: {cause}", path.display());
    Err(Error::host(problem, "Run `sandlot doctor`"))
}
