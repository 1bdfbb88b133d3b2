use std::io;

use crate::checked;

/// Loads a filter without setting `no_new_privs`, so that `sudo` keeps working under it.
/// That takes `CAP_SYS_ADMIN` in the caller's user namespace.
pub fn load_seccomp_filter(program: &[libc::sock_filter]) -> io::Result<()> {
    let program = libc::sock_fprog {
        len: u16::try_from(program.len()).map_err(io::Error::other)?,
        filter: program.as_ptr().cast_mut(),
    };
    // SAFETY: `program` describes a live slice, which the kernel copies and never writes to.
    checked(unsafe {
        libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            0u32,
            &raw const program,
        )
    })
    .map(drop)
}
