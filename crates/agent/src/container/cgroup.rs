//! Starting processes inside the sandbox's cgroup from an init that stays outside it.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::Pid;
use sandlot_sys::Forked;

use super::mounts::make_directory;
use crate::failure::{Result, Step};
use crate::protocol::Cgroup;

pub struct Placement {
    /// The v2 group, into which a process can be born.
    directory: Option<File>,
    /// Files that move a process which writes 0 to them.
    join_files: Vec<File>,
    /// The cgroup namespace of all processes. Without one, each starts its own at its group.
    namespace: Option<OwnedFd>,
}

pub enum ForkResult {
    Parent(Pid),
    Child { placed: bool },
}

impl Placement {
    /// The kernel judges a move by who opened the file, so this runs while that is allowed.
    /// Processes go to `subgroup`, which is made beneath the sandbox's group unless it is empty.
    pub fn open(cgroup: &Cgroup, subgroup: &str) -> Result<Self> {
        let below = |group: &Path| match subgroup {
            "" => Ok(group.to_owned()),
            _ => make_directory(&group.join(subgroup)).map(|()| group.join(subgroup)),
        };
        let join_file = |path: &Path| {
            let opened = File::options().write(true).open(path);
            opened.step(format_args!("opening {}", path.display()))
        };
        match cgroup {
            // Unlike `cgroup.procs`, `tasks` takes no lock on all the machine's processes.
            Cgroup::V1(groups) => Ok(Self {
                directory: None,
                join_files: (groups.iter())
                    .map(|(_, group)| join_file(&below(group)?.join("tasks")))
                    .collect::<Result<_>>()?,
                namespace: None,
            }),
            Cgroup::V2(limited) => {
                let group = &below(limited)?;
                // A birth is judged by init's own rights, over this group and the one above both.
                for directory in [group.as_path()].into_iter().chain(limited.parent()) {
                    // The daemon keeps its own right to move processes, through the file's group.
                    let file = directory.join("cgroup.procs");
                    chown(&file, Some(0), None)
                        .and_then(|()| fs::set_permissions(file, Permissions::from_mode(0o664)))
                        .step(format_args!("taking over {}", directory.display()))?;
                }
                Ok(Self {
                    directory: Some(File::open(group).step("opening the cgroup")?),
                    join_files: vec![join_file(&group.join("cgroup.procs"))?],
                    namespace: None,
                })
            }
        }
    }

    pub fn in_namespace(self, namespace: OwnedFd) -> Self {
        let namespace = Some(namespace);
        Self { namespace, ..self }
    }

    pub fn fork(&self) -> Result<ForkResult> {
        let born_inside = (self.directory.as_ref())
            .and_then(|directory| sandlot_sys::fork_into_cgroup(directory.as_fd()).ok());
        let placed = born_inside.is_some();
        // A group at its process limit refuses births but admits moves, so an exec can still
        // clean up after a fork loop.
        let forked = born_inside.map_or_else(sandlot_sys::fork, Ok);
        Ok(match forked.step("starting a process")? {
            Forked::Parent(pid) => ForkResult::Parent(pid),
            Forked::Child => ForkResult::Child { placed },
        })
    }

    /// In the child: joins the group if it must, and makes that the root of what it sees.
    pub fn enter(self, placed: bool) -> Result<()> {
        if !placed {
            for mut join_file in self.join_files {
                join_file.write_all(b"0").step("joining the cgroup")?;
            }
        }
        let entered = match self.namespace {
            Some(namespace) => setns(namespace, CloneFlags::CLONE_NEWCGROUP),
            None => unshare(CloneFlags::CLONE_NEWCGROUP),
        };
        entered.step("entering a cgroup namespace")
    }
}

/// Walks by changing directory, since a workload can nest groups deeper than a path may be long.
pub fn remove_subgroups(group: &Path) -> Result<()> {
    let list = |folder: &Path| {
        std::env::set_current_dir(folder)?;
        let folders = fs::read_dir(".")?
            .flatten()
            .filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir()));
        io::Result::Ok(Vec::from_iter(
            folders.map(|entry| PathBuf::from(entry.file_name())),
        ))
    };
    let remove = || {
        let mut levels = vec![list(group)?];
        while let Some(level) = levels.last() {
            if let Some(next) = level.last() {
                levels.push(list(next)?);
                continue;
            }
            levels.pop();
            if let Some(emptied) = levels.last_mut().and_then(Vec::pop) {
                std::env::set_current_dir("..")?;
                fs::remove_dir(emptied)?;
            }
        }
        io::Result::Ok(())
    };
    match remove() {
        Err(_) if !group.exists() => Ok(()),
        removed => removed.step(format_args!("emptying {}", group.display())),
    }
}
