use std::io;
use std::path::Path;

use nix::NixPath;

use crate::checked;

/// Makes the mount at `path` read-only. Unlike a remount, this keeps its other flags, which a user
/// namespace may not change.
pub fn make_read_only(path: &Path) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY,
        attr_clr: 0,
        propagation: 0,
        userns_fd: 0,
    };
    path.with_nix_path(|path| {
        // SAFETY: both pointers outlive the call, and the kernel only reads through them.
        checked(unsafe {
            libc::syscall(
                libc::SYS_mount_setattr,
                libc::AT_FDCWD,
                path.as_ptr(),
                0u32,
                &raw const attributes,
                size_of::<libc::mount_attr>(),
            )
        })
    })?
    .map(drop)
}
