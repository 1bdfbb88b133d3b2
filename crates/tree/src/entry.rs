//! One member of a tree. Archives and stacks of layers produce these; layers and archives take them.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use rustix::fs::{self, Gid, Mode, Stat, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

pub const OPAQUE: &str = "user.overlay.opaque";
/// A sandbox has the ids below this one.
const ID_COUNT: u64 = 65536;

pub struct Entry<'a> {
    pub path: PathBuf,
    pub meta: Meta,
    pub kind: Kind<'a>,
}

pub enum Kind<'a> {
    Directory {
        opaque: bool,
    },
    File(Contents<'a>),
    Symlink(PathBuf),
    /// Another name for the file at this path of the tree.
    HardLink(PathBuf),
    Fifo,
    Whiteout,
}

impl Kind<'_> {
    pub fn stored_bytes(&self) -> u64 {
        match self {
            Self::File(contents) => contents.stored_bytes(),
            _ => 0,
        }
    }
}

pub struct Contents<'a> {
    pub size: u64,
    /// The parts that hold data, in order. The rest is holes.
    pub extents: Vec<Range<u64>>,
    pub source: Source<'a>,
}

pub enum Source<'a> {
    File(File),
    /// The extents, one after the other.
    Stream(&'a mut dyn Read),
    /// The whole file, with its holes spelled out as zeros.
    Padded(&'a mut dyn Read),
}

impl Contents<'_> {
    pub fn of(file: File, stat: &Stat) -> io::Result<Self> {
        let size = stat.st_size as u64;
        let mut extents = Vec::new();
        if stat.st_blocks as u64 * 512 >= size {
            extents.push(0..size);
        } else {
            let mut offset = 0;
            while offset < size {
                let start = match fs::seek(&file, fs::SeekFrom::Data(offset)) {
                    Err(Errno::NXIO) => break,
                    start => start?.min(size),
                };
                offset = match fs::seek(&file, fs::SeekFrom::Hole(start)) {
                    Err(Errno::NXIO) => break,
                    end => end?.max(start + 1).min(size),
                };
                extents.push(start..offset);
            }
        }
        Ok(Self {
            size,
            extents,
            source: Source::File(file),
        })
    }

    pub fn stored_bytes(&self) -> u64 {
        self.extents.iter().map(|part| part.end - part.start).sum()
    }

    /// Writes exactly the bytes of the extents, one after the other.
    pub fn write_extents(mut self, out: &mut impl Write) -> io::Result<()> {
        for extent in &self.extents {
            self.source.copy(extent, out)?;
        }
        Ok(())
    }

    /// Fills an empty file, and keeps the holes.
    pub fn write_file(mut self, file: &mut File, buffer: &mut [u8]) -> io::Result<()> {
        let mut end = 0;
        for extent in &self.extents {
            if extent.start != end {
                file.seek(SeekFrom::Start(extent.start))?;
            }
            let length = extent.end - extent.start;
            match &mut self.source {
                Source::File(_) => self.source.copy(extent, file)?,
                Source::Stream(reader) => {
                    each_block(reader, length, buffer, |b| file.write_all(b))?
                }
                Source::Padded(reader) => each_block(reader, length, &mut buffer[..4096], |b| {
                    if b.iter().all(|&byte| byte == 0) {
                        file.seek_relative(b.len() as i64)
                    } else {
                        file.write_all(b)
                    }
                })?,
            }
            end = extent.end;
        }
        if end != self.size || matches!(self.source, Source::Padded(_)) {
            file.set_len(self.size)?;
        }
        Ok(())
    }
}

impl Source<'_> {
    fn copy(&mut self, extent: &Range<u64>, out: &mut impl Write) -> io::Result<()> {
        let length = extent.end - extent.start;
        let copied = match self {
            Source::File(file) => {
                file.seek(SeekFrom::Start(extent.start))?;
                io::copy(&mut file.take(length), out)?
            }
            Source::Stream(reader) | Source::Padded(reader) => {
                io::copy(&mut reader.take(length), out)?
            }
        };
        // A running sandbox can shorten a file while it is being read.
        io::copy(&mut io::repeat(0).take(length - copied), out).map(drop)
    }
}

