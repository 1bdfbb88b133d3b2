//! Writes a new layer that will lie on given ones.
//!
//! Knowing the lower layers lets an entry beneath `bin -> usr/bin` land in `usr/bin`, gives an
//! unlisted parent such as `/tmp` the mode that it has below, and keeps needless whiteouts out.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, XattrFlags};

use crate::entry::{self, Entry, Kind, Meta, OPAQUE};
use crate::failure::{Context, Failure};
use crate::stack::{self, Directory, Stack};
use crate::{Limits, Target, Usage, path, remove};

/// A directory that exists in the new layer.
struct Parent {
    resolved: PathBuf,
    own: Rc<OwnedFd>,
    /// What the lower layers show in it.
    below: Directory,
}

impl Parent {
    fn merged(&self) -> Directory {
        let mut directory = self.below.clone();
        directory.parts.insert(0, (0, self.own.clone()));
        directory
    }
}

/// What is remembered of each directory in the new layer.
struct Written {
    /// Applied last, since writing into a directory changes its time and may need its mode.
    meta: Meta,
    /// The layers that show in it, once it has been opened.
    depths: Option<Vec<usize>>,
}

pub struct LayerWriter {
    /// The new layer on top of the lower ones.
    view: Stack,
    root: Rc<OwnedFd>,
    /// The last parent, under the path by which it was asked for: neighbours come in a row.
    last_parent: Option<(PathBuf, Rc<Parent>)>,
    /// By their resolved paths.
    directories: BTreeMap<OsString, Written>,
    /// Write whiteouts and opaque directories even where the given lower layers have nothing.
    pub keeps_deletions: bool,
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
        let root = Written {
            meta: Meta::new_directory(),
            depths: Some(view.root().depths()),
        };
        Ok(Self {
            root: view.root().parts[0].1.clone(),
            view,
            last_parent: None,
            directories: BTreeMap::from([(OsString::new(), root)]),
            keeps_deletions: false,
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

    /// Whether `path` leads to a directory. Its parent is brought into the new layer.
    pub fn shows_directory(&mut self, path: &Path) -> Result<bool, Failure> {
        let Some((parent, name)) = path::split(path) else {
            return Ok(true);
        };
        let found = self.parent(parent)?.merged().find_visible(name);
        match found.at("look up", path)?.map(|found| found.file_type()) {
            Some(FileType::Symlink) => self.view.is_directory(&self.view.resolve(path)?),
            other => Ok(other == Some(FileType::Directory)),
        }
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

    /// A file that was just added.
    pub fn read_written<'a>(&mut self, path: &Path) -> Result<Option<(Meta, Kind<'a>)>, Failure> {
        let Some((parent, name)) = path::split(path) else {
            return Ok(None);
        };
        let found = self
            .parent(parent)?
            .merged()
            .find(name)
            .at("look up", path)?;
        found.map_or(Ok(None), |found| found.read(name).at("read", path))
    }

    /// Hides all that the lower layers have in a directory.
    pub fn make_opaque(&mut self, path: &Path) -> Result<(), Failure> {
        let directory = self.parent(path)?;
        self.usage.grow(1, 0, &self.limits)?;
        if !directory.resolved.as_os_str().is_empty() {
            return (self.set_opaque(&directory.own, &directory.resolved)).at("empty", path);
        }
        // The overlay ignores the attribute on a layer's root.
        for name in directory.below.list().at("list", "/")?.keys() {
            self.hide(&directory, name).at("delete", name)?;
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Usage, Failure> {
        let directories = self.directories.iter().rev();
        let mut directories = directories
            .map(|(path, it)| (Path::new(path), &it.meta))
            .peekable();
        let mut next = None;
        while let Some((path, meta)) = directories.next() {
            let directory = next
                .take()
                .unwrap_or_else(|| stack::open_directory(&self.root, path));
            let directory = directory.at("open", path)?;
            // Going up one step spares a walk down from the root.
            if (directories.peek()).is_some_and(|next| Some(next.0) == path.parent()) {
                next = Some(fs::openat(
                    &directory,
                    "..",
                    stack::DIRECTORY,
                    Mode::empty(),
                ));
            }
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
        if self.directories.contains_key(directory.as_os_str()) {
            return Ok(false);
        }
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
        let (start, rest) = self.split_at_written(path);
        let directory = self.open_written(start).at("open", start)?;
        let resolved = self.view.resolve_from(start, directory.clone(), rest)?;
        let (end, rest) = self.split_at_written(&resolved);
        let mut directory = match end == start {
            true => directory,
            false => self.open_written(end).at("open", end)?,
        };
        let mut so_far = end.to_owned();
        for name in rest {
            so_far.push(name);
            self.usage.grow(1, 0, &self.limits)?;
            let copied = self.copy_up(&directory, name, &so_far);
            directory = copied.at("create", &so_far)?;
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

    /// The longest start of `path` that is a directory of the new layer, and the rest.
    fn split_at_written<'a>(&self, path: &'a Path) -> (&'a Path, &'a Path) {
        let is_written = |start: &&Path| self.directories.contains_key(start.as_os_str());
        let start = path.ancestors().find(is_written).unwrap_or(Path::new(""));
        let rest = &path.as_os_str().as_bytes()[start.as_os_str().len()..];
        let rest = rest.strip_prefix(b"/").unwrap_or(rest);
        (start, OsStr::from_bytes(rest).as_ref())
    }

    /// Opens a directory of the new layer, at a cost that does not grow with each of its parents.
    fn open_written(&mut self, path: &Path) -> io::Result<Directory> {
        let Some((parent, name)) = path::split(path) else {
            return Ok(self.view.root());
        };
        let depths = (self.directories.get(path.as_os_str())).and_then(|it| it.depths.as_ref());
        let last = self.last_parent.as_ref().map(|last| &last.1);
        let directory = match (last, depths) {
            (Some(last), _) if last.resolved.as_os_str() == parent => last.merged().child(name)?,
            (_, Some(depths)) => self.view.root().reopen(path, depths)?,
            (_, None) => self.open_written(parent)?.child(name)?,
        };
        let written = self.directories.get_mut(path.as_os_str());
        match written.zip(directory.parts.first()) {
            Some((written, (0, _))) => written.depths = Some(directory.depths()),
            _ => return Err(io::ErrorKind::NotFound.into()),
        }
        Ok(directory)
    }

    /// Makes in the new layer a directory that is needed as a parent, as it is below. Opens it.
    fn copy_up(&mut self, parent: &Directory, name: &OsStr, path: &Path) -> io::Result<Directory> {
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
            self.set_opaque(&stack::open_directory(own, name)?, path)?;
        }
        let directory = parent.child(name)?;
        let (uid, gid) = self.default_owner;
        let meta = directory.below_top().meta()?.unwrap_or_else(|| Meta {
            uid,
            gid,
            ..Meta::new_directory()
        });
        let depths = Some(directory.depths());
        self.directories
            .insert(path.into(), Written { meta, depths });
        Ok(directory)
    }

    fn may_have_below(&self, parent: &Parent, name: &OsStr) -> io::Result<bool> {
        Ok(self.keeps_deletions || parent.below.find_visible(name)?.is_some())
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
        let is_link = matches!(kind, Kind::Symlink(_));
        match kind {
            Kind::Directory { opaque } => {
                if !merges {
                    fs::mkdirat(own, name, Mode::RWXU)?;
                }
                let path = parent.resolved.join(name);
                if (opaque || replaces) && self.may_have_below(parent, name)? {
                    self.set_opaque(&stack::open_directory(own, name)?, &path)?;
                }
                let before = self.directories.remove(path.as_os_str());
                let depths = before.and_then(|written| written.depths);
                self.directories
                    .insert(path.into(), Written { meta, depths });
                return Ok(());
            }
            Kind::File(contents) => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file = File::from(fs::openat(own, name, flags, Mode::RUSR | Mode::WUSR)?);
                contents.write_file(&mut file, &mut self.buffer)?;
                return meta.apply(file.as_fd());
            }
            Kind::Symlink(target) => fs::symlinkat(target, own, name)?,
            _ => fs::mknodat(own, name, FileType::Fifo, Mode::RUSR, 0)?,
        }
        let (uid, gid) = meta.owner();
        entry::allow_unmapped(fs::chownat(own, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW))?;
        // After the owner, since a chown clears the setuid bit.
        if !is_link {
            fs::chmodat(own, name, Mode::from_raw_mode(meta.mode), AtFlags::empty())?;
        }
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
        if !self.may_have_below(parent, name)? {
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
                let path = parent.resolved.join(name);
                self.set_opaque(&stack::open_directory(&parent.own, name)?, &path)?
            }
            Some(_) => {}
        }
        Ok(())
    }

    fn set_opaque(&mut self, directory: &OwnedFd, path: &Path) -> io::Result<()> {
        self.last_parent = None;
        if let Some(written) = self.directories.get_mut(path.as_os_str()) {
            if written.depths.as_deref() == Some(&[0]) && stack::is_opaque(directory) {
                return Ok(());
            }
            written.depths = Some(vec![0]);
        }
        for (_, written) in self.directories.range_mut(beneath(path)) {
            written.depths = Some(vec![0]);
        }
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
        self.directories.remove(path.as_os_str());
        (self.directories.extract_if(beneath(&path), |_, _| true)).for_each(drop);
        remove::remove_at(parent.own.as_fd(), name)
    }
}

/// The paths beneath a directory, in the order of their bytes, where `0` comes right after `/`.
fn beneath(directory: &Path) -> Range<OsString> {
    let with = |end: &str| OsString::from_iter([directory.as_os_str(), end.as_ref()]);
    with("/")..with("0")
}
