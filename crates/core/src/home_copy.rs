//! Gives a fresh daemon its own copy of the home's apps, secrets, Dicts and Queues.

use std::path::Path;

use rusqlite::Connection;
use sandlot_home::Durability;

use crate::Result;
use crate::store::Store;

const COLLECTIONS: &str = "collections.db";

/// `folder` is the daemon's own, and has no database yet.
pub(crate) async fn copy_databases(home: &Path, folder: &Path) -> Result<()> {
    let (home, folder) = (home.to_owned(), folder.to_owned());
    let copy = move || {
        if Store::exists_in(&home) {
            let source = Store::open(&home, Durability::Durable)?;
            Store::open(&folder, Durability::Volatile)?.copy_objects_of(&source)?;
        }
        if home.join(COLLECTIONS).exists() {
            let target = folder.join(COLLECTIONS);
            let source = Connection::open(home.join(COLLECTIONS))?;
            source.execute(
                "VACUUM INTO CAST(? AS TEXT)",
                [target.as_os_str().as_encoded_bytes()],
            )?;
        }
        Ok(())
    };
    tokio::task::spawn_blocking(copy).await?
}
