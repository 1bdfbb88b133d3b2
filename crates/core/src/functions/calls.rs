//! Calls, their inputs and their outputs. The bytes in them are opaque.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;

use tokio::sync::watch;

use super::{Function, Payload, Stream};
use crate::clock::Moment;
use crate::text::quoted;
use crate::{Error, Result, ids};

/// Past this, the oldest calls that have finished make room.
const KEPT_CALLS: usize = 50_000;
const MAX_REPLY_BYTES: usize = 16 << 20;
const MAX_REPLY_OUTPUTS: usize = 1000;

#[derive(Debug, Clone, PartialEq)]
pub enum Outcome {
    /// A container's final answer.
    Returned(Payload),
    /// A container's answer that `retries=` applies to.
    Raised(Payload),
    TimedOut(String),
    /// No container lived to answer.
    Crashed(String),
    Cancelled(String),
}

#[derive(Debug, Clone)]
pub struct Output {
    /// Counts up from 1, in the order in which the call's inputs finished.
    pub number: u64,
    pub index: i32,
    pub input_id: String,
    pub outcome: Outcome,
}

/// An input as a caller gives it.
#[derive(Clone, Default)]
pub struct Arguments {
    /// Its place among the call's inputs.
    pub index: i32,
    /// Of the class. Empty for a plain function.
    pub method: String,
    pub payload: Payload,
}

#[derive(Clone)]
pub struct Input {
    pub id: String,
    pub arguments: Arguments,
    pub call: Arc<Call>,
    /// Attempts that raised or timed out.
    pub failures: u32,
    pub(super) crashes: u32,
    /// Its place in the queue, which it keeps through retries.
    pub(super) position: u64,
    pub(super) queued_at: Moment,
}

impl Input {
    pub(super) fn finish(&self, outcome: Outcome) {
        self.call.results.send_modify(|results| {
            results.finished += 1;
            let output = Output {
                number: results.finished,
                index: self.arguments.index,
                input_id: self.id.clone(),
                outcome,
            };
            results.by_index.insert(self.arguments.index, output.number);
            results.outputs.insert(output.number, output);
        });
    }
}

/// Which outputs a caller wants.
#[derive(Debug, Clone)]
pub enum Wanted {
    Indexes(RangeInclusive<i32>),
    /// Those past this number. The caller has the others, so they are dropped.
    After(u64),
}

/// How a call was made.
#[derive(Debug, Clone, Default)]
pub struct Origin {
    /// The SDK's word for it, which the container needs back.
    pub invocation: i32,
    /// The input whose code made it.
    pub parent_input_id: String,
    /// How many calls it is nested in.
    pub depth: u32,
    /// A request can be read once, so it is never run again.
    pub is_web_request: bool,
}

/// One `.remote()`, `.spawn()`, `.map()`, web request or run of a schedule.
pub struct Call {
    pub id: String,
    pub app_id: String,
    pub function_id: String,
    pub origin: Origin,
    /// To the container.
    pub data_in: Stream,
    /// From the container.
    pub data_out: Stream,
    /// Each reader of `data_out` holds a copy.
    pub(super) readers: Arc<()>,
    results: watch::Sender<Results>,
}

#[derive(Default)]
struct Results {
    inputs: u64,
    finished: u64,
    outputs: BTreeMap<u64, Output>,
    by_index: BTreeMap<i32, u64>,
}

impl Call {
    pub(super) fn new(function: &Function, origin: Origin) -> Arc<Self> {
        Arc::new(Self {
            id: ids::new("fc"),
            app_id: function.app_id().to_owned(),
            function_id: function.id.clone(),
            origin,
            data_in: Stream::default(),
            data_out: Stream::default(),
            readers: Arc::default(),
            results: watch::Sender::default(),
        })
    }

    pub(super) fn new_input(
        self: &Arc<Self>,
        arguments: Arguments,
        position: u64,
        now: Moment,
    ) -> Input {
        self.results.send_if_modified(|results| {
            results.inputs += 1;
            false
        });
        Input {
            id: ids::new("in"),
            arguments,
            call: self.clone(),
            failures: 0,
            crashes: 0,
            position,
            queued_at: now,
        }
    }

    pub(super) fn has_reader(&self) -> bool {
        Arc::strong_count(&self.readers) > 1
    }

    pub fn inputs(&self) -> u64 {
        self.results.borrow().inputs
    }

    pub fn unfinished(&self) -> u64 {
        let results = self.results.borrow();
        results.inputs - results.finished
    }

    /// Waits until its first input has an outcome.
    pub async fn outcome(&self) -> Outcome {
        let mut first = self.outputs(Wanted::Indexes(0..=0)).await;
        first.swap_remove(0).outcome
    }

