//! One sandbox's cgroup.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use parking_lot::Mutex;
use sandlot_agent::protocol::Cgroup;

use super::files::{self, field};
use super::memory_kill::{MemoryKill, Watch};
use super::{AGENTS, CPU, CPU_TIME, MEMORY, PIDS, limits};
use crate::Limits;
use crate::error::Result;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Usage {
    /// Without the page cache, which the kernel takes back rather than kill.
    pub memory_bytes: u64,
    pub peak_memory_bytes: u64,
    pub cpu: Duration,
    pub throttled: Duration,
    /// Forks that failed at the process limit.
    pub pids_refused: u64,
}

/// Where a sandbox's processes are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// In the group that has the limits.
    Flat,
    /// In groups beneath it, which they can change.
    Delegated,
    /// The same, and on v1 in the `devices` hierarchy too.
    Docker,
}

pub struct Group {
    shape: Shape,
    unified: bool,
    /// By controller. On v2 they are all one.
    folders: BTreeMap<&'static str, PathBuf>,
    kills: Option<Watch>,
    has_quota: bool,
    /// The highest readings so far.
    totals: Mutex<Usage>,
}

impl Group {
    pub(super) fn create(
        unified: bool,
        folders: BTreeMap<&'static str, PathBuf>,
        limits: &Limits,
        shape: Shape,
    ) -> Result<Self> {
        let mut group = Self {
            shape,
            unified,
            folders,
            kills: None,
            has_quota: limits.cpu_cores.is_some(),
            totals: Mutex::default(),
        };
        if let Err(error) = group.set_up(limits) {
            let _ = group.remove();
            return Err(error);
        }
        Ok(group)
    }

    fn set_up(&mut self, asked: &Limits) -> Result<()> {
        let unified = self.unified;
        for folder in BTreeSet::from_iter(self.folders.values()) {
            files::create(folder)?;
        }
        if let Some(folder) = self.folders.values().next().filter(|_| unified) {
            // The mount point for the agent's stand-in of v1's `cpu` folder.
            files::create(&folder.join(CPU))?;
        }
        if let Some(memory) = self.folders.get(MEMORY) {
            if let Some(bytes) = asked.memory_bytes {
                limits::memory(memory, unified, bytes)?;
            }
            let has_subgroups = self.shape != Shape::Flat;
            self.kills = Some(Watch::start(
                memory,
                unified,
                asked.memory_bytes,
                has_subgroups,
            )?);
        }
        if let Some((cpu, cores)) = self.folders.get(CPU).zip(asked.cpu_cores) {
            limits::cpu_quota(cpu, unified, cores)?;
        }
        if let Some((cpu, cores)) = self.folders.get(CPU).zip(asked.cpu_request) {
            limits::cpu_weight(cpu, unified, cores)?;
        }
        if let Some((pids, count)) = self.folders.get(PIDS).zip(asked.pids) {
            limits::pids(pids, unified, count)?;
        }
        Ok(())
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// Its folders, if the sandbox's processes can make groups beneath them.
    pub fn delegated_folders(&self) -> Option<Vec<PathBuf>> {
        (self.shape != Shape::Flat).then(|| self.folders.values().cloned().collect())
    }

    pub fn for_agent(&self) -> Cgroup {
        let named = self.folders.iter();
        let mut named = named.map(|(name, folder)| (name.to_string(), folder.clone()));
        if self.unified
            && let Some((_, folder)) = named.next()
        {
            return Cgroup::V2(folder);
        }
        Cgroup::V1(named.collect())
    }

    pub fn usage(&self) -> Usage {
        let now = self.measure();
        let mut totals = self.totals.lock();
        *totals = Usage {
            memory_bytes: now.memory_bytes,
            peak_memory_bytes: totals.peak_memory_bytes.max(now.peak_memory_bytes),
            cpu: totals.cpu.max(now.cpu),
            throttled: totals.throttled.max(now.throttled),
            pids_refused: totals.pids_refused.max(now.pids_refused),
        };
        *totals
    }

    /// Reads one file, where [`Self::usage`] reads several.
    pub fn may_have_run(&self) -> bool {
        self.cpu_time() != Some(self.totals.lock().cpu)
    }

    fn cpu_time(&self) -> Option<Duration> {
        let folder = self.folders.get(CPU_TIME)?;
        if self.unified {
            let times = files::read(folder, "cpu.stat");
            Some(Duration::from_micros(field(&times, "usage_usec")))
        } else {
            files::number(folder, "cpuacct.usage").map(Duration::from_nanos)
        }
    }

    fn measure(&self) -> Usage {
        // First, so that whatever runs during the other readings counts as having run since.
        let cpu = self.cpu_time().unwrap_or_default();
        let folder = |controller| self.folders.get(controller);
        let text = |of, file| folder(of).map_or(String::new(), |group| files::read(group, file));
        let number = |of, file| (folder(of).and_then(|at| files::number(at, file))).unwrap_or(0);
        let (current, peak, throttled) = if self.unified {
            (
                number(MEMORY, "memory.current"),
                number(MEMORY, "memory.peak"),
                Duration::from_micros(field(&text(CPU_TIME, "cpu.stat"), "throttled_usec")),
            )
        } else {
            (
                number(MEMORY, "memory.usage_in_bytes"),
                number(MEMORY, "memory.max_usage_in_bytes"),
                Duration::from_nanos(field(&text(CPU, "cpu.stat"), "throttled_time")),
            )
        };
        // The kernel's peak counts the page cache too. Today's cache is the best guess at its part.
        let pages = text(MEMORY, "memory.stat");
        let cached = match self.unified {
            true => ["active_file", "inactive_file"],
            false => ["total_active_file", "total_inactive_file"],
        };
        let cache: u64 = cached.iter().map(|key| field(&pages, key)).sum();
        Usage {
            memory_bytes: current.saturating_sub(cache),
            peak_memory_bytes: peak.max(current).saturating_sub(cache),
            cpu,
            throttled,
            pids_refused: field(&text(PIDS, "pids.events"), "max"),
        }
    }

    pub fn has_quota(&self) -> bool {
        self.has_quota
    }

    /// Moves the processes that have been sent SIGKILL out of the CPU quota. They need the CPU to
    /// exit, and behind busy neighbours would wait seconds for it.
    pub fn unthrottle_killed(&self) {
        let Some((group, own)) = (self.folders.get(CPU)).and_then(|at| Some((at, at.parent()?)))
        else {
            return;
        };
        let outside = if self.unified {
            own.join(AGENTS)
        } else {
            own.to_owned()
        };
        let members = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
        for pid in members.lines().filter(|pid| is_killed(pid)) {
            // It may have gone since.
            let _ = files::write(&outside, "cgroup.procs", pid);
        }
    }

    pub async fn memory_kill(&self) -> MemoryKill {
        match &self.kills {
            Some(kills) => kills.next().await,
            None => std::future::pending().await,
        }
    }

    pub fn memory_kill_now(&self) -> Option<MemoryKill> {
        self.kills.as_ref()?.now()
    }

    pub fn remove(&self) -> Result<()> {
        // The last chance to read these.
        self.usage();
        self.memory_kill_now();
        let removed = self.folders.values().map(|folder| files::remove(folder));
        removed.fold(Ok(()), Result::and)
    }
}

fn is_killed(pid: &str) -> bool {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let pending = (status.lines()).find_map(|line| line.strip_prefix("ShdPnd:"));
    let pending = pending.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    pending.is_some_and(|mask| mask & 1 << (nix::libc::SIGKILL - 1) != 0)
}
