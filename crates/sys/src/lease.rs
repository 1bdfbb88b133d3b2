//! Tells whether a file is open for writing, by asking for a lease that the kernel then refuses.

use std::os::fd::{AsFd, AsRawFd};

/// Not in `libc` for every target. It is the same on all that Linux has.
const F_SETSIG: libc::c_int = 10;

/// Whether any process has `file` open for writing or mapped so. Also true if there is no telling.
///
/// `file` is open for reading only. Only its `owner` may take a lease, so this thread is that user
/// for the moment.
pub fn may_have_writers(file: impl AsFd, owner: u32) -> bool {
    let file = file.as_fd().as_raw_fd();
    // SAFETY: these calls take only integers, and the caller's borrow keeps the descriptor open.
    unsafe {
        // Whoever opens the file during the lease causes a signal. This one is ignored by default.
        libc::fcntl(file, F_SETSIG, libc::SIGURG);
        let previous = libc::setfsuid(owner);
        let granted = libc::fcntl(file, libc::F_SETLEASE, libc::F_RDLCK) == 0;
        libc::fcntl(file, libc::F_SETLEASE, libc::F_UNLCK);
        libc::setfsuid(previous as libc::uid_t);
        !granted
    }
}
