//! What a process waits for, from the system call that its first thread is in.

use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{ListedProcess, text};

const MOST_DESCRIPTORS: usize = 64;

#[cfg(target_arch = "x86_64")]
const OLDER_CALLS: [(libc::c_long, libc::c_long); 3] = [
    (libc::SYS_poll, libc::SYS_ppoll),
    (libc::SYS_select, libc::SYS_pselect6),
    (libc::SYS_epoll_wait, libc::SYS_epoll_pwait),
];
/// Each with the newer call that takes the same first arguments.
#[cfg(not(target_arch = "x86_64"))]
const OLDER_CALLS: [(libc::c_long, libc::c_long); 0] = [];

/// Records store these. Of several descriptors, the one that sorts first is the one to tell of.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Waiting {
    /// Input from its terminal, or from a pipe that only the daemon writes to.
    Stdin,
    Connection(SocketAddr),
    /// Input from a pipe that the process with this pid holds open.
    Pipe(i32),
    /// A client, on this port.
    Client(u16),
    /// Room in a pipe that is full.
    Reader,
    Child,
    Timer,
    Lock,
    Disk,
    /// A signal has stopped it.
    Stopped,
    /// It is running, or would be if its turn came.
    Cpu,
}

pub(super) fn of(folder: &Path, process: &ListedProcess, all: &[ListedProcess]) -> Option<Waiting> {
    match text(&folder.join("stat"))
        .rsplit_once(") ")?
        .1
        .chars()
        .next()?
    {
        _ if process.is_dying => return None,
        'R' => return Some(Waiting::Cpu),
        'D' => return Some(Waiting::Disk),
        'T' | 't' => return Some(Waiting::Stopped),
        _ => {}
    }
    let line = text(&folder.join("syscall"));
    let mut words = line.split_whitespace();
    let call: libc::c_long = words.next()?.parse().ok()?;
    let mut argument = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
    let (first, second) = (argument()?, argument()?);
    let newer = OLDER_CALLS.iter().find(|(older, _)| *older == call);
    let descriptors = match newer.map_or(call, |(_, newer)| *newer) {
        libc::SYS_read
        | libc::SYS_readv
        | libc::SYS_recvfrom
        | libc::SYS_recvmsg
        | libc::SYS_accept
        | libc::SYS_accept4
        | libc::SYS_connect
        | libc::SYS_sendto
        | libc::SYS_sendfile
        | libc::SYS_splice => {
            vec![if call == libc::SYS_sendfile {
                second
            } else {
                first
            }]
        }
        libc::SYS_write | libc::SYS_writev => {
            let target = target(folder, first)?;
            return inode(&target, "pipe")
                .map(|_| Waiting::Reader)
                .or_else(|| socket(folder, &target));
        }
        libc::SYS_ppoll => polled(&memory(folder, first, second.saturating_mul(8))),
        libc::SYS_pselect6 => selected(&memory(folder, second, first.div_ceil(8))),
        libc::SYS_epoll_pwait => watched(&text(&folder.join(format!("fdinfo/{first}")))),
        libc::SYS_wait4 | libc::SYS_waitid => return Some(Waiting::Child),
        libc::SYS_nanosleep | libc::SYS_clock_nanosleep => return Some(Waiting::Timer),
        libc::SYS_futex | libc::SYS_flock | libc::SYS_fcntl => return Some(Waiting::Lock),
        _ => return None,
    };
    let waits = descriptors
        .into_iter()
        .take(MOST_DESCRIPTORS)
        .filter_map(|descriptor| {
            let target = target(folder, descriptor)?;
            if target.starts_with("/dev/pts/") || target == "/dev/tty" {
                return Some(Waiting::Stdin);
            }
            let Some(pipe) = inode(&target, "pipe") else {
                return socket(folder, &target);
            };
            let mut writers = all.iter().filter(|other| other.writes_to.contains(&pipe));
            match writers.clone().find(|other| other.pid != process.pid) {
                Some(writer) => Some(Waiting::Pipe(writer.pid)),
                // An event loop has a pipe to itself.
                None => writers.next().is_none().then_some(Waiting::Stdin),
            }
        });
    waits.min()
}

