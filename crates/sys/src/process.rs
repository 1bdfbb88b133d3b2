//! Making processes, and the state that they inherit.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::unistd::{Pid, getpid, getppid};

use crate::checked;

pub enum Forked {
    Parent(Pid),
    Child,
}

/// Fails with `EINVAL` in a process that has threads.
pub fn fork() -> io::Result<Forked> {
    fork_with(CloneFlags::empty())
}

/// Forks the PID 1 of a new PID namespace.
pub fn fork_init() -> io::Result<Forked> {
    fork_with(CloneFlags::CLONE_NEWPID)
}

fn fork_with(namespaces: CloneFlags) -> io::Result<Forked> {
    require_one_thread()?;
    let flags = libc::c_long::from(namespaces.bits() | libc::SIGCHLD);
    // SAFETY: the flags share no memory, so the child runs on its own copy of the stack, and there
    // is no other thread whose locks it could inherit.
    forked(unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize) })
}

/// Forks straight into a v2 cgroup, which spares the global lock that a later move takes.
pub fn fork_into_cgroup(cgroup: BorrowedFd) -> io::Result<Forked> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    #[repr(C)]
    #[derive(Default)]
    struct CloneArgs {
        flags: u64,
        pidfd_and_tids: [u64; 3],
        exit_signal: u64,
        stack_tls_and_set_tid: [u64; 5],
        cgroup: u64,
    }

    require_one_thread()?;
    let args = CloneArgs {
        flags: CLONE_INTO_CGROUP,
        exit_signal: libc::SIGCHLD as u64,
        cgroup: cgroup.as_raw_fd() as u64,
        ..CloneArgs::default()
    };
    // SAFETY: as in `fork_with`. `args` has the kernel's layout and holds no pointer.
    forked(unsafe { libc::syscall(libc::SYS_clone3, &raw const args, size_of::<CloneArgs>()) })
}

/// Unsharing the thread group changes nothing, and is refused unless the caller is alone in it.
fn require_one_thread() -> io::Result<()> {
    Ok(unshare(CloneFlags::CLONE_THREAD)?)
}

fn forked(result: libc::c_long) -> io::Result<Forked> {
    Ok(match checked(result)? {
        0 => Forked::Child,
        pid => Forked::Parent(Pid::from_raw(pid as libc::pid_t)),
    })
}

/// Ends the process without running the exit handlers that it inherited.
pub fn exit_now(code: i32) -> ! {
    // SAFETY: `_exit` touches no memory and does not return.
    unsafe { libc::_exit(code) }
}

/// Closes all but the standard streams. It must be the first thing that `main` does.
pub fn close_inherited_descriptors() -> io::Result<()> {
    // SAFETY: at the start of `main`, no value owns a descriptor above 2.
    checked(unsafe { libc::syscall(libc::SYS_close_range, 3u32, u32::MAX, 0u32) }).map(drop)
}

/// Gives every signal its default action. An ignored one would stay ignored across `exec`.
pub fn reset_signals() {
    // Not through glibc, which hides the two signals that its `posix_spawn` leaves ignored.
    let (default_action, mask_bytes) = ([0u64; 4], 8usize);
    for signal in 1..=libc::SIGRTMAX() {
        let action = default_action.as_ptr();
        // SAFETY: the zeroes are as large as the kernel's `sigaction`, and ask for the default
        // action, which runs no code of ours. Signals that cannot change are refused.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, action, 0usize, mask_bytes) };
    }
}

/// Has the kernel reap this process's children. `wait` then blocks until the last has gone.
pub fn reap_children_automatically() {
    // SAFETY: ignoring a signal runs no code of ours.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
}

/// Undoes [`reap_children_automatically`].
pub fn keep_ended_children() {
    // SAFETY: the default action runs no code of ours.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}

/// Has the kernel kill the command's process when the thread that starts it ends.
/// It also gets today's limit on open files, which the daemon is about to raise for itself.
pub fn tie_to_parent(command: &mut Command) {
    let parent = getpid();
    let open_files = getrlimit(Resource::RLIMIT_NOFILE);
    let tie = move || {
        let (soft, hard) = open_files?;
        setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        // The parent may have died before that took effect.
        match getppid() == parent {
            true => Ok(()),
            false => Err(io::Error::from_raw_os_error(libc::ESRCH)),
        }
    };
    // SAFETY: between fork and exec, `tie` makes three system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(tie) };
}
