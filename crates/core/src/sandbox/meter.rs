//! Reads sandboxes' usage from their cgroups' files, on one thread that may block.

use std::sync::{Arc, mpsc};

use sandlot_runtime::Usage;
use tokio::sync::oneshot;

use super::container::Live;
use crate::{Error, Result};

struct Reading {
    live: Arc<Live>,
    skip_if_idle: bool,
    answer: oneshot::Sender<Usage>,
}

pub(crate) struct Meter(mpsc::Sender<Reading>);

impl Meter {
    /// The thread ends when the meter is dropped.
    pub fn start() -> Result<Self> {
        let (sender, readings) = mpsc::channel::<Reading>();
        let work = move || {
            for reading in readings {
                let runtime = &reading.live.runtime;
                if !reading.skip_if_idle || runtime.may_have_run() {
                    _ = reading.answer.send(runtime.usage());
                }
            }
        };
        let thread = std::thread::Builder::new().name("meter".into()).spawn(work);
        thread.map_err(Error::during("starting the thread that measures sandboxes"))?;
        Ok(Self(sender))
    }

    pub(super) async fn read(&self, live: &Arc<Live>) -> Option<Usage> {
        self.ask(live, false).await
    }

    /// `None` if none of its processes has had the CPU since the last reading.
    pub(super) async fn read_if_active(&self, live: &Arc<Live>) -> Option<Usage> {
        self.ask(live, true).await
    }

    async fn ask(&self, live: &Arc<Live>, skip_if_idle: bool) -> Option<Usage> {
        let (answer, answered) = oneshot::channel();
        let reading = Reading {
            live: live.clone(),
            skip_if_idle,
            answer,
        };
        self.0.send(reading).ok()?;
        answered.await.ok()
    }
}
