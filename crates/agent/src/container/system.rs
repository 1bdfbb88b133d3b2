//! A container's /proc, /dev and /sys, mounted while its root is the working directory.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use nix::mount::MsFlags;

use super::mounts::{bind, bind_read_only, filesystem, make_directory, make_read_only};
use super::overlay::Stage;
use crate::TOOL_DIRECTORY;
use crate::failure::{Result, Step};
use crate::protocol::{Cgroup, Owners, Setup};

pub const INERT: MsFlags = MsFlags::MS_NOSUID
    .union(MsFlags::MS_NODEV)
    .union(MsFlags::MS_NOEXEC);

const SHARES: &str = "cpu.shares";
const DEFAULT_SHARES: u64 = 1024;

const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];
const READ_ONLY: [&str; 5] = [
    "proc/bus",
    "proc/fs",
    "proc/irq",
    "proc/sys",
    "proc/sysrq-trigger",
];
/// The most telling of the host's files: its keys, memory, command line, timings and firmware.
const MASKED: [&str; 12] = [
    "proc/acpi",
    "proc/asound",
    "proc/cmdline",
    "proc/interrupts",
    "proc/kcore",
    "proc/keys",
    "proc/latency_stats",
    "proc/sched_debug",
    "proc/scsi",
    "proc/timer_list",
    "sys/devices/virtual/powercap",
    "sys/firmware",
];

pub fn mount_proc() -> Result<()> {
    filesystem("proc", Path::new("proc"), INERT, "")
}

/// Needs the network namespace joined, since sysfs shows the interfaces of whoever mounts it.
pub fn mount_sys() -> Result<()> {
    filesystem("sysfs", Path::new("sys"), INERT | MsFlags::MS_RDONLY, "")
}

/// Returns the file that stands in for /proc/meminfo.
pub fn write_meminfo(stage: &mut Stage, limit: u64) -> Result<PathBuf> {
    let shown = stage.new_path();
    let host = fs::read_to_string("proc/meminfo").step("reading /proc/meminfo")?;
    fs::write(&shown, limited_meminfo(&host, limit)).step("writing /proc/meminfo")?;
    Ok(shown)
}

/// The kernel lets a user namespace mount a procfs only if there is one with no part covered. This
/// one will be out of sight beneath /dev.
pub fn mount_uncovered_proc() -> Result<()> {
    filesystem("tmpfs", Path::new("dev"), INERT, "")?;
    make_directory(Path::new("dev/proc"))?;
    filesystem("proc", Path::new("dev/proc"), INERT, "")
}

/// What depends on the container's limits and root.
pub fn mount_rest(stage: &mut Stage, setup: &Setup) -> Result<()> {
    mount_cgroup(Path::new("sys/fs/cgroup"), &setup.cgroup, stage)?;
    if let Some(limit) = setup.memory_limit {
        bind_read_only(&write_meminfo(stage, limit)?, Path::new("proc/meminfo"))?;
    }
    bind_read_only(Path::new(TOOL_DIRECTORY), Path::new(TOOL_DIRECTORY))
}

pub fn cover_host_files(stage: &mut Stage) -> Result<()> {
    for path in READ_ONLY.map(Path::new) {
        if path.exists() {
            bind_read_only(path, path)?;
        }
    }
    let empty = stage.new_directory()?;
    for path in MASKED.map(Path::new) {
        match path.metadata() {
            Ok(found) if found.is_dir() => bind_read_only(&empty, path)?,
            Ok(_) => bind(Path::new("dev/null"), path)?,
            Err(_) => {}
        }
    }
    Ok(())
}

