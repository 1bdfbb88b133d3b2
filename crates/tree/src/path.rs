//! Paths inside a tree: relative to its root, which is the empty path, with no `.` or `..`.

use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};

use crate::Failure;

/// The longest path that the kernel takes in one call.
const MAX_BYTES: usize = 4095;

/// The path that an archive names. A leading slash means the tree's root.
pub fn from_archive(name: &Path) -> Result<PathBuf, Failure> {
    if name.components().any(|part| part == Component::ParentDir) {
        return Err(Failure::invalid(format!(
            "the archive names {name:?}, and a path with `..` is not allowed"
        )));
    }
    Ok(clean(name))
}

/// The path that a user wrote, where `..` stops at the root.
pub fn clean(path: &Path) -> PathBuf {
    let mut cleaned = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => cleaned.push(name),
            Component::ParentDir => _ = cleaned.pop(),
            _ => {}
        }
    }
    cleaned
}

/// Like `Path::join`, but an empty `rest` adds no trailing slash.
pub fn beneath(directory: &Path, rest: &Path) -> PathBuf {
    directory.iter().chain(rest).collect()
}

/// The parent and the last name of any path but the root.
pub fn split(path: &Path) -> Option<(&Path, &OsStr)> {
    path.parent().zip(path.file_name())
}

pub fn check_length(path: &Path) -> Result<(), Failure> {
    if path.as_os_str().len() <= MAX_BYTES {
        return Ok(());
    }
    let start: String = path.to_string_lossy().chars().take(60).collect();
    Err(Failure::invalid(format!(
        "the path that starts with {start:?} is longer than {MAX_BYTES} bytes"
    )))
}
