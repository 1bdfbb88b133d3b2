//! One file or folder as a tar, on its way from a sandbox to the user's own files.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use tar::{Archive, Builder, EntryType};

use crate::entry::{Entry, Kind, Meta};
use crate::failure::{Context, Failure};
use crate::pack::{BLOCK, REAL_SIZE_RECORD, append};
use crate::stack::Stack;

/// What the file or folder is called in the tar.
const NAME: &str = "copy";
const MAX_EXTENTS: u64 = 1 << 22;

/// Packs what `path` leads to. Call it within the sandbox's mounts, since it follows links.
pub fn pack_named(path: &Path, out: impl Write) -> Result<(), Failure> {
    let real = fs::canonicalize(path).at("find", path)?;
    let mut tar = Builder::new(BufWriter::with_capacity(256 << 10, out));
    let mut add = |inner: &Path, meta, kind: Kind<'_>| {
        let path = Path::new(NAME).join(inner);
        append(
            &mut tar,
            Entry {
                path: path.components().collect(),
                meta,
                kind,
            },
        )
        .at("pack", inner)
    };
    if real.is_dir() {
        let stack = Stack::open(std::slice::from_ref(&real))?;
        let meta = stack
            .root()
            .meta()
            .at("read", path)?
            .unwrap_or_else(Meta::new_directory);
        add(Path::new(""), meta, Kind::Directory { opaque: false })?;
        stack.walk(Path::new(""), &mut |entry| match entry.kind {
            Kind::HardLink(first) => add(
                &entry.path,
                entry.meta,
                Kind::HardLink(Path::new(NAME).join(first)),
            ),
            kind => add(&entry.path, entry.meta, kind),
        })?;
    } else {
        let (parent, name) = real
            .parent()
            .zip(real.file_name())
            .unwrap_or((&real, "".as_ref()));
        match Stack::open(&[parent.to_owned()])?.read(Path::new(name))? {
            Some((meta, kind @ Kind::File(_))) => add(Path::new(""), meta, kind)?,
            _ => {
                return Err(Failure::invalid(format!(
                    "{path:?} is neither a regular file nor a folder"
                )));
            }
        }
    }
    let finished = tar.into_inner().and_then(|mut out| out.flush());
    finished.at("pack", path)
}

/// Unpacks such a tar into an empty folder, as the calling user, and returns the path of the copy.
///
/// It writes only into folders that it has made itself, so no link in the tar is ever followed.
/// Owners, special files, and the setuid and setgid bits are left out.
pub fn unpack_named(tar: impl Read, into: &Path) -> io::Result<PathBuf> {
    let refused = |path: &Path| io::Error::other(format!("the archive has {path:?} out of place"));
    let (mut folders, mut files) = (HashSet::from([PathBuf::new()]), HashSet::new());
    let mut archive = Archive::new(BufReader::new(tar));
    for entry in archive.entries()? {
        let mut entry = entry?;
        let name: PathBuf = entry.path()?.components().collect();
        let is_plain = name
            .components()
            .all(|part| matches!(part, Component::Normal(_)));
        if !(is_plain
            && name.starts_with(NAME)
            && name.parent().is_some_and(|it| folders.contains(it)))
        {
            return Err(refused(&name));
        }
        let (path, mode) = (into.join(&name), entry.header().mode()? & 0o777);
        let link = entry.link_name()?.unwrap_or_default().into_owned();
        match entry.header().entry_type() {
            EntryType::Directory => {
                DirBuilder::new().mode(mode | 0o700).create(path)?;
                folders.insert(name);
            }
            EntryType::Regular => {
                let file = File::options()
                    .write(true)
                    .create_new(true)
                    .mode(mode | 0o600)
                    .open(path)?;
                let modified = SystemTime::UNIX_EPOCH
                    + Duration::from_secs(entry.header().mtime()?.min(u32::MAX.into()));
                write_contents(&mut entry, &file)?;
                file.set_modified(modified)?;
                files.insert(name);
            }
            EntryType::Symlink => symlink(link, path)?,
            EntryType::Link if files.contains(&link) => fs::hard_link(into.join(link), path)?,
            // Another name of a link or a special file.
            _ => {}
        }
    }
    // The sender must not meet a closed pipe over the tar's padding.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    Ok(into.join(NAME))
}

fn write_contents(entry: &mut tar::Entry<impl Read>, mut file: &File) -> io::Result<()> {
    let mut records = entry.pax_extensions()?.into_iter().flatten().flatten();
    let real_size = records.find(|record| record.key() == Ok(REAL_SIZE_RECORD));
    let Some(size) = real_size.and_then(|record| record.value().ok()?.parse().ok()) else {
        return io::copy(entry, &mut file).map(drop);
    };
    // A sparse file starts with a map of its extents, a number on each line.
    let (mut data, mut map_length) = (BufReader::new(entry), 0);
    let mut number = || {
        let mut line = String::new();
        map_length += (&mut data).take(32).read_line(&mut line)? as u64;
        line.trim_end().parse::<u64>().map_err(io::Error::other)
    };
    let extents: Vec<_> = (0..number()?.min(MAX_EXTENTS))
        .map(|_| Ok((number()?, number()?)))
        .collect::<io::Result<_>>()?;
    io::copy(
        &mut (&mut data).take(map_length.wrapping_neg() % BLOCK),
        &mut io::sink(),
    )?;
    for (start, length) in extents {
        file.seek(SeekFrom::Start(start))?;
        io::copy(&mut (&mut data).take(length), &mut file)?;
    }
    file.set_len(size)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A tar whose names are as given, however wrong.
    fn tar_of(entries: &[(&str, EntryType, &Path)]) -> Vec<u8> {
        let mut tar = Builder::new(Vec::new());
        for (name, kind, link) in entries {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header
                .set_link_name_literal(link.as_os_str().as_encoded_bytes())
                .unwrap();
            header.set_entry_type(*kind);
            header.set_mode(0o755);
            header.set_size(0);
            header.set_cksum();
            tar.append(&header, io::empty()).unwrap();
        }
        tar.into_inner().unwrap()
    }

    #[test]
    fn no_name_or_link_leads_out_of_the_folder() {
        use EntryType::{Directory, Link, Regular, Symlink};
        let (outside, none) = (tempfile::tempdir().unwrap(), Path::new(""));
        let (folder, file) = (outside.path(), outside.path().join("file"));
        fs::write(&file, "untouched").unwrap();
        let absolute = format!("{}/new", folder.display());
        for entries in [
            vec![
                ("copy/link", Symlink, folder),
                ("copy/link/new", Regular, none),
            ],
            vec![
                ("copy/link", Symlink, folder),
                ("copy/link", Directory, none),
                ("copy/link/new", Regular, none),
            ],
            vec![("copy/link", Symlink, &file), ("copy/link", Regular, none)],
            vec![("copy/link", Link, &file), ("copy/link/new", Regular, none)],
            vec![("copy/../../new", Regular, none)],
            vec![(&absolute, Regular, none)],
        ] {
            let into = tempfile::tempdir_in(folder).unwrap();
            let tar = tar_of(&[vec![("copy", Directory, none)], entries].concat());
            assert!(unpack_named(&tar[..], into.path()).is_err());
            drop(into);
            assert_eq!(fs::read_dir(folder).unwrap().count(), 1);
            assert_eq!(fs::read(&file).unwrap(), b"untouched");
        }
    }
}
