//! Checksums that show accidents, such as a power cut. They do not resist forgery.
//!
//! Stored layers keep theirs, so what goes into one is part of the store's format.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

use crate::entry::{Contents, Kind, Meta, Source};
use crate::failure::{Context, Failure};
use crate::stack::Stack;

const BLOCK: usize = 4096;
const BLOCKS_PER_READ: usize = 64;

pub struct Checksum {
    hasher: Xxh3Default,
    buffer: Vec<u8>,
}

impl Checksum {
    pub fn new() -> Self {
        Self {
            hasher: Xxh3Default::new(),
            buffer: vec![0; BLOCK * BLOCKS_PER_READ],
        }
    }

    /// Gives the checksum of all that was added, and starts anew.
    pub fn finish(&mut self) -> u128 {
        std::mem::take(&mut self.hasher).digest128()
    }

    fn add_bytes(&mut self, bytes: &[u8]) {
        self.hasher.update(&(bytes.len() as u64).to_le_bytes());
        self.hasher.update(bytes);
    }

    /// Leaves out the time, which a copy of the home need not keep.
    pub fn add_meta(&mut self, meta: &Meta) {
        let numbers = [meta.mode, meta.uid, meta.gid];
        self.add_bytes(numbers.map(u32::to_le_bytes).as_flattened());
        let mut xattrs = Vec::from_iter(&meta.xattrs);
        xattrs.sort();
        for (name, value) in xattrs {
            self.add_bytes(name);
            self.add_bytes(value);
        }
    }

    pub fn add_time(&mut self, meta: &Meta) {
        let numbers = [meta.mtime.tv_sec, meta.mtime.tv_nsec];
        self.add_bytes(numbers.map(i64::to_le_bytes).as_flattened());
    }

    /// Blocks of zeros are left out, so it does not matter which of them the disk keeps as holes.
    pub fn add_contents(&mut self, contents: &Contents) -> io::Result<()> {
        let Source::File(file) = &contents.source else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        self.add_bytes(&contents.size.to_le_bytes());
        let mut offset = 0;
        for extent in &contents.extents {
            offset = offset.max(extent.start - extent.start % BLOCK as u64);
            let end = (extent.end.next_multiple_of(BLOCK as u64)).min(contents.size);
            while offset < end {
                let length = (end - offset).min(self.buffer.len() as u64) as usize;
                file.read_exact_at(&mut self.buffer[..length], offset)?;
                for block in self.buffer[..length].chunks(BLOCK) {
                    if *block != [0; BLOCK][..block.len()] {
                        self.hasher.update(&offset.to_le_bytes());
                        self.hasher.update(&xxh3_128(block).to_le_bytes());
                    }
                    offset += block.len() as u64;
                }
            }
        }
        Ok(())
    }
}

pub fn of_layer(layer: &Path) -> Result<String, Failure> {
    let mut checksum = Checksum::new();
    Stack::open(&[layer.to_owned()])?.walk(Path::new(""), &mut |entry| {
        checksum.add_bytes(entry.path.as_os_str().as_bytes());
        checksum.add_meta(&entry.meta);
        let (kind, target) = match &entry.kind {
            Kind::File(contents) => return checksum.add_contents(contents).at("read", &entry.path),
            Kind::Directory { opaque: false } => ("directory", None),
            Kind::Directory { opaque: true } => ("opaque", None),
            Kind::Symlink(target) => ("symlink", Some(target)),
            Kind::HardLink(target) => ("hard link", Some(target)),
            Kind::Fifo => ("fifo", None),
            Kind::Whiteout => ("whiteout", None),
        };
        checksum.add_bytes(kind.as_bytes());
        checksum.add_bytes(target.map_or(&[], |target| target.as_os_str().as_bytes()));
        Ok(())
    })?;
    Ok(format!("{:032x}", checksum.finish()))
}
