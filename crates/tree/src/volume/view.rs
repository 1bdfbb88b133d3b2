//! Paths in a volume, and ways to look at them that follow no link.

use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};

use rustix::fs::FileType;

use crate::entry::{Kind, Meta};
use crate::failure::{Context, Failure};
use crate::path;
use crate::stack::{Directory, Found, Stack};

/// The most names in a path. It also bounds every recursion over a volume.
pub const MAX_DEPTH: usize = 256;
const MAX_NAME_BYTES: usize = 255;

/// A path that a client wrote, made relative to the volume's root.
pub fn parse_path(text: &str) -> Result<PathBuf, Failure> {
    let invalid = |problem: &str| {
        let start: String = text.chars().take(80).collect();
        Failure::invalid(format!("the path {start:?} {problem}"))
    };
    if text.contains('\0') {
        return Err(invalid("holds a NUL"));
    }
    let mut path = PathBuf::new();
    for part in Path::new(text).components() {
        match part {
            Component::Normal(name) if name.len() > MAX_NAME_BYTES => {
                return Err(invalid("holds a name of more than 255 bytes"));
            }
            Component::Normal(name) => path.push(name),
            Component::ParentDir if !path.pop() => return Err(invalid("leads out of the volume")),
            _ => {}
        }
    }
    check_fits(&path)?;
    Ok(path)
}

pub fn check_fits(path: &Path) -> Result<(), Failure> {
    path::check_length(path)?;
    if path.iter().count() > MAX_DEPTH {
        return Err(Failure::invalid(format!(
            "a path in a volume has at most {MAX_DEPTH} levels"
        )));
    }
    Ok(())
}

pub fn is_directory(found: &Found) -> bool {
    found.file_type() == FileType::Directory
}

pub fn shown(path: &Path) -> String {
    format!("{:?}", Path::new("/").join(path))
}

/// What is at any path but the root.
pub fn require(stack: &Stack, path: &Path) -> Result<Found, Failure> {
    check_parents(stack, path)?;
    let missing = || Failure::not_found(format!("No such file or directory: {}", shown(path)));
    stack.find(path)?.ok_or_else(missing)
}

pub fn check_parents(stack: &Stack, path: &Path) -> Result<(), Failure> {
    path.parent()
        .map_or(Ok(()), |parent| check_folder(stack, parent))
}

/// Each name of `path` must be a directory, or be missing.
pub fn check_folder(stack: &Stack, path: &Path) -> Result<(), Failure> {
    let (mut directory, mut so_far) = (stack.root(), PathBuf::new());
    for name in path {
        so_far.push(name);
        let found = directory.find_visible(name).at("look up", &so_far)?;
        match found.map(|found| found.file_type()) {
            None => break,
            Some(FileType::Directory) => directory = directory.child(name).at("open", &so_far)?,
            Some(other) => return Err(wrong_type(&so_far, other, "a directory")),
        }
    }
    Ok(())
}

pub fn wrong_type(path: &Path, found: FileType, wanted: &str) -> Failure {
    let problem = match found {
        FileType::Symlink => {
            "is a symbolic link, which only a sandbox follows; name its target instead".into()
        }
        FileType::Directory => format!("is a directory, not {wanted}"),
        _ => format!("is not {wanted}"),
    };
    Failure::invalid(format!("{} {problem}", shown(path)))
}

/// One name that a walk comes to, which may be a whiteout.
pub struct Node<'a> {
    pub path: &'a Path,
    pub name: &'a OsStr,
    pub found: &'a Found,
    /// Has no parts unless this is a directory.
    pub inside: &'a Directory,
}

/// Visits all beneath `directory`, which is at `path`, in order. `visit` says whether to go in.
pub fn walk(
    directory: &Directory,
    path: &Path,
    visit: &mut dyn FnMut(Node) -> Result<bool, Failure>,
) -> Result<(), Failure> {
    for (name, found) in &directory.list().at("list", path)? {
        let path = &path.join(name);
        let inside = &match is_directory(found) {
            true => directory.child(name).at("open", path)?,
            false => Directory::default(),
        };
        let node = Node {
            path,
            name,
            found,
            inside,
        };
        if visit(node)? {
            walk(inside, path, visit)?;
        }
    }
    Ok(())
}

/// Looks up paths that come in order, and so mostly share a parent.
pub struct Cursor<'a> {
    stack: &'a Stack,
    parent: (PathBuf, Directory),
}

impl<'a> Cursor<'a> {
    pub fn new(stack: &'a Stack) -> Self {
        let parent = (PathBuf::new(), stack.root());
        Self { stack, parent }
    }

    pub fn find(&mut self, path: &Path) -> Result<Option<Found>, Failure> {
        let Some((parent, name)) = path::split(path) else {
            return Ok(None);
        };
        if self.parent.0 != parent {
            self.parent = (parent.to_owned(), self.stack.directory(parent)?);
        }
        self.parent.1.find_visible(name).at("look up", path)
    }

    /// `None` also for what a running container has removed or replaced since it was found.
    pub fn read<'k>(&mut self, path: &Path) -> Result<Option<(Found, Meta, Kind<'k>)>, Failure> {
        let Some((found, name)) = self.find(path)?.zip(path.file_name()) else {
            return Ok(None);
        };
        let read = if is_directory(&found) {
            let meta = self.parent.1.child(name).and_then(|inside| inside.meta());
            (meta.at("read", path)?).map(|meta| (meta, Kind::Directory { opaque: false }))
        } else {
            found.read(name).at("read", path)?
        };
        Ok(read.map(|(meta, kind)| (found, meta, kind)))
    }
}
