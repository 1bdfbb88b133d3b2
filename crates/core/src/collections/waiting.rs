//! Calls that wait for a Queue's items. A put through this daemon wakes them at once, and one
//! task polls for the writes of other daemons while anyone waits.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::database::Database;
use crate::Result;

const POLL_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub(super) struct WaitLists {
    database: Database,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// By queue id and partition key.
    lists: HashMap<(String, Bytes), Arc<WaitList>>,
    is_polling: bool,
}

/// The calls that wait on one partition.
#[derive(Default)]
pub(super) struct WaitList {
    changed: Notify,
    /// Takers line up here, so that a put wakes one of them and the oldest is served first.
    pub takers: tokio::sync::Mutex<()>,
}

impl WaitLists {
    pub fn new(database: Database) -> Self {
        let state = Arc::default();
        Self { database, state }
    }

    pub fn join(&self, queue: &str, key: &[u8]) -> Arc<WaitList> {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.is_polling, true) {
            tokio::spawn(self.clone().poll());
        }
        let key = (queue.to_owned(), Bytes::copy_from_slice(key));
        state.lists.entry(key).or_default().clone()
    }

    pub fn wake(&self, queue: &str, key: &Bytes) {
        if let Some(list) = (self.state.lock().lists).get(&(queue.to_owned(), key.clone())) {
            list.changed.notify_waiters();
        }
    }

    pub fn wake_all(&self) {
        for list in self.state.lock().lists.values() {
            list.changed.notify_waiters();
        }
    }

    async fn poll(self) {
        let mut seen = None;
        while self.keeps_polling() {
            tokio::time::sleep(POLL_PAUSE).await;
            // On a failure the callers try for themselves, and get the error.
            let version = self.database.foreign_version().await.ok();
            if version.is_none() || version != seen {
                self.wake_all();
            }
            seen = version;
        }
    }

    /// Forgets the lists that nobody is on, and says whether any is left.
    fn keeps_polling(&self) -> bool {
        let mut state = self.state.lock();
        state.lists.retain(|_, list| Arc::strong_count(list) > 1);
        state.is_polling = !state.lists.is_empty();
        state.is_polling
    }
}

impl WaitList {
    /// Repeats `attempt` at each change, until it finds something or the deadline has passed.
    pub async fn until_some<T, F>(
        &self,
        deadline: Instant,
        attempt: impl Fn() -> F,
    ) -> Result<Vec<T>>
    where
        F: Future<Output = Result<Vec<T>>>,
    {
        loop {
            let changed = self.changed.notified();
            let found = attempt().await?;
            let is_late = Instant::now() >= deadline;
            if !found.is_empty() || is_late || timeout_at(deadline, changed).await.is_err() {
                return Ok(found);
            }
        }
    }
}
