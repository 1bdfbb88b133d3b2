//! Writes a new layer that will lie on given ones.
//!
//! Knowing the lower layers lets an entry beneath `bin -> usr/bin` land in `usr/bin`, gives an
//! unlisted parent such as `/tmp` the mode that it has below, and keeps needless whiteouts out.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, XattrFlags};
use serde::{Deserialize, Serialize};

use crate::entry::{self, Entry, Kind, Meta, OPAQUE};
use crate::failure::{Context, Failure};
use crate::stack::{self, Directory, Stack};
use crate::{path, remove};

/// Where a new layer goes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Target {
    /// A path that does not exist yet.
    pub into: PathBuf,
    /// The layers that it will lie on, bottom first.
    pub lowers: Vec<PathBuf>,
    pub limits: Limits,
}

/// The most that one layer may hold.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    pub entries: u64,
    pub bytes: u64,
    /// The extended attributes of directories, which wait in memory until the end.
    pub attribute_bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            entries: 5_000_000,
            bytes: 256 << 30,
            attribute_bytes: 256 << 20,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub entries: u64,
    /// File data, without holes.
    pub bytes: u64,
}

impl Usage {
    pub(crate) fn grow(
        &mut self,
        entries: u64,
        bytes: u64,
        limits: &Limits,
    ) -> Result<(), Failure> {
        self.entries += entries;
        self.bytes = self.bytes.saturating_add(bytes);
        let passed = if self.entries > limits.entries {
            format!("{} files", limits.entries)
        } else if self.bytes > limits.bytes {
            format!("{} bytes", limits.bytes)
        } else {
            return Ok(());
        };
        Err(Failure::invalid(format!(
            "the layer holds more than the limit of {passed}"
        )))
    }
}

/// A directory that exists in the new layer.
struct Parent {
    resolved: PathBuf,
    own: Rc<OwnedFd>,
    /// What the lower layers show in it.
    below: Directory,
}

pub struct LayerWriter {
    /// The new layer on top of the lower ones.
    view: Stack,
    root: Rc<OwnedFd>,
    /// The last parent, under the path by which it was asked for: neighbours come in a row.
    last_parent: Option<(PathBuf, Rc<Parent>)>,
    /// Applied last, since writing into a directory changes its time and may need its mode.
    directories: BTreeMap<PathBuf, Meta>,
    /// The owner of directories that have to be made up.
    pub default_owner: (u32, u32),
    usage: Usage,
    attribute_bytes: u64,
    limits: Limits,
    buffer: Vec<u8>,
}

impl LayerWriter {
    pub fn create(target: &Target) -> Result<Self, Failure> {
        fs::mkdir(&target.into, Mode::RWXU).at("create", &target.into)?;
        let view = Stack::open(&[&target.lowers[..], std::slice::from_ref(&target.into)].concat())?;
        Ok(Self {
            root: view.root().parts[0].1.clone(),
            view,
            last_parent: None,
            directories: BTreeMap::from([(PathBuf::new(), Meta::new_directory())]),
            default_owner: (0, 0),
            usage: Usage::default(),
            attribute_bytes: 0,
            limits: target.limits,
            buffer: vec![0; 256 << 10],
        })
    }

    pub fn view(&self) -> &Stack {
        &self.view
    }

    /// Makes a directory and its parents, unless they show already.
    pub fn ensure_directory(&mut self, path: &Path) -> Result<(), Failure> {
        if !self.view.is_directory(&self.view.resolve(path)?)? {
            self.parent(path)?;
        }
        Ok(())
    }

    pub fn add(&mut self, entry: Entry) -> Result<(), Failure> {
        let Entry { path, meta, kind } = entry;
        let Some((parent, name)) = path::split(&path) else {
            return match kind {
                Kind::Directory { .. } => Ok(()),
                _ => Err(Failure::invalid("the root of a layer must be a directory")),
            };
        };
        if matches!(kind, Kind::Whiteout) && self.has_replaced(parent).at("delete", &path)? {
            return Ok(());
        }
        let parent = self.parent(parent)?;
        let path = parent.resolved.join(name);
        path::check_length(&path)?;
        self.usage.grow(1, kind.stored_bytes(), &self.limits)?;
        if matches!(kind, Kind::Directory { .. }) {
            self.count_attributes(&meta)?;
        }
        match kind {
            Kind::Whiteout => self.hide(&parent, name).at("delete", &path),
            Kind::HardLink(target) => self.link(&parent, name, &target),
            kind => self.write(&parent, name, meta, kind).at("write", &path),
        }
    }

