//! A read-only layer over an image, for the files and mount points that the runtime adds.
//!
//! What lies here never shows in the upper, so it stays out of snapshots and built layers. A folder
//! here hides a link below it, and lends its mode and owner to the merged folder. So each path is
//! first followed through the layers below, the way that the overlay will see them.

use std::ffi::OsString;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use nix::errno::Errno;

use super::mounts::make_directory;
use crate::ID_COUNT;
use crate::failure::{Result, Step};
use crate::protocol::Overlay;

const MAX_LINKS: usize = 40;

pub struct TopLayer<'a> {
    path: PathBuf,
    /// Top first.
    below: Vec<&'a Path>,
}

/// A folder of the merged view, whether or not it exists yet.
struct Folder<'a> {
    /// Relative, and free of links.
    path: PathBuf,
    /// The layers that add entries to it, top first.
    layers: Vec<&'a Path>,
    metadata: Option<Metadata>,
}

enum Entry<'a> {
    Folder(Box<Folder<'a>>),
    Link(PathBuf),
}

impl<'a> TopLayer<'a> {
    /// It lies beside the upper directory, since an overlay gives its files one device number only
    /// if all layers are on one filesystem.
    pub fn create(overlay: &'a Overlay) -> Result<Self> {
        let path = overlay.folder.join("top");
        make_directory(&path)?;
        Ok(Self::new(path, &overlay.layers))
    }

    /// `below` is bottom first.
    fn new(path: PathBuf, below: &'a [PathBuf]) -> Self {
        let below = below.iter().rev().map(PathBuf::as_path).collect();
        Self { path, below }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Adds a folder that hides whatever else the image has at that path.
    pub fn force_directory(&self, relative: &str) -> Result<()> {
        make_directory(&self.path.join(relative))
    }

    pub fn add_directory(&self, path: &Path) -> Result<()> {
        let made = self.mirror(path).map(drop);
        made.step(format_args!("creating {}", path.display()))
    }

    pub fn add_file(&self, path: &Path, contents: &[u8]) -> Result<()> {
        let write = || {
            let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::EISDIR)?;
            let mut options = File::options();
            options.write(true).create(true).truncate(true).mode(0o644);
            let mut file = options.open(self.mirror(parent)?.join(name))?;
            file.write_all(contents)
        };
        write().step(format_args!("adding {}", path.display()))
    }

    pub fn add_link(&self, path: &Path, target: &str) -> Result<()> {
        let link = || {
            let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::EISDIR)?;
            std::os::unix::fs::symlink(target, self.mirror(parent)?.join(name))
        };
        link().step(format_args!("adding {}", path.display()))
    }

    pub fn is_directory_below(&self, path: &Path) -> bool {
        let folders = self.resolve(path).unwrap_or_default();
        folders.last().is_some_and(|last| last.metadata.is_some())
    }

    /// Makes the folders that `path` leads through, as they are below. Returns the last.
    fn mirror(&self, path: &Path) -> io::Result<PathBuf> {
        let mut last = self.path.clone();
        for folder in self.resolve(path)? {
            last = self.path.join(&folder.path);
            match fs::create_dir(&last) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
                result => result?,
            }
            let mut mode = 0o755;
            if let Some(below) = folder.metadata {
                let inside = |id| Some(id).filter(|&id| id < ID_COUNT);
                chown(&last, inside(below.uid()), inside(below.gid()))?;
                mode = below.mode();
            }
            fs::set_permissions(&last, Permissions::from_mode(mode))?;
        }
        Ok(last)
    }

    /// The folders from the root down to `path`. No link leads out of the root.
    fn resolve(&self, path: &Path) -> io::Result<Vec<Folder<'a>>> {
        let reversed = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let mut pending = reversed(path);
        let mut folders: Vec<Folder> = Vec::new();
        let mut links = 0;
        while let Some(name) = pending.pop() {
            match name.as_encoded_bytes() {
                b"/" => folders.clear(),
                b"." => {}
                b".." => drop(folders.pop()),
                _ => {
                    let entry = match folders.last() {
                        Some(parent) => look_up(&parent.layers, parent.path.join(name))?,
                        None => look_up(&self.below, name.into())?,
                    };
                    match entry {
                        Entry::Folder(folder) => folders.push(*folder),
                        Entry::Link(_) if links == MAX_LINKS => return Err(Errno::ELOOP.into()),
                        Entry::Link(target) => {
                            links += 1;
                            pending.extend(reversed(&target));
                        }
                    }
                }
            }
        }
        Ok(folders)
    }
}

