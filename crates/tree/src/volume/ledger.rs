//! What an upper directory held at its last commit. It lasts only as long as the mount.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use super::fingerprint::Fingerprint;
use super::view::Node;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Shape {
    Directory,
    /// A directory that hides the one below it.
    Opaque,
    /// A regular file, a link or a FIFO.
    File,
    /// A whiteout, or a socket, which no volume keeps.
    Absent,
}

/// Changes whenever the thing does, except by a store to a mapping. No program can set a ctime.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub shape: Shape,
    pub inode: u64,
    pub ctime: (i64, i64),
    size: i64,
}

impl Stamp {
    pub fn of(node: &Node) -> Self {
        let stat = &node.found.stat;
        Self {
            shape: match node.found.file_type() {
                FileType::Directory if node.inside.opaque => Shape::Opaque,
                FileType::Directory => Shape::Directory,
                FileType::RegularFile | FileType::Symlink | FileType::Fifo => Shape::File,
                _ => Shape::Absent,
            },
            inode: stat.st_ino,
            ctime: (stat.st_ctime, stat.st_ctime_nsec as i64),
            size: stat.st_size,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Line {
    pub stamp: Stamp,
    /// Of what was committed, or found to be unchanged. `None` for what is absent.
    pub fingerprint: Option<Fingerprint>,
    /// It was open for writing as it was read, so it may change while its stamp stays the same.
    pub had_writers: bool,
}

#[derive(Default, PartialEq)]
pub struct Ledger(pub BTreeMap<PathBuf, Line>);

impl Ledger {
    /// A missing file is an empty ledger.
    pub fn load(path: &Path) -> io::Result<Self> {
        let file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
            file => BufReader::new(file?),
        };
        let mut ledger = Self::default();
        for read in serde_json::Deserializer::from_reader(file).into_iter::<(String, Line)>() {
            let (name, line) = read?;
            let name = hex::decode(name).map_err(io::Error::other)?;
            ledger.0.insert(OsString::from_vec(name).into(), line);
        }
        Ok(ledger)
    }

    pub fn save(&self, path: &Path) -> io::Result<()> {
        let mut out = BufWriter::new(File::create(path)?);
        for (name, line) in &self.0 {
            serde_json::to_writer(&mut out, &(hex::encode(name.as_os_str().as_bytes()), line))?;
        }
        out.flush()
    }

    pub fn shape(&self, path: &Path) -> Option<Shape> {
        self.0.get(path).map(|line| line.stamp.shape)
    }

    pub fn holds(&self, path: &Path) -> bool {
        self.shape(path).is_some_and(|shape| shape != Shape::Absent)
    }

    /// Whether nothing shows through from the lower layers, at `path` or beneath it.
    pub fn covers(&self, path: &Path) -> bool {
        let hides = |path| {
            self.shape(path)
                .is_some_and(|shape| shape != Shape::Directory)
        };
        path.ancestors().any(hides)
    }
}