    /// Waits for at least one.
    pub async fn outputs(&self, wanted: Wanted) -> Vec<Output> {
        if let Wanted::After(seen) = wanted {
            self.results.send_if_modified(|results| {
                results.forget_through(seen);
                false
            });
        }
        let mut news = self.results.subscribe();
        loop {
            let found = news.borrow_and_update().find(&wanted);
            if !found.is_empty() {
                return found;
            }
            // It cannot fail: `self` holds the sender.
            drop(news.changed().await);
        }
    }
}

impl Results {
    fn forget_through(&mut self, number: u64) {
        while let Some(oldest) = self.outputs.first_entry()
            && *oldest.key() <= number
        {
            self.by_index.remove(&oldest.remove().index);
        }
    }

    fn find(&self, wanted: &Wanted) -> Vec<Output> {
        match wanted {
            Wanted::Indexes(range) if range.is_empty() => Vec::new(),
            Wanted::Indexes(range) => {
                let numbers = self.by_index.range(range.clone());
                one_reply(numbers.filter_map(|(_, number)| self.outputs.get(number)))
            }
            Wanted::After(seen) => {
                let later = self.outputs.range(seen.saturating_add(1)..);
                one_reply(later.map(|(_, output)| output))
            }
        }
    }
}

fn one_reply<'a>(outputs: impl Iterator<Item = &'a Output>) -> Vec<Output> {
    let mut bytes = 0;
    let has_room = |output: &&Output| {
        let had_room = bytes < MAX_REPLY_BYTES;
        if let Outcome::Returned(answer) | Outcome::Raised(answer) = &output.outcome {
            bytes += answer.bytes.len();
        }
        had_room
    };
    let fitting = outputs.take(MAX_REPLY_OUTPUTS).take_while(has_room);
    fitting.cloned().collect()
}

/// The calls whose outputs can still be asked for.
#[derive(Default)]
pub(super) struct Calls {
    by_id: HashMap<String, Arc<Call>>,
    /// Oldest first. It may name calls that are gone.
    order: VecDeque<String>,
}

impl Calls {
    pub fn add(&mut self, call: &Arc<Call>) {
        self.by_id.insert(call.id.clone(), call.clone());
        self.order.push_back(call.id.clone());
        if self.order.len() > 2 * self.by_id.len() + 64 {
            self.order.retain(|id| self.by_id.contains_key(id));
        }
        // Two for each new one, so that a backlog shrinks once its calls have finished.
        for _ in 0..2 {
            if self.by_id.len() > KEPT_CALLS
                && let Some(id) = self.order.pop_front()
            {
                match self.by_id.get(&id) {
                    Some(oldest) if oldest.unfinished() > 0 => self.order.push_back(id),
                    _ => self.remove(&id),
                }
            }
        }
    }

    pub fn get(&self, id: &str) -> Result<Arc<Call>> {
        self.by_id.get(id).cloned().ok_or_else(|| {
            Error::NotFound(format!(
                "Function call {} not found. Only the sandlot daemon that took a call has \
                 its result, and keeps the latest {KEPT_CALLS}.",
                quoted(id)
            ))
        })
    }

    pub fn remove(&mut self, id: &str) {
        self.by_id.remove(id);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn call() -> Arc<Call> {
        Call::new(&Default::default(), Origin::default())
    }

    #[test]
    fn a_cursor_drops_what_it_has_passed_and_an_index_can_be_read_again() {
        let call = call();
        for index in [2, 0, 1] {
            let input = call.new_input(
                Arguments {
                    index,
                    ..Default::default()
                },
                0,
                Moment::ZERO,
            );
            input.finish(Outcome::Returned(Payload::default()));
        }
        let indexes = |wanted| {
            let outputs = call.outputs(wanted).now_or_never().unwrap_or_default();
            Vec::from_iter(outputs.iter().map(|output| output.index))
        };
        assert_eq!(indexes(Wanted::Indexes(1..=2)), [1, 2]);
        assert_eq!(indexes(Wanted::After(0)), [2, 0, 1]);
        assert_eq!(indexes(Wanted::After(1)), [0, 1]);
        assert_eq!(indexes(Wanted::Indexes(0..=2)), [0, 1]);
        assert!(indexes(Wanted::Indexes(RangeInclusive::new(2, 1))).is_empty());
        assert!(indexes(Wanted::After(u64::MAX)).is_empty());
    }

    #[test]
    fn only_finished_calls_make_room() {
        let (mut calls, running, finished) = (Calls::default(), call(), call());
        let _input = running.new_input(Arguments::default(), 0, Moment::ZERO);
        calls.add(&running);
        calls.add(&finished);
        (0..KEPT_CALLS).for_each(|_| calls.add(&call()));
        assert!(calls.get(&running.id).is_ok() && calls.get(&finished.id).is_err());
        assert_eq!(calls.by_id.len(), KEPT_CALLS);
    }
}
