//! The task that owns a sandbox: from its start to its one ending.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use rustix::process::Signal;
use sandlot_net::{Attachment, ContainerNetwork, Egress, Layout, PortSpec, TunnelGroup};
use sandlot_runtime::{Backend, Exit, GpuLease, Limits, MemoryKill, ProcessHandle};
use tokio::sync::oneshot;
use tracing::Instrument;

use super::container::{Container, ContainerConfig, Live};
use super::spec::LastChanges;
use super::table::Table;
use super::{BeforeStart, Probe, SNAPSHOT_TTL, Sandbox, diagnosis, files, probe, sampler};
use crate::clock::{Hold, fired, unix_time};
use crate::faults::Plan;
use crate::logs::Origin;
use crate::model::{Ending, Event, Outcome, Reason};
use crate::process::{Capture, Process, Sinks, Tap};
use crate::{Keep, Result};

/// What it takes to start a sandbox.
pub(super) struct Launch {
    pub container: ContainerConfig,
    pub backend: Backend,
    pub limits: Limits,
    pub egress: Egress,
    pub tunnel_group: TunnelGroup,
    pub ports: Vec<PortSpec>,
    pub before_start: Option<BeforeStart>,
    /// Takes the main process's output, in place of clients and the app's logs.
    pub taps: Option<[Tap; 2]>,
}

/// What makes a sandbox start, become ready or end without a request.
pub(super) struct Triggers {
    pub lifetime: Option<Duration>,
    pub idle_timeout: Option<Duration>,
    pub probe: Option<Probe>,
    /// How many it waits for.
    pub gpus: u32,
    pub plan: Plan,
    pub lifetime_is_injected: bool,
    pub memory_limit_is_injected: bool,
}

pub(super) struct Supervisor {
    sandbox: Arc<Sandbox>,
    table: Arc<Table>,
    triggers: Triggers,
    /// Set as soon as there is something to destroy.
    live: Option<Arc<Live>>,
    main: Option<ProcessHandle>,
    gpus: Option<GpuLease>,
    /// Takes its files at its end.
    heir: Option<oneshot::Sender<LastChanges>>,
}

impl Supervisor {
    pub fn new(
        sandbox: Arc<Sandbox>,
        table: Arc<Table>,
        triggers: Triggers,
        gpus: Option<GpuLease>,
        heir: Option<oneshot::Sender<LastChanges>>,
    ) -> Self {
        Self {
            sandbox,
            table,
            triggers,
            live: None,
            main: None,
            gpus,
            heir,
        }
    }

    /// `hold` stops the clock until the sandbox's timers are set.
    pub async fn run(mut self, launch: Box<Launch>, hold: Hold) {
        if let Some(hold) = self.wait_until_due(hold).await {
            // Boxed, so that an idle sandbox does not keep the memory of its start.
            if let Err(error) = Box::pin(self.start(*launch)).await {
                if let Some(live) = &self.live {
                    end_if_out_of_memory(&self.sandbox, live);
                }
                self.sandbox.end(Ending::start_failed(&error));
            }
            if let Some(live) = &self.live {
                self.watch(live, hold).await;
            }
        }
        let mut ending = self.sandbox.ending().await;
        ending.injected |=
            ending.reason == Reason::MemoryLimit && self.triggers.memory_limit_is_injected;
        let grace = self.sandbox.state.borrow().lifecycle.grace(ending.reason);
        if let Some(grace) = grace {
            Box::pin(self.give_grace(grace)).await;
        }
        Box::pin(self.finish(ending)).await;
    }

    /// Waits out a fault rule's delay, and for GPUs. `None` if the sandbox ended before its start.
    async fn wait_until_due(&mut self, mut hold: Hold) -> Option<Hold> {
        let (sandbox, plan) = (&self.sandbox, &self.triggers.plan);
        let delay = (plan.failed_start).map_or(plan.delay_start, |(after, _)| after);
        if !delay.is_zero() {
            let timer = sandbox.context.clock.after(delay);
            drop(hold);
            hold = tokio::select! {
                hold = timer.fired() => hold,
                _ = self.sandbox.ending() => return None,
            };
        }
        if let Some((_, reason)) = plan.failed_start {
            sandbox.end(Ending::injected(reason));
        }
        if self.triggers.gpus > 0 && self.gpus.is_none() {
            drop(hold);
            self.gpus = tokio::select! {
                biased;
                _ = self.sandbox.ending() => return None,
                lease = sandbox.context.runtime.gpus().lease(self.triggers.gpus) => lease.ok(),
            };
            hold = sandbox.context.clock.hold();
        }
        sandbox.apply(Event::Due);
        (!sandbox.is_ending()).then_some(hold)
    }

