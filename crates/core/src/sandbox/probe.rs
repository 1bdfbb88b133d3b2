//! Readiness probes.

use std::time::Duration;

use sandlot_runtime::Exit;

use super::container::Live;
use super::{Check, Probe, Sandbox};
use crate::model::Event;
use crate::process::{Capture, Process, Sinks};
use crate::secrets::Values;

/// After this long Modal stops probing, and the sandbox runs on.
const PROBING_TIME: Duration = Duration::from_secs(300);

pub(super) fn run<'a>(
    sandbox: &'a Sandbox,
    live: &'a Live,
    probe: &'a Probe,
) -> impl Future<Output = ()> {
    let deadline = sandbox.context.clock.after(PROBING_TIME);
    let passed = async move {
        while !passes(sandbox, live, &probe.check).await {
            tokio::time::sleep(probe.interval).await;
        }
    };
    async move {
        tokio::select! {
            _ = deadline.fired() => {}
            () = passed => drop(sandbox.apply(Event::ProbePassed)),
        }
    }
}

async fn passes(sandbox: &Sandbox, live: &Live, check: &Check) -> bool {
    let argv = match check {
        Check::Port(port) => return live.network.dial(*port).await.is_ok(),
        Check::Command(argv) => argv,
    };
    let spec = live.main.process(argv.clone(), None, None, Values::new());
    let Ok(spawned) = live.main.runtime.spawn(spec).await else {
        return false;
    };
    let handle = spawned.handle.clone();
    let sinks = Sinks {
        space: sandbox.space.clone(),
        stdout: Capture::Discard,
        stderr: Capture::Discard,
        taps: None,
    };
    // The process is dropped at once, which closes the command's stdin.
    let drained =
        Process::new("probe".into(), &[], None, Default::default()).connect(spawned, sinks);
    sandbox.tasks.spawn(drained);
    handle.wait().await == Exit::Code(0)
}
