//! The partitions of one Queue. Each is first in, first out, and expires as a whole.

use std::time::Duration;

use bytes::Bytes;
use rusqlite::{Row, params};
use tokio::time::{Instant, timeout_at};

use super::{Collections, Kind, Opened, fills_page, too_large};
use crate::{Error, Result};

const MAX_PARTITIONS: i64 = 100_000;
const MAX_ITEMS: i64 = 5000;
const MAX_ITEM_BYTES: usize = 1 << 20;
const MAX_PARTITION_BYTES: i64 = 64 << 20;
const MAX_KEY_BYTES: usize = 64;
const DEFAULT_LIFETIME: Duration = Duration::from_secs(24 * 3600);
const ITEMS_AFTER: &str =
    "SELECT number, value FROM items WHERE partition = ?1 AND number > ?2 ORDER BY number";

pub struct Queue<'a> {
    pub(super) owner: &'a Collections,
    pub(super) id: &'a str,
}

pub struct Item {
    /// Later items have higher ones.
    pub number: i64,
    pub value: Vec<u8>,
}

/// One without items has no row, and so no number.
#[derive(Default)]
struct Partition {
    number: Option<i64>,
    items: i64,
    bytes: i64,
}

impl Queue<'_> {
    /// Adds all of the values or none, and sets when the partition expires.
    pub async fn put(&self, key: Bytes, values: Vec<Bytes>, ttl: Option<Duration>) -> Result<()> {
        if let Some(value) = values.iter().find(|value| value.len() > MAX_ITEM_BYTES) {
            return Err(too_large(format!(
                "An item of a Queue has at most 1 MiB, and this has {} bytes. \
                 Keep it in a Volume or a Dict, and put its name in the Queue.",
                value.len()
            )));
        }
        let lifetime = ttl.unwrap_or(DEFAULT_LIFETIME).as_secs_f64();
        self.open(key.clone(), move |queue, key, partition| {
            let bytes = values.iter().map(Bytes::len).sum::<usize>() as i64;
            let (items, bytes) = (
                partition.items + values.len() as i64,
                partition.bytes + bytes,
            );
            if items == 0 {
                return Ok(());
            }
            let partitions = queue.collection.partitions + i64::from(partition.number.is_none());
            check_room(partitions, items, bytes)?;
            let number: Option<i64> = queue.db.first(
                "INSERT INTO partitions VALUES (NULL, ?1, ?2, ?3, ?4, ?5) ON CONFLICT (queue, key) \
                 DO UPDATE SET expires_at = ?3, items = ?4, bytes = ?5 RETURNING number",
                params![
                    queue.collection.number,
                    key,
                    queue.now + lifetime,
                    items,
                    bytes
                ],
                |row| row.get(0),
            )?;
            for value in values {
                let sql = "INSERT INTO items VALUES (NULL, ?1, ?2)";
                queue.db.execute(sql, params![number, &*value])?;
            }
            Ok(())
        })
        .await?;
        self.owner.waiting.wake(self.id, &key);
        Ok(())
    }

    /// Removes the oldest items, up to `count`. It waits this long for the first.
    pub async fn take(&self, key: Bytes, count: usize, patience: Duration) -> Result<Vec<Item>> {
        let deadline = Instant::now() + patience;
        let take = || {
            self.open(key.clone(), move |queue, _, partition| {
                take_oldest(queue, &partition, count)
            })
        };
        let items = take().await?;
        if !items.is_empty() || patience.is_zero() {
            return Ok(items);
        }
        let list = self.owner.waiting.join(self.id, &key);
        let Ok(_first_in_line) = timeout_at(deadline, list.takers.lock()).await else {
            return Ok(items);
        };
        list.until_some(deadline, take).await
    }

    /// The next items after the one with this number, which stay. It waits this long for the first.
    pub async fn peek(&self, key: Bytes, after: i64, patience: Duration) -> Result<Vec<Item>> {
        let peek = || {
            self.open(key.clone(), move |queue, _, partition| {
                let mut is_full = fills_page();
                let is_last = |item: &Item| is_full(item.value.len());
                (queue.db).rows_until(ITEMS_AFTER, params![partition.number, after], read, is_last)
            })
        };
        let list = self.owner.waiting.join(self.id, &key);
        list.until_some(Instant::now() + patience, peek).await
    }

    pub async fn partition_size(&self, key: Bytes) -> Result<i64> {
        self.open(key, |_, _, partition| Ok(partition.items)).await
    }

    pub async fn clear_partition(&self, key: Bytes) -> Result<()> {
        self.open(key, |queue, _, partition| remove(queue, &partition))
            .await
    }

    pub async fn clear(&self) -> Result<()> {
        let clear = |queue: Opened| {
            let sql = "DELETE FROM partitions WHERE queue = ?1";
            queue.db.execute(sql, [queue.collection.number]).map(drop)
        };
        self.owner.open(Kind::Queue, self.id, clear).await
    }

    /// The default partition's key is empty.
    async fn open<T: Send + 'static>(
        &self,
        key: Bytes,
        work: impl FnOnce(&Opened, &[u8], Partition) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if key.len() > MAX_KEY_BYTES {
            let problem = format!("A Queue's partition key has at most {MAX_KEY_BYTES} bytes.");
            return Err(Error::Invalid(problem));
        }
        let opened = move |queue: Opened| {
            let sql = "SELECT number, items, bytes FROM partitions WHERE queue = ?1 AND key = ?2";
            let partition =
                queue
                    .db
                    .first(sql, params![queue.collection.number, &*key], |row| {
                        Ok(Partition {
                            number: row.get(0)?,
                            items: row.get(1)?,
                            bytes: row.get(2)?,
                        })
                    })?;
            work(&queue, &key, partition.unwrap_or_default())
        };
        self.owner.open(Kind::Queue, self.id, opened).await
    }
}

