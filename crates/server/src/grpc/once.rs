//! Answers to calls that make something, kept so that a retry makes nothing twice.

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::{Answer, Call, wire};
use crate::tokens::header;

/// Retries come within seconds.
const REMEMBERED: usize = 4096;

type Work = BoxFuture<'static, Answer<Bytes>>;
type Key = [u8; 32];
type Answers = HashMap<Key, Shared<Work>>;

#[derive(Default)]
pub(super) struct Remembered(Mutex<(Answers, VecDeque<Key>)>);

impl Remembered {
    pub fn run(&self, call: &Call, request: &[u8], work: Work) -> Shared<Work> {
        let start = || {
            let task = tokio::spawn(work);
            async { task.await.map_err(sandlot_core::Error::from)? }
                .boxed()
                .shared()
        };
        // The router's calls have no such header.
        let token = header(call.headers(), "x-idempotency-key")
            .or_else(|| wire::text(call, request, "snapshot_id"));
        let Some(token) = token else { return start() };
        // Nobody can fetch another caller's answer by repeating its key.
        let caller = call
            .container()
            .map_or("", |container| &container.sandbox_id);
        let key = Sha256::new()
            .chain_update(caller)
            .chain_update(call.path())
            .chain_update(token)
            .finalize()
            .into();
        let (answers, order) = &mut *self.0.lock();
        // A failure made nothing, and its retry deserves a new try.
        if let Some(answer) = answers
            .get(&key)
            .filter(|answer| !matches!(answer.peek(), Some(Err(_))))
        {
            return answer.clone();
        }
        let answer = start();
        if answers.insert(key, answer.clone()).is_none() {
            order.push_back(key);
        }
        if order.len() > REMEMBERED
            && let Some(oldest) = order.pop_front()
        {
            answers.remove(&oldest);
        }
        answer
    }
}
