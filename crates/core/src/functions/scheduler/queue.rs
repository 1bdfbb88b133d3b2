//! The inputs that wait for a container.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::clock::Moment;
use crate::functions::{Arguments, Call, Input};
use crate::{Error, Result};

const MAX_INPUTS: usize = 100_000;
const MAX_BYTES: usize = 1 << 30;
/// A batch goes to its container in one message.
const MAX_BATCH_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(super) struct Queue {
    /// The most deeply nested first, since containers are waiting for those.
    due: BTreeMap<(Reverse<u32>, u64), Input>,
    /// Retries, by when their pause ends.
    paused: BTreeMap<(Moment, u64), Input>,
    bytes: usize,
    admitted: u64,
}

impl Queue {
    /// Takes all of them or none, and returns their ids.
    pub fn admit(
        &mut self,
        call: &Arc<Call>,
        inputs: Vec<Arguments>,
        now: Moment,
    ) -> Result<Vec<String>> {
        let bytes: usize = inputs.iter().map(|each| each.payload.bytes.len()).sum();
        let count = self.backlog() + inputs.len();
        if count > MAX_INPUTS || self.bytes + bytes > MAX_BYTES {
            return Err(Error::Exhausted(format!(
                "A function can have {MAX_INPUTS} inputs, or 1 GiB of them, waiting. Let some finish first."
            )));
        }
        let admit = |arguments| {
            self.admitted += 1;
            let input = call.new_input(arguments, self.admitted, now);
            let id = input.id.clone();
            self.push(input);
            id
        };
        Ok(inputs.into_iter().map(admit).collect())
    }

    pub fn push(&mut self, input: Input) {
        self.bytes += size(&input);
        self.due
            .insert((Reverse(input.call.origin.depth), input.position), input);
    }

    pub fn pause(&mut self, input: Input, until: Moment) {
        self.bytes += size(&input);
        self.paused.insert((until, input.position), input);
    }

    pub fn end_pauses(&mut self, now: Moment) {
        while let Some(first) = self.paused.first_entry()
            && first.key().0 <= now
        {
            let input = first.remove();
            self.bytes -= size(&input);
            self.push(input);
        }
    }

    pub fn len(&self) -> usize {
        self.due.len()
    }

    /// Paused ones too.
    pub fn backlog(&self) -> usize {
        self.due.len() + self.paused.len()
    }

    pub fn next(&self) -> Option<&Input> {
        self.due.values().next()
    }

    /// Up to `most` inputs for one method.
    pub fn pop_batch(&mut self, most: usize) -> Vec<Input> {
        let mut batch = Vec::from_iter(self.pop());
        let mut bytes: usize = batch.iter().map(size).sum();
        while batch.len() < most
            && let Some(next) = self.next()
            && next.arguments.method == batch[0].arguments.method
            && bytes + size(next) <= MAX_BATCH_BYTES
        {
            bytes += size(next);
            batch.extend(self.pop());
        }
        batch
    }

    pub fn pop(&mut self) -> Option<Input> {
        let (_, input) = self.due.pop_first()?;
        self.bytes -= size(&input);
        Some(input)
    }

    /// Paused ones too.
    pub fn remove(&mut self, is_meant: impl Fn(&Input) -> bool) -> Vec<Input> {
        let due = self.due.extract_if(.., |_, input| is_meant(input));
        let paused = self.paused.extract_if(.., |_, input| is_meant(input));
        let removed: Vec<_> = due.map(|e| e.1).chain(paused.map(|e| e.1)).collect();
        self.bytes -= removed.iter().map(size).sum::<usize>();
        removed
    }
}

fn size(input: &Input) -> usize {
    input.arguments.payload.bytes.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_backlog_takes_no_input_until_one_has_left() {
        let call = Call::new(&Default::default(), Default::default());
        for (count, size) in [(MAX_INPUTS, 1), (1024, MAX_BYTES / 1024)] {
            let mut queue = Queue::default();
            let input = Arguments {
                payload: bytes::Bytes::from(vec![0; size]).into(),
                ..Arguments::default()
            };
            queue
                .admit(&call, vec![input.clone(); count], Moment::ZERO)
                .unwrap();
            let refused = queue.admit(&call, vec![input.clone()], Moment::ZERO);
            assert!(matches!(refused, Err(Error::Exhausted(_))));
            queue.pop();
            assert!(queue.admit(&call, vec![input], Moment::ZERO).is_ok());
        }
    }
}
