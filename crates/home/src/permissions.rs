//! Modes and ACLs of the folders that we make in a home.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::io::Errno;

const SETGID: u32 = 0o2000;

/// Makes a folder that only this user can enter, unless it exists.
pub fn private_folder(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made.and_then(|()| stop_inheritance(path)),
    }
}

/// Takes the setgid bit and the default ACL off a folder of ours. Both pass down from the folders
/// above the home, and would change the groups and modes of files in sandboxes.
pub fn stop_inheritance(folder: &Path) -> io::Result<()> {
    const DEFAULT_ACL: &str = "system.posix_acl_default";
    let mode = fs::metadata(folder)?.mode();
    if mode & SETGID != 0 {
        fs::set_permissions(folder, Permissions::from_mode(mode & !SETGID))?;
    }
    match rustix::fs::getxattr(folder, DEFAULT_ACL, &mut [0u8; 0]) {
        Err(Errno::NODATA | Errno::OPNOTSUPP) => Ok(()),
        _ => Ok(rustix::fs::removexattr(folder, DEFAULT_ACL)?),
    }
}
