//! All that a commit would store of one name, in short, to tell whether a container changed it.
//!
//! Being in the upper directory proves nothing: the overlay copies a file there as soon as it is
//! opened for writing, and a folder as soon as anything beneath it is.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::entry::{Contents, Kind, Meta, Source};

const BLOCK_BYTES: u64 = 64 << 10;
static ZEROS: [u8; BLOCK_BYTES as usize] = [0; BLOCK_BYTES as usize];

type Digest = u128;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub summary: Summary,
    pub data: Digest,
}

/// The part that is known without reading a file's data.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// Of the type, mode, owner and extended attributes, and of a file's size or a link's target.
    pub attributes: Digest,
    pub mtime: (i64, i64),
}

impl Summary {
    pub fn of(meta: &Meta, kind: &Kind) -> Self {
        let mut hash = Sha256::new();
        let mut add = |bytes: &[u8]| {
            hash.update(bytes.len().to_le_bytes());
            hash.update(bytes);
        };
        match kind {
            Kind::Directory { .. } => add(b"d"),
            Kind::File(contents) => add(&[b"f", &contents.size.to_le_bytes()[..]].concat()),
            Kind::Symlink(target) => add(&[b"l", target.as_os_str().as_bytes()].concat()),
            _ => add(b"p"),
        }
        for number in [meta.mode, meta.uid, meta.gid] {
            add(&number.to_le_bytes());
        }
        let mut xattrs: Vec<_> = meta.xattrs.iter().collect();
        xattrs.sort();
        for (name, value) in xattrs {
            add(name);
            add(value);
        }
        Self {
            attributes: finish(hash),
            mtime: (meta.mtime.tv_sec, meta.mtime.tv_nsec),
        }
    }
}

/// Reads a file that has many names only once.
#[derive(Default)]
pub struct DataDigests(HashMap<(u64, u64), Digest>);

impl DataDigests {
    /// Zero for all but a regular file.
    pub fn of(&mut self, kind: &Kind) -> io::Result<Digest> {
        let Kind::File(Contents {
            source: Source::File(file),
            extents,
            ..
        }) = kind
        else {
            return Ok(0);
        };
        let about = file.metadata()?;
        let inode = (about.nlink() > 1).then(|| (about.dev(), about.ino()));
        if let Some(known) = inode.and_then(|inode| self.0.get(&inode)) {
            return Ok(*known);
        }
        let digest = hash_blocks(file, extents)?;
        self.0.extend(inode.map(|inode| (inode, digest)));
        Ok(digest)
    }
}

/// Leaves out blocks of zeros, so that it does not matter which of them are holes.
fn hash_blocks(mut file: &File, extents: &[Range<u64>]) -> io::Result<Digest> {
    let (mut hash, mut block, mut next) = (Sha256::new(), Vec::new(), 0);
    for extent in extents {
        next = next.max(extent.start / BLOCK_BYTES);
        file.seek(SeekFrom::Start(next * BLOCK_BYTES))?;
        block.reserve(extent.end.min(BLOCK_BYTES) as usize);
        while next * BLOCK_BYTES < extent.end {
            block.clear();
            file.take(BLOCK_BYTES).read_to_end(&mut block)?;
            if block != ZEROS[..block.len()] {
                hash.update(next.to_le_bytes());
                hash.update(&block);
            }
            next += 1;
        }
    }
    Ok(finish(hash))
}

fn finish(hash: Sha256) -> Digest {
    let bytes = hash.finalize().into_iter();
    bytes.fold(0, |digest, byte| digest << 8 | Digest::from(byte))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn holes_and_written_zeros_hash_alike_and_a_moved_byte_does_not() {
        let hash = |at: u64, extent: Range<u64>| {
            let file = tempfile::tempfile().unwrap();
            file.set_len(1 << 20).unwrap();
            file.write_all_at(b"x", at).unwrap();
            hash_blocks(&file, &[0..1, extent]).unwrap()
        };
        assert_eq!(hash(300_000, 1..1 << 20), hash(300_000, 299_008..303_104));
        let moved = 300_000 + BLOCK_BYTES;
        assert_ne!(hash(300_000, 1..1 << 20), hash(moved, 1..1 << 20));
    }
}