    /// Adds a file of another tree that never changes, as a hard link. Says whether that could be.
    pub fn share(&mut self, path: &Path, from: &OwnedFd, source: &OsStr) -> Result<bool, Failure> {
        let Some((parent, name)) = path::split(path) else {
            return Ok(false);
        };
        let parent = self.parent(parent)?;
        Ok(fs::linkat(from, source, &parent.own, name, AtFlags::empty()).is_ok())
    }

    /// Hides all that the lower layers have in a directory.
    pub fn make_opaque(&mut self, path: &Path) -> Result<(), Failure> {
        let directory = self.parent(path)?;
        self.usage.grow(1, 0, &self.limits)?;
        if !directory.resolved.as_os_str().is_empty() {
            return self.set_opaque(&directory.own).at("empty", path);
        }
        // The overlay ignores the attribute on a layer's root.
        for name in directory.below.list().at("list", "/")?.keys() {
            self.hide(&directory, name).at("delete", name)?;
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Usage, Failure> {
        for (path, meta) in self.directories.iter().rev() {
            let directory = stack::open_directory(&self.root, path).at("open", path)?;
            meta.apply(directory.as_fd()).at("write", path)?;
        }
        Ok(self.usage)
    }

    fn count_attributes(&mut self, meta: &Meta) -> Result<(), Failure> {
        for (name, value) in &meta.xattrs {
            self.attribute_bytes += (name.len() + value.len()) as u64;
        }
        if self.attribute_bytes > self.limits.attribute_bytes {
            return Err(Failure::invalid(format!(
                "the layer's directories have more than the limit of {} bytes of attributes",
                self.limits.attribute_bytes
            )));
        }
        Ok(())
    }

    /// Whether this layer has put a file or link in the place of the directory or of one above it.
    /// Some tools then list the deletion of all that was inside, which must not follow the link.
    fn has_replaced(&self, directory: &Path) -> io::Result<bool> {
        let mut current = self.root.clone();
        for name in directory {
            match stack::stat_if_present(&current, name)? {
                Some(stat) if stack::file_type(&stat) == FileType::Directory => {
                    current = Rc::new(stack::open_directory(&current, name)?);
                }
                other => return Ok(other.is_some()),
            }
        }
        Ok(false)
    }

    /// Resolves a directory's path and brings the directory into the new layer.
    fn parent(&mut self, path: &Path) -> Result<Rc<Parent>, Failure> {
        if let Some((asked, parent)) = &self.last_parent
            && asked.as_os_str() == path.as_os_str()
        {
            return Ok(parent.clone());
        }
        let mut directory = self.view.root();
        let mut resolved = PathBuf::new();
        for name in &self.view.resolve(path)? {
            resolved.push(name);
            let mut child = directory.child(name).at("open", &resolved)?;
            if !matches!(child.parts.first(), Some((0, _))) {
                self.usage.grow(1, 0, &self.limits)?;
                let meta = self
                    .copy_up(&directory, name, &child)
                    .at("create", &resolved)?;
                self.directories.insert(resolved.clone(), meta);
                child = directory.child(name).at("open", &resolved)?;
            }
            directory = child;
        }
        let (_, own) = directory.parts.remove(0);
        let parent = Rc::new(Parent {
            resolved,
            own,
            below: directory,
        });
        self.last_parent = Some((path.to_owned(), parent.clone()));
        Ok(parent)
    }

    fn copy_up(&mut self, parent: &Directory, name: &OsStr, below: &Directory) -> io::Result<Meta> {
        let own = &parent.parts[0].1;
        let found = parent.find(name)?;
        let deleted_here = match found {
            Some(found) if stack::is_whiteout(&found.stat) => found.depth == 0,
            Some(found) if found.file_type() != FileType::Directory => {
                return Err(io::ErrorKind::NotADirectory.into());
            }
            _ => false,
        };
        if deleted_here {
            fs::unlinkat(own, name, AtFlags::empty())?;
        }
        fs::mkdirat(own, name, Mode::RWXU)?;
        if deleted_here {
            self.set_opaque(&stack::open_directory(own, name)?)?;
        }
        let (uid, gid) = self.default_owner;
        Ok(below.meta()?.unwrap_or_else(|| Meta {
            uid,
            gid,
            ..Meta::new_directory()
        }))
    }

    fn write(&mut self, parent: &Parent, name: &OsStr, meta: Meta, kind: Kind) -> io::Result<()> {
        let own = &parent.own;
        let existing = stack::stat_if_present(own, name)?.map(|stat| stack::file_type(&stat));
        let merges =
            matches!(kind, Kind::Directory { .. }) && existing == Some(FileType::Directory);
        let replaces = existing.is_some() && !merges;
        if replaces {
            self.remove(parent, name)?;
        }
        match kind {
            Kind::Directory { opaque } => {
                if !merges {
                    fs::mkdirat(own, name, Mode::RWXU)?;
                }
                if (opaque || replaces) && parent.below.find_visible(name)?.is_some() {
                    self.set_opaque(&stack::open_directory(own, name)?)?;
                }
                self.directories.insert(parent.resolved.join(name), meta);
                return Ok(());
            }
            Kind::File(contents) => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file = File::from(fs::openat(own, name, flags, Mode::RUSR | Mode::WUSR)?);
                contents.write_file(&mut file, &mut self.buffer)?;
                return meta.apply(file.as_fd());
            }
            Kind::Symlink(target) => fs::symlinkat(target, own, name)?,
            _ => {
                fs::mknodat(own, name, FileType::Fifo, Mode::RUSR, 0)?;
                fs::chmodat(own, name, Mode::from_raw_mode(meta.mode), AtFlags::empty())?;
            }
        }
        let (uid, gid) = meta.owner();
        entry::allow_unmapped(fs::chownat(own, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW))?;
        Ok(fs::utimensat(
            own,
            name,
            &meta.times(),
            AtFlags::SYMLINK_NOFOLLOW,
        )?)
    }

    fn link(&mut self, parent: &Parent, name: &OsStr, target: &Path) -> Result<(), Failure> {
        let path = parent.resolved.join(name);
        let missing = || {
            Failure::invalid(format!(
                "{path:?} is a hard link to {target:?}, which is not a file of the image"
            ))
        };
        let (target_parent, target_name) = path::split(target).ok_or_else(missing)?;
        let source = self.view.resolve(target_parent)?.join(target_name);
        let found = self.view.find(&source)?.ok_or_else(missing)?;
        if found.file_type() == FileType::Directory {
            return Err(missing());
        }
        if found.depth > 0 {
            // A link cannot span layers, so the file comes up first.
            let (meta, kind) = self.view.read(&source)?.ok_or_else(missing)?;
            let path = source.clone();
            self.add(Entry { path, meta, kind })?;
        }
        if source == path {
            return Ok(());
        }
        let from = self.view.find(&source)?.ok_or_else(missing)?.parent;
        if stack::stat_if_present(&parent.own, name)
            .at("write", &path)?
            .is_some()
        {
            self.remove(parent, name).at("replace", &path)?;
        }
        fs::linkat(from, target_name, &parent.own, name, AtFlags::empty()).at("link", &path)
    }

    /// A deletion applies to the lower layers only, wherever it comes in an archive.
    fn hide(&mut self, parent: &Parent, name: &OsStr) -> io::Result<()> {
        if parent.below.find_visible(name)?.is_none() {
            return Ok(());
        }
        match stack::stat_if_present(&parent.own, name)?.map(|stat| stack::file_type(&stat)) {
            None => fs::mknodat(
                &parent.own,
                name,
                FileType::CharacterDevice,
                Mode::empty(),
                0,
            )?,
            Some(FileType::Directory) => {
                self.set_opaque(&stack::open_directory(&parent.own, name)?)?
            }
            Some(_) => {}
        }
        Ok(())
    }

    fn set_opaque(&mut self, directory: &OwnedFd) -> io::Result<()> {
        self.last_parent = None;
        // The overlay lists whiteouts as broken files in a directory that merges with nothing.
        for name in stack::names_in(directory)? {
            if stack::stat_if_present(directory, &name)?.is_some_and(|s| stack::is_whiteout(&s)) {
                fs::unlinkat(directory, &name, AtFlags::empty())?;
            }
        }
        Ok(fs::fsetxattr(directory, OPAQUE, b"y", XattrFlags::empty())?)
    }

    fn remove(&mut self, parent: &Parent, name: &OsStr) -> io::Result<()> {
        self.last_parent = None;
        let path = parent.resolved.join(name);
        let beneath = self.directories.range(path.clone()..).map(|(path, _)| path);
        let gone: Vec<_> = beneath
            .take_while(|p| p.starts_with(&path))
            .cloned()
            .collect();
        for path in gone {
            self.directories.remove(&path);
        }
        remove::remove_at(parent.own.as_fd(), name)
    }
}
