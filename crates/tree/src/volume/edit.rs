//! The changes that a client asks for: uploads, removals and copies.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use super::draft::{Draft, copy_node};
use super::view::{self, Node, parse_path, shown};
use crate::entry::{Contents, Kind, Meta, Source};
use crate::failure::{Context, Failure, FailureKind};
use crate::stack::{self, Directory, Stack};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Upload {
    pub path: String,
    pub mode: u32,
    pub size: u64,
    /// In order, and none overlaps the next. All else is zeros.
    pub parts: Vec<Part>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    pub offset: u64,
    pub length: u64,
    pub content: PathBuf,
}

pub fn put(
    head: &Stack,
    draft: &mut Draft,
    uploads: Vec<Upload>,
    overwrite: bool,
) -> Result<(), Failure> {
    let mut files = Vec::new();
    let mut existing = view::Cursor::new(head);
    for upload in uploads {
        let path = parse_path(&upload.path)?;
        if !overwrite && existing.find(&path)?.is_some() {
            return Err(Failure {
                kind: FailureKind::Exists,
                message: format!(
                    "{} already exists; force the upload to replace it",
                    shown(&path)
                ),
            });
        }
        files.push((path, upload));
    }
    files.sort_by(|left, right| left.0.cmp(&right.0));
    for (path, upload) in files {
        check_place_for_file(draft.writer()?.view(), &path)?;
        let extent = |part: &Part| part.offset..part.offset + part.length;
        let contents = Contents {
            size: upload.size,
            extents: upload.parts.iter().map(extent).collect(),
            source: Source::Stream(&mut Joined {
                parts: upload.parts.iter(),
                open: None,
            }),
        };
        let meta = Meta {
            mode: upload.mode & 0o7777,
            ..Meta::new_directory()
        };
        draft.add(path, meta, Kind::File(contents))?;
    }
    Ok(())
}

/// The parts' contents, one after the other, with one file open at a time.
struct Joined<'a> {
    parts: std::slice::Iter<'a, Part>,
    open: Option<io::Take<File>>,
}

impl Read for Joined<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if let Some(open) = self.open.as_mut().filter(|open| open.limit() > 0) {
                return open.read(buffer);
            }
            let Some(part) = self.parts.next() else {
                return Ok(0);
            };
            self.open = Some(File::open(&part.content)?.take(part.length));
        }
    }
}

fn check_place_for_file(view: &Stack, path: &Path) -> Result<(), Failure> {
    view::check_parents(view, path)?;
    match view.is_directory(path)? {
        true => Err(view::wrong_type(path, FileType::Directory, "a file")),
        false => Ok(()),
    }
}

pub fn remove(
    head: &Stack,
    draft: &mut Draft,
    path: &Path,
    recursive: bool,
) -> Result<(), Failure> {
    let is_root = path.as_os_str().is_empty();
    if !is_root {
        view::require(head, path)?;
    }
    let listing = head.directory(path)?.list().at("list", path)?;
    if !recursive
        && listing
            .values()
            .any(|found| !stack::is_whiteout(&found.stat))
    {
        return Err(Failure::invalid(format!(
            "{} is a directory that is not empty; remove it recursively",
            shown(path)
        )));
    }
    match is_root {
        true => draft.writer()?.make_opaque(path),
        false => draft.add(path.to_owned(), Meta::default(), Kind::Whiteout),
    }
}

/// As `cp -P` does, but missing parents are made.
pub fn copy(
    head: &Stack,
    draft: &mut Draft,
    sources: &[String],
    destination: &str,
    recursive: bool,
) -> Result<(), Failure> {
    if sources.is_empty() {
        return Err(Failure::invalid("name at least one path to copy"));
    }
    let target = parse_path(destination)?;
    let into = destination.ends_with('/') || sources.len() > 1 || head.is_directory(&target)?;
    for source in sources {
        let source = &parse_path(source)?;
        let Some(name) = source.file_name() else {
            return Err(Failure::invalid("cannot copy a volume's root into itself"));
        };
        let found = &view::require(head, source)?;
        let to = if into {
            target.join(name)
        } else {
            target.clone()
        };
        if view::is_directory(found) && !recursive {
            return Err(Failure::invalid(format!(
                "{} is a directory; copy it recursively, which takes a v2 volume",
                shown(source)
            )));
        }
        if to.starts_with(source) {
            let problem = format!("cannot copy {} onto or into itself", shown(source));
            return Err(Failure::invalid(problem));
        }
        let inside = &head.directory(source)?;
        let node = Node {
            path: source,
            name,
            found,
            inside,
        };
        copy_checked(draft, &node, to.clone())?;
        copy_beneath(draft, inside, &to)?;
    }
    Ok(())
}

pub fn reown(head: &Stack, draft: &mut Draft) -> Result<(), Failure> {
    draft.writer()?.make_opaque(Path::new(""))?;
    copy_beneath(draft, &head.root(), Path::new(""))
}

fn copy_beneath(draft: &mut Draft, source: &Directory, to: &Path) -> Result<(), Failure> {
    view::walk(source, to, &mut |node| {
        if !stack::is_whiteout(&node.found.stat) {
            copy_checked(draft, &node, node.path.to_owned())?;
        }
        Ok(true)
    })
}

fn copy_checked(draft: &mut Draft, node: &Node, to: PathBuf) -> Result<(), Failure> {
    view::check_fits(&to)?;
    let writer = draft.writer()?;
    match view::is_directory(node.found) {
        true => view::check_folder(writer.view(), &to)?,
        false => check_place_for_file(writer.view(), &to)?,
    }
    copy_node(writer, node, to, false)
}
