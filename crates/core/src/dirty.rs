//! A flag that says that something has changed since it was last stored.

use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::Notify;

#[derive(Default)]
pub(crate) struct Dirty {
    is_set: AtomicBool,
    was_set: Notify,
}

impl Dirty {
    /// Wakes the one waiter, unless the flag is set already.
    pub fn set(&self) {
        if !self.is_set.swap(true, Ordering::SeqCst) {
            self.was_set.notify_one();
        }
    }

    pub fn is_set(&self) -> bool {
        self.is_set.load(Ordering::SeqCst)
    }

    /// Call it before reading what is to be stored.
    pub fn clear(&self) {
        self.is_set.store(false, Ordering::SeqCst);
    }

    /// Resolves once for each time that the flag goes from clear to set.
    pub async fn wait(&self) {
        self.was_set.notified().await;
    }
}
