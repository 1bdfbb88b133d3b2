//! Starting runsc inside the sandbox's cgroup and user namespace.

use std::convert::Infallible;
use std::ffi::CStr;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::Path;

use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::SigSet;
use nix::unistd::{dup2_stderr, dup2_stdin, execve};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use serde::de::DeserializeOwned;

use crate::container::cgroup::{ForkResult, Placement};
use crate::container::{confine, mounts, seccomp};
use crate::failure::{Failure, HostFeature, Result, Step, log};
use crate::protocol::{Reply, Setup};
use crate::{channel, init};

/// The host's network here is the sandbox's network namespace, which has the egress rules.
const COMMAND: [&CStr; 8] = [
    c"/runsc",
    c"--root=/state",
    c"--ignore-cgroups",
    c"--overlay2=none",
    c"--network=host",
    c"run",
    c"--bundle=/",
    c"sandbox",
];
/// Takes what runsc and the guest write to stderr.
const LOG: &str = "/runsc.log";
const MAX_QUOTED_CHARACTERS: usize = 500;
/// Long enough for a start under the least CPU limit.
const ANSWER_TIMEOUT: Timespec = Timespec {
    tv_sec: 120,
    tv_nsec: 0,
};

/// Returns the channel to the guest, which is its standard input: of all descriptors, gVisor can
/// carry only the standard ones through a checkpoint.
pub fn start(setup: &Setup, placement: Placement, user: &OwnedFd) -> Result<OwnedFd> {
    let (ours, theirs) = channel::pair().step("opening a channel to gVisor")?;
    let output = File::create(LOG).step("creating runsc's log")?;
    let ForkResult::Child { placed } = placement.fork()? else {
        sandlot_sys::reap_children_automatically();
        return Ok(ours);
    };
    let become_runsc = || -> Result<Infallible> {
        let redirected = dup2_stderr(&output).and(dup2_stdin(&theirs));
        redirected.step("redirecting runsc's streams")?;
        placement.enter(placed)?;
        fs::write(init::OOM_SCORE, init::WORKLOAD_OOM_SCORE).step(init::OOM_SCORE)?;
        confine::join_user_namespace(user.try_clone().step("keeping the user namespace")?)?;
        unshare(CloneFlags::CLONE_NEWNS).creating("a mount namespace")?;
        setup.memory_limit.map_or(Ok(()), show_total_memory)?;
        seccomp::confine_runsc(setup.confinement.owners)?;
        let unmasked = SigSet::empty().thread_set_mask();
        unmasked.step("unmasking signals")?;
        execve::<_, &CStr>(COMMAND[0], &COMMAND, &[]).step("running runsc")
    };
    let Err(failure) = become_runsc();
    log(failure);
    sandlot_sys::exit_now(1)
}

/// runsc has no flag for the guest's memory, and takes the host's from this file.
fn show_total_memory(bytes: u64) -> Result<()> {
    let shown = Path::new("/meminfo");
    fs::write(shown, format!("MemTotal: {} kB\n", bytes / 1024)).step("writing /proc/meminfo")?;
    mounts::bind(shown, Path::new("/proc/meminfo"))
}

/// Waits for an answer from a guest that is starting. If none comes, the error quotes runsc.
pub fn answer<T: DeserializeOwned>(guest: &OwnedFd, daemon: &OwnedFd) -> Result<T> {
    let mut watched = [
        PollFd::new(guest, PollFlags::IN),
        PollFd::new(daemon, PollFlags::RDHUP),
    ];
    retry_on_intr(|| poll(&mut watched, Some(&ANSWER_TIMEOUT))).step("waiting for gVisor")?;
    let has_answered = !watched[0].revents().is_empty();
    if has_answered && let Ok(Some((reply, _))) = channel::receive::<Reply<T>>(guest) {
        return reply;
    }
    let said = fs::read(LOG).unwrap_or_default();
    let said: String = (String::from_utf8_lossy(said.trim_ascii()).chars())
        .take(MAX_QUOTED_CHARACTERS)
        .collect();
    Err(Failure {
        step: match (has_answered, said.is_empty()) {
            (_, false) => format!("it said {said:?}"),
            (true, true) => "it ended without a message".to_owned(),
            (false, true) => format!("it did not answer in {} seconds", ANSWER_TIMEOUT.tv_sec),
        },
        errno: libc::EIO,
        feature: Some(HostFeature::Runsc),
    })
}