/// The inodes of the pipes that a process can write to.
pub(super) fn pipes_written(folder: &Path) -> Vec<u64> {
    let links = fs::read_dir(folder.join("fd"))
        .into_iter()
        .flatten()
        .flatten();
    let written = links.take(MOST_DESCRIPTORS).filter_map(|link| {
        let pipe = inode(fs::read_link(link.path()).ok()?.to_str()?, "pipe")?;
        // The link's own mode says how the descriptor was opened.
        (link.metadata().ok()?.mode() & 0o200 != 0).then_some(pipe)
    });
    written.collect()
}

fn target(folder: &Path, descriptor: u64) -> Option<String> {
    let link = fs::read_link(folder.join(format!("fd/{descriptor}"))).ok()?;
    link.into_os_string().into_string().ok()
}

/// The number in a target such as `pipe:[123]`.
fn inode(target: &str, kind: &str) -> Option<u64> {
    let number = target
        .strip_prefix(kind)?
        .strip_prefix(":[")?
        .strip_suffix(']');
    number?.parse().ok()
}

/// At most the start of it, and nothing if it cannot be read.
fn memory(folder: &Path, address: u64, length: u64) -> Vec<u8> {
    let mut bytes = vec![0; length.min(8 * MOST_DESCRIPTORS as u64) as usize];
    let read = File::open(folder.join("mem")).and_then(|it| it.read_exact_at(&mut bytes, address));
    read.map(|()| bytes).unwrap_or_default()
}

/// The descriptors in an array of `pollfd`, but for pipes and terminals that it would write to.
fn polled(array: &[u8]) -> Vec<u64> {
    let wanted = |&[a, b, c, d, low, high, ..]: &[u8; 8]| {
        let descriptor = u64::try_from(i32::from_ne_bytes([a, b, c, d])).ok()?;
        let is_input = i16::from_ne_bytes([low, high]) & libc::POLLIN != 0;
        (is_input || descriptor > 2).then_some(descriptor)
    };
    array.as_chunks().0.iter().filter_map(wanted).collect()
}

/// The descriptors in an `fd_set`.
fn selected(set: &[u8]) -> Vec<u64> {
    let is_set = |bit: &u64| set[*bit as usize / 8] >> (bit % 8) & 1 == 1;
    (0..8 * set.len() as u64).filter(is_set).collect()
}

/// The descriptors in the fdinfo of an epoll instance.
fn watched(info: &str) -> Vec<u64> {
    let descriptor = |line: &str| {
        line.strip_prefix("tfd:")?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    };
    info.lines().filter_map(descriptor).collect()
}

fn socket(folder: &Path, target: &str) -> Option<Waiting> {
    let inode = inode(target, "socket")?.to_string();
    let mut tables = ["tcp", "tcp6", "udp", "udp6"].into_iter();
    tables.find_map(|table| find_socket(&text(&folder.join("net").join(table)), &inode))
}

fn find_socket(table: &str, inode: &str) -> Option<Waiting> {
    let mut rows = table
        .lines()
        .map(|line| Vec::from_iter(line.split_whitespace()));
    let row = rows.find(|row| row.get(9) == Some(&inode))?;
    let (local, remote) = (address(row[1])?, address(row[2])?);
    Some(match remote.port() {
        0 => Waiting::Client(local.port()),
        _ => Waiting::Connection(remote),
    })
}

/// The kernel prints an address as 32-bit words in its own byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.split_once(':')?;
    let word = |at| {
        Some(
            u32::from_str_radix(host.get(at..at + 8)?, 16)
                .ok()?
                .to_ne_bytes(),
        )
    };
    let words: Option<Vec<_>> = (0..host.len()).step_by(8).map(word).collect();
    let bytes = words?.concat();
    let host = match <[u8; 4]>::try_from(&*bytes) {
        Ok(short) => IpAddr::from(short),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
    };
    Some((host, u16::from_str_radix(port, 16).ok()?).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_is_found_by_its_inode_in_either_family() {
        let table = "sl local_address rem_address st\n\
            0: 00000000:1F90 00000000:0000 0A 0:0 00:0 0 0 0 11\n\
            1: 0100007F:9C40 0A0200C0:0050 01 0:0 00:0 0 0 0 12\n\
            2: 00000000000000000000000001000000:9C40 0000000000000000FFFF00000100007F:01BB 01 0:0 00:0 0 0 0 13";
        let to = |address: &str| Some(Waiting::Connection(address.parse().unwrap()));
        assert_eq!(
            ["11", "12", "13", "14"].map(|inode| find_socket(table, inode)),
            [
                Some(Waiting::Client(8080)),
                to("192.0.2.10:80"),
                to("127.0.0.1:443"),
                None
            ]
        );
    }
}
