//! A read-only layer over an image, for the files and mount points that the runtime adds.
//!
//! What lies here never shows in the upper, so it stays out of snapshots and built layers. A folder
//! here hides a link below it, and lends its mode and owner to the merged folder. So each path is
//! first followed through the layers below, the way that the overlay will see them.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use sandlot_tree::directories_to;

use super::mounts::make_directory;
use crate::ID_COUNT;
use crate::failure::{Result, Step};
use crate::protocol::Overlay;

pub struct TopLayer<'a> {
    path: PathBuf,
    /// Bottom first.
    below: &'a [PathBuf],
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
        let folders = directories_to(self.below, path).unwrap_or_default();
        folders.last().is_some_and(|last| last.1.is_some())
    }

    /// Makes the folders that `path` leads through, as they are below. Returns the last.
    fn mirror(&self, path: &Path) -> io::Result<PathBuf> {
        let mut last = self.path.clone();
        for (folder, below) in directories_to(self.below, path)? {
            last = self.path.join(folder);
            match fs::create_dir(&last) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
                result => result?,
            }
            let mut mode = 0o755;
            if let Some(below) = below {
                let inside = |id| Some(id).filter(|&id| id < ID_COUNT);
                chown(&last, inside(below.st_uid), inside(below.st_gid))?;
                mode = below.st_mode;
            }
            fs::set_permissions(&last, Permissions::from_mode(mode))?;
        }
        Ok(last)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, symlink};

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
