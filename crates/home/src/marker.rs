//! Tells a home from a folder of the user's, which must stay untouched.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use crate::{Error, daemon_dir, private_folder, unless_missing};

/// Holds the format version of the home's layout, in decimal.
const MARKER: &str = "sandlot-home";
const FORMAT_VERSION: u32 = 1;
const STICKY: u32 = 0o1000;
const FOLDERS: [&str; 5] = ["ca", "daemons", "images", "serve", "volumes"];

enum Contents {
    /// Missing, or as good as empty.
    Nothing,
    MarkedHome,
    /// Made by a release that wrote no marker.
    UnmarkedHome,
}

/// Fails unless `path` is a home, or can become one. Changes nothing.
pub fn check(path: &Path) -> Result<(), Error> {
    examine(path).map(drop)
}

/// Makes `path` a home, if it is not one yet. A folder that holds anything else is refused.
pub fn create(path: &Path) -> Result<(), Error> {
    match examine(path)? {
        Contents::MarkedHome => Ok(()),
        Contents::UnmarkedHome => {
            // It is recognised without the marker too, so a full disk need not stop us.
            _ = write_marker(path);
            Ok(())
        }
        Contents::Nothing => initialise(path).map_err(unusable(path)),
    }
}

pub(crate) fn unusable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::Folder {
        path: path.to_owned(),
        cause,
    }
}

fn examine(path: &Path) -> Result<Contents, Error> {
    // Listed before the marker is read, since a daemon that starts meanwhile writes that first.
    let mut names = names_in(path).map_err(unusable(path))?;
    // One of our folders may have been made beforehand, as the mount point of another disk.
    let is_unused = |name: &str| {
        FOLDERS.contains(&name)
            && names_in(&path.join(name)).is_ok_and(|inside| !inside.iter().any(|it| counts(it)))
    };
    names.retain(|name| counts(name) && !is_unused(name));
    match marked_version(path).map_err(unusable(path))? {
        Some(found) if found > FORMAT_VERSION => Err(Error::NewerFormat {
            path: path.to_owned(),
            found,
            known: FORMAT_VERSION,
        }),
        Some(_) => Ok(Contents::MarkedHome),
        None if names.is_empty() => Ok(Contents::Nothing),
        None if has_our_database(path) => Ok(Contents::UnmarkedHome),
        None => match names.into_iter().filter(|it| !is_ours(path, it)).min() {
            None => Ok(Contents::UnmarkedHome),
            Some(found) => Err(Error::NotAHome {
                path: path.to_owned(),
                found,
            }),
        },
    }
}

/// Whether this entry keeps a folder from being as good as empty.
fn counts(name: &str) -> bool {
    !name.starts_with('.') && name != "lost+found"
}

fn marked_version(home: &Path) -> io::Result<Option<u32>> {
    let marker = home.join(MARKER);
    // A user may well have a folder of this name, with a home in it.
    if !marker.is_file() {
        return Ok(None);
    }
    let text = String::from_utf8_lossy(&start_of(&marker)?).into_owned();
    Ok(match text.trim_matches(['\0', '\r', '\n', ' ']) {
        // It is being written, or a power cut came first.
        "" => Some(FORMAT_VERSION),
        number => number.parse().ok(),
    })
}

/// Looks for the name of one of our indexes. To open the file with SQLite would write beside it.
fn has_our_database(home: &Path) -> bool {
    let databases = [
        ("state.db", "objects_by_name"),
        ("images/index.db", "refs_by_image"),
    ];
    databases.into_iter().any(|(name, index)| {
        [name.to_owned(), format!("{name}-wal")]
            .iter()
            .filter_map(|name| start_of(&home.join(name)).ok())
            .any(|start| String::from_utf8_lossy(&start).contains(index))
    })
}

/// Whether a release could have made this entry. One that only ran `--fresh` left no database.
fn is_ours(home: &Path, name: &str) -> bool {
    let path = home.join(name);
    let holds_only = |is_expected: &dyn Fn(&str) -> bool| {
        names_in(&path).is_ok_and(|names| names.iter().all(|name| is_expected(name)))
    };
    let has_run = home.join("daemons").is_dir();
    match name {
        "daemons" => holds_only(&|name| daemon_dir::is_daemon_dir(&path.join(name))),
        "ca" => has_run && path.join("authority.json").is_file(),
        "images" => has_run && holds_only(&|name| ["files", "locks"].contains(&name)),
        "serve" => has_run && holds_only(&|it| it.ends_with(".json") || it.ends_with(".draft")),
        "volumes" => has_run && holds_only(&|name| name.starts_with("vo-") && name.len() == 25),
        // With a damaged state.db, or one that was moved aside.
        _ if name.starts_with("state.db") => has_run,
        // Left by a `doctor` that was killed.
        _ => name.starts_with("doctor-") && path.join("runtime/stage").is_dir(),
    }
}

fn initialise(home: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(home)?;
    // A folder such as /tmp is also other users', so there only what we put in it is private.
    let is_shared = fs::metadata(home)?.permissions().mode() & STICKY != 0;
    if !is_shared {
        fs::set_permissions(home, Permissions::from_mode(0o700))?;
    }
    write_marker(home)?;
    if is_shared {
        for name in FOLDERS {
            private_folder(&home.join(name))?;
        }
    }
    Ok(())
}

fn write_marker(home: &Path) -> io::Result<()> {
    match File::create_new(home.join(MARKER)) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        marker => marker?.write_all(format!("{FORMAT_VERSION}\n").as_bytes()),
    }
}

/// A missing folder has none.
pub fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    let entries = unless_missing(fs::read_dir(folder))?.into_iter().flatten();
    entries
        .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
        .collect()
}

fn start_of(path: &Path) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    // Opening a FIFO would wait for ever.
    if path.is_file() {
        File::open(path)?.take(256 << 10).read_to_end(&mut start)?;
    }
    Ok(start)
}
