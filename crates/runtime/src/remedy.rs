//! What to change on a host that cannot do something, chosen by what kind of host it is.

use std::path::Path;
use std::{env, fs, io};

use nix::errno::Errno;
use sandlot_agent::HostFeature;

use crate::Error;

fn setting_is(name: &str, value: &str) -> bool {
    let setting = fs::read_to_string(Path::new("/proc/sys").join(name));
    setting.is_ok_and(|setting| setting.trim() == value)
}

fn in_container() -> bool {
    Path::new("/.dockerenv").exists() || Path::new("/run/.containerenv").exists()
}

fn in_wsl() -> bool {
    let release = rustix::system::uname();
    release.release().to_string_lossy().contains("icrosoft")
}

/// The fix for a shortage that any step can meet.
pub fn for_cause(cause: &io::Error) -> Option<&'static str> {
    match Errno::from_raw(cause.raw_os_error()?) {
        Errno::EMFILE => Some(
            "The daemon has run out of file descriptors: run fewer sandboxes and commands at \
             once, or raise its hard limit (`ulimit -Hn`, or LimitNOFILE= under systemd)",
        ),
        Errno::ENFILE => Some("The host has run out of open files: raise `sysctl fs.file-max`"),
        _ => None,
    }
}

/// Adds the fix to a failure to make or use a user namespace.
pub fn namespaces(cause: Error) -> Error {
    if let Error::Host { .. } = cause {
        return cause;
    }
    let fix = if setting_is("user/max_user_namespaces", "0") {
        "Run `sudo sysctl user.max_user_namespaces=65536`"
    } else if setting_is("kernel/unprivileged_userns_clone", "0") {
        "Run `sudo sysctl kernel.unprivileged_userns_clone=1`"
    } else if setting_is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        "AppArmor restricts them: run `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`, \
         or give sandlot the profile in docs/hosts.md"
    } else if in_container() {
        "Start this container with `--privileged --cgroupns=private`"
    } else {
        "Use Linux 5.16 or later with CONFIG_USER_NS, outside any chroot or seccomp filter"
    };
    Error::host(format!("sandlot cannot use user namespaces: {cause}"), fix)
}

/// How to get a cgroup that sandlot may work beneath.
pub fn cgroups(unified: bool) -> &'static str {
    if in_wsl() {
        "Put `systemd=true` under [boot] in /etc/wsl.conf and `kernelCommandLine = \
         cgroup_no_v1=all` under [wsl2] in .wslconfig, then run `wsl --shutdown`"
    } else if env::var_os("GITHUB_ACTIONS").is_some() && unified {
        "In an earlier step run `sudo loginctl enable-linger $USER`, and set \
         XDG_RUNTIME_DIR=/run/user/$(id -u)"
    } else if !unified {
        "On cgroup v1 run sandlot as root (in a container: with `--privileged`), or from cgroups \
         that you own; or boot with systemd.unified_cgroup_hierarchy=1"
    } else if in_container() {
        "Start this container with `--privileged --cgroupns=private` and sandlot as its only \
         process, or name an empty cgroup with --cgroup-parent"
    } else if lacks_user_bus() && !rustix::process::geteuid().is_root() {
        "Install the dbus-user-session package, through which sandlot asks systemd for a cgroup, \
         and log in again"
    } else {
        "Run sandlot in a systemd login session (or after `sudo loginctl enable-linger $USER`), \
         or from inside a delegated cgroup that you name with --cgroup-parent"
    }
}

/// Whether systemd runs on this host without the unit that gives a user a session bus.
fn lacks_user_bus() -> bool {
    let has_unit = |folder| Path::new(folder).join("systemd/user/dbus.socket").exists();
    Path::new("/run/systemd/system").exists() && !["/usr/lib", "/lib"].into_iter().any(has_unit)
}

/// How to get a controller that our cgroup's parent does not pass on.
pub const DELEGATION: &str = "Enable it in the parent's cgroup.subtree_control. Under systemd, put \
     `Delegate=cpu memory pids` under [Service] in \
     /etc/systemd/system/user@.service.d/delegate.conf, and log in again";

/// Adds the fix to a failed set-up of a container, where the host is the likely cause.
pub fn set_up(error: Error) -> Error {
    let Error::Agent(failure) = &error else {
        return error;
    };
    if failure.feature == Some(HostFeature::Runsc) {
        let fix = "Use a statically linked runsc that every user may run: gvisor.dev has one";
        return Error::host(format!("gVisor did not start: {}", failure.step), fix);
    }
    let fix = match (failure.feature, Errno::from_raw(failure.errno)) {
        (Some(HostFeature::Overlay), Errno::EINVAL | Errno::ENODEV | Errno::EPERM) => {
            "Use Linux 5.16 or later with the overlay module, and a --home on ext4, XFS, Btrfs or \
             tmpfs (in a container: on a volume)"
        }
        (Some(HostFeature::SystemMounts), Errno::EPERM) => {
            "Parts of the host's /proc or /sys are covered: start this container with `--privileged`"
        }
        (Some(HostFeature::Namespaces), Errno::EPERM) => return namespaces(error),
        (Some(HostFeature::Namespaces), Errno::ENOSPC) => {
            "Run fewer sandboxes, or raise the limits in /proc/sys/user"
        }
        _ => return error,
    };
    Error::host(error, fix)
}
