//! Which of the host's ids a container's ids are.
//!
//! The map here is the launcher's. Past a container's ids it also holds the daemon's own, so that
//! agents can reach the daemon's private files. A sandbox's own user namespace leaves those out.

use std::fs;
use std::process::Stdio;

use nix::unistd::{User, getegid, geteuid};
use sandlot_agent::ID_COUNT;
use sandlot_agent::protocol::Owners;
use tokio::process::Command;

use crate::error::{Error, Result, Step};

/// Above the ranges that `useradd` and systemd hand out.
const ROOT_SHIFT: u32 = 0x7000_0000;
const SUBORDINATE_FIX: &str = "Install the uidmap package, and run `sudo usermod \
     --add-subuids 100000-165535 --add-subgids 100000-165535 $USER` with a range that is free";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Identity {
    /// The daemon is root, and shifts a container's ids to a range that nobody has.
    Root { first_uid: u32, first_gid: u32 },
    /// The daemon is a user, and a container has that user's subordinate ids.
    Subordinate { first_uid: u32, first_gid: u32 },
    /// A container's root is the daemon's user, and there is no other.
    Single { why: String },
}

/// A line of an id map: first id inside, first id outside, count.
type Extent = [u32; 3];

impl Identity {
    pub(crate) fn detect() -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let uid = geteuid();
        if uid.is_root() {
            let [uids, gids] = ["/proc/self/uid_map", "/proc/self/gid_map"].map(read);
            return match spare_range(&uids).zip(spare_range(&gids)) {
                Some((first_uid, first_gid)) => Self::Root {
                    first_uid,
                    first_gid,
                },
                None => Self::single("this user namespace has too few ids"),
            };
        }
        let mut names = vec![uid.to_string()];
        names.extend(User::from_uid(uid).ok().flatten().map(|user| user.name));
        let range = |path| subordinate_range(&read(path), &names);
        match range("/etc/subuid").zip(range("/etc/subgid")) {
            Some((first_uid, first_gid)) => Self::Subordinate {
                first_uid,
                first_gid,
            },
            None => Self::single("/etc/subuid and /etc/subgid do not give you 65,536 ids"),
        }
    }

    pub(crate) fn single(why: impl ToString) -> Self {
        let why = why.to_string();
        Self::Single { why }
    }

    /// Names the id map. Trees that were made under one key are of no use under another.
    pub fn key(&self) -> String {
        let (uid, gid) = self.root_on_host();
        match self {
            Self::Single { .. } => format!("single-{uid}-{gid}"),
            _ => format!("range-{uid}-{gid}"),
        }
    }

    /// The host's user and group id for a container's root.
    pub fn root_on_host(&self) -> (u32, u32) {
        match *self {
            Self::Root {
                first_uid,
                first_gid,
            }
            | Self::Subordinate {
                first_uid,
                first_gid,
            } => (first_uid, first_gid),
            Self::Single { .. } => (geteuid().as_raw(), getegid().as_raw()),
        }
    }

    pub fn warning(&self) -> Option<String> {
        let Self::Single { why } = self else {
            return None;
        };
        Some(format!(
            "Users other than root are only pretended in sandboxes, because {why}. \
             {SUBORDINATE_FIX}."
        ))
    }

    pub(crate) fn owners(&self) -> Owners {
        match self {
            Self::Single { .. } => Owners::Pretended,
            _ => Owners::Real,
        }
    }

    /// Maps the ids of the process `pid`, which has just made its user namespace.
    pub(crate) async fn map(&self, pid: u32) -> Result<()> {
        let (first_uid, first_gid) = self.root_on_host();
        let uids = self.extents(first_uid, geteuid().as_raw());
        let gids = self.extents(first_gid, getegid().as_raw());
        if let Self::Subordinate { .. } = self {
            let (uids, gids) = tokio::join!(
                map_with_helper("newuidmap", pid, &uids),
                map_with_helper("newgidmap", pid, &gids)
            );
            return uids.and(gids);
        }
        let write = |name, text: &str| {
            fs::write(format!("/proc/{pid}/{name}"), text).step(format_args!("writing {name}"))
        };
        if let Self::Single { .. } = self {
            write("setgroups", "deny")?;
        }
        let line = |[inside, outside, count]: &Extent| format!("{inside} {outside} {count}\n");
        write("uid_map", &uids.iter().map(line).collect::<String>())?;
        write("gid_map", &gids.iter().map(line).collect::<String>())
    }

    fn extents(&self, first: u32, own: u32) -> Vec<Extent> {
        match self {
            Self::Single { .. } => vec![[0, own, 1]],
            // Root's home may lie under another user's folder, as it does after `sudo -E`.
            Self::Root { .. } if first == ROOT_SHIFT => {
                vec![[0, first, ID_COUNT], [ID_COUNT, 0, ROOT_SHIFT]]
            }
            _ => vec![[0, first, ID_COUNT], [ID_COUNT, own, 1]],
        }
    }
}

async fn map_with_helper(helper: &str, pid: u32, extents: &[Extent]) -> Result<()> {
    let mut command = Command::new(helper);
    command.arg(pid.to_string()).stdin(Stdio::null());
    command.args(extents.as_flattened().iter().map(u32::to_string));
    let output = command.output().await;
    let output = output.step(format_args!("{helper} did not start"))?;
    if output.status.success() {
        return Ok(());
    }
    let said = String::from_utf8_lossy(&output.stderr);
    Err(Error::Invalid(format!("{helper} said {:?}", said.trim())))
}

/// Where root can put a container's ids, given the id map of its own user namespace.
fn spare_range(own_map: &str) -> Option<u32> {
    own_map.lines().find_map(|line| {
        let mut numbers = line.split_whitespace().map(str::parse::<u32>);
        let (first, count) = (numbers.next()?.ok()?, numbers.nth(1)?.ok()?);
        if first == 0 && count >= ROOT_SHIFT + ID_COUNT {
            return Some(ROOT_SHIFT);
        }
        let last_range = first.checked_add(count.checked_sub(ID_COUNT)?)?;
        (last_range > 0).then_some(last_range)
    })
}

/// The first large enough range that a file like /etc/subuid gives to one of `names`.
fn subordinate_range(ranges: &str, names: &[String]) -> Option<u32> {
    ranges.lines().find_map(|line| {
        let mut fields = line.trim().split(':');
        let owner = fields.next()?;
        let first = fields.next()?.parse().ok()?;
        let count: u64 = fields.next()?.parse().ok()?;
        (names.iter().any(|name| name == owner) && count >= ID_COUNT.into()).then_some(first)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subordinate_range_must_be_ours_and_large_enough() {
        let ranges = "# note\n\nother:100000:65536\nme:5:10\nme:x:65536\r\n1000:300000:65536\r\n";
        let range = |names: [&str; 2]| subordinate_range(ranges, &names.map(String::from));
        assert_eq!(range(["me", "1000"]), Some(300_000));
        assert_eq!(range(["me", "1001"]), None);
    }

    #[test]
    fn root_never_lends_a_container_its_own_id() {
        assert_eq!(spare_range("  0  0 4294967295\n"), Some(ROOT_SHIFT));
        assert_eq!(spare_range("0 1000 1\n1 100000 65536\n"), Some(1));
        assert_eq!(spare_range("0 100000 65536\n"), None);
        assert_eq!(spare_range("0 1000 1\n"), None);
    }
}
