//! Limits and measurements, on cgroup v1 and v2.
//!
//! A runtime has one group, `sandlot-NAME`, in each hierarchy that it can use, and a child of that
//! for each sandbox. Agents stay outside those children, so no limit can starve an init.

mod files;
mod group;
mod limits;
mod memory_kill;
mod mounted;
mod systemd;
mod unified;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use serde::{Deserialize, Serialize};

pub use group::{Group, Shape, Usage};
pub use memory_kill::MemoryKill;
pub use unified::move_to;

use crate::error::{Error, Result, Step};
use crate::{Limit, Limits, remedy};

const MEMORY: &str = "memory";
const CPU: &str = "cpu";
const PIDS: &str = "pids";
/// On v1 it measures CPU time, which every group of v2 does by itself.
const CPU_TIME: &str = "cpuacct";
/// On v1, runc starts no container without a group of this controller.
const DEVICES: &str = "devices";
/// On v2, the child of the runtime's group that holds the launcher and its jobs.
const AGENTS: &str = "agents";

/// The file in a runtime's scratch folder that tells a later one what to clear.
const RECORD: &str = "cgroups.json";
const RECORD_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    groups: BTreeSet<PathBuf>,
}

#[derive(Clone)]
struct Unusable {
    problem: String,
    fix: &'static str,
}

pub struct Hierarchy {
    unified: bool,
    /// For each controller, the runtime's own group.
    groups: BTreeMap<&'static str, Result<PathBuf, Unusable>>,
}

impl Hierarchy {
    /// Makes the runtime's groups. Only a `parent` that cannot be used is an error: otherwise each
    /// controller keeps its reason until a limit needs it.
    pub fn claim(
        name: &str,
        parent: Option<&Path>,
        scratch: &Path,
        for_docker: bool,
    ) -> Result<Self> {
        let mounted = mounted::find();
        let unified = !mounted.contains_key(MEMORY) && mounted.contains_key(mounted::UNIFIED);
        let unusable = |error: Error| Unusable {
            problem: error.to_string(),
            fix: remedy::cgroups(unified),
        };
        let shared = unified.then(|| {
            unified::find_base(name, &mounted[mounted::UNIFIED], parent).map_err(unusable)
        });
        let base = |controller| match (&shared, mounted.get(controller)) {
            (Some(base), _) => base.clone().map(|base| base.folder),
            (None, Some(mount)) => Ok(parent.map_or(mount.own.clone(), |path| mount.find(path))),
            (None, None) => Err(unusable(Error::Invalid(format!(
                "the {controller} controller is not mounted"
            )))),
        };
        let own = |controller| base(controller).map(|base| base.join(group_name(name)));
        let extra = (for_docker && !unified).then_some(DEVICES);
        let controllers = [MEMORY, CPU, PIDS, CPU_TIME].into_iter().chain(extra);
        let mut hierarchy = Self {
            unified,
            groups: controllers.map(|name| (name, own(name))).collect(),
        };

        // Written first, so that a crash leaves no group that is not on record.
        let record = Record {
            version: RECORD_VERSION,
            groups: hierarchy.folders(),
        };
        let record = serde_json::to_vec(&record).step("recording cgroups")?;
        fs::write(scratch.join(RECORD), record).step("recording cgroups")?;

        for (&controller, group) in &mut hierarchy.groups {
            let Ok(folder) = group else { continue };
            if let Err(error) = files::create(folder) {
                *group = Err(unusable(error));
            } else if let (Some(Ok(base)), true) = (&shared, controller != CPU_TIME)
                && let Err(error) = unified::pass_on(controller, base, folder)
            {
                let (problem, fix) = (error.to_string(), remedy::DELEGATION);
                *group = Err(Unusable { problem, fix });
            }
        }
        match (parent, &hierarchy.groups[MEMORY]) {
            (Some(parent), Err(Unusable { problem, .. })) => {
                hierarchy.release();
                Err(Error::host(
                    format!("--cgroup-parent {} is no use: {problem}", parent.display()),
                    "Name a cgroup that you own, which has the memory controller and no process",
                ))
            }
            _ => Ok(hierarchy),
        }
    }

