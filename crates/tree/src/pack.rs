//! Writes a tree as a tar in [`Dialect::Native`](crate::Dialect::Native).

use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tar::{Builder, EntryType, Header};

use crate::entry::{Contents, Entry, Kind};
use crate::failure::{Context, Failure};
use crate::stack::Stack;

pub const BLOCK: u64 = 512;
pub const OPAQUE_RECORD: &str = "SANDLOT.opaque";
/// Name and value are in hex, because the tar crate cannot read a record with a newline in it.
pub const XATTR_RECORD: &str = "SANDLOT.xattr.";
/// Marks version 1.0 of GNU tar's sparse format, where a map of extents precedes the data.
pub const SPARSE_RECORD: &str = "GNU.sparse.major";
pub const REAL_SIZE_RECORD: &str = "GNU.sparse.realsize";

/// Packs what is in `directory`. Another mount beneath it comes out as an empty directory.
pub fn pack(directory: &Path, out: impl Write) -> Result<(), Failure> {
    let stack = Stack::open(&[directory.to_owned()])?;
    let mut tar = Builder::new(BufWriter::with_capacity(256 << 10, out));
    stack.walk(Path::new(""), &mut |entry| {
        let path = entry.path.clone();
        append(&mut tar, entry).at("pack", path)
    })?;
    let finished = tar.into_inner().and_then(|mut out| out.flush());
    finished.at("pack", directory)
}

pub fn append(tar: &mut Builder<impl Write>, entry: Entry) -> io::Result<()> {
    let Entry { path, meta, kind } = entry;
    let mut header = Header::new_gnu();
    header.set_mode(meta.mode);
    header.set_uid(meta.uid.into());
    header.set_gid(meta.gid.into());
    header.set_mtime(meta.mtime.tv_sec.max(0) as u64);
    header.set_size(0);

    let mut records = Vec::new();
    if meta.mtime.tv_nsec != 0 || meta.mtime.tv_sec < 0 {
        let time = format!("{}.{:09}", meta.mtime.tv_sec, meta.mtime.tv_nsec);
        records.push(("mtime".to_owned(), time));
    }
    for (name, value) in &meta.xattrs {
        let key = format!("{XATTR_RECORD}{}", hex::encode(name));
        records.push((key, hex::encode(value)));
    }
    let mut map = Vec::new();
    let entry_type = match &kind {
        Kind::Directory { opaque } => {
            records.extend(opaque.then(|| (OPAQUE_RECORD.to_owned(), "y".to_owned())));
            EntryType::Directory
        }
        Kind::File(contents) => {
            if contents.stored_bytes() < contents.size {
                records.push((SPARSE_RECORD.to_owned(), "1".to_owned()));
                records.push((REAL_SIZE_RECORD.to_owned(), contents.size.to_string()));
                map = extent_map(contents);
            }
            header.set_size(map.len() as u64 + contents.stored_bytes());
            EntryType::Regular
        }
        Kind::Symlink(_) => EntryType::Symlink,
        Kind::HardLink(_) => EntryType::Link,
        Kind::Fifo => EntryType::Fifo,
        Kind::Whiteout => {
            header.set_device_major(0)?;
            header.set_device_minor(0)?;
            EntryType::Char
        }
    };
    header.set_entry_type(entry_type);
    tar.append_pax_extensions(
        records
            .iter()
            .map(|(key, value)| (&**key, value.as_bytes())),
    )?;

    // The tar crate would tidy a link's target, and `a//b` must stay as it is.
    if let Kind::Symlink(target) | Kind::HardLink(target) = &kind {
        let target = target.as_os_str().as_bytes();
        if header.set_link_name_literal(target).is_err() {
            let mut long = Header::new_gnu();
            long.set_entry_type(EntryType::GNULongLink);
            long.set_size(target.len() as u64);
            tar.append_data(&mut long, "@LongLink", target)?;
        }
    }
    tar.append_data(&mut header, path, io::empty())?;
    if let Kind::File(contents) = kind {
        let padding = contents.stored_bytes().wrapping_neg() % BLOCK;
        let out = tar.get_mut();
        out.write_all(&map)?;
        contents.write_extents(out)?;
        out.write_all(&[0; BLOCK as usize][..padding as usize])?;
    }
    Ok(())
}

fn extent_map(contents: &Contents) -> Vec<u8> {
    let mut map = format!("{}\n", contents.extents.len()).into_bytes();
    for extent in &contents.extents {
        map.extend(format!("{}\n{}\n", extent.start, extent.end - extent.start).bytes());
    }
    map.resize(map.len().next_multiple_of(BLOCK as usize), 0);
    map
}
