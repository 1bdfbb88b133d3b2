//! Replies to calls that make something, kept so that a retry makes nothing twice.

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tracing::Instrument;

use super::{Call, RpcResult, wire};
use crate::tokens::header;

/// Retries come within seconds.
const CAPACITY: usize = 4096;

type Work = BoxFuture<'static, RpcResult<Bytes>>;
type Key = [u8; 32];

#[derive(Default)]
pub(super) struct ReplyCache(Mutex<Replies>);

#[derive(Default)]
struct Replies {
    by_key: HashMap<Key, Shared<Work>>,
    /// Oldest first.
    order: VecDeque<Key>,
}

impl ReplyCache {
    pub fn run(&self, call: &Call, request: &[u8], work: Work) -> Shared<Work> {
        match key(call, request) {
            Some(key) => self.0.lock().find_or_start(key, work),
            None => start(work),
        }
    }
}

impl Replies {
    fn find_or_start(&mut self, key: Key, work: Work) -> Shared<Work> {
        // A failure made nothing, and its retry deserves a new try.
        let is_reusable = |answer: &&Shared<Work>| !matches!(answer.peek(), Some(Err(_)));
        if let Some(answer) = self.by_key.get(&key).filter(is_reusable) {
            return answer.clone();
        }
        let answer = start(work);
        if self.by_key.insert(key, answer.clone()).is_none() {
            self.order.push_back(key);
        }
        if self.order.len() > CAPACITY
            && let Some(oldest) = self.order.pop_front()
        {
            self.by_key.remove(&oldest);
        }
        answer
    }
}

/// Equal for a call and its retries.
fn key(call: &Call, request: &[u8]) -> Option<Key> {
    // The router's calls have no such header.
    let token = header(call.headers(), "x-idempotency-key")
        .or_else(|| wire::text(call, request, "snapshot_id"))?;
    // Nobody can fetch another caller's answer by repeating its key.
    let caller = call.container().map_or("", |it| &it.sandbox_id);
    let hash = Sha256::new()
        .chain_update(caller)
        .chain_update(call.path())
        .chain_update(token);
    Some(hash.finalize().into())
}

fn start(work: Work) -> Shared<Work> {
    let task = tokio::spawn(work.in_current_span());
    async { task.await.map_err(sandlot_core::Error::from)? }
        .boxed()
        .shared()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_retry_gets_the_first_answer_until_4096_other_calls_have_come() {
        let mut answers = Replies::default();
        let mut run = |number: u16, answer: &'static str| {
            let mut key = Key::default();
            key[..2].copy_from_slice(&number.to_be_bytes());
            answers.find_or_start(key, async move { Ok(answer.into()) }.boxed())
        };
        (0..4096).for_each(|number| drop(run(number, "first")));
        assert_eq!(run(0, "second").await.unwrap(), "first");
        drop(run(4096, "first"));
        assert_eq!(run(0, "second").await.unwrap(), "second");
    }
}
