//! Where each hierarchy is mounted, and this process's group in it.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

/// Stands for v2 where a v1 hierarchy has a controller's name.
pub const UNIFIED: &str = "";

#[derive(Debug, PartialEq)]
pub struct Mounted {
    pub point: PathBuf,
    pub own: PathBuf,
}

impl Mounted {
    /// The folder of a group that a user named, by its folder or as /proc/self/cgroup would.
    pub fn find(&self, group: &Path) -> PathBuf {
        if group.starts_with(&self.point) {
            return group.to_owned();
        }
        // On v1, one controller's folder names the group of that name in all of them.
        let beside = (self.point.parent()).and_then(|all| group.strip_prefix(all).ok());
        match beside {
            Some(rest) => self.point.join(PathBuf::from_iter(rest.iter().skip(1))),
            None => self.point.join(group.strip_prefix("/").unwrap_or(group)),
        }
    }
}

pub fn find() -> HashMap<String, Mounted> {
    let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
    parse(&read("/proc/self/mountinfo"), &read("/proc/self/cgroup"))
}

fn parse(mountinfo: &str, memberships: &str) -> HashMap<String, Mounted> {
    let locate = |controller: &str, group: &str| {
        // A later mount may cover an earlier one.
        mountinfo.lines().rev().find_map(|line| {
            let (mount, filesystem) = line.split_once(" - ")?;
            let (mut mount, mut filesystem) = (mount.split(' '), filesystem.split(' '));
            let (root, point) = (mount.nth(3)?, Path::new(mount.next()?));
            let holds_it = match (filesystem.next()?, filesystem.nth(1)?) {
                ("cgroup2", _) => controller == UNIFIED,
                ("cgroup", options) => options.split(',').any(|option| option == controller),
                _ => false,
            };
            let below = Path::new(group).strip_prefix(root).ok()?;
            holds_it.then(|| Mounted {
                point: point.to_owned(),
                own: point.iter().chain(below).collect(),
            })
        })
    };
    let mut found = HashMap::new();
    for line in memberships.lines() {
        if let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] {
            for controller in controllers.split(',') {
                found.extend(locate(controller, group).map(|at| (controller.to_owned(), at)));
            }
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOUNTS: &str = "\
        1 0 0:1 / /sys/fs/cgroup/cpu,cpuacct rw shared:1 - cgroup cgroup rw,cpu,cpuacct\n\
        2 0 0:2 /box /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n\
        3 0 0:3 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n";
    const GROUPS: &str = "3:pids:/\n2:cpu,cpuacct:/a\n1:memory:/box/b:c\n0::/\n";

    #[test]
    fn each_controller_has_its_own_place() {
        let found = parse(MOUNTS, GROUPS);
        let own = |controller| found.get(controller).and_then(|at| at.own.to_str());
        assert_eq!(own("cpuacct"), Some("/sys/fs/cgroup/cpu,cpuacct/a"));
        assert_eq!(own("memory"), Some("/sys/fs/cgroup/memory/b:c"));
        assert_eq!(own(UNIFIED), Some("/sys/fs/cgroup/unified"));
        assert_eq!(own("pids"), None);
    }

    #[test]
    fn a_parent_is_named_by_folder_or_by_group() {
        let memory = &parse(MOUNTS, GROUPS)["memory"];
        let folders = ["/sys/fs/cgroup/memory/ci", "/sys/fs/cgroup/pids/ci"];
        for name in ["ci", "/ci"].into_iter().chain(folders) {
            assert_eq!(memory.find(Path::new(name)), Path::new(folders[0]));
        }
    }
}
