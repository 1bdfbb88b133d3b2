//! Listings and file contents.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use rustix::fs::{self, FileType, Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::{Tree, view};
use crate::failure::{Context, Failure};
use crate::stack::{Found, Stack};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listed {
    /// From the volume's root, with no leading slash.
    pub path: String,
    pub kind: EntryKind,
    pub mtime: u64,
    pub size: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum EntryKind {
    File,
    Directory,
    Symlink,
    Fifo,
}

/// Lists what is in a directory, or else the one thing at `path`.
pub fn list(
    stack: &Stack,
    path: &Path,
    recursive: bool,
    mut out: impl Write,
) -> Result<(), Failure> {
    if stack.is_directory(path)? {
        view::walk(&stack.directory(path)?, path, &mut |node| {
            describe(node.path, node.found, &mut out).at("list", path)?;
            Ok(recursive)
        })?;
    } else {
        describe(path, &view::require(stack, path)?, &mut out).at("list", path)?;
    }
    out.flush().at("list", path)
}

fn describe(path: &Path, found: &Found, out: &mut impl Write) -> io::Result<()> {
    let (kind, size) = match found.file_type() {
        FileType::RegularFile => (EntryKind::File, found.stat.st_size),
        FileType::Symlink => (EntryKind::Symlink, found.stat.st_size),
        FileType::Directory => (EntryKind::Directory, 0),
        FileType::Fifo => (EntryKind::Fifo, 0),
        _ => return Ok(()),
    };
    let listed = Listed {
        path: path.to_string_lossy().into_owned(),
        kind,
        mtime: found.stat.st_mtime.max(0) as u64,
        size: size as u64,
    };
    serde_json::to_writer(&mut *out, &listed)?;
    out.write_all(b"\n")
}

/// A regular file, and its size.
pub fn open(stack: &Stack, path: &Path) -> Result<(File, u64), Failure> {
    let Some(name) = path.file_name() else {
        return Err(view::wrong_type(path, FileType::Directory, "a file"));
    };
    let found = view::require(stack, path)?;
    if found.file_type() != FileType::RegularFile {
        return Err(view::wrong_type(path, found.file_type(), "a regular file"));
    }
    let flags = OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = fs::openat(&found.parent, name, flags, Mode::empty()).at("open", path)?;
    Ok((file.into(), found.stat.st_size as u64))
}

pub fn part(
    stack: &Stack,
    path: &Path,
    start: u64,
    length: u64,
    mut out: impl Write,
) -> Result<(), Failure> {
    let (mut file, _) = open(stack, path)?;
    file.seek(SeekFrom::Start(start)).at("read", path)?;
    io::copy(&mut file.take(length), &mut out).at("read", path)?;
    Ok(())
}

/// The paths are safe for the kernel to resolve: they held no link, and layers never change.
pub fn narrow(tree: &Tree, stack: &Stack, path: &Path) -> Result<Vec<PathBuf>, Failure> {
    view::check_folder(stack, path)?;
    let (layers, parts) = (tree.paths(), stack.directory(path)?.parts);
    let within = |(depth, _): &(usize, _)| layers[layers.len() - 1 - depth].join(path);
    Ok(parts.iter().rev().map(within).collect())
}

pub fn disk_usage(tree: &Tree) -> Result<u64, Failure> {
    let (mut bytes, mut counted) = (0, HashSet::new());
    for layer in tree.paths() {
        view::walk(&Stack::open(&[layer])?.root(), Path::new(""), &mut |node| {
            let stat = &node.found.stat;
            if stat.st_nlink == 1 || counted.insert(stat.st_ino) {
                bytes += stat.st_blocks as u64 * 512;
            }
            Ok(true)
        })?;
    }
    Ok(bytes)
}
