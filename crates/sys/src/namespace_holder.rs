//! A process whose only job is to be in new namespaces.

use std::io;

use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use crate::checked;

const STACK_BYTES: usize = 16 << 10;

/// A sleeping child in a new user and network namespace. Dropping it ends the child.
///
/// It shares this process's memory, which spares the copy that a fork makes.
pub struct NamespaceHolder {
    pid: Pid,
    _stack: Vec<u8>,
}

impl NamespaceHolder {
    pub fn start() -> io::Result<Self> {
        extern "C" fn sleep(_: *mut libc::c_void) -> libc::c_int {
            loop {
                // SAFETY: with no descriptors, timeout or mask, the call touches no memory.
                unsafe { libc::syscall(libc::SYS_ppoll, 0usize, 0usize, 0usize, 0usize, 0usize) };
            }
        }

        let mut stack = vec![0; STACK_BYTES];
        let namespaces = libc::CLONE_NEWUSER | libc::CLONE_NEWNET;
        let flags = namespaces | libc::CLONE_VM | libc::CLONE_FILES | libc::SIGCHLD;
        let top = stack.as_mut_ptr_range().end.map_addr(|end| end & !15);
        // The child inherits the mask, so no handler runs in it and its sleep never ends.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        // SAFETY: the child uses no memory but `stack`, which is freed only once it has gone.
        let pid = checked(unsafe { libc::clone(sleep, top.cast(), flags, std::ptr::null_mut()) });
        let holder = pid.map(|pid| Self {
            pid: Pid::from_raw(pid as libc::pid_t),
            _stack: stack,
        });
        mask.thread_set_mask()?;
        holder
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }
}

impl Drop for NamespaceHolder {
    fn drop(&mut self) {
        // Its parent owns its user namespace, and so may always kill it.
        let _ = kill(self.pid, Signal::SIGKILL);
        while waitpid(self.pid, None) == Err(Errno::EINTR) {}
    }
}
