//! Reads a stack of layers the way an overlay mount would show it, without mounting.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

use crate::entry::{Contents, Entry, Kind, Meta, OPAQUE};
use crate::failure::{Context, Failure};
use crate::path;

const MAX_SYMLINKS: usize = 40;
pub const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

pub struct Stack {
    /// Top first.
    roots: Vec<Rc<OwnedFd>>,
}

/// A directory of the merged view.
#[derive(Clone, Default)]
pub struct Directory {
    /// The layers that show in it, top first: each one's depth in the stack, and its own directory.
    pub parts: Vec<(usize, Rc<OwnedFd>)>,
    /// Whether it also hides what lies under the whole stack.
    pub opaque: bool,
}

/// The topmost holder of a name, which may be a whiteout.
pub struct Found {
    pub depth: usize,
    pub parent: Rc<OwnedFd>,
    pub stat: Stat,
}

pub fn file_type(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

pub fn is_whiteout(stat: &Stat) -> bool {
    file_type(stat) == FileType::CharacterDevice && stat.st_rdev == 0
}

pub fn stat_if_present(parent: impl AsFd, name: &OsStr) -> io::Result<Option<Stat>> {
    match fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => Ok(None),
        stat => Ok(Some(stat?)),
    }
}

/// Opens a directory with no link and no other mount on the way.
pub fn open_directory(parent: impl AsFd, path: impl AsRef<Path>) -> rustix::io::Result<OwnedFd> {
    let resolve = ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV | ResolveFlags::BENEATH;
    let path = match path.as_ref() {
        root if root.as_os_str().is_empty() => Path::new("."),
        path => path,
    };
    match fs::openat2(&parent, path, DIRECTORY, Mode::empty(), resolve) {
        Err(Errno::NOSYS) => open_by_names(
            parent.as_fd().try_clone_to_owned().or(Err(Errno::MFILE))?,
            path,
        ),
        opened => opened,
    }
}

/// For gVisor, which lacks `openat2`.
fn open_by_names(start: OwnedFd, path: &Path) -> rustix::io::Result<OwnedFd> {
    let device = fs::fstat(&start)?.st_dev;
    path.iter().try_fold(start, |parent, name| {
        let child = fs::openat(parent, name, DIRECTORY | OFlags::NOFOLLOW, Mode::empty())?;
        let is_beneath = name != ".." && name != "/" && fs::fstat(&child)?.st_dev == device;
        is_beneath.then_some(child).ok_or(Errno::XDEV)
    })
}

pub fn names_in(directory: impl AsFd) -> io::Result<Vec<OsString>> {
    let mut names = Vec::new();
    for entry in fs::Dir::read_from(directory)? {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if name != b"." && name != b".." {
            names.push(OsStr::from_bytes(name).to_owned());
        }
    }
    Ok(names)
}

pub fn is_opaque(directory: &OwnedFd) -> bool {
    let mut value = [0u8];
    fs::fgetxattr(directory, OPAQUE, &mut value[..]) == Ok(1) && value == *b"y"
}

impl Directory {
    pub fn find(&self, name: &OsStr) -> io::Result<Option<Found>> {
        for (depth, parent) in &self.parts {
            if let Some(stat) = stat_if_present(parent, name)? {
                return Ok(Some(Found {
                    depth: *depth,
                    parent: parent.clone(),
                    stat,
                }));
            }
        }
        Ok(None)
    }

    pub fn find_visible(&self, name: &OsStr) -> io::Result<Option<Found>> {
        Ok(self.find(name)?.filter(|found| !is_whiteout(&found.stat)))
    }

    /// Has no parts if `name` is missing, is not a directory, or is the place of another mount.
    pub fn child(&self, name: &OsStr) -> io::Result<Directory> {
        let mut child = Directory::default();
        for (depth, parent) in &self.parts {
            match open_directory(parent, name) {
                Ok(directory) => {
                    child.opaque = is_opaque(&directory);
                    child.parts.push((*depth, Rc::new(directory)));
                }
                Err(Errno::NOENT) => {}
                Err(Errno::NOTDIR | Errno::LOOP | Errno::XDEV) => child.opaque = true,
                Err(error) => return Err(error.into()),
            }
            if child.opaque {
                break;
            }
        }
        Ok(child)
    }

