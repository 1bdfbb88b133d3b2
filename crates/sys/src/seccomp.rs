//! Loading seccomp filters, and answering the calls that one sends to a listener.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use crate::checked;

/// From linux/seccomp.h.
const SYNC_WAKE_UP: libc::c_ulong = 1;

/// Loads a filter without setting `no_new_privs`, so that `sudo` keeps working under it.
/// That takes `CAP_SYS_ADMIN` in the caller's user namespace.
pub fn load_seccomp_filter(program: &[libc::sock_filter]) -> io::Result<()> {
    load(program, 0).map(drop)
}

fn load(program: &[libc::sock_filter], flags: libc::c_ulong) -> io::Result<i64> {
    let program = libc::sock_fprog {
        len: u16::try_from(program.len()).map_err(io::Error::other)?,
        filter: program.as_ptr().cast_mut(),
    };
    // SAFETY: `program` describes a live slice, which the kernel copies and never writes to.
    checked(unsafe {
        libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            flags,
            &raw const program,
        )
    })
}

/// Receives the calls for which a filter returns `SECCOMP_RET_USER_NOTIF`.
pub struct SeccompListener(OwnedFd);

/// A system call whose thread waits for the listener's answer.
#[derive(Debug, Clone, Copy)]
pub struct Notification {
    id: u64,
    /// In the listener's PID namespace.
    pub thread: i32,
    pub number: i64,
    pub arguments: [u64; 6],
}

impl SeccompListener {
    /// Like [`load_seccomp_filter`]. Fails with `EBUSY` if an earlier filter has a listener.
    pub fn load(program: &[libc::sock_filter]) -> io::Result<Self> {
        let listen = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        // Since Linux 5.19, a call that has been received can wait on through signals.
        let descriptor = match load(
            program,
            listen | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV,
        ) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => load(program, listen)?,
            loaded => loaded?,
        };
        // SAFETY: the kernel has just opened this descriptor, and nothing else knows of it.
        let listener = Self(unsafe { OwnedFd::from_raw_fd(descriptor as RawFd) });
        // Since Linux 6.6, caller and listener can hand one CPU back and forth, which is faster.
        // SAFETY: this request takes its flags as an integer.
        unsafe {
            libc::ioctl(
                listener.raw(),
                libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS,
                SYNC_WAKE_UP,
            )
        };
        Ok(listener)
    }

    /// Does not block once the listener has polled as readable. Fails if the caller has gone since.
    pub fn receive(&self) -> io::Result<Notification> {
        // SAFETY: the struct holds only integers, and the kernel wants them to be zero.
        let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: `call` has the size and layout that this request writes.
        checked(unsafe { libc::ioctl(self.raw(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) })?;
        Ok(Notification {
            id: call.id,
            thread: call.pid as i32,
            number: call.data.nr.into(),
            arguments: call.data.args,
        })
    }

    pub fn is_waiting(&self, call: &Notification) -> bool {
        let id = &raw const call.id;
        // SAFETY: this request reads the one integer that `id` points to.
        unsafe { libc::ioctl(self.raw(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, id) == 0 }
    }

    /// Lets the kernel carry the call out.
    pub fn resume(&self, call: Notification) {
        self.answer(call, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32);
    }

    pub fn fail(&self, call: Notification, errno: i32) {
        self.answer(call, -errno, 0);
    }

    /// Fails only if the caller no longer waits.
    fn answer(&self, call: Notification, error: i32, flags: u32) {
        let answer = libc::seccomp_notif_resp {
            id: call.id,
            val: 0,
            error,
            flags,
        };
        // SAFETY: `answer` has the size and layout that this request reads.
        unsafe {
            libc::ioctl(
                self.raw(),
                libc::SECCOMP_IOCTL_NOTIF_SEND,
                &raw const answer,
            )
        };
    }

    fn raw(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl AsFd for SeccompListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
