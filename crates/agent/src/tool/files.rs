//! Reading, writing, making and removing.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{
    AtFlags, CWD, FsWord, PROC_SUPER_MAGIC, StatxAttributes, StatxFlags, statfs, statx,
};

use super::error::{Error, Kind, Result};

const MAX_READ: u64 = 5 << 30;
const CHUNK: usize = 256 << 10;

pub fn read(path: &Path) -> Result<()> {
    let too_large = || Error::new(Kind::FileTooLarge, "file is larger than 5 GiB");
    let file = File::open(path)?;
    if file.metadata()?.len() > MAX_READ {
        return Err(too_large());
    }
    // A device has no size, and may have no end.
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    match copy(file.take(MAX_READ + 1), stdout)? {
        ..=MAX_READ => Ok(()),
        _ => Err(too_large()),
    }
}

/// Not `io::copy`, which splices: the pipe would hold the file's own pages, which can still change.
fn copy(mut source: impl Read, mut sink: impl Write) -> io::Result<u64> {
    let (mut chunk, mut total) = (vec![0; CHUNK], 0);
    loop {
        match source.read(&mut chunk)? {
            0 => return Ok(total),
            length => {
                sink.write_all(&chunk[..length])?;
                total += length as u64;
            }
        }
    }
}

/// A reader sees the old file or the whole new one, and a link at `path` is replaced.
pub fn write(path: &Path) -> Result<()> {
    let names_directory = path.as_os_str().as_encoded_bytes().ends_with(b"/");
    let old = path.symlink_metadata().ok();
    let parent = path.parent().filter(|_| path.file_name().is_some());
    let parent = parent.filter(|_| !names_directory && !old.as_ref().is_some_and(Metadata::is_dir));
    let parent = parent.ok_or(io::Error::from(ErrorKind::IsADirectory))?;
    if old.as_ref().is_some_and(|old| is_special(path, old)) {
        copy(
            io::stdin(),
            File::options().write(true).truncate(true).open(path)?,
        )?;
        return Ok(());
    }
    fs::create_dir_all(parent).map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => ErrorKind::NotADirectory.into(),
        _ => error,
    })?;

    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let draft = parent.join(format!(".tmp-{}-{}", std::process::id(), now.as_nanos()));
    let file = File::create_new(&draft)?;
    let fill = || {
        if let Some(old) = old.filter(Metadata::is_file) {
            // An owner from outside the container cannot be given.
            let _ = fchown(&file, Some(old.uid()), Some(old.gid()));
            file.set_permissions(old.permissions())?;
        }
        copy(io::stdin(), &file)?;
        fs::rename(&draft, path)
    };
    Ok(fill().inspect_err(|_| drop(fs::remove_file(&draft)))?)
}

/// Whether it can only be written in place.
fn is_special(path: &Path, metadata: &Metadata) -> bool {
    let is_in = |kind: FsWord| statfs(path).is_ok_and(|found| found.f_type == kind);
    let is_mounted = || {
        let found = statx(CWD, path, AtFlags::empty(), StatxFlags::empty());
        found.is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
    };
    !metadata.is_symlink() && (!metadata.is_file() || is_in(PROC_SUPER_MAGIC) || is_mounted())
}

pub fn make_directory(path: &Path, parents: bool) -> Result<()> {
    match parents {
        true => Ok(fs::create_dir_all(path)?),
        false => Ok(fs::create_dir(path)?),
    }
}

pub fn remove(path: &Path, recursive: bool) -> Result<()> {
    // With a final slash, the kernel would follow a link.
    let path = &PathBuf::from_iter(path.components());
    if !path.symlink_metadata()?.is_dir() {
        Ok(fs::remove_file(path)?)
    } else if recursive {
        Ok(sandlot_tree::remove(path)?)
    } else {
        Ok(fs::remove_dir(path)?)
    }
}
