use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;

use nix::NixPath;

use crate::checked;

/// Changes the mount at `path`, or `start` itself if that is empty. Unlike a remount, this keeps
/// its other flags, which a user namespace may not change.
pub fn set_read_only(start: impl AsFd, path: &Path, read_only: bool) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: if read_only {
            libc::MOUNT_ATTR_RDONLY
        } else {
            0
        },
        attr_clr: if read_only {
            0
        } else {
            libc::MOUNT_ATTR_RDONLY
        },
        propagation: 0,
        userns_fd: 0,
    };
    path.with_nix_path(|path| {
        // SAFETY: both pointers outlive the call, and the kernel only reads through them.
        checked(unsafe {
            libc::syscall(
                libc::SYS_mount_setattr,
                start.as_fd().as_raw_fd(),
                path.as_ptr(),
                libc::AT_EMPTY_PATH,
                &raw const attributes,
                size_of::<libc::mount_attr>(),
            )
        })
    })?
    .map(drop)
}
