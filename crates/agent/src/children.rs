//! The processes that a PID 1 has started for the daemon.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::signal::{SigSet, Signal, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use rustix::process::{WaitOptions, wait};

use crate::failure::{Result, Step};
use crate::protocol::{Exit, Exited};

/// It polls as readable when a child has ended.
pub struct Children {
    signals: SignalFd,
    /// The daemon's id for each process that it asked for and that still runs.
    running: HashMap<Pid, u64>,
}

impl Children {
    pub fn watch() -> Result<Self> {
        let mask = SigSet::from(Signal::SIGCHLD);
        mask.thread_block().step("blocking SIGCHLD")?;
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        Ok(Self {
            signals: SignalFd::with_flags(&mask, flags).step("watching for SIGCHLD")?,
            running: HashMap::new(),
        })
    }

    pub fn add(&mut self, pid: Pid, id: u64) {
        self.running.insert(pid, id);
    }

    /// Reaps all that have ended. Those that the daemon did not ask for go to `other`.
    pub fn reap(&mut self, mut other: impl FnMut(Pid, Exit)) -> io::Result<Vec<Exited>> {
        self.signals.read_signal()?;
        let mut ended = Vec::new();
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            let signal = status.terminating_signal().map(Exit::Signal);
            // A child that asked to be traced reports its stops here too.
            let Some(exit) = status.exit_status().map(Exit::Code).or(signal) else {
                continue;
            };
            let pid = Pid::from_raw(pid.as_raw_pid());
            match self.running.remove(&pid) {
                Some(id) => ended.push(Exited { id, exit }),
                None => other(pid, exit),
            }
        }
        Ok(ended)
    }

    /// A group can outlive its leader, so this works after the exit too, unless the pid was reused.
    pub fn signal_group(&self, id: u64, pid: i32, signal: i32) {
        let pid = Pid::from_raw(pid);
        if self.running.get(&pid).is_none_or(|&owner| owner == id)
            && let Ok(signal) = Signal::try_from(signal)
        {
            let _ = killpg(pid, signal);
        }
    }
}

impl AsFd for Children {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signals.as_fd()
    }
}
