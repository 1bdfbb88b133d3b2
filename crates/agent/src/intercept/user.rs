//! Acting as the user who made a call.

use std::io;

use nix::unistd::{Gid, Uid, setfsgid, setfsuid, setgroups};
use rustix::thread::CapabilitySet;

/// The ids by which the kernel judges a process's access to files. The default is root.
#[derive(Debug, Default, PartialEq)]
pub struct User {
    uid: u32,
    gid: u32,
    groups: Vec<u32>,
}

impl User {
    /// Reads /proc/PID/status. A process that may override permissions counts as root.
    pub fn parse(status: &str) -> Option<Self> {
        let field = |key| status.lines().find_map(|line| line.strip_prefix(key));
        let ids = |key| -> Option<Vec<u32>> {
            field(key)?
                .split_whitespace()
                .map(|id| id.parse().ok())
                .collect()
        };
        let last = |key| ids(key).and_then(|ids| ids.last().copied());
        let capabilities = u64::from_str_radix(field("CapEff:")?.trim(), 16).ok()?;
        if capabilities & CapabilitySet::DAC_OVERRIDE.bits() != 0 {
            return Some(Self::default());
        }
        Some(Self {
            uid: last("Uid:")?,
            gid: last("Gid:")?,
            groups: ids("Groups:")?,
        })
    }

    pub fn assume(&self) -> io::Result<()> {
        setgroups(&Vec::from_iter(
            self.groups.iter().copied().map(Gid::from_raw),
        ))?;
        setfsgid(Gid::from_raw(self.gid));
        setfsuid(Uid::from_raw(self.uid));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::User;

    #[test]
    fn a_user_is_read_from_the_last_ids_unless_it_overrides_permissions() {
        let status = |capabilities| {
            format!(
                "Name:\tUid: 9\nUid:\t1\t2\t3\t4\nGid:\t5\t6\t7\t8\nGroups:\t10 11 \nCapEff:\t{capabilities}\n"
            )
        };
        let user = User {
            uid: 4,
            gid: 8,
            groups: vec![10, 11],
        };
        assert_eq!(User::parse(&status("0000000000000400")), Some(user));
        assert_eq!(
            User::parse(&status("00000000a80425fb")),
            Some(User::default())
        );
        assert_eq!(User::parse("Name:\tgone\n"), None);
    }
}