    /// Every name in order, whiteouts included.
    pub fn list(&self) -> io::Result<BTreeMap<OsString, Found>> {
        let mut listing = BTreeMap::new();
        for (depth, parent) in &self.parts {
            for name in names_in(parent)? {
                if !listing.contains_key(&name)
                    && let Some(stat) = stat_if_present(parent, &name)?
                {
                    let (depth, parent) = (*depth, parent.clone());
                    listing.insert(
                        name,
                        Found {
                            depth,
                            parent,
                            stat,
                        },
                    );
                }
            }
        }
        Ok(listing)
    }

    pub fn depths(&self) -> Vec<usize> {
        self.parts.iter().map(|part| part.0).collect()
    }

    /// The same directory as the layers under the top one show it.
    pub fn below_top(&self) -> Directory {
        let parts = self.parts.iter().filter(|part| part.0 > 0).cloned();
        Directory {
            parts: parts.collect(),
            opaque: self.opaque,
        }
    }

    /// Opens a directory beneath this one again, in the layers where it was seen, with one call
    /// for each. A running sandbox may have moved it since.
    pub fn reopen(&self, path: &Path, depths: &[usize]) -> io::Result<Directory> {
        let mut directory = Directory::default();
        let was_seen = |depth| depths.binary_search(depth).is_ok();
        for (depth, root) in self.parts.iter().filter(|part| was_seen(&part.0)) {
            match open_directory(root, path) {
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::XDEV) => {}
                opened => directory.parts.push((*depth, Rc::new(opened?))),
            }
        }
        Ok(directory)
    }

    pub fn meta(&self) -> io::Result<Option<Meta>> {
        let top = self.parts.first();
        top.map(|(_, directory)| Meta::read(directory, &fs::fstat(directory)?))
            .transpose()
    }
}

impl Found {
    pub fn file_type(&self) -> FileType {
        file_type(&self.stat)
    }

    fn link_target(&self, name: &OsStr) -> rustix::io::Result<PathBuf> {
        let target = fs::readlinkat(&self.parent, name, Vec::new())?;
        Ok(OsString::from_vec(target.into_bytes()).into())
    }

    /// Anything but a directory. `None` for a socket or a device, and for what a running sandbox
    /// has removed or replaced since it was found.
    pub fn read<'a>(&self, name: &OsStr) -> io::Result<Option<(Meta, Kind<'a>)>> {
        let kind = match self.file_type() {
            FileType::RegularFile => {
                let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
                let file = match fs::openat(&self.parent, name, flags, Mode::empty()) {
                    Err(Errno::NOENT | Errno::LOOP | Errno::NXIO) => return Ok(None),
                    file => File::from(file?),
                };
                let stat = fs::fstat(&file)?;
                if file_type(&stat) != FileType::RegularFile {
                    return Ok(None);
                }
                let meta = Meta::read(&file, &stat)?;
                return Ok(Some((meta, Kind::File(Contents::of(file, &stat)?))));
            }
            FileType::Symlink => match self.link_target(name) {
                Err(Errno::NOENT | Errno::INVAL) => return Ok(None),
                target => Kind::Symlink(target?),
            },
            FileType::Fifo => Kind::Fifo,
            _ if is_whiteout(&self.stat) => Kind::Whiteout,
            _ => return Ok(None),
        };
        Ok(Some((Meta::from_stat(&self.stat), kind)))
    }
}

impl Stack {
    /// Takes the layers bottom first.
    pub fn open(layers: &[PathBuf]) -> Result<Self, Failure> {
        let open = |layer: &PathBuf| fs::open(layer, DIRECTORY, Mode::empty()).at("open", layer);
        let roots = layers.iter().rev().map(|layer| open(layer).map(Rc::new));
        Ok(Self {
            roots: roots.collect::<Result<_, _>>()?,
        })
    }

    pub fn root(&self) -> Directory {
        Directory {
            parts: self.roots.iter().cloned().enumerate().collect(),
            opaque: false,
        }
    }

    /// Follows every link in `path`. Names that do not exist stay as they are.
    pub fn resolve(&self, path: &Path) -> Result<PathBuf, Failure> {
        self.resolve_from(Path::new(""), self.root(), path)
    }

