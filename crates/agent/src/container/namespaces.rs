//! A container's user and network namespace.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::Path;

use nix::sched::{CloneFlags, setns};
use sandlot_sys::NamespaceHolder;

use crate::failure::{Result, Step};
use crate::init;
use crate::protocol::{NETWORK_SOCKETS, Owners};

/// Makes both, and moves into the one for the network. Returns the user namespace, and the
/// network's sockets. `proc` is the procfs of our PID namespace.
pub fn enter_network(proc: &Path, owners: Owners) -> Result<(OwnedFd, Vec<OwnedFd>)> {
    let (user, network) = create(proc, owners)?;
    setns(network, CloneFlags::CLONE_NEWNET).step("joining the network namespace")?;
    // As under Docker, any user may bind a low port and send a ping.
    let groups = format!("0 {}", owners.count() - 1);
    for (name, value) in [
        ("ip_unprivileged_port_start", "0"),
        ("ping_group_range", &groups),
    ] {
        let path = proc.join("sys/net/ipv4").join(name);
        fs::write(path, value).step(format_args!("setting {name}"))?;
    }
    let sockets = NETWORK_SOCKETS.into_iter().map(init::open_socket);
    Ok((user, sockets.collect::<Result<_>>()?))
}

/// Only a process outside a user namespace can map a range of ids into it, so a child holds the
/// new user and network namespace for a moment.
fn create(proc: &Path, owners: Owners) -> Result<(OwnedFd, OwnedFd)> {
    let holder = NamespaceHolder::start().creating("the sandbox's namespaces")?;
    let files = proc.join(holder.pid().to_string());
    let map = format!("0 0 {}", owners.count());
    for name in ["uid_map", "gid_map"] {
        fs::write(files.join(name), &map).step(format_args!("writing {name}"))?;
    }
    let open = |name| File::open(files.join(name)).step(format_args!("opening {name}"));
    Ok((open("ns/user")?.into(), open("ns/net")?.into()))
}
