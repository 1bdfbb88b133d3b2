//! Giving up privileges.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;

use caps::{CapSet, Capability, CapsHashSet};
use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};
use nix::unistd::setgroups;
use rustix::fs::{Mode, OFlags, openat};

use crate::failure::{Result, Step};

/// Docker's default set. It holds only over the sandbox's own ids and network.
const KEPT: [Capability; 14] = [
    Capability::CAP_AUDIT_WRITE,
    Capability::CAP_CHOWN,
    Capability::CAP_DAC_OVERRIDE,
    Capability::CAP_FOWNER,
    Capability::CAP_FSETID,
    Capability::CAP_KILL,
    Capability::CAP_MKNOD,
    Capability::CAP_NET_BIND_SERVICE,
    Capability::CAP_NET_RAW,
    Capability::CAP_SETFCAP,
    Capability::CAP_SETGID,
    Capability::CAP_SETPCAP,
    Capability::CAP_SETUID,
    Capability::CAP_SYS_CHROOT,
];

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

/// Init keeps `CAP_SYS_ADMIN`, which its children need for their cgroup namespace. It is outside
/// the bounding set, so it does not survive their `exec`.
pub fn drop_capabilities() -> Result<()> {
    let drop_others = || {
        let mut kept = CapsHashSet::from(KEPT);
        for &capability in caps::all().difference(&kept) {
            caps::drop(None, CapSet::Bounding, capability)?;
        }
        kept.insert(Capability::CAP_SYS_ADMIN);
        caps::set(None, CapSet::Effective, &kept)?;
        caps::set(None, CapSet::Permitted, &kept)
    };
    let dropped = drop_others().map_err(|_| io::Error::last_os_error());
    dropped.step("dropping capabilities")
}