    async fn start(&mut self, mut launch: Launch) -> Result<()> {
        let sandbox = &self.sandbox;
        let mut spec = sandlot_runtime::SandboxSpec {
            name: sandbox.id.to_string(),
            backend: launch.backend,
            limits: launch.limits.clone(),
            container: launch.container.take_runtime_spec(),
        };
        if let Some(gpus) = &self.gpus {
            gpus.apply(&mut spec.container);
            launch.container.env.extend(gpus.variables());
        }
        let runtime = sandbox.context.runtime.create_sandbox(spec).await?;
        let network = match self.connect(&runtime, &mut launch).await {
            Ok(network) => network,
            Err(error) => {
                runtime.destroy().await;
                return Err(error);
            }
        };
        let live = Arc::new(Live {
            main: Container::new(
                runtime.main().clone(),
                network.clone(),
                launch.container,
                None,
            ),
            runtime,
            network,
            files_in_use: Default::default(),
        });
        self.live = Some(live.clone());
        (sandbox.state).send_modify(|state| state.live = Some(live.clone()));

        if let Some(gpus) = &self.gpus {
            gpus.update_library_cache(&live.main.runtime).await;
        }
        self.main = start_main(sandbox, &live.main, &sandbox.main, launch.taps).await?;
        if let Some(main) = self.main.clone() {
            let (owner, at_exit) = (sandbox.clone(), self.triggers.plan.at_main_exit);
            let follow = async move {
                let mut outcome = outcome_of(&owner, &live, main.wait().await);
                if at_exit.is_some_and(|reason| owner.end(Ending::injected(reason))) {
                    outcome = Outcome::Interrupted;
                }
                owner.main.finish(outcome);
                if outcome != Outcome::Interrupted {
                    owner.end(Ending::exit(outcome.exit_code()));
                }
            };
            sandbox.tasks.spawn(follow.in_current_span());
        }
        sandbox.activity.touch();
        let has_probe = self.triggers.probe.is_some();
        sandbox.apply(Event::Started { has_probe });
        Ok(())
    }

    /// Gives the main container its network and its tunnels.
    async fn connect(
        &self,
        runtime: &sandlot_runtime::Sandbox,
        launch: &mut Launch,
    ) -> Result<Arc<ContainerNetwork>> {
        let (sockets, source) = (
            runtime.main().take_sockets()?,
            Arc::new(runtime.main().clone()),
        );
        let attachment = Attachment {
            egress: std::mem::take(&mut launch.egress),
            tunnel_group: std::mem::take(&mut launch.tunnel_group),
            layout: match launch.backend {
                Backend::Nested => Layout::Nested,
                Backend::Container | Backend::Gvisor => Layout::Lone,
            },
            faults: super::connection_faults::of(&self.sandbox),
        };
        let networks = &self.sandbox.context.network;
        let network = Arc::new(networks.attach(sockets, source, attachment).await?);
        let tunnels = network.open_tunnels(&launch.ports).await?;
        self.sandbox.tunnels.get_or_init(|| tunnels);
        if let Some(before_start) = launch.before_start.take() {
            let variables = before_start(network.clone()).await?;
            launch.container.env.extend(variables);
        }
        Ok(network)
    }

    /// Returns once an ending has begun.
    async fn watch(&self, live: &Arc<Live>, hold: Hold) {
        let (sandbox, triggers) = (&*self.sandbox, &self.triggers);
        let clock = &sandbox.context.clock;
        let lifetime = triggers.lifetime.map(|lifetime| clock.after(lifetime));
        let planned = triggers.plan.ending.map(|(after, reason)| {
            let timer = clock.after(after);
            async move { (reason, timer.fired().await) }
        });
        let idle = (triggers.idle_timeout).map(|it| sandbox.activity.idle_for(it, &live.network));
        let probing = (triggers.probe.as_ref()).map(|it| Box::pin(probe::run(sandbox, live, it)));
        let background = async {
            let (probing, sampling) = (OptionFuture::from(probing), sampler::run(sandbox, live));
            let committing = live.main.commit_in_background(sandbox.has_run.subscribe());
            tokio::join!(probing, sampling, committing);
            pending::<Ending>().await
        };
        drop(hold);
        let (ending, _hold) = tokio::select! {
            biased;
            _ = self.sandbox.ending() => return,
            kill = live.runtime.memory_kill() => (memory_ending(kill), None),
            Some((reason, hold)) = OptionFuture::from(planned) => (Ending::injected(reason), Some(hold)),
            hold = fired(lifetime) => {
                let injected = triggers.lifetime_is_injected;
                (Ending { injected, ..Ending::new(Reason::Timeout) }, Some(hold))
            }
            Some(hold) = OptionFuture::from(idle) => (Ending::new(Reason::IdleTimeout), Some(hold)),
            () = live.main.runtime.gone() => {
                end_if_out_of_memory(sandbox, live);
                (Ending::new(Reason::PlatformError).because("its init process died"), None)
            }
            never = background => (never, None),
        };
        sandbox.end(ending);
    }