/// Merges what `layers` hold at `path`. Its parent is a real folder in each of them.
fn look_up<'a>(layers: &[&'a Path], path: PathBuf) -> io::Result<Entry<'a>> {
    let mut folder = Folder {
        path,
        layers: Vec::new(),
        metadata: None,
    };
    for &layer in layers {
        let path = layer.join(&folder.path);
        let metadata = match path.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            result => result?,
        };
        if metadata.is_dir() {
            folder.layers.push(layer);
            folder.metadata.get_or_insert(metadata);
            if is_opaque(&path) {
                break;
            }
        } else if folder.metadata.is_some() || is_whiteout(&metadata) {
            break;
        } else if metadata.is_symlink() {
            return Ok(Entry::Link(path.read_link()?));
        } else {
            return Err(Errno::ENOTDIR.into());
        }
    }
    Ok(Entry::Folder(Box::new(folder)))
}

fn is_whiteout(metadata: &Metadata) -> bool {
    metadata.file_type().is_char_device() && metadata.rdev() == 0
}

fn is_opaque(directory: &Path) -> bool {
    let mut value = [0];
    rustix::fs::lgetxattr(directory, "user.overlay.opaque", &mut value).is_ok() && value == *b"y"
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn folders(names: [&str; 3]) -> (tempfile::TempDir, [PathBuf; 3]) {
        let scratch = tempfile::tempdir().unwrap();
        let paths = names.map(|name| scratch.path().join(name));
        paths.iter().for_each(|path| fs::create_dir(path).unwrap());
        (scratch, paths)
    }

    #[test]
    fn links_are_followed_within_the_root_and_modes_are_kept() {
        let (_scratch, [top, low, high]) = folders(["top", "low", "high"]);
        fs::create_dir_all(low.join("var/tmp")).unwrap();
        fs::set_permissions(low.join("var/tmp"), Permissions::from_mode(0o1777)).unwrap();
        fs::create_dir(low.join("tmp")).unwrap();
        symlink("../../../var/tmp", high.join("tmp")).unwrap();
        let layers = [low, high];
        let layer = TopLayer::new(top.clone(), &layers);

        layer.add_file(Path::new("/tmp/new/file"), b"text").unwrap();

        assert_eq!(fs::read(top.join("var/tmp/new/file")).unwrap(), b"text");
        let mode = top.join("var/tmp").metadata().unwrap().mode();
        assert_eq!(mode & 0o7777, 0o1777);
        assert!(!top.join("tmp").exists());
    }

    #[test]
    fn a_folder_hides_a_link_below_it_and_bad_paths_are_errors() {
        let (_scratch, [top, low, high]) = folders(["top", "low", "high"]);
        symlink("/elsewhere", low.join("etc")).unwrap();
        fs::create_dir(high.join("etc")).unwrap();
        symlink("/loop", high.join("loop")).unwrap();
        fs::write(high.join("file"), "").unwrap();
        let layers = [low, high];
        let layer = TopLayer::new(top.clone(), &layers);

        layer.add_directory(Path::new("/etc/new")).unwrap();

        assert!(top.join("etc/new").is_dir());
        let errno = |path| layer.add_directory(Path::new(path)).unwrap_err().errno;
        assert_eq!(errno("/loop/new"), libc::ELOOP);
        assert_eq!(errno("/file/new"), libc::ENOTDIR);
    }
}
