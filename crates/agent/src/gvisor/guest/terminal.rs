//! A terminal inside gVisor, and the process that joins it to the daemon.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags};
use rustix::pty::ptsname;

use crate::exec;
use crate::protocol::TerminalSize;

/// Returns the master and the terminal.
pub fn open(size: TerminalSize) -> io::Result<(OwnedFd, OwnedFd)> {
    let master = exec::open_master(size)?;
    // gVisor cannot open the terminal from its master.
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let terminal = rustix::fs::open(ptsname(&master, Vec::new())?, flags, Mode::empty())?;
    Ok((master, terminal))
}

/// Copies both ways until the last process has closed the terminal. Returns an exit code.
pub fn relay(master: OwnedFd, stream: OwnedFd) -> i32 {
    let (master, stream) = (File::from(master), File::from(stream));
    std::thread::scope(|scope| {
        let input = std::thread::Builder::new().spawn_scoped(scope, || copy(&stream, &master));
        if input.is_ok() {
            copy(&master, &stream);
        }
        sandlot_sys::exit_now(0)
    })
}

fn copy(mut from: &File, mut to: &File) {
    let mut buffer = [0; 16 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer)
        && to.write_all(&buffer[..length]).is_ok()
    {}
}
