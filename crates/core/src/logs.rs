//! The recent output of main processes, with times, as apps' logs show it.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::sync::watch;

use crate::clock::unix_time;
use crate::ids::{AppId, FunctionId, SidecarId};
use crate::model::Stream;

/// For the whole daemon. The oldest entries make room; `sb.stdout` does not depend on them.
const KEPT_BYTES: usize = 8 << 20;
const ENTRY_OVERHEAD: usize = 256;

#[derive(Debug, Default)]
pub struct Origin {
    pub app_id: AppId,
    /// For a build, the id of its image.
    pub sandbox_id: String,
    pub function_id: Option<FunctionId>,
    /// A sidecar's id and name.
    pub sidecar: Option<(SidecarId, String)>,
}

#[derive(Debug)]
pub struct Entry {
    /// Counts up from 1.
    pub number: u64,
    pub at: f64,
    pub origin: Arc<Origin>,
    pub stream: Stream,
    pub text: String,
}

#[derive(Default)]
struct Ring {
    entries: VecDeque<Arc<Entry>>,
    bytes: usize,
    last: u64,
}

#[derive(Default, Clone)]
pub struct Logs(watch::Sender<Ring>);

impl Logs {
    pub fn add(&self, origin: &Arc<Origin>, stream: Stream, text: String) {
        if text.is_empty() {
            return;
        }
        self.0.send_modify(|ring| {
            ring.last += 1;
            ring.bytes += text.len() + ENTRY_OVERHEAD;
            let entry = Entry {
                number: ring.last,
                at: unix_time(),
                origin: origin.clone(),
                stream,
                text,
            };
            ring.entries.push_back(Arc::new(entry));
            while ring.bytes > KEPT_BYTES
                && let Some(oldest) = ring.entries.pop_front()
            {
                ring.bytes -= oldest.text.len() + ENTRY_OVERHEAD;
            }
        });
    }

    /// The entries that follow number `after`, oldest first.
    pub fn after(&self, after: u64) -> Vec<Arc<Entry>> {
        let ring = self.0.borrow();
        ring.entries
            .range(ring.entries.partition_point(|entry| entry.number <= after)..)
            .cloned()
            .collect()
    }

    /// Resolves at the first entry or [`Logs::wake`] after this call.
    pub fn news(&self) -> impl Future<Output = ()> + use<> {
        let mut ring = self.0.subscribe();
        async move { drop(ring.changed().await) }
    }

    /// Has followers look again, because an app or a sandbox has ended.
    pub(crate) fn wake(&self) {
        self.0.send_modify(|_| ());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_entries_make_room() {
        let (logs, origin) = (Logs::default(), Arc::default());
        for _ in 0..20 {
            logs.add(&origin, Stream::Stdout, "x".repeat(1 << 20));
        }
        let numbers = |after| {
            logs.after(after)
                .iter()
                .map(|entry| entry.number)
                .collect::<Vec<_>>()
        };
        assert_eq!(numbers(0), (14..=20).collect::<Vec<_>>());
        assert_eq!(numbers(18), [19, 20]);
    }
}
