//! Readiness probes.

use std::time::Duration;

use sandlot_runtime::Exit;

use super::{Check, Live, Probe, Sandbox};
use crate::process::{Capture, Outlets, Process};
use crate::record::Phase;
use crate::secrets::Values;

/// After this long Modal stops probing, and the sandbox runs on.
const PATIENCE: Duration = Duration::from_secs(300);

pub(super) fn run<'a>(
    sandbox: &'a Sandbox,
    live: &'a Live,
    probe: &'a Probe,
) -> impl Future<Output = ()> {
    let patience = sandbox.core.clock.after(PATIENCE);
    let passed = async move {
        while !passes(sandbox, live, &probe.check).await {
            tokio::time::sleep(probe.interval).await;
        }
    };
    async move {
        tokio::select! {
            _ = patience.fired() => {}
            () = passed => sandbox.state.send_modify(|state| {
                if state.status.phase == Phase::Starting {
                    state.status.enter(Phase::Ready);
                }
            }),
        }
    }
}

async fn passes(sandbox: &Sandbox, live: &Live, check: &Check) -> bool {
    let argv = match check {
        Check::Port(port) => return live.link.dial(*port).await.is_ok(),
        Check::Command(argv) => argv,
    };
    let spec = live.main.process(argv.clone(), None, None, Values::new());
    let Ok(spawned) = live.main.runtime.spawn(spec).await else {
        return false;
    };
    let handle = spawned.handle.clone();
    let outlets = Outlets {
        space: sandbox.space.clone(),
        stdout: Capture::Discard,
        stderr: Capture::Discard,
        logs: None,
    };
    // The process is dropped at once, which closes the command's stdin.
    sandbox.followers.spawn(
        Process::new(String::new(), &[], None, Default::default()).connect(spawned, outlets),
    );
    handle.wait().await == Exit::Code(0)
}
