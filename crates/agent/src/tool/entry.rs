//! Describing files.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::Serialize;

const MAX_TABLE_BYTES: u64 = 16 << 20;

#[derive(Serialize)]
pub struct Entry {
    name: String,
    path: String,
    #[serde(rename = "type")]
    kind: &'static str,
    size: u64,
    mode: u32,
    permissions: String,
    owner: String,
    group: String,
    modified_time: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    symlink_target: Option<String>,
}

pub fn stat(path: &Path) -> io::Result<Entry> {
    describe(path, &Names::read())
}

pub fn list(folder: &Path) -> io::Result<Vec<Entry>> {
    let (names, mut entries) = (Names::read(), Vec::new());
    for found in fs::read_dir(folder)? {
        match describe(&found?.path(), &names) {
            // It went between the listing and now.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            described => entries.push(described?),
        }
    }
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(entries)
}

fn describe(path: &Path, names: &Names) -> io::Result<Entry> {
    let metadata = path.symlink_metadata()?;
    let name = |table: &HashMap<u32, String>, id| table.get(&id).cloned().unwrap_or(id.to_string());
    let target = metadata.is_symlink().then(|| path.read_link().ok());
    Ok(Entry {
        name: path.file_name().unwrap_or_default().display().to_string(),
        path: path.display().to_string(),
        kind: match metadata.file_type() {
            kind if kind.is_dir() => "directory",
            kind if kind.is_symlink() => "symlink",
            _ => "file",
        },
        size: metadata.len(),
        mode: metadata.mode(),
        permissions: format!("{:04o}", metadata.mode() & 0o7777),
        owner: name(&names.users, metadata.uid()),
        group: name(&names.groups, metadata.gid()),
        modified_time: metadata.mtime() as f64 + metadata.mtime_nsec() as f64 / 1e9,
        symlink_target: target.flatten().map(|target| target.display().to_string()),
    })
}

/// Read from the container's files, since a static program cannot use the C library's look-ups.
struct Names {
    users: HashMap<u32, String>,
    groups: HashMap<u32, String>,
}

impl Names {
    fn read() -> Self {
        Self {
            users: table(Path::new("/etc/passwd")),
            groups: table(Path::new("/etc/group")),
        }
    }
}

fn table(path: &Path) -> HashMap<u32, String> {
    let mut bytes = Vec::new();
    if path.is_file() {
        let _ =
            File::open(path).and_then(|file| file.take(MAX_TABLE_BYTES).read_to_end(&mut bytes));
    }
    let row = |line: &str| {
        let mut fields = line.split(':');
        let name = fields.next()?.to_owned();
        Some((fields.nth(1)?.parse().ok()?, name))
    };
    // The first name for an id wins.
    let text = String::from_utf8_lossy(&bytes);
    text.lines().rev().filter_map(row).collect()
}
