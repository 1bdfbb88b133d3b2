//! The entries of one Dict. Keys are equal if their bytes are, as on Modal.

use bytes::Bytes;
use rusqlite::params;

use super::{Collections, Kind, Opened, fills_page, too_large};
use crate::Result;

/// Since the entry's last read or write.
const LIFETIME_SECONDS: f64 = 7.0 * 24.0 * 3600.0;
const MAX_UPDATE_ENTRIES: usize = 10_000;

pub struct Dict<'a> {
    pub(super) owner: &'a Collections,
    pub(super) id: &'a str,
}

pub struct Entry {
    /// Entries are in the order of these, which is that of their first writes.
    pub number: i64,
    pub key: Vec<u8>,
    pub value: Vec<u8>,
}

impl Dict<'_> {
    pub async fn get(&self, key: Bytes) -> Result<Option<Vec<u8>>> {
        self.open(move |dict| {
            renew(&dict, &key)?;
            let sql = "SELECT value FROM entries WHERE dict = ?1 AND key = ?2";
            (dict.db).first(sql, params![dict.collection.number, &*key], |row| {
                row.get(0)
            })
        })
        .await
    }

    pub async fn contains(&self, key: Bytes) -> Result<bool> {
        self.open(move |dict| {
            renew(&dict, &key)?;
            let sql = "SELECT 1 FROM entries WHERE dict = ?1 AND key = ?2";
            let found = (dict.db).first(sql, params![dict.collection.number, &*key], |_| Ok(()));
            Ok(found?.is_some())
        })
        .await
    }

    /// Writes all of the entries, or with `if_missing` those with a new key. Says whether any was.
    pub async fn update(&self, entries: Vec<(Bytes, Bytes)>, if_missing: bool) -> Result<bool> {
        if entries.len() > MAX_UPDATE_ENTRIES {
            return Err(too_large(format!(
                "An update of a Dict has at most 10,000 entries, and this has {}. Split it.",
                entries.len()
            )));
        }
        let sql = match if_missing {
            true => "INSERT OR IGNORE INTO entries VALUES (NULL, ?1, ?2, ?3, ?4)",
            false => {
                "INSERT INTO entries VALUES (NULL, ?1, ?2, ?3, ?4) \
                 ON CONFLICT (dict, key) DO UPDATE SET expires_at = ?2, value = ?4"
            }
        };
        self.open(move |dict| {
            let (number, expiry) = (dict.collection.number, dict.now + LIFETIME_SECONDS);
            let mut written = 0;
            for (key, value) in entries {
                written += (dict.db).execute(sql, params![number, expiry, &*key, &*value])?;
            }
            Ok(written > 0)
        })
        .await
    }

    pub async fn pop(&self, key: Bytes) -> Result<Option<Vec<u8>>> {
        self.open(move |dict| {
            let sql = "DELETE FROM entries WHERE dict = ?1 AND key = ?2 RETURNING value";
            (dict.db).first(sql, params![dict.collection.number, &*key], |row| {
                row.get(0)
            })
        })
        .await
    }

    pub async fn clear(&self) -> Result<()> {
        self.open(|dict| {
            let sql = "DELETE FROM entries WHERE dict = ?1";
            dict.db.execute(sql, [dict.collection.number]).map(drop)
        })
        .await
    }

    /// The next entries after the one with this number, or none at the end. To read their values
    /// renews them. Without `with_values`, those are left empty.
    pub async fn page(&self, after: i64, with_values: bool) -> Result<Vec<Entry>> {
        self.open(move |dict| {
            let mut is_full = fills_page();
            let page = dict.db.rows_until(
                "SELECT number, key, iif(?3, value, x'') FROM entries INDEXED BY entries_in_order \
                 WHERE dict = ?1 AND number > ?2 ORDER BY number",
                params![dict.collection.number, after, with_values],
                |row| {
                    Ok(Entry {
                        number: row.get(0)?,
                        key: row.get(1)?,
                        value: row.get(2)?,
                    })
                },
                |entry| is_full(entry.key.len() + entry.value.len()),
            )?;
            if with_values {
                page.iter().try_for_each(|entry| renew(&dict, &entry.key))?;
            }
            Ok(page)
        })
        .await
    }

    async fn open<T: Send + 'static>(
        &self,
        work: impl FnOnce(Opened) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.owner.open(Kind::Dict, self.id, work).await
    }
}

/// Counts a read as activity. It writes at most once a second, so that polling stays cheap.
fn renew(dict: &Opened, key: &[u8]) -> Result<()> {
    let sql = "UPDATE entries INDEXED BY entries_by_key SET expires_at = ?3 \
               WHERE dict = ?1 AND key = ?2 AND expires_at < ?3 - 1";
    let values = params![dict.collection.number, key, dict.now + LIFETIME_SECONDS];
    dict.db.execute(sql, values).map(drop)
}
