//! Reads an untrusted tar into a new layer.

use std::ffi::OsStr;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tar::EntryType;

use crate::entry::{Contents, Entry, Kind, Source};
use crate::headers::Headers;
use crate::layer::LayerWriter;
use crate::pack::BLOCK;
use crate::{Failure, TarMeter, Target, Usage, path};

const MAX_EXTENTS: u64 = 4 << 20;

/// How a tar spells deletions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dialect {
    /// With `.wh.` names, as in an OCI image.
    Oci,
    /// With 0:0 devices and a PAX record, so that every name means itself.
    Native,
    /// The same, for a tree of other overlays' layers: a deletion is kept though it hides nothing.
    Verbatim,
    /// Not at all, as in a tar that a Dockerfile adds.
    Plain,
}

/// Unpacks `archive` beneath the directory `under`, which is made if no layer has it.
pub fn unpack(
    archive: impl Read,
    target: &Target,
    dialect: Dialect,
    under: &str,
) -> Result<Usage, Failure> {
    let under = path::clean(Path::new(under));
    let mut writer = LayerWriter::create(target)?;
    writer.keeps_deletions = dialect == Dialect::Verbatim;
    let dialect = if writer.keeps_deletions {
        Dialect::Native
    } else {
        dialect
    };
    writer.ensure_directory(&under)?;
    let meter = TarMeter::default();
    let mut archive = tar::Archive::new(meter.reader(BufReader::with_capacity(256 << 10, archive)));
    // Members that leave nothing behind count too, or an endless archive of them would never stop.
    let mut seen = Usage::default();
    let mut end_of_data = None;
    for member in archive.entries().map_err(corrupt)? {
        let mut member = match member {
            // Some versions of umoci stop right after the last file's data, and other tools accept it.
            Err(_) if end_of_data == Some(meter.position()) => break,
            member => member.map_err(corrupt)?,
        };
        end_of_data = member.raw_file_position().checked_add(member.size());
        seen.grow(1, member.size(), &target.limits)?;
        let headers = Headers::read(member.header(), &meter.take_headers()).map_err(corrupt)?;
        meter.exempt(|| {
            add_member(&mut writer, &mut member, headers, dialect, &under)?;
            io::copy(&mut member, &mut io::sink()).map_err(corrupt)
        })?;
    }
    // Reading on lets the sender reach the checksum at the end of a compressed stream.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(corrupt)?;
    writer.finish()
}

fn corrupt(error: impl ToString) -> Failure {
    let cause: String = error.to_string().chars().take(80).collect();
    Failure::invalid(format!(
        "not a valid tar archive ({})",
        cause.escape_debug()
    ))
}

fn add_member(
    writer: &mut LayerWriter,
    member: &mut tar::Entry<impl Read>,
    headers: Headers,
    dialect: Dialect,
    under: &Path,
) -> Result<(), Failure> {
    let entry_type = member.header().entry_type();
    if entry_type.is_pax_global_extensions() {
        return Ok(());
    }
    let name = headers.name;
    let inside = path::from_archive(&name)?;
    let mut path = path::beneath(under, &inside);
    path::check_length(&path)?;
    let meta = headers.meta;

    let Some(file_name) = inside.file_name() else {
        return Ok(());
    };
    if let (Dialect::Oci, Some(hidden)) = (dialect, file_name.as_bytes().strip_prefix(b".wh.")) {
        path.pop();
        return match hidden {
            b".wh..opq" => writer.make_opaque(&path),
            b"" | b"." | b".." => Err(corrupt(format!("{name:?} deletes nothing"))),
            _ => writer.add(Entry {
                path: path.join(OsStr::from_bytes(hidden)),
                meta,
                kind: Kind::Whiteout,
            }),
        };
    }

    let link = || (headers.link).ok_or_else(|| corrupt(format!("the link {name:?} has no target")));
    let header = member.header();
    let device = (header.device_major().ok(), header.device_minor().ok());
    let kind = match entry_type {
        EntryType::Symlink => Kind::Symlink(link()?),
        EntryType::Link => Kind::HardLink(path::beneath(under, &path::from_archive(&link()?)?)),
        EntryType::Fifo => Kind::Fifo,
        EntryType::Char
            if dialect == Dialect::Native && device == (Some(Some(0)), Some(Some(0))) =>
        {
            Kind::Whiteout
        }
        // A user namespace cannot make devices, and every sandbox gets a /dev of its own.
        EntryType::Char | EntryType::Block => return Ok(()),
        // Before POSIX, a trailing slash was what marked a directory.
        _ if entry_type.is_dir() || name.as_os_str().as_bytes().ends_with(b"/") => {
            Kind::Directory {
                opaque: headers.opaque && dialect == Dialect::Native,
            }
        }
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let size = headers.real_size.unwrap_or(member.size());
            let extents = match headers.real_size {
                Some(size) => read_extents(member, size).map_err(corrupt)?,
                None => std::iter::once(0..size).collect(),
            };
            let source = match entry_type {
                EntryType::GNUSparse => Source::Padded(member),
                _ => Source::Stream(member),
            };
            Kind::File(Contents {
                size,
                extents,
                source,
            })
        }
        other => return Err(corrupt(format!("{name:?} has the unknown type {other:?}"))),
    };
    writer.add(Entry { path, meta, kind })
}

/// Reads the map at the start of a sparse file: a count, then offsets and lengths, one a line.
fn read_extents(member: &mut dyn Read, size: u64) -> io::Result<Vec<Range<u64>>> {
    let bad_map = || io::Error::other("a sparse file has a bad map");
    let mut block = [0; BLOCK as usize];
    let mut position = block.len();
    let mut number = || {
        let mut digits = String::new();
        while digits.len() <= 20 {
            if position == block.len() {
                member.read_exact(&mut block)?;
                position = 0;
            }
            position += 1;
            match block[position - 1] {
                b'\n' => return digits.parse::<u64>().map_err(|_| bad_map()),
                digit => digits.push(digit.into()),
            }
        }
        Err(bad_map())
    };
    let count = number()?;
    if count > MAX_EXTENTS {
        let problem = format!("a sparse file has more than the limit of {MAX_EXTENTS} parts");
        return Err(io::Error::other(problem));
    }
    if i64::try_from(size).is_err() {
        return Err(bad_map());
    }
    let mut extents = Vec::new();
    let mut end = 0;
    for _ in 0..count {
        let start = number()?;
        let next = start.checked_add(number()?);
        end = next
            .filter(|&next| start >= end && next <= size)
            .ok_or_else(bad_map)?;
        extents.push(start..end);
    }
    Ok(extents)
}
