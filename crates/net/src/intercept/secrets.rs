//! The secrets that one container has been given so far.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use sandlot_recording::{Secret, Secrets};

#[derive(Default)]
pub(crate) struct ContainerSecrets(Mutex<Known>);

#[derive(Default)]
struct Known {
    secrets: BTreeSet<Secret>,
    /// Made at the first request after a change: most commands make none.
    compiled: Option<Arc<Secrets>>,
}

impl ContainerSecrets {
    pub fn add(&self, secrets: &[Secret]) {
        let mut known = self.0.lock();
        for secret in secrets {
            if known.secrets.insert(secret.clone()) {
                known.compiled = None;
            }
        }
    }

    pub fn current(&self) -> Arc<Secrets> {
        let Known { secrets, compiled } = &mut *self.0.lock();
        (compiled.get_or_insert_with(|| Arc::new(Secrets::new(secrets)))).clone()
    }
}
