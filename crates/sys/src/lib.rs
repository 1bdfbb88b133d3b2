//! Safe wrappers over the system calls that `nix` and `rustix` lack or leave unsafe.
#![allow(unsafe_code)]

mod lease;
mod loop_device;
mod mount;
mod namespace_holder;
mod process;
mod seccomp;
mod socket;

pub use lease::may_have_writers;
pub use loop_device::LoopDevice;
pub use mount::set_read_only;
pub use namespace_holder::NamespaceHolder;
pub use process::{
    Forked, close_inherited_descriptors, exit_now, fork, fork_init, fork_into_cgroup,
    keep_ended_children, reap_children_automatically, reset_signals, tie_to_parent,
};
pub use seccomp::{Notification, SeccompListener, load_seccomp_filter};
pub use socket::{
    Boxed, NetworkSockets, SocketKind, SocketSource, SocketsBack, network_namespace_of,
};

fn checked(result: impl Into<i64>) -> std::io::Result<i64> {
    match result.into() {
        -1 => Err(std::io::Error::last_os_error()),
        value => Ok(value),
    }
}
