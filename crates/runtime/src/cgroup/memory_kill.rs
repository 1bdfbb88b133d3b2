//! Learning that the kernel has killed a process for want of memory.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::files::{self, field};
use crate::error::{Result, Step};

/// How far below its limit a group's peak may stay when a large charge fails.
const LARGEST_CHARGE: u64 = 4 << 20;
/// Together about eight seconds. The kernel logs a long report between its notice and its kill.
const CONFIRMATIONS: u32 = 13;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MemoryKill {
    /// Otherwise the host ran out, or a group above the sandbox did.
    pub over_own_limit: bool,
    /// The process's name, where the kernel's log can be read and has it.
    pub victim: Option<String>,
}

pub struct Watch {
    group: PathBuf,
    unified: bool,
    limit: Option<u64>,
    /// Those have limits of their own, and a kill at one of them is not the sandbox's.
    has_subgroups: bool,
    notices: AsyncFd<OwnedFd>,
    interest: Interest,
    seen: OnceLock<MemoryKill>,
}

impl Watch {
    pub fn start(
        group: &Path,
        unified: bool,
        limit: Option<u64>,
        has_subgroups: bool,
    ) -> Result<Self> {
        let open = |name| File::open(group.join(name)).step(format_args!("opening {name}"));
        let (notices, interest) = if unified {
            files::write(group, "memory.oom.group", "1")?;
            (open("memory.events")?.into(), Interest::PRIORITY)
        } else {
            let notices = eventfd(0, EventfdFlags::CLOEXEC).step("making an eventfd")?;
            let control = open("memory.oom_control")?;
            let request = format!("{} {}", notices.as_raw_fd(), control.as_raw_fd());
            files::write(group, "cgroup.event_control", &request)?;
            (notices, Interest::READABLE)
        };
        Ok(Self {
            group: group.to_owned(),
            unified,
            limit,
            has_subgroups,
            notices: crate::watch(notices, interest).step("watching for memory kills")?,
            interest,
            seen: OnceLock::new(),
        })
    }

    pub async fn next(&self) -> MemoryKill {
        loop {
            let Ok(mut notice) = self.notices.ready(self.interest).await else {
                return std::future::pending().await;
            };
            // v1 gives notice before it kills, and also when a group is removed. The notice stays
            // until it is settled, in case this future is dropped.
            for attempt in 0..=CONFIRMATIONS {
                if let Some(kill) = self.now() {
                    return kill;
                }
                if self.unified || attempt == CONFIRMATIONS {
                    break;
                }
                tokio::time::sleep(Duration::from_millis(1 << attempt)).await;
            }
            notice.clear_ready();
        }
    }

    pub fn now(&self) -> Option<MemoryKill> {
        if let Some(kill) = self.seen.get() {
            return Some(kill.clone());
        }
        if self.has_subgroups {
            return self.now_above_subgroups();
        }
        let file = match self.unified {
            true => "memory.events",
            false => "memory.oom_control",
        };
        let events = files::read(&self.group, file);
        if field(&events, "oom_kill") == 0 {
            return None;
        }
        let describe = || MemoryKill {
            over_own_limit: match self.unified {
                true => field(&events, "oom") > 0,
                false => self.reached_limit(),
            },
            victim: victim(&self.group),
        };
        Some(self.seen.get_or_init(describe).clone())
    }

    /// v1 counts a kill only in the victim's group, and v2 in all above it. But v1 gives notice,
    /// and v2 counts locally, just where the memory ran out.
    fn now_above_subgroups(&self) -> Option<MemoryKill> {
        let over_own_limit = if self.unified {
            let events = files::read(&self.group, "memory.events.local");
            let [own, any] = ["oom", "oom_group_kill"].map(|key| field(&events, key) > 0);
            (own || any).then_some(own)?
        } else {
            let mut notices = [PollFd::new(&self.notices, PollFlags::IN)];
            let has_notice = poll(&mut notices, Some(&Timespec::default())) == Ok(1);
            // A group above gives notice too, though it may kill elsewhere.
            (has_notice && self.reached_limit()).then_some(true)?
        };
        let describe = || MemoryKill {
            over_own_limit,
            victim: victim(&self.group),
        };
        Some(self.seen.get_or_init(describe).clone())
    }

    fn reached_limit(&self) -> bool {
        let peaks = [
            "memory.max_usage_in_bytes",
            "memory.memsw.max_usage_in_bytes",
        ];
        let peak = peaks.map(|file| files::number(&self.group, file).unwrap_or(0));
        (self.limit).is_some_and(|limit| peak[0].max(peak[1]) + LARGEST_CHARGE >= limit)
    }
}

/// Only the kernel's log names the process that it chose.
fn victim(group: &Path) -> Option<String> {
    let own = group.parent()?.file_name()?.to_str()?;
    let marker = format!("/{own}/{},task=", group.file_name()?.to_str()?);
    let mut options = File::options();
    options.read(true).custom_flags(nix::libc::O_NONBLOCK);
    let mut log = options.open("/dev/kmsg").ok()?;
    let mut record = [0; 8192];
    loop {
        let length = match log.read(&mut record) {
            // The record that was next has been overwritten.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => continue,
            read => read.ok().filter(|&length| length > 0)?,
        };
        let text = String::from_utf8_lossy(&record[..length]);
        if let Some((_, rest)) = text.split_once(&marker) {
            return Some(rest.rsplit_once(",pid=")?.0.to_owned());
        }
    }
}
