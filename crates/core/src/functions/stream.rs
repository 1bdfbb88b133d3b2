//! The values that flow into or out of a running call: what a generator yields, and ASGI messages.

use std::collections::VecDeque;

use tokio::sync::watch;

use super::Payload;
use crate::{Error, Result};

/// Past this, the writer waits for the reader.
const MAX_UNREAD_BYTES: usize = 16 << 20;
/// Kept for a reader whose connection broke, and who asks again.
const MAX_READ_BYTES: usize = 8 << 20;

/// Values are numbered from 1.
#[derive(Default)]
pub struct Stream(watch::Sender<Buffer>);

#[derive(Default)]
struct Buffer {
    values: VecDeque<Payload>,
    /// How many came before `values`.
    dropped: u64,
    /// The number of the last one that was read.
    read: u64,
    read_bytes: usize,
    unread_bytes: usize,
    is_closed: bool,
}

impl Stream {
    /// How many values it has taken.
    pub fn written(&self) -> u64 {
        self.0.borrow().written()
    }

    pub fn has_unread(&self) -> bool {
        self.0.borrow().unread_bytes > 0
    }

    /// Waits for room. A number that it already has is skipped, since a retry starts again at 1.
    pub async fn write(&self, number: u64, value: Payload) {
        let is_wanted = |buffer: &Buffer| !buffer.is_closed && number == buffer.written() + 1;
        let may_go_on =
            |buffer: &Buffer| buffer.unread_bytes < MAX_UNREAD_BYTES || !is_wanted(buffer);
        drop(self.0.subscribe().wait_for(may_go_on).await);
        self.0.send_if_modified(|buffer| {
            let is_wanted = is_wanted(buffer);
            if is_wanted {
                buffer.push(value);
            }
            is_wanted
        });
    }

    /// Adds a last value without waiting for room.
    pub fn end_with(&self, value: Payload) {
        self.0.send_modify(|buffer| {
            if !std::mem::replace(&mut buffer.is_closed, true) {
                buffer.push(value);
            }
        });
    }

    /// Drops all that it holds or is given. A reader then waits for ever.
    pub fn discard(&self) {
        self.0.send_modify(|buffer| {
            *buffer = Buffer {
                dropped: buffer.written(),
                is_closed: true,
                ..Buffer::default()
            }
        });
    }

    /// Waits for the value that follows number `seen`.
    pub async fn read(&self, seen: u64) -> Result<Payload> {
        let is_there = |buffer: &Buffer| buffer.written() > seen && !buffer.is_discarded();
        drop(self.0.subscribe().wait_for(is_there).await);
        let mut value = None;
        self.0.send_modify(|buffer| value = buffer.take(seen));
        value.ok_or_else(|| {
            Error::NotFound("These values of the call were sent earlier, and are gone.".into())
        })
    }
}

impl Buffer {
    fn written(&self) -> u64 {
        self.dropped + self.values.len() as u64
    }

    fn is_discarded(&self) -> bool {
        self.is_closed && self.values.is_empty()
    }

    fn push(&mut self, value: Payload) {
        self.unread_bytes += value.weight();
        self.values.push_back(value);
    }

    fn take(&mut self, seen: u64) -> Option<Payload> {
        let value = self.values.get(seen.checked_sub(self.dropped)? as usize)?;
        let value = value.clone();
        while self.read <= seen {
            let weight = self.values[(self.read - self.dropped) as usize].weight();
            self.unread_bytes -= weight;
            self.read_bytes += weight;
            self.read += 1;
        }
        while self.read_bytes > MAX_READ_BYTES
            && let Some(oldest) = self.values.pop_front()
        {
            self.read_bytes -= oldest.weight();
            self.dropped += 1;
        }
        Some(value)
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use futures::FutureExt;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_reader_gets_each_value_in_order_and_the_buffer_stays_bounded(
            steps in prop::collection::vec((0..4u8, 0..3u64), 0..200),
        ) {
            static ZEROS: [u8; 3 << 20] = [0; 3 << 20];
            let value = |number: u64| Bytes::from_static(&ZEROS[..(2 << 20) + number as usize]);
            let (stream, mut seen) = (Stream::default(), 0u64);
            for (step, back) in steps {
                match step {
                    0 | 1 => {
                        let number = (stream.written() + 1).saturating_sub(back);
                        stream.write(number, value(number).into()).now_or_never();
                    }
                    // A broken connection loses what was last sent.
                    2 => seen = seen.max(stream.0.borrow().read).saturating_sub(back),
                    _ => if let Some(read) = stream.read(seen).now_or_never() {
                        seen += 1;
                        prop_assert_eq!(read.unwrap().bytes.len(), value(seen).len());
                    },
                }
                prop_assert!(stream.0.borrow().values.len() <= 13);
            }
        }
    }
}
