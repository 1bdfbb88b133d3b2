//! What one snapshot saw in an upper directory, for the next one to compare with.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::Stat;
use serde::{Deserialize, Serialize};

/// Its directories, the root first. It lasts no longer than its container, so it has no version.
#[derive(Default, Serialize, Deserialize)]
pub struct Manifest(pub Vec<Listing>);

/// By [`key`].
pub type Listing = BTreeMap<String, Seen>;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Seen {
    Directory {
        /// Its place in the manifest.
        index: usize,
        /// Whether a directory of the image shows through it.
        merges: bool,
        /// The checksum of its owner, mode, time and attributes.
        meta: u128,
    },
    /// A regular file, a link or a pipe.
    File(Stamp, Proof),
    Whiteout,
}

/// Differs once a file has changed, but for the cases that [`Proof`] covers.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Stamp(u64, u64, i64, i64, i64);

/// What shows that a file with the same stamp is still the one that was stored.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Proof {
    /// The stamp itself: any later write had to move the file's time.
    Stamp,
    /// It could be written without that, so this is the checksum of the stored copy.
    Checksum(u128),
    None,
}

impl Stamp {
    // The types of these fields differ between processors.
    #[allow(clippy::unnecessary_cast)]
    pub fn of(stat: &Stat) -> Self {
        let (seconds, nanoseconds) = (stat.st_ctime, stat.st_ctime_nsec as i64);
        let links = stat.st_nlink as u64;
        Self(stat.st_ino, links, stat.st_size, seconds, nanoseconds)
    }
}

/// A name as text, which JSON needs.
pub fn key(name: &OsStr) -> String {
    name.as_bytes().iter().copied().map(char::from).collect()
}

pub fn name_of(key: &str) -> Vec<u8> {
    key.chars().map(|byte| byte as u8).collect()
}

impl Manifest {
    pub fn read(mut input: impl Read) -> io::Result<Self> {
        let mut json = Vec::new();
        input.read_to_end(&mut json)?;
        Ok(serde_json::from_slice(&json)?)
    }

    pub fn write(&self, output: impl Write) -> io::Result<()> {
        let mut output = BufWriter::with_capacity(64 << 10, output);
        serde_json::to_writer(&mut output, self)?;
        output.flush()
    }
}