    /// On v2 a process can only be born into a group from one nearby, so the launcher moves in.
    pub fn admit_launcher(&mut self, move_to: impl FnOnce(PathBuf) -> Result<()>) {
        let (true, Ok(own)) = (self.unified, &self.groups[CPU_TIME]) else {
            return;
        };
        if let Err(error) = move_to(own.join(AGENTS)) {
            self.release();
            let unusable = Unusable {
                problem: error.to_string(),
                fix: "Start sandlot from a group inside the delegated one",
            };
            (self.groups.values_mut()).for_each(|group| *group = Err(unusable.clone()));
        }
    }

    pub fn check(&self, limit: Limit) -> Result<()> {
        let (controller, what) = match limit {
            Limit::Memory => (MEMORY, "a memory limit"),
            Limit::Cpu => (CPU, "a CPU limit"),
            Limit::Pids => (PIDS, "a process limit"),
            // A tmpfs needs no cgroup and no privilege.
            Limit::Disk => return Ok(()),
        };
        let Err(Unusable { problem, fix }) = &self.groups[controller] else {
            return Ok(());
        };
        let problem = format!("This host cannot enforce {what}: {problem}");
        Err(Error::host(problem, fix))
    }

    /// Whether a container can be given groups of its own to run Docker in.
    pub fn check_docker(&self) -> Result<()> {
        let needed = [MEMORY, DEVICES].into_iter();
        match needed
            .filter_map(|name| self.groups.get(name)?.as_ref().err())
            .next()
        {
            Some(Unusable { problem, fix }) => Err(Error::host(
                format!("Docker in a sandbox needs a cgroup that it can write to: {problem}"),
                fix,
            )),
            None => Ok(()),
        }
    }

    pub fn create(&self, name: &str, limits: &Limits, shape: Shape) -> Result<Group> {
        for (limit, asked) in [
            (Limit::Memory, limits.memory_bytes.is_some()),
            (Limit::Cpu, limits.cpu_cores.is_some()),
            (Limit::Pids, limits.pids.is_some()),
        ] {
            if asked {
                self.check(limit)?;
            }
        }
        let is_used = |name: &str| shape == Shape::Docker || name != DEVICES;
        let usable = self.groups.iter().filter(|(name, _)| is_used(name));
        let folders = usable.filter_map(|(&key, own)| Some((key, own.as_ref().ok()?.join(name))));
        Group::create(self.unified, folders.collect(), limits, shape)
    }

    pub fn release(&self) {
        for folder in self.folders() {
            if let Err(error) = files::remove(&folder) {
                tracing::warn!("{error}");
            }
        }
    }

    fn folders(&self) -> BTreeSet<PathBuf> {
        self.groups.values().flatten().cloned().collect()
    }
}

impl fmt::Display for Hierarchy {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "cgroup v{}", if self.unified { 2 } else { 1 })?;
        match self.groups[MEMORY].as_deref().ok().and_then(Path::parent) {
            Some(base) => write!(out, ", beneath {}", base.display()),
            None => Ok(()),
        }
    }
}

fn group_name(runtime: &str) -> String {
    format!("sandlot-{runtime}")
}

pub fn remove_all(groups: &[PathBuf]) -> Result<()> {
    groups.iter().try_for_each(|group| files::remove(group))
}

/// The groups that the dead runtime `name` recorded in its scratch folder.
pub fn recorded(name: &str, scratch: &Path) -> Result<Vec<PathBuf>> {
    let record = fs::read(scratch.join(RECORD)).unwrap_or_default();
    // With no whole record, it died before it made any group.
    let Ok(Record { version, groups }) = serde_json::from_slice(&record) else {
        return Ok(Vec::new());
    };
    if version != RECORD_VERSION {
        let problem = format!("{} is from another version of sandlot", scratch.display());
        return Err(Error::Invalid(problem));
    }
    let is_own = |path: &PathBuf| path.ends_with(group_name(name));
    Ok(groups.into_iter().filter(is_own).collect())
}