    /// The same for a path that starts in `directory`, which is at the resolved path `start`.
    pub fn resolve_from(
        &self,
        start: &Path,
        directory: Directory,
        path: &Path,
    ) -> Result<PathBuf, Failure> {
        match self.follow_links(start.to_owned(), directory, path) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::LOOP) => {
                Err(Failure::invalid(format!(
                    "{:?} leads through more than {MAX_SYMLINKS} symbolic links",
                    start.join(path)
                )))
            }
            Ok(resolved) => path::check_length(&resolved).map(|()| resolved),
            failed => failed.at("look up", start.join(path)),
        }
    }

    /// No link leads out of the root: `..` stops there, and an absolute target starts there.
    fn follow_links(
        &self,
        mut resolved: PathBuf,
        mut directory: Directory,
        path: &Path,
    ) -> io::Result<PathBuf> {
        let reversed = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let (mut pending, mut links) = (reversed(path), 0);
        while let Some(name) = pending.pop() {
            match name.as_bytes() {
                b"." => {}
                b"/" => (resolved, directory) = (PathBuf::new(), self.root()),
                b".." => {
                    resolved.pop();
                    directory = self.descend(&resolved)?;
                }
                _ => match directory.find(&name)? {
                    Some(found) if found.file_type() == FileType::Symlink => {
                        links += 1;
                        if links > MAX_SYMLINKS {
                            return Err(Errno::LOOP.into());
                        }
                        pending.extend(reversed(&found.link_target(&name)?));
                    }
                    _ => {
                        directory = directory.child(&name)?;
                        resolved.push(name);
                    }
                },
            }
        }
        Ok(resolved)
    }

    fn descend(&self, resolved: &Path) -> io::Result<Directory> {
        (resolved.iter()).try_fold(self.root(), |directory, name| directory.child(name))
    }

    /// The directory at a resolved path.
    pub fn directory(&self, path: &Path) -> Result<Directory, Failure> {
        self.descend(path).at("open", path)
    }

    /// What shows at a path whose parent is resolved. The root is never found.
    pub fn find(&self, path: &Path) -> Result<Option<Found>, Failure> {
        let Some((parent, name)) = path::split(path) else {
            return Ok(None);
        };
        self.directory(parent)?
            .find_visible(name)
            .at("look up", path)
    }

    pub fn is_directory(&self, resolved: &Path) -> Result<bool, Failure> {
        Ok(resolved.as_os_str().is_empty() || !self.directory(resolved)?.parts.is_empty())
    }

    /// Anything but a directory, at a path whose parent is resolved.
    pub fn read<'a>(&self, path: &Path) -> Result<Option<(Meta, Kind<'a>)>, Failure> {
        match self.find(path)?.zip(path.file_name()) {
            Some((found, name)) => found.read(name).at("read", path),
            None => Ok(None),
        }
    }

    /// The regular file that `path` leads to, if there is one.
    pub fn open_file(&self, path: &Path) -> Result<Option<File>, Failure> {
        let Some((_, Kind::File(contents))) = self.read(&self.resolve(path)?)? else {
            return Ok(None);
        };
        let crate::entry::Source::File(mut file) = contents.source else {
            return Ok(None);
        };
        io::Seek::rewind(&mut file).at("read", path)?;
        Ok(Some(file))
    }

    /// Visits all beneath the resolved directory `start`, parents first, with paths relative to it.
    pub fn walk(
        &self,
        start: &Path,
        visit: &mut dyn FnMut(Entry) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        crate::walk::walk(self.directory(start)?, visit)
    }
}

/// The directories that `path` leads to through `layers`, from the root down and free of links.
/// Each comes with its status, if a layer has it. Anything else on the way is an error.
pub fn directories_to(layers: &[PathBuf], path: &Path) -> io::Result<Vec<(PathBuf, Option<Stat>)>> {
    let stack = Stack::open(layers).map_err(io::Error::other)?;
    let (mut directory, mut so_far) = (stack.root(), PathBuf::new());
    let mut directories = Vec::new();
    for name in &stack.follow_links(PathBuf::new(), stack.root(), path)? {
        let stat = directory.find_visible(name)?.map(|found| found.stat);
        if stat.is_some_and(|stat| file_type(&stat) != FileType::Directory) {
            return Err(Errno::NOTDIR.into());
        }
        directory = directory.child(name)?;
        so_far.push(name);
        directories.push((so_far.clone(), stat));
    }
    Ok(directories)
}
