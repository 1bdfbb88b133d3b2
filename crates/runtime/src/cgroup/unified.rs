//! Finding room on cgroup v2, where a group that holds processes cannot pass controllers on.

use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use super::mounted::Mounted;
use super::{files, systemd};
use crate::error::{Error, Result};

/// Where a daemon goes to leave its own group empty.
const DAEMON_LEAF: &str = "sandlot-daemon";

/// A group with no processes, beneath which the runtime may work.
#[derive(Clone)]
pub struct Base {
    pub folder: PathBuf,
    /// The limits that bound the daemon until it left their groups for a scope.
    left: Vec<OldLimit>,
}

#[derive(Clone)]
struct OldLimit {
    group: PathBuf,
    file: &'static str,
    value: String,
}

fn limits_above(own: &Path) -> Vec<OldLimit> {
    let limits = |group: &Path| {
        ["memory.max", "cpu.max", "pids.max"].map(|file| OldLimit {
            group: group.to_owned(),
            file,
            value: files::read(group, file),
        })
    };
    own.ancestors().flat_map(limits).collect()
}

pub fn find_base(name: &str, mounted: &Mounted, parent: Option<&Path>) -> Result<Base> {
    let own = &mounted.own;
    let mut left = Vec::new();
    let folder = match parent {
        Some(parent) => mounted.find(parent),
        // An earlier runtime in this process, or in one that started it, has made room.
        None if own.ends_with(DAEMON_LEAF) => own.parent().unwrap_or(own).to_owned(),
        None if can_take(own) => own.clone(),
        None => {
            // Read first: systemd removes a group that we leave empty.
            left = limits_above(own);
            let scope = systemd::enter_scope(name).map_err(|error| {
                let own = own.display();
                Error::Invalid(format!("{own} is shared or not ours, and {error}"))
            })?;
            left.retain(|old| !scope.starts_with(&old.group));
            scope
        }
    };
    if !is_root(&folder) && holds_only_us(&folder) {
        move_to(&folder.join(DAEMON_LEAF), std::process::id())?;
    }
    Ok(Base { folder, left })
}

/// The machine's root is the one group that may both hold processes and pass controllers on.
fn is_root(group: &Path) -> bool {
    !group.join("cgroup.type").exists()
}

fn holds_only_us(group: &Path) -> bool {
    files::read(group, "cgroup.procs").trim() == std::process::id().to_string()
}

fn can_take(own: &Path) -> bool {
    // systemd undoes changes to a group that it has not delegated, and marks those that it has.
    let marked = |name| rustix::fs::getxattr(own, name, &mut [0; 8]).is_ok();
    let ours = !systemd::is_running() || marked("user.delegate") || marked("trusted.delegate");
    ours && access(own, AccessFlags::W_OK).is_ok() && (is_root(own) || holds_only_us(own))
}

pub fn move_to(group: &Path, pid: u32) -> Result<()> {
    files::create(group)?;
    files::write(group, "cgroup.procs", &pid.to_string())
}

/// Gives `controller` to the children of `own`, the runtime's group in `base`.
pub fn pass_on(controller: &str, base: &Base, own: &Path) -> Result<()> {
    let lists = |group, file| {
        let listed = files::read(group, file);
        listed.split_whitespace().any(|name| name == controller)
    };
    if !lists(&base.folder, "cgroup.controllers") {
        let base = base.folder.display();
        let problem = format!("{base} lacks the {controller} controller");
        return Err(Error::Invalid(problem));
    }
    for group in [&base.folder, own] {
        if !lists(group, "cgroup.subtree_control") {
            files::write(group, "cgroup.subtree_control", &format!("+{controller}"))?;
        }
    }
    // A scope must be no way out of the limits under which the daemon was started.
    let file = format!("{controller}.max");
    let limits = base.left.iter().filter(|old| old.file == file);
    let measured = limits.filter_map(|old| Some((strictness(&old.value)?, &old.value)));
    match measured.min_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((_, tightest)) => files::write(own, &file, tightest.trim()),
        None => Ok(()),
    }
}

/// A limit as one number: a count, or a quota over its period. `None` for "max".
fn strictness(limit: &str) -> Option<f64> {
    let mut numbers = limit.split_whitespace().map(str::parse::<f64>);
    Some(numbers.next()?.ok()? / numbers.next().unwrap_or(Ok(1.0)).ok()?)
}