fn each_block(
    reader: &mut dyn Read,
    mut left: u64,
    buffer: &mut [u8],
    mut take: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    while left > 0 {
        let length = left.min(buffer.len() as u64) as usize;
        let block = &mut buffer[..length];
        reader.read_exact(block).map_err(|_| {
            io::Error::new(io::ErrorKind::InvalidData, "the archive ends in this file")
        })?;
        take(block)?;
        left -= length as u64;
    }
    Ok(())
}

#[derive(Clone, Debug, Default)]
pub struct Meta {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: Timespec,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

/// Root takes the place of an id that no sandbox has.
pub fn sandbox_id(id: u64) -> u32 {
    if id < ID_COUNT { id as u32 } else { 0 }
}

/// The overlay's own attributes would let a tree redirect lookups, so they never carry over.
pub fn keeps_xattr(name: &[u8]) -> bool {
    (name.starts_with(b"user.") && !name.starts_with(b"user.overlay."))
        || name == b"security.capability"
        || name.starts_with(b"system.posix_acl_")
}

impl Meta {
    /// For a directory that is needed but described nowhere.
    pub fn new_directory() -> Self {
        Self {
            mode: 0o755,
            mtime: rustix::time::clock_gettime(rustix::time::ClockId::Realtime),
            ..Self::default()
        }
    }

    pub fn from_stat(stat: &Stat) -> Self {
        Self {
            mode: stat.st_mode & 0o7777,
            uid: sandbox_id(stat.st_uid.into()),
            gid: sandbox_id(stat.st_gid.into()),
            mtime: Timespec {
                tv_sec: stat.st_mtime,
                tv_nsec: stat.st_mtime_nsec as _,
            },
            xattrs: Vec::new(),
        }
    }

    /// A file must not run as root because root takes the place of its owner.
    pub fn set_owner(&mut self, uid: u64, gid: u64) {
        (self.uid, self.gid) = (sandbox_id(uid), sandbox_id(gid));
        for (id, set_id) in [(uid, Mode::SUID), (gid, Mode::SGID)] {
            if id >= ID_COUNT {
                self.mode &= !set_id.bits();
            }
        }
    }

    pub fn read(file: impl AsFd, stat: &Stat) -> io::Result<Self> {
        let mut meta = Self::from_stat(stat);
        if let Ok(0) | Err(Errno::NOTSUP) = fs::flistxattr(&file, &mut [0u8; 1][..]) {
            return Ok(meta);
        }
        // The kernel's limit on a list of names, and on one value.
        let mut names = vec![0u8; 65536];
        let mut value = names.clone();
        let length = fs::flistxattr(&file, &mut names[..])?;
        for name in names[..length].split(|&byte| byte == 0) {
            if keeps_xattr(name)
                && let Ok(length) = fs::fgetxattr(&file, name, &mut value[..])
            {
                meta.xattrs.push((name.to_vec(), value[..length].to_vec()));
            }
        }
        Ok(meta)
    }

    /// The owner goes first, because a chown clears setuid bits and file capabilities.
    pub fn apply(&self, file: BorrowedFd) -> io::Result<()> {
        let (uid, gid) = self.owner();
        allow_unmapped(fs::fchown(file, uid, gid))?;
        for (name, value) in &self.xattrs {
            match fs::fsetxattr(file, name.as_slice(), value, XattrFlags::empty()) {
                // The filesystem lacks the feature, or the value names an id that is not mapped.
                Err(Errno::NOTSUP | Errno::INVAL | Errno::PERM) => {}
                result => result?,
            }
        }
        fs::fchmod(file, Mode::from_raw_mode(self.mode))?;
        Ok(fs::futimens(file, &self.times())?)
    }

    pub fn owner(&self) -> (Option<Uid>, Option<Gid>) {
        (Some(Uid::from_raw(self.uid)), Some(Gid::from_raw(self.gid)))
    }

    pub fn times(&self) -> Timestamps {
        Timestamps {
            last_access: self.mtime,
            last_modification: self.mtime,
        }
    }
}

/// With a single id, mapped or not, every file is that id's.
pub fn allow_unmapped(chown: rustix::io::Result<()>) -> rustix::io::Result<()> {
    match chown {
        Err(Errno::INVAL) => Ok(()),
        Err(Errno::PERM) if !rustix::process::geteuid().is_root() => Ok(()),
        other => other,
    }
}
