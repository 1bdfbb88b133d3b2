//! The user and network namespace that a sandbox's containers share.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::Path;

use nix::sched::{CloneFlags, setns};
use sandlot_sys::NamespaceHolder;

use crate::ID_COUNT;
use crate::failure::{Result, Step};
use crate::protocol::Owners;

pub struct Shared {
    pub user: OwnedFd,
    pub network: OwnedFd,
}

impl Shared {
    /// Only a process outside a user namespace can map a range of ids into it, so a child holds the
    /// new namespaces for a moment. `proc` is the procfs of our PID namespace.
    pub fn create(proc: &Path, owners: Owners) -> Result<Self> {
        let holder = NamespaceHolder::start().step("creating the sandbox's namespaces")?;
        let files = proc.join(holder.pid().to_string());
        let map = match owners {
            Owners::Real => format!("0 0 {ID_COUNT}"),
            Owners::Pretended => "0 0 1".to_owned(),
        };
        for name in ["uid_map", "gid_map"] {
            fs::write(files.join(name), &map).step(format_args!("writing {name}"))?;
        }
        let open = |name| File::open(files.join(name)).step(format_args!("opening {name}"));
        Ok(Self {
            user: open("ns/user")?.into(),
            network: open("ns/net")?.into(),
        })
    }

    pub fn join_network(&self) -> Result<()> {
        setns(&self.network, CloneFlags::CLONE_NEWNET).step("joining the network namespace")
    }
}
