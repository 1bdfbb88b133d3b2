//! The system calls that init sees before the kernel carries them out.
//!
//! In a user namespace, an overlay answers `EXDEV` to a rename of any folder that a lower layer has
//! a part in. So a seccomp filter shows each rename to init first. Init lets all but folders go on
//! at once. For a folder it forks a helper, which rebuilds the folder in the upper layer under the
//! same name. The kernel then carries out the caller's own call, with all its usual checks.
//!
//! If a mount is to refuse hard links, calls that make one take the same way.

mod call;
mod helper;
mod rebuild;
mod user;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};

use nix::unistd::Pid;
use sandlot_sys::{Notification, SeccompListener};

use self::call::Call;
pub use self::call::{LINKS, RENAMES};
use crate::protocol::Exit;

pub struct Interceptor {
    listener: SeccompListener,
    /// Helpers run one at a time, since two folders may overlap.
    helper: Option<(Pid, Notification)>,
    waiting: VecDeque<Notification>,
}

impl Interceptor {
    pub fn new(listener: SeccompListener) -> Self {
        Self {
            listener,
            helper: None,
            waiting: VecDeque::new(),
        }
    }

    /// Takes one call from the listener, which must be readable.
    pub fn receive(&mut self) {
        let Ok(call) = self.listener.receive() else {
            return;
        };
        let is_helpers = (self.helper).is_some_and(|(pid, _)| pid.as_raw() == call.thread);
        if is_helpers || !Call::new(&call).needs_helper() {
            return self.listener.resume(call);
        }
        // Callers that were killed would otherwise pile up behind a helper that was stopped.
        if self.waiting.len() == self.waiting.capacity() {
            self.waiting.retain(|call| self.listener.is_waiting(call));
        }
        self.waiting.push_back(call);
    }

    /// The call for which init is to fork a helper now. It answers with [`Self::forked`].
    pub fn next_call(&mut self) -> Option<Notification> {
        while self.helper.is_none() {
            let call = self.waiting.pop_front()?;
            if self.listener.is_waiting(&call) {
                return Some(call);
            }
        }
        None
    }

    /// With no helper, the call gets the overlay's own answer.
    pub fn forked(&mut self, call: Notification, helper: Option<Pid>) {
        match helper {
            Some(pid) => self.helper = Some((pid, call)),
            None => self.listener.resume(call),
        }
    }

    /// Answers the waiting call if `pid` was its helper.
    pub fn reaped(&mut self, pid: Pid, exit: Exit) {
        match (self.helper.take_if(|(helper, _)| *helper == pid), exit) {
            (Some((_, call)), Exit::Code(errno @ 1..)) => self.listener.fail(call, errno),
            (Some((_, call)), _) => self.listener.resume(call),
            (None, _) => {}
        }
    }
}

impl AsFd for Interceptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

/// In the forked helper. Its exit code is the errno for the call, or 0 to let the call go on.
pub fn help(call: &Notification) -> ! {
    let refusal = helper::prepare(&Call::new(call));
    sandlot_sys::exit_now(refusal.map_or(0, |errno| errno.raw_os_error()))
}