    /// Interrupts the main process, and gives it time to exit.
    async fn give_grace(&self, grace: Duration) {
        let (sandbox, state) = (&self.sandbox, &self.sandbox.state);
        let delay = state.borrow().lifecycle.injected_delay();
        let delay = delay.map(|delay| sandbox.context.clock.after(delay));
        let wait = async {
            if let Some(main) = &self.main {
                main.signal_group(Signal::INT.as_raw()).await;
            }
            if let Some(delay) = delay {
                state.send_modify(|state| state.hold = None);
                let hold = delay.fired().await;
                state.send_modify(|state| state.hold = Some(hold));
            } else if self.main.is_some() {
                drop(tokio::time::timeout(grace, sandbox.main.finished()).await);
            }
        };
        sandbox.context.stopping.run_until_cancelled(wait).await;
    }

    /// The one place where a sandbox ends. Its result shows only once all that it leaves is in place.
    async fn finish(&mut self, mut ending: Ending) {
        let (heir, sandbox) = (self.heir.take(), &self.sandbox);
        if let Some(live) = &self.live {
            sandbox.measure(live).await;
            sandbox.recorder.add_sample();
            if ending.reason.is_for_memory() && live.runtime.memory_kill_now().is_some() {
                sandbox.recorder.raise_last_sample_to_peak();
                diagnosis::note_memory_kill(sandbox, live, ending.victim.as_deref()).await;
            } else if sandbox.activity.has_running_execs() || ending.reason == Reason::Timeout {
                diagnosis::note_trees(sandbox, live).await;
            }
            live.runtime.kill().await;
            live.network.close();
        }
        self.gpus = None;
        sandbox.tasks.close();
        sandbox.tasks.wait().await;
        close_main(sandbox, &sandbox.main, &ending).await;
        if let Some(live) = &self.live {
            sandbox.measure(live).await;
            live.main.commit_at_end(&sandbox.id, &mut ending).await;
        }
        let keeps_files = self.live.is_some() && self.keeps_files(&ending);
        (sandbox.recorder).update(|history| history.files_were_kept = keeps_files);
        self.publish(ending).await;

        if sandbox.definition().exit_snapshot {
            self.take_exit_snapshot().await;
        }
        if let Some(live) = &self.live {
            let _unused = live.files_in_use.write().await;
            if let Some(heir) = heir {
                let (folder, (_in_use, released)) =
                    (live.main.runtime.changes(), oneshot::channel());
                drop(heir.send(LastChanges { folder, _in_use }));
                drop(released.await);
            } else if keeps_files {
                files::keep(sandbox, &live.main).await;
            }
        }
        sandbox
            .state
            .send_modify(|state| state.has_kept_its_files = true);
        if let Some(live) = &self.live {
            live.runtime.destroy().await;
        }
        self.table.evict_ended().await;
    }

    fn keeps_files(&self, ending: &Ending) -> bool {
        let (sandbox, config) = (&self.sandbox, &self.sandbox.context.config);
        let has_failed =
            ending.reason.is_error() || sandbox.recorder.read(|it| it.failed_commands > 0);
        let would_be_dropped = config.has_private_records()
            && sandbox.context.stopping.is_cancelled()
            && !self.table.is_bound_for_home(&sandbox.id);
        let is_wanted = config.keep == Keep::All || (config.keep == Keep::Failed && has_failed);
        is_wanted && !would_be_dropped && !sandbox.definition().role.is_internal()
    }

