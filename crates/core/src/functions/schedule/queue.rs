//! The inputs that wait for a container.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;

use crate::clock::Moment;
use crate::functions::{Call, Input};
use crate::{Error, Result};

const MAX_INPUTS: usize = 100_000;
const MAX_BYTES: usize = 1 << 30;

#[derive(Default)]
pub(super) struct Queue {
    /// The most deeply nested first, since containers are waiting for those.
    due: BTreeMap<(Reverse<u32>, u64), Input>,
    /// Retries, by when their pause ends.
    paused: BTreeMap<(Moment, u64), Input>,
    bytes: usize,
    turns: u64,
}

impl Queue {
    /// Takes all of them or none, and returns their ids.
    pub fn admit(&mut self, call: &Arc<Call>, inputs: Vec<(i32, Bytes)>) -> Result<Vec<String>> {
        let bytes: usize = inputs.iter().map(|(_, payload)| payload.len()).sum();
        let count = self.due.len() + self.paused.len() + inputs.len();
        if count > MAX_INPUTS || self.bytes + bytes > MAX_BYTES {
            return Err(Error::Exhausted(format!(
                "A function can have {MAX_INPUTS} inputs, or 1 GiB of them, waiting. Let some finish first."
            )));
        }
        let admit = |(index, payload)| {
            self.turns += 1;
            let input = call.new_input(index, payload, self.turns);
            let id = input.id.clone();
            self.push(input);
            id
        };
        Ok(inputs.into_iter().map(admit).collect())
    }

    pub fn push(&mut self, input: Input) {
        self.bytes += input.payload.len();
        self.due
            .insert((Reverse(input.call.depth), input.turn), input);
    }

    pub fn pause(&mut self, input: Input, until: Moment) {
        self.bytes += input.payload.len();
        self.paused.insert((until, input.turn), input);
    }

    pub fn end_pauses(&mut self, now: Moment) {
        while let Some(first) = self.paused.first_entry()
            && first.key().0 <= now
        {
            let input = first.remove();
            self.bytes -= input.payload.len();
            self.push(input);
        }
    }

    pub fn len(&self) -> usize {
        self.due.len()
    }

    pub fn next_depth(&self) -> Option<u32> {
        self.due.values().next().map(|input| input.call.depth)
    }

    pub fn pop(&mut self) -> Option<Input> {
        let (_, input) = self.due.pop_first()?;
        self.bytes -= input.payload.len();
        Some(input)
    }

    /// Paused ones too.
    pub fn remove(&mut self, is_meant: impl Fn(&Input) -> bool) -> Vec<Input> {
        let due = self.due.extract_if(.., |_, input| is_meant(input));
        let paused = self.paused.extract_if(.., |_, input| is_meant(input));
        let removed: Vec<_> = due.map(|e| e.1).chain(paused.map(|e| e.1)).collect();
        self.bytes -= removed.iter().map(|i| i.payload.len()).sum::<usize>();
        removed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_backlog_takes_no_input_until_one_has_left() {
        let call = Call::new(&Default::default(), 0, 0);
        for (count, size) in [(MAX_INPUTS, 1), (1024, MAX_BYTES / 1024)] {
            let (mut queue, input) = (Queue::default(), (0, Bytes::from(vec![0; size])));
            queue.admit(&call, vec![input.clone(); count]).unwrap();
            let refused = queue.admit(&call, vec![input.clone()]);
            assert!(matches!(refused, Err(Error::Exhausted(_))));
            queue.pop();
            assert!(queue.admit(&call, vec![input]).is_ok());
        }
    }
}
