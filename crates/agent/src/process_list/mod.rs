//! A container's processes, as the host's /proc shows them.
//!
//! Any process may end while it is read, and the host may close some files to us, so
//! whatever cannot be read is left out.

mod waiting;

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use self::waiting::Waiting;

const MOST_PROCESSES: usize = 300;
const MOST_COMMAND_BYTES: u64 = 1 << 10;
/// The kernel's `PF_EXITING`, in a process's flags.
const EXITING: u64 = 4;
const SIGKILL_BIT: u64 = 1 << 8;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListedProcess {
    /// As the container sees it.
    pub pid: i32,
    /// The pid of its session's leader. Each spawned process leads a session.
    pub session: i32,
    /// 0 for a child of init.
    pub depth: usize,
    /// The first KiB of its arguments, or its name if it has none left. The sandbox chose them.
    pub argv: Vec<String>,
    /// Without page cache.
    pub memory_bytes: u64,
    /// Page faults of its children that have ended.
    pub child_faults: u64,
    /// It has been killed, or is on its way out.
    pub is_dying: bool,
    /// The inodes of the pipes that it can write to.
    pub writes_to: Vec<u64>,
    pub waiting: Option<Waiting>,
}

/// Each process comes just before its children.
pub(crate) fn list(init: BorrowedFd) -> Vec<ListedProcess> {
    let about = text(format!("/proc/self/fdinfo/{}", init.as_raw_fd()).as_ref());
    let Some(init) = field(&about, "Pid").map(|pid| Path::new("/proc").join(pid)) else {
        return Vec::new();
    };
    // A workload may make PID namespaces beneath its own.
    let Some(level) =
        field(&text(&init.join("status")), "NSpid").map(|it| it.split_whitespace().count() - 1)
    else {
        return Vec::new();
    };
    let (mut listed, mut folders) = (Vec::new(), Vec::new());
    let mut stack: Vec<_> = children(&init).rev().map(|child| (child, 0)).collect();
    while let Some((folder, depth)) = stack.pop().filter(|_| listed.len() < MOST_PROCESSES) {
        stack.extend(children(&folder).rev().map(|child| (child, depth + 1)));
        if let Some(process) = read(&folder, level, depth) {
            listed.push(process);
            folders.push(folder);
        }
    }
    for (place, folder) in folders.iter().enumerate() {
        listed[place].waiting = waiting::of(folder, &listed[place], &listed);
    }
    listed
}

fn children(process: &Path) -> impl DoubleEndedIterator<Item = PathBuf> + use<> {
    let threads = fs::read_dir(process.join("task"))
        .into_iter()
        .flatten()
        .flatten();
    let lists: String = threads
        .take(MOST_PROCESSES)
        .map(|it| text(&it.path().join("children")))
        .collect();
    Vec::from_iter(
        lists
            .split_whitespace()
            .map(|pid| Path::new("/proc").join(pid)),
    )
    .into_iter()
}

fn read(folder: &Path, level: usize, depth: usize) -> Option<ListedProcess> {
    let (status, stat) = (text(&folder.join("status")), text(&folder.join("stat")));
    let id = |name| {
        field(&status, name)?
            .split_whitespace()
            .nth(level)?
            .parse()
            .ok()
    };
    let bytes = |name| {
        Some(
            field(&status, name)?
                .strip_suffix(" kB")?
                .parse::<u64>()
                .ok()?
                << 10,
        )
    };
    let pending = |name| u64::from_str_radix(field(&status, name)?, 16).ok();
    // The name comes before the fields, and may hold anything.
    let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
    let number = |place: usize| fields.get(place - 3)?.parse::<u64>().ok();
    let is_dying = number(9)? & EXITING != 0 || pending("ShdPnd")? & SIGKILL_BIT != 0;
    // One that exited by itself, and that its parent has yet to wait for, is not news.
    if fields[0] == "Z" && number(52) != Some(libc::SIGKILL as u64) {
        return None;
    }
    let mut argv = arguments(folder);
    if argv.is_empty() {
        argv.push(field(&status, "Name")?.to_owned());
    }
    Some(ListedProcess {
        pid: id("NSpid")?,
        session: id("NSsid")?,
        depth,
        argv,
        memory_bytes: bytes("RssAnon").unwrap_or(0) + bytes("RssShmem").unwrap_or(0),
        child_faults: number(11)?,
        is_dying,
        writes_to: waiting::pipes_written(folder),
        waiting: None,
    })
}

fn arguments(folder: &Path) -> Vec<String> {
    let mut bytes = Vec::new();
    let file = File::open(folder.join("cmdline"));
    drop(file.and_then(|file| file.take(MOST_COMMAND_BYTES).read_to_end(&mut bytes)));
    let all = String::from_utf8_lossy(&bytes);
    all.trim_end_matches('\0')
        .split_terminator('\0')
        .map(str::to_owned)
        .collect()
}

/// Empty if it cannot be read.
fn text(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let value = |line: &'a str| line.strip_prefix(name)?.strip_prefix(':');
    text.lines().find_map(value).map(str::trim)
}