    /// Stores the result and frees the sandbox's name, and only then shows the result to clients.
    async fn publish(&self, ending: Ending) {
        let sandbox = &self.sandbox;
        tracing::debug!(%ending, "ended");
        let mut saver = sandbox.recorder.saver(&sandbox.context).await;
        let mut lifecycle = sandbox.state.borrow().lifecycle.clone();
        lifecycle.apply(Event::Finished(ending), unix_time());
        saver.save(lifecycle.status()).await;
        self.table.retire(sandbox);
        sandbox.state.send_modify(|state| {
            (state.lifecycle, state.live, state.hold) = (lifecycle, None, None);
        });
        sandbox.context.logs.wake();
    }

    async fn take_exit_snapshot(&self) {
        let sandbox = &self.sandbox;
        let snapshot = match &self.live {
            Some(live) => files::snapshot(
                &sandbox.context,
                &sandbox.id,
                &live.main,
                Some(SNAPSHOT_TTL),
            )
            .await
            .map_err(|error| error.to_string()),
            None => Err("The Sandbox never started.".to_owned()),
        };
        (sandbox.recorder).update(|history| history.exit_snapshot = Some(snapshot));
        sandbox.save().await;
        sandbox.state.send_modify(|_| ());
    }
}

/// Starts the main process of a container of any role, if it has one, and takes in its output.
pub(super) async fn start_main(
    sandbox: &Arc<Sandbox>,
    container: &Container,
    process: &Process,
    taps: Option<[Tap; 2]>,
) -> Result<Option<ProcessHandle>> {
    let Some(spawned) = container.spawn_main().await? else {
        process.start_idle();
        return Ok(None);
    };
    let definition = sandbox.definition();
    let origin = Origin {
        app_id: definition.app_id.clone(),
        sandbox_id: sandbox.id.to_string(),
        function_id: definition.role.function_id().cloned(),
        sidecar: container.sidecar.clone(),
    };
    // No call reads the output of a sidecar or a build step, so it counts towards no limit.
    let capture = match container.sidecar.is_some() || taps.is_some() {
        true => Capture::ForRecord,
        false => Capture::Keep,
    };
    let sinks = Sinks {
        space: sandbox.space.clone(),
        stdout: capture,
        stderr: capture,
        taps: taps.or_else(|| Some(Tap::logs(&sandbox.context.logs, origin))),
    };
    let (owner, handle) = (sandbox.clone(), spawned.handle.clone());
    let drained = process.connect(spawned, sinks);
    (sandbox.tasks).spawn(async move { end_if_output_is_lost(&owner, drained.await) });
    Ok(Some(handle))
}

/// Gives an outcome to a main process that has none: it never ran, or stood for no command.
pub(super) async fn close_main(sandbox: &Sandbox, main: &Process, ending: &Ending) {
    if main.outcome().is_some() {
        return;
    }
    let (outcome, message) = match (&ending.detail, ending.reason) {
        (Some(detail), Reason::StartFailed) => {
            (Outcome::Code(ending.exit_code), format!("{detail}\n"))
        }
        _ => (Outcome::Interrupted, String::new()),
    };
    main.never_ran(outcome, &message, &sandbox.space).await;
}

/// Output is never dropped silently: a sandbox whose output cannot be kept ends.
pub(super) fn end_if_output_is_lost(sandbox: &Sandbox, drained: Result<()>) {
    if let Err(error) = drained {
        sandbox.end(Ending::new(Reason::PlatformError).because(error));
    }
}

/// An exit can arrive before the news of the memory kill that caused it, so that is asked for first.
pub(super) fn outcome_of(sandbox: &Sandbox, live: &Live, exit: Exit) -> Outcome {
    let was_memory = end_if_out_of_memory(sandbox, live);
    match exit {
        _ if was_memory => Outcome::Interrupted,
        Exit::Code(code) => Outcome::Code(code),
        Exit::Signal(signal) if signal != Signal::KILL.as_raw() || !sandbox.is_ending() => {
            Outcome::Signal(signal)
        }
        Exit::Signal(_) | Exit::ContainerGone => Outcome::Interrupted,
    }
}

/// Returns whether the kernel has killed one of its processes for want of memory.
fn end_if_out_of_memory(sandbox: &Sandbox, live: &Live) -> bool {
    let kill = live.runtime.memory_kill_now();
    kill.map(|kill| sandbox.end(memory_ending(kill))).is_some()
}

fn memory_ending(kill: MemoryKill) -> Ending {
    let reason = match kill.over_own_limit {
        true => Reason::MemoryLimit,
        false => Reason::MemoryContention,
    };
    Ending {
        victim: kill.victim,
        ..Ending::new(reason)
    }
}