pub fn mount_dev(dev: &Path, owners: Owners) -> Result<()> {
    filesystem("tmpfs", dev, MsFlags::MS_NOSUID, "mode=755,size=64m")?;
    // A user namespace cannot make device nodes, so it borrows the host's.
    for name in DEVICES {
        let node = dev.join(name);
        File::create(&node).step(format_args!("creating /dev/{name}"))?;
        bind(&Path::new("/dev").join(name), &node)?;
        // Where the container's root owns the host's node, it must not change the node's mode.
        if node.metadata().is_ok_and(|node| node.uid() == 0) {
            make_read_only(&node)?;
        }
    }
    for (name, target) in DEVICE_LINKS {
        symlink(target, dev.join(name)).step(format_args!("creating /dev/{name}"))?;
    }
    let (pts, shm) = (dev.join("pts"), dev.join("shm"));
    make_directory(&pts)?;
    make_directory(&shm)?;
    let options = match owners {
        Owners::Real => "ptmxmode=666,mode=620,max=1024,gid=5",
        Owners::Pretended => "ptmxmode=666,mode=620,max=1024",
    };
    filesystem("devpts", &pts, INERT - MsFlags::MS_NODEV, options)?;
    filesystem("tmpfs", &shm, INERT - MsFlags::MS_NOEXEC, "mode=1777")
}

/// Shows the sandbox its own limits, by which language runtimes size their heaps and pools.
///
/// Evaluation harnesses write to cpu/cpu.shares, so that is a plain file whichever the version.
pub fn mount_cgroup(target: &Path, cgroup: &Cgroup, stage: &mut Stage) -> Result<()> {
    let cpu = target.join("cpu");
    let number = |path: &Path| fs::read_to_string(path).ok()?.trim().parse::<u64>().ok();
    let (shares, stand_in) = (cpu.join(SHARES), stage.new_path());
    let weight = match cgroup {
        Cgroup::V2(group) => {
            bind_read_only(group, target)?;
            // The daemon has made an empty group of this name to be the mount point.
            filesystem("tmpfs", &cpu, INERT, "mode=755")?;
            symlink("../cpu.stat", cpu.join("cpu.stat")).step("creating cpu.stat")?;
            File::create(&shares).step("creating cpu.shares")?;
            make_read_only(&cpu)?;
            number(&target.join("cpu.weight")).map(|weight| weight * DEFAULT_SHARES / 100)
        }
        Cgroup::V1(groups) => {
            filesystem("tmpfs", target, INERT, "mode=755")?;
            for (controller, group) in groups {
                make_directory(&target.join(controller))?;
                bind_read_only(group, &target.join(controller))?;
            }
            let weight = number(&shares);
            if weight.is_none() {
                make_directory(&cpu)?;
                File::create(&shares).step("creating cpu.shares")?;
            }
            make_read_only(target)?;
            weight
        }
    };
    let write = || {
        let mut file =
            (File::options().write(true).create_new(true).mode(0o644)).open(&stand_in)?;
        file.write_all(format!("{}\n", weight.unwrap_or(DEFAULT_SHARES)).as_bytes())
    };
    write().step("creating cpu.shares")?;
    bind(&stand_in, &shares)
}

/// The host's `meminfo` as an empty machine of `limit` bytes with no swap would show it.
fn limited_meminfo(host: &str, limit: u64) -> String {
    let line = |line: &str| {
        let (key, rest) = line.split_once(':')?;
        let kib = match key {
            "MemTotal" | "MemFree" | "MemAvailable" | "CommitLimit" => limit / 1024,
            "Hugepagesize" | "VmallocTotal" => return Some(format!("{line}\n")),
            _ => 0,
        };
        let unit = if rest.ends_with("kB") { " kB" } else { "" };
        Some(format!("{:<15} {kib:>8}{unit}\n", format!("{key}:")))
    };
    host.lines().filter_map(line).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn meminfo_shows_the_limit_and_nothing_of_the_host() {
        let host = "MemTotal:       24680000 kB\nCached:           602000 kB\n\
                    HugePages_Total:       4\nHugepagesize:       2048 kB\n";
        let shown = "MemTotal:          65536 kB\nCached:                0 kB\n\
                     HugePages_Total:        0\nHugepagesize:       2048 kB\n";
        assert_eq!(super::limited_meminfo(host, 64 << 20), shown);
    }
}
