//! Applies fault rules to the connections that a sandbox's containers open.

use std::sync::Arc;

use futures::FutureExt;
use sandlot_net::{ConnectionFault, ConnectionFaults};

use super::Sandbox;
use crate::faults::NetworkFault;

pub(super) fn of(sandbox: &Arc<Sandbox>) -> Option<ConnectionFaults> {
    let takes_faults = !sandbox.definition().role.is_internal();
    let sandbox = Arc::downgrade(sandbox);
    let decide = move |host: &str, port| {
        let sandbox = sandbox
            .upgrade()
            .filter(|it| !it.context.faults.is_empty())?;
        let context = &sandbox.context;
        let (fault, phrase) =
            match (context.faults).at_connection(&sandbox.fault_target(), host, port)? {
                NetworkFault::Refuse => (ConnectionFault::Refuse, "a connection refused"),
                NetworkFault::CutAfter(bytes) => {
                    (ConnectionFault::CutAfter(bytes), "a connection cut")
                }
                NetworkFault::Delay(delay) => {
                    let waited = context.clock.after(delay).fired().map(drop);
                    (
                        ConnectionFault::Delay(waited.boxed()),
                        "a connection delayed",
                    )
                }
            };
        sandbox.note_fault(phrase.into());
        Some(fault)
    };
    takes_faults.then(|| Arc::new(decide) as _)
}
