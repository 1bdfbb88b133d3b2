//! From a child of init to the program that was asked for.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use nix::errno::Errno;
use nix::sys::signal::SigSet;
use nix::sys::stat::umask;
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout, execve, setsid};
use rustix::fs::{Mode, OFlags, fchmod, open};
use rustix::process::ioctl_tiocsctty;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::failure::{Result, Step};
use crate::protocol::{ProcessSpec, Progress, SpawnFailure, TerminalSize};
use crate::{DEFAULT_PATH, channel};

/// Returns only if the program could not be started.
pub fn run(process: &ProcessSpec, streams: Vec<OwnedFd>, progress: &OwnedFd) -> SpawnFailure {
    if let Err(failure) = prepare(process, streams, progress) {
        return SpawnFailure::Other(failure);
    }
    if let Err(error) = enter_workdir(process) {
        let errno = error.raw_os_error().unwrap_or(libc::EINVAL);
        return SpawnFailure::Workdir { errno };
    }
    match execute(process) {
        None => SpawnFailure::NotFound,
        Some(errno) => SpawnFailure::NotExecutable {
            errno: errno as i32,
        },
    }
}

fn prepare(process: &ProcessSpec, mut streams: Vec<OwnedFd>, progress: &OwnedFd) -> Result<()> {
    setsid().step("starting a session")?;
    umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    SigSet::empty()
        .thread_set_mask()
        .step("unmasking signals")?;
    match process.terminal {
        Some(size) => {
            // Inside gVisor, init has opened it.
            let terminal = streams
                .pop()
                .map_or_else(|| open_terminal(size, progress), Ok);
            let terminal = terminal
                .and_then(take_terminal)
                .step("opening a terminal")?;
            redirect([&terminal; 3])
        }
        None => redirect(
            channel::exactly(streams)
                .step("taking the streams")?
                .each_ref(),
        ),
    }
}

fn redirect([stdin, stdout, stderr]: [&OwnedFd; 3]) -> Result<()> {
    let redirected = dup2_stdin(stdin).and(dup2_stdout(stdout));
    redirected
        .and(dup2_stderr(stderr))
        .step("taking the streams")
}

/// Sends the master of a new terminal to the daemon.
fn open_terminal(size: TerminalSize, progress: &OwnedFd) -> io::Result<OwnedFd> {
    let master = open_master(size)?;
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let terminal = ioctl_tiocgptpeer(&master, flags)?;
    channel::send(progress, &Progress::Terminal, &[master.as_fd()])?;
    Ok(terminal)
}

/// Makes a terminal the session's own.
fn take_terminal(terminal: OwnedFd) -> io::Result<OwnedFd> {
    // So that /dev/stdout opens after a change of user.
    fchmod(&terminal, Mode::from_raw_mode(0o666))?;
    ioctl_tiocsctty(&terminal)?;
    Ok(terminal)
}

pub fn open_master(size: TerminalSize) -> io::Result<OwnedFd> {
    // Not /dev/ptmx, which the workload can replace.
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let master = open("/dev/pts/ptmx", flags, Mode::empty())?;
    unlockpt(&master)?;
    let size = Winsize {
        ws_row: size.rows,
        ws_col: size.cols,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    tcsetwinsize(&master, size)?;
    Ok(master)
}

fn enter_workdir(process: &ProcessSpec) -> io::Result<()> {
    let workdir = Path::new("/").join(&process.workdir);
    if process.create_workdir && !workdir.exists() {
        std::fs::create_dir_all(&workdir)?;
    }
    std::env::set_current_dir(workdir)
}

/// Tries each place where the program may be. Returns why one that exists did not run.
fn execute(process: &ProcessSpec) -> Option<Errno> {
    let program = process.argv.first().filter(|name| !name.is_empty())?;
    let variables = process.env.iter();
    let variables = variables.map(|(name, value)| format!("{name}={value}"));
    let (Some(argv), Some(env)) = (c_strings(process.argv.clone()), c_strings(variables)) else {
        return Some(Errno::EINVAL);
    };
    let search_path = if program.contains('/') {
        ""
    } else {
        let set = process.env.iter().rfind(|(name, _)| name == "PATH");
        set.map_or(DEFAULT_PATH, |(_, value)| value)
    };
    let mut refusal = None;
    for directory in search_path.split(':') {
        let candidate = Path::new(directory).join(program);
        let path = CString::new(candidate.as_os_str().as_encoded_bytes()).ok()?;
        match execve(&path, &argv, &env) {
            // ENOENT for a file that is there means that its interpreter is not.
            Err(Errno::ENOENT | Errno::ENOTDIR) if !candidate.exists() => {}
            Err(errno @ (Errno::EACCES | Errno::ENOENT)) => refusal = refusal.or(Some(errno)),
            Err(errno) => return Some(errno),
        }
    }
    refusal
}

fn c_strings(strings: impl IntoIterator<Item = String>) -> Option<Vec<CString>> {
    let convert = |string| CString::new(string).ok();
    strings.into_iter().map(convert).collect()
}
