//! One process that has made a container's namespaces, /proc, /dev and /sys ahead of a request.
//!
//! There is none until a first sandbox has started. It serves only plain containers without a disk
//! limit, since it would not see a disk that was mounted after it began.

use std::sync::Arc;
use std::time::Duration;

use sandlot_agent::protocol::Job;
use tokio::sync::Mutex;

use crate::Runtime;
use crate::launcher::Worker;

/// Leaves the CPU and the kernel's locks to the sandbox that has just been made, until its first
/// command has started.
const PREPARATION_DELAY: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct Spare(Arc<Mutex<Option<Waiting>>>);

struct Waiting {
    worker: Worker,
    is_prepared: bool,
}

impl Spare {
    pub async fn take_if(&self, is_wanted: bool) -> Option<Worker> {
        let waiting = self.0.lock().await.take_if(|_| is_wanted)?;
        // It speaks only if it has failed.
        Some(waiting.worker).filter(|worker| worker.0.is_silent())
    }

    pub async fn replace(&self, runtime: &Runtime) {
        let mut slot = self.0.lock().await;
        if slot.is_some() {
            return;
        }
        *slot = runtime.launcher().fork().await.ok().map(|worker| Waiting {
            worker,
            is_prepared: false,
        });
        let (slot, stage, owners) = (self.0.clone(), runtime.stage(), runtime.identity().owners());
        tokio::spawn(async move {
            tokio::time::sleep(PREPARATION_DELAY).await;
            let mut slot = slot.lock().await;
            if let Some(waiting) = slot.as_mut().filter(|it| !it.is_prepared) {
                waiting.is_prepared = true;
                let _ = (waiting.worker.give(&Job::Prepare { stage, owners }, &[])).await;
            }
        });
    }
}
