//! Starting processes inside the sandbox's cgroup from an init that stays outside it.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use nix::sched::{CloneFlags, unshare};
use nix::unistd::Pid;
use sandlot_sys::Forked;

use crate::failure::{Result, Step};
use crate::protocol::Cgroup;

pub struct Placement {
    /// The v2 group, into which a process can be born.
    directory: Option<File>,
    /// Files that move a process which writes 0 to them.
    join_files: Vec<File>,
}

pub enum ForkResult {
    Parent(Pid),
    Child { placed: bool },
}

impl Placement {
    /// The kernel judges a move by who opened the file, so this runs while that is allowed.
    pub fn open(cgroup: &Cgroup) -> Result<Self> {
        let join_file = |path: &Path| {
            let opened = File::options().write(true).open(path);
            opened.step(format_args!("opening {}", path.display()))
        };
        match cgroup {
            // Unlike `cgroup.procs`, `tasks` takes no lock on all the machine's processes.
            Cgroup::V1(groups) => Ok(Self {
                directory: None,
                join_files: (groups.iter())
                    .map(|(_, group)| join_file(&group.join("tasks")))
                    .collect::<Result<_>>()?,
            }),
            Cgroup::V2(group) => {
                // A birth is judged by init's own rights, over this group and the one above both.
                for directory in group.ancestors().take(2) {
                    // The daemon keeps its own right to move processes, through the file's group.
                    let file = directory.join("cgroup.procs");
                    chown(&file, Some(0), None)
                        .and_then(|()| fs::set_permissions(file, Permissions::from_mode(0o664)))
                        .step(format_args!("taking over {}", directory.display()))?;
                }
                Ok(Self {
                    directory: Some(File::open(group).step("opening the cgroup")?),
                    join_files: vec![join_file(&group.join("cgroup.procs"))?],
                })
            }
        }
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
        unshare(CloneFlags::CLONE_NEWCGROUP).step("creating a cgroup namespace")
    }
}
