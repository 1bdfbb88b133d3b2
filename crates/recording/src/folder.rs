//! A recording's folder. It may come from anyone, so no link in it is followed.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::exchange::{BYTE_ORDER_MARK, MAX_LINE_BYTES};
use crate::{Error, Result};

pub(crate) const VERSION: u64 = 1;
const MANIFEST: &str = "recording.json";
pub(crate) const INDEX: &str = "index";
pub(crate) const BODIES: &str = "bodies";
pub(crate) const PARTIAL: &str = "partial";

/// For git, which must neither change a body's line ends nor take unfinished ones.
const GIT_FILES: [(&str, &str); 2] = [
    (".gitattributes", "bodies/* -text -diff\n"),
    (".gitignore", "/partial/\n"),
];

/// The recorded URLs lead to these mirrors, so a replay must point its containers at them too.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MirrorSettings {
    pub variables: BTreeMap<String, String>,
    /// Whether sandboxes had them, and not only build steps.
    pub shared: bool,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u64,
    mirrors: MirrorSettings,
}

pub(crate) struct Folder(PathBuf);

impl Folder {
    pub fn open(path: &Path) -> Result<(Self, MirrorSettings)> {
        let folder = Self(std::path::absolute(path).map_err(Error::io("find", path))?);
        for name in [INDEX, BODIES, PARTIAL] {
            let path = folder.path(name);
            if path.symlink_metadata().is_ok_and(|found| !found.is_dir()) {
                return Err(Error::damaged(&path, "it must be a folder, and no link"));
            }
        }
        let mirrors = folder.read_manifest()?;
        Ok((folder, mirrors))
    }

    /// Makes the recording if it is missing. Several runs may do so at once.
    pub fn create(path: &Path, mirrors: &MirrorSettings) -> Result<Self> {
        fs::create_dir_all(path).map_err(Error::io("create", path))?;
        let entries = fs::read_dir(path).map_err(Error::io("list", path))?;
        let is_empty =
            (entries.flatten()).all(|entry| entry.file_name().as_encoded_bytes()[0] == b'.');
        if is_empty {
            let manifest = Manifest {
                version: VERSION,
                mirrors: mirrors.clone(),
            };
            let text = serde_json::to_string_pretty(&manifest).unwrap_or_default() + "\n";
            for (name, text) in GIT_FILES.into_iter().chain([(MANIFEST, text.as_str())]) {
                write_new(path, name, text).map_err(Error::io("write in", path))?;
            }
        }
        let folder = match Self::open(path) {
            Err(Error::NotARecording(path)) => return Err(Error::NotEmpty(path)),
            Ok((_, found)) if found != *mirrors => return Err(Error::OtherMirrors(path.into())),
            opened => opened?.0,
        };
        for name in [INDEX, BODIES, PARTIAL] {
            let path = folder.path(name);
            fs::create_dir_all(&path).map_err(Error::io("create", &path))?;
        }
        Ok(folder)
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.0.join(relative)
    }

    fn read_manifest(&self) -> Result<MirrorSettings> {
        let path = self.path(MANIFEST);
        if path.symlink_metadata().is_err() {
            return Err(Error::NotARecording(self.0.clone()));
        }
        let mut bytes = Vec::new();
        let mut file = open_file(&path)?.take(MAX_LINE_BYTES as u64);
        (file.read_to_end(&mut bytes)).map_err(Error::io("read", &path))?;
        let text = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes);
        let damaged = |cause| Error::damaged(&path, cause);
        let json: serde_json::Value = serde_json::from_slice(text).map_err(damaged)?;
        match json["version"].as_u64() {
            Some(found) if found != VERSION => Err(Error::Version {
                path: self.0.clone(),
                found,
            }),
            _ => Ok(Manifest::deserialize(json).map_err(damaged)?.mirrors),
        }
    }
}

/// Opens a regular file for reading. Anything else, a link or a FIFO for one, is damage.
pub(crate) fn open_file(path: &Path) -> Result<File> {
    let irregular = || Error::damaged(path, "it must be a regular file, and no link");
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let file = match rustix::fs::open(path, flags, Mode::empty()) {
        Ok(file) => File::from(file),
        Err(rustix::io::Errno::LOOP) => return Err(irregular()),
        Err(rustix::io::Errno::NOENT) => return Err(Error::damaged(path, "it is missing")),
        Err(errno) => return Err(Error::io("open", path)(errno.into())),
    };
    let metadata = file.metadata().map_err(Error::io("open", path))?;
    metadata.is_file().then_some(file).ok_or_else(irregular)
}

/// A file that others may read if the umask lets them, as with any file of a project.
pub(crate) fn temporary_file(folder: &Path) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    (builder.permissions(Permissions::from_mode(0o666))).tempfile_in(folder)
}

/// Whole or absent. A file that is there already stays.
fn write_new(folder: &Path, name: &str, text: &str) -> io::Result<()> {
    let mut file = temporary_file(folder)?;
    file.write_all(text.as_bytes())?;
    match file.persist_noclobber(folder.join(name)) {
        Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => Err(lost.error),
        _ => Ok(()),
    }
}