/// The SDKs repeat a blocking put that gets this error.
fn check_room(partitions: i64, items: i64, bytes: i64) -> Result<()> {
    let limit = if items > MAX_ITEMS {
        "a partition holds at most 5,000 items"
    } else if bytes > MAX_PARTITION_BYTES {
        "a partition holds at most 64 MiB"
    } else if partitions > MAX_PARTITIONS {
        "it has at most 100,000 partitions"
    } else {
        return Ok(());
    };
    Err(Error::Exhausted(format!(
        "The Queue is full: {limit}. Take items out, or put fewer at once."
    )))
}

fn take_oldest(queue: &Opened, partition: &Partition, count: usize) -> Result<Vec<Item>> {
    let (db, number, mut left) = (queue.db, partition.number, count);
    let items = db.rows_until(ITEMS_AFTER, params![number, 0], read, |_| {
        left = left.saturating_sub(1);
        left == 0
    })?;
    match items.last() {
        None => {}
        Some(_) if items.len() as i64 == partition.items => remove(queue, partition)?,
        Some(last) => {
            let sql = "DELETE FROM items WHERE partition = ?1 AND number <= ?2";
            db.execute(sql, params![number, last.number])?;
            let bytes: usize = items.iter().map(|item| item.value.len()).sum();
            let sql =
                "UPDATE partitions SET items = items - ?2, bytes = bytes - ?3 WHERE number = ?1";
            db.execute(sql, params![number, items.len() as i64, bytes as i64])?;
        }
    }
    Ok(items)
}

fn remove(queue: &Opened, partition: &Partition) -> Result<()> {
    let sql = "DELETE FROM partitions WHERE number = ?1";
    queue.db.execute(sql, [partition.number]).map(drop)
}

fn read(row: &Row) -> rusqlite::Result<Item> {
    Ok(Item {
        number: row.get(0)?,
        value: row.get(1)?,
    })
}
