//! The cgroup filesystem.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;
use std::time::Duration;

use crate::error::{Result, Step};

/// Together about four seconds, for killed processes to leave a group.
const REMOVAL_TRIES: u32 = 12;
/// Several times the longest, `memory.stat`.
const MAX_FILE_BYTES: usize = 8 << 10;

pub fn create(group: &Path) -> Result<()> {
    match fs::create_dir(group) {
        // Controllers that are mounted together share their groups.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made.step(format_args!("creating {}", group.display())),
    }
}

/// Removes a group and those beneath it. A missing one is fine.
pub fn remove(group: &Path) -> Result<()> {
    let mut removed = remove_now(group);
    for attempt in 0..REMOVAL_TRIES {
        if !matches!(&removed, Err(error) if error.kind() == ErrorKind::ResourceBusy) {
            break;
        }
        std::thread::sleep(Duration::from_millis(1 << attempt));
        removed = remove_now(group);
    }
    removed.step(format_args!("removing {}", group.display()))
}

fn remove_now(group: &Path) -> io::Result<()> {
    match fs::remove_dir(group) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            for entry in fs::read_dir(group)?.flatten() {
                if entry.file_type()?.is_dir() {
                    remove_now(&entry.path())?;
                }
            }
            fs::remove_dir(group)
        }
        Err(_) if !group.exists() => Ok(()),
        removed => removed,
    }
}

pub fn write(group: &Path, file: &str, value: &str) -> Result<()> {
    let path = group.join(file);
    let opened = File::options().write(true).open(&path);
    let written = opened.and_then(|mut file| file.write_all(value.as_bytes()));
    written.step(format_args!("writing {value} to {}", path.display()))
}

/// Empty if the file cannot be read.
pub fn read(group: &Path, file: &str) -> String {
    // These files claim to be empty, so `fs::read_to_string` would read them in tiny steps.
    let mut text = String::with_capacity(MAX_FILE_BYTES);
    let _ = File::open(group.join(file))
        .and_then(|file| file.take(MAX_FILE_BYTES as u64).read_to_string(&mut text));
    text
}

/// The number that a file starts with.
pub fn number(group: &Path, file: &str) -> Option<u64> {
    read(group, file).split_whitespace().next()?.parse().ok()
}

/// The number on the line for `key`, or 0.
pub fn field(text: &str, key: &str) -> u64 {
    let value = |line: &str| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok();
    text.lines().find_map(value).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_field_is_found_by_its_whole_name() {
        let text = "oom_kill_disable 7\noom 2\noom_kill 3\n";
        let found = ["oom", "oom_kill", "kill"].map(|key| super::field(text, key));
        assert_eq!(found, [2, 3, 0]);
    }
}
