//! A tar member's header, with the extension headers before it applied.
//!
//! The tar crate splits PAX records at newlines, which names and attributes may hold, so the
//! records are read here by their stated lengths.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::Timespec;
use tar::{EntryType, Header};

use crate::entry::{self, Meta};
use crate::pack::{BLOCK, OPAQUE_RECORD, REAL_SIZE_RECORD, SPARSE_RECORD, XATTR_RECORD};

#[derive(Default)]
pub struct Headers {
    pub name: PathBuf,
    pub link: Option<PathBuf>,
    pub meta: Meta,
    pub opaque: bool,
    /// Set for a sparse file.
    pub real_size: Option<u64>,
}

impl Headers {
    /// `blocks` are all that the archive holds from the end of the last member to this one's data.
    pub fn read(header: &Header, blocks: &[u8]) -> io::Result<Self> {
        let mut headers = Self {
            name: to_path(&header.path_bytes()),
            link: header.link_name_bytes().map(|link| to_path(&link)),
            ..Self::default()
        };
        // Some writers leave numeric fields blank.
        headers.meta.mode = header.mode().unwrap_or(0) & 0o7777;
        headers.meta.mtime.tv_sec = header.mtime().unwrap_or(0) as i64;
        let (mut uid, mut gid) = (header.uid().unwrap_or(0), header.gid().unwrap_or(0));
        let mut records = Vec::new();
        for (kind, data) in extensions(blocks) {
            let text = || to_path(data.strip_suffix(b"\0").unwrap_or(data));
            match kind {
                EntryType::GNULongName => headers.name = text(),
                EntryType::GNULongLink => headers.link = Some(text()),
                _ => records = pax_records(data)?,
            }
        }
        let (mut sparse, mut real_name) = (false, None);
        for (key, value) in records {
            let text = str::from_utf8(value).unwrap_or("");
            let mut xattr = None;
            match str::from_utf8(key).unwrap_or("") {
                "path" if !value.is_empty() => headers.name = to_path(value),
                "linkpath" if !value.is_empty() => headers.link = Some(to_path(value)),
                "uid" => uid = text.parse().unwrap_or(uid),
                "gid" => gid = text.parse().unwrap_or(gid),
                "mtime" => headers.meta.mtime = parse_time(text).unwrap_or(headers.meta.mtime),
                OPAQUE_RECORD => headers.opaque = true,
                SPARSE_RECORD => sparse = text == "1",
                REAL_SIZE_RECORD => headers.real_size = text.parse().ok(),
                "GNU.sparse.name" => real_name = Some(to_path(value)),
                "GNU.sparse.size" => {
                    return Err(io::Error::other(
                        "sparse format 0.x; pack it again with 1.0",
                    ));
                }
                _ => {
                    if let Some(name) = key.strip_prefix(b"SCHILY.xattr.") {
                        xattr = Some((name.to_vec(), value.to_vec()));
                    } else if let Some(name) = key.strip_prefix(XATTR_RECORD.as_bytes()) {
                        xattr = hex::decode(name).ok().zip(hex::decode(value).ok());
                    }
                }
            }
            let kept = xattr.filter(|(name, _)| entry::keeps_xattr(name));
            headers.meta.xattrs.extend(kept);
        }
        if sparse != headers.real_size.is_some() {
            return Err(io::Error::other("a sparse file has no size"));
        }
        headers.name = real_name.unwrap_or(headers.name);
        headers.meta.set_owner(uid, gid);
        Ok(headers)
    }
}

fn to_path(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

/// The extension headers that `blocks` start with, each with its data.
fn extensions(mut blocks: &[u8]) -> impl Iterator<Item = (EntryType, &[u8])> {
    use EntryType::{GNULongLink, GNULongName, XHeader};
    std::iter::from_fn(move || {
        let (header, rest) = blocks.split_at_checked(BLOCK as usize)?;
        let header = Header::from_byte_slice(header);
        let kind = Some(header.entry_type());
        let kind = kind.filter(|kind| matches!(kind, GNULongLink | GNULongName | XHeader))?;
        let data = rest.get(..usize::try_from(header.entry_size().ok()?).ok()?)?;
        blocks = rest.get(data.len().next_multiple_of(BLOCK as usize)..)?;
        Some((kind, data))
    })
}

/// Each record is `LENGTH KEY=VALUE\n`, where the length counts all of it.
fn pax_records(mut data: &[u8]) -> io::Result<Vec<(&[u8], &[u8])>> {
    let mut records = Vec::new();
    while data.first().is_some_and(|&byte| byte != 0) {
        let mut next = || {
            let space = data.iter().position(|&byte| byte == b' ')?;
            let length = str::from_utf8(&data[..space]).ok()?.parse().ok()?;
            let (record, rest) = data.split_at_checked(length)?;
            let record = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let equals = record.iter().position(|&byte| byte == b'=')?;
            data = rest;
            Some((&record[..equals], &record[equals + 1..]))
        };
        records.push(next().ok_or_else(|| io::Error::other("a PAX record is malformed"))?);
    }
    Ok(records)
}

fn parse_time(text: &str) -> Option<Timespec> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanoseconds: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    Some(Timespec {
        tv_sec: seconds.parse().ok()?,
        tv_nsec: nanoseconds.into(),
    })
}
