//! SQLite databases that several daemons use at once.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use rusqlite::{Connection, ErrorCode, Transaction, TransactionBehavior};

use crate::durability::parent;
use crate::marker::unusable;
use crate::{Durability, Error, FREE_SPACE, Lease};

const BUSY_TIMEOUT: Duration = Duration::from_secs(60);
/// SQLite takes paths of 512 bytes, and keeps 8 of them for the names of its journals.
const LONGEST_PATH: usize = 504;

/// Opens or makes the database at `path`, whose folder must exist, and brings it to `version`.
///
/// `migrate` is given the stored version, which is 0 for a new database. A power cut never damages
/// a durable database, but it may undo the newest writes, except for those made in [`synced`].
pub fn open(
    path: &Path,
    durability: Durability,
    version: u32,
    migrate: impl FnOnce(&Transaction, u32) -> rusqlite::Result<()>,
) -> Result<Connection, Error> {
    let folder = parent(path);
    // SQLite does not wait for another process's switch to WAL, so openers take turns.
    let _opening = Lease::wait_for_exclusive(folder).map_err(unusable(folder))?;
    create_private(path).map_err(unusable(folder))?;
    let failed = |cause| Error::Database {
        path: path.to_owned(),
        cause,
    };
    let (mut db, found) = connect(path, durability).map_err(failed)?;
    if found > version {
        return Err(Error::NewerFormat {
            path: path.to_owned(),
            found,
            known: version,
        });
    }
    if found < version {
        let upgrade = || {
            db.pragma_update(None, "journal_mode", "WAL")?;
            let change = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            migrate(&change, found)?;
            change.pragma_update(None, "user_version", version)?;
            change.commit()
        };
        upgrade().map_err(failed)?;
    }
    Ok(db)
}

/// Runs `write` so that what it commits survives a power cut, if the database is durable.
pub fn synced<T, E: From<rusqlite::Error>>(
    db: &mut Connection,
    write: impl FnOnce(&mut Connection) -> Result<T, E>,
) -> Result<T, E> {
    let usual: u32 = db.pragma_query_value(None, "synchronous", |row| row.get(0))?;
    if usual == 0 {
        return write(db);
    }
    db.pragma_update(None, "synchronous", "FULL")?;
    let outcome = write(db);
    db.pragma_update(None, "synchronous", usual)?;
    outcome
}

/// Moves the journal into the database's own file, so that a copy of that file is whole, and an
/// older copy can take its place. It does not wait for other daemons, which do the same at their ends.
pub fn checkpoint(db: &Connection) -> rusqlite::Result<()> {
    db.busy_timeout(Duration::ZERO)?;
    let outcome = db.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
    outcome.and(db.busy_timeout(BUSY_TIMEOUT))
}

/// SQLite would let everyone read a new file. Its journals get the mode of this one.
fn create_private(path: &Path) -> io::Result<()> {
    // An existing file is not opened: closing it would drop this process's SQLite locks on it.
    let mut options = File::options();
    match options.write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made.map(drop),
    }
}

fn connect(path: &Path, durability: Durability) -> rusqlite::Result<(Connection, u32)> {
    let db = Connection::open(path)?;
    db.busy_timeout(BUSY_TIMEOUT)?;
    let synchronous = match durability {
        Durability::Durable => "NORMAL",
        Durability::Volatile => "OFF",
    };
    db.pragma_update(None, "synchronous", synchronous)?;
    db.pragma_update(None, "foreign_keys", "ON")?;
    // Deleted secrets must not linger in free pages.
    db.pragma_update(None, "secure_delete", "ON")?;
    let version = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
    Ok((db, version))
}

pub(crate) fn remedy(path: &Path, cause: &rusqlite::Error) -> &'static str {
    match cause.sqlite_error_code() {
        _ if path.as_os_str().len() > LONGEST_PATH => {
            "SQLite takes paths of at most 504 bytes, so choose a --home with a shorter path"
        }
        Some(ErrorCode::DiskFull) => FREE_SPACE,
        Some(ErrorCode::CannotOpen | ErrorCode::SystemIoFailure | ErrorCode::ReadOnly) => {
            "check that this user may write there, that the disk has room, \
             and that `ulimit -n` allows more open files"
        }
        Some(ErrorCode::DatabaseBusy) => "another program has it locked, so close that one",
        _ => "restore it, or use another --home",
    }
}
