//! Giving up privileges.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;

use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};
use nix::unistd::setgroups;
use rustix::fs::{Mode, OFlags, openat};
use rustix::thread::{
    CapabilitySet, CapabilitySets, remove_capability_from_bounding_set, set_capabilities,
};

use crate::failure::{Result, Step};

/// Docker's default set. It holds only over the sandbox's own ids and network.
pub const KEPT: CapabilitySet = CapabilitySet::AUDIT_WRITE
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::MKNOD)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::NET_RAW)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SYS_CHROOT);

pub fn join_user_namespace(namespace: OwnedFd) -> Result<()> {
    match setgroups(&[]) {
        // With one id mapped, the kernel does not let a user shed groups.
        Ok(()) | Err(Errno::EPERM) => {}
        error => error.step("dropping the daemon's groups")?,
    }
    setns(namespace, CloneFlags::CLONE_NEWUSER).step("joining the sandbox's user namespace")
}

/// A nested user namespace would hand every capability back. Seccomp cannot read the flags of
/// `clone3`, so the kernel's own quota stops that. `limits` is /proc/sys/user.
pub fn forbid_user_namespaces(limits: File) -> Result<()> {
    let write = || {
        let flags = OFlags::WRONLY | OFlags::CLOEXEC;
        File::from(openat(limits, "max_user_namespaces", flags, Mode::empty())?).write_all(b"0")
    };
    write().step("forbidding nested user namespaces")
}

/// Init's children need the first for their cgroup namespace, and init needs the second to read
/// the paths of a rename. Outside the bounding set, neither survives an `exec`.
const INITS_OWN: CapabilitySet = CapabilitySet::SYS_ADMIN.union(CapabilitySet::SYS_PTRACE);

pub fn drop_capabilities() -> Result<()> {
    // Yama lets a process trace only its own descendants, unless it has this capability.
    let yama = fs::read("/proc/sys/kernel/yama/ptrace_scope");
    let mut bounding = KEPT;
    bounding.set(
        CapabilitySet::SYS_PTRACE,
        yama.is_ok_and(|scope| scope != b"0\n"),
    );
    let all = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    for capability in all.filter(|&capability| !bounding.contains(capability)) {
        match remove_capability_from_bounding_set(capability) {
            // Past the last one that this kernel has.
            Err(rustix::io::Errno::INVAL) => break,
            dropped => dropped.step("dropping capabilities")?,
        }
    }
    keep_only(KEPT | INITS_OWN).step("dropping capabilities")
}

/// For a child of init that runs no program.
pub fn drop_inits_capabilities() -> io::Result<()> {
    keep_only(KEPT)
}

pub fn keep_only(kept: CapabilitySet) -> io::Result<()> {
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    Ok(set_capabilities(None, sets)?)
}
