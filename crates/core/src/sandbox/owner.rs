//! The task that owns a sandbox: from its start to its one ending.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use rustix::process::Signal;
use sandlot_net::{Attachment, Egress, PortSpec};
use sandlot_runtime::{Exit, Limits, ProcessHandle};

use super::container::{Blueprint, Container};
use super::{BeforeStart, Ending, GRACE, Live, Probe, Reason, Sandbox, idle, probe, sampler};
use crate::clock::{Hold, fired, unix_time};
use crate::faults::Plan;
use crate::logs::Origin;
use crate::process::{Capture, Outcome, Outlets, Process};
use crate::record::Phase;
use crate::{Error, Result};

/// What it takes to start.
pub(super) struct Launch {
    pub blueprint: Blueprint,
    pub limits: Limits,
    pub egress: Egress,
    pub ports: Vec<PortSpec>,
    pub before_start: Option<BeforeStart>,
}

/// What to watch for.
pub(super) struct Life {
    pub lifetime: Option<Duration>,
    pub idle_timeout: Option<Duration>,
    pub probe: Option<Probe>,
    pub plan: Plan,
    pub lifetime_is_injected: bool,
    pub memory_limit_is_injected: bool,
}

pub(super) async fn run(sandbox: Arc<Sandbox>, launch: Launch, life: Life, hold: Hold) {
    let (mut live, mut main) = (None, None);
    if let Some(hold) = sandbox.wait_for_its_turn(&life.plan, hold).await {
        // Boxed, so that an idle sandbox does not keep the memory of its start.
        match Box::pin(sandbox.start(launch, &mut live, life.probe.is_some())).await {
            Ok(handle) => main = handle,
            Err(error) => {
                if let Some(live) = &live {
                    sandbox.notice_memory_kill(live);
                }
                sandbox.end(Ending::new(Reason::StartFailed).because(error));
            }
        }
        if let Some(live) = &live {
            sandbox.supervise(live, &life, hold).await;
        }
    }
    let mut ending = sandbox.until(|state| state.ending.clone()).await;
    ending.injected |= ending.reason == Reason::MemoryLimit && life.memory_limit_is_injected;
    if ending.reason.is_graceful() {
        sandbox.give_grace(main).await;
    }
    Box::pin(sandbox.finish(live, ending)).await;
}

impl Sandbox {
    /// `None` if it ended before it could start.
    async fn wait_for_its_turn(&self, plan: &Plan, hold: Hold) -> Option<Hold> {
        let delay = plan
            .failed_start
            .map_or(plan.delay_start, |(after, _)| after);
        let mut hold = hold;
        if !delay.is_zero() {
            let timer = self.core.clock.after(delay);
            drop(hold);
            hold = tokio::select! {
                hold = timer.fired() => hold,
                () = self.ending_begun() => return None,
            };
        }
        if let Some((_, reason)) = plan.failed_start {
            self.end(Ending::injected(reason));
        }
        self.state.send_if_modified(|state| {
            let is_due = state.status.phase == Phase::Scheduled && state.ending.is_none();
            is_due
                .then(|| state.status.enter(Phase::Starting))
                .is_some()
        });
        self.state.borrow().ending.is_none().then_some(hold)
    }

    async fn ending_begun(&self) {
        self.until(|state| state.ending.as_ref().map(drop)).await;
    }

    /// `made` is set as soon as there is something to destroy.
    async fn start(
        self: &Arc<Self>,
        launch: Launch,
        made: &mut Option<Arc<Live>>,
        has_probe: bool,
    ) -> Result<Option<ProcessHandle>> {
        let Launch {
            mut blueprint,
            limits,
            egress,
            ports,
            before_start,
        } = launch;
        let (name, container) = (self.id.clone(), blueprint.runtime_spec());
        let runtime = self
            .core
            .runtime
            .create_sandbox(sandlot_runtime::SandboxSpec {
                backend: self.core.config.runtime.backend,
                name,
                limits,
                container,
            })
            .await?;
        let connected = async {
            let (sockets, source) = (
                runtime.main().take_sockets()?,
                Arc::new(runtime.main().clone()),
            );
            let attachment = Attachment {
                egress,
                ..Attachment::default()
            };
            let link = Arc::new(
                self.core
                    .network
                    .attach(sockets, source, attachment)
                    .await?,
            );
            let tunnels = link.open_tunnels(&ports).await?;
            self.data.lock().tunnels = tunnels;
            if let Some(before_start) = before_start {
                blueprint.env.extend(before_start(link.clone()).await?);
            }
            Ok::<_, Error>(link)
        };
        let link = match connected.await {
            Ok(link) => link,
            Err(error) => {
                runtime.destroy().await;
                return Err(error);
            }
        };
        let main = Container::new(runtime.main().clone(), blueprint, None);
        let live = made.insert(Arc::new(Live {
            runtime,
            link,
            main,
            file_work: Default::default(),
        }));
        self.state
            .send_modify(|state| state.live = Some(live.clone()));

        let handle = match live.main.start().await.map_err(Error::Invalid)? {
            Some(spawned) => {
                let handle = spawned.handle.clone();
                let (sandbox, live) = (self.clone(), live.clone());
                let exit = self.follow_main(&self.main, spawned, None);
                self.followers
                    .spawn(async move { sandbox.main_exited(&live, exit.await) });
                Some(handle)
            }
            None => {
                self.main.start_idle();
                None
            }
        };
        self.touch();
        self.state.send_modify(|state| {
            state.status.started_at = Some(unix_time());
            if !has_probe && state.status.phase == Phase::Starting {
                state.status.enter(Phase::Ready);
            }
        });
        Ok(handle)
    }

    /// Keeps and logs the output of a container's main process. The future gives its exit.
    pub(super) fn follow_main(
        self: &Arc<Self>,
        process: &Process,
        spawned: sandlot_runtime::Process,
        container: Option<(String, String)>,
    ) -> impl Future<Output = Exit> + use<> {
        let origin = Origin {
            app_id: self.definition.app_id.clone(),
            sandbox_id: self.id.clone(),
            function_id: self.definition.function_id.clone(),
            container,
        };
        let logs = Some((self.core.logs.clone(), Arc::new(origin)));
        let handle = spawned.handle.clone();
        let outlets = Outlets {
            space: self.space.clone(),
            stdout: Capture::Keep,
            stderr: Capture::Keep,
            logs,
        };
        let (sandbox, drained) = (self.clone(), process.connect(spawned, outlets));
        self.followers
            .spawn(async move { sandbox.check_drained(drained.await) });
        async move { handle.wait().await }
    }

    /// Output is never dropped silently: a sandbox whose output cannot be kept ends.
    pub(super) fn check_drained(&self, drained: Result<()>) {
        if let Err(error) = drained {
            self.end(Ending::new(Reason::PlatformError).because(error));
        }
    }

    fn main_exited(&self, live: &Live, exit: Exit) {
        let outcome = self.outcome_of(live, exit);
        self.main.finish(outcome);
        if outcome != Outcome::Interrupted {
            self.end(Ending::exit(outcome.exit_code()));
        }
    }

    /// An exit can arrive before the news of the memory kill that caused it, so that is asked for first.
    pub(super) fn outcome_of(&self, live: &Live, exit: Exit) -> Outcome {
        let was_memory = self.notice_memory_kill(live);
        match exit {
            _ if was_memory => Outcome::Interrupted,
            Exit::Code(code) => Outcome::Code(code),
            Exit::Signal(signal)
                if signal != Signal::KILL.as_raw() || self.state.borrow().ending.is_none() =>
            {
                Outcome::Signal(signal)
            }
            Exit::Signal(_) | Exit::ContainerGone => Outcome::Interrupted,
        }
    }

    fn notice_memory_kill(&self, live: &Live) -> bool {
        live.runtime
            .memory_kill_now()
            .map(|kill| self.end(kill.into()))
            .is_some()
    }

    /// Returns once an ending has begun.
    async fn supervise(&self, live: &Live, life: &Life, hold: Hold) {
        let clock = &self.core.clock;
        let lifetime = life.lifetime.map(|lifetime| clock.after(lifetime));
        let (planned, planned_reason) = life
            .plan
            .ending
            .map(|(after, reason)| (clock.after(after), reason))
            .unzip();
        let idle = OptionFuture::from(
            life.idle_timeout
                .map(|limit| idle::watch(self, &live.link, limit)),
        );
        let probing = OptionFuture::from(
            life.probe
                .as_ref()
                .map(|probe| Box::pin(probe::run(self, live, probe))),
        );
        let chores = async {
            let committing = live
                .main
                .blueprint
                .volumes
                .commit_in_background(&live.main.runtime);
            tokio::join!(probing, committing, sampler::run(self, live));
            pending::<Ending>().await
        };
        drop(hold);
        let (ending, _hold) = tokio::select! {
            biased;
            () = self.ending_begun() => return,
            kill = live.runtime.memory_kill() => (kill.into(), None),
            hold = fired(planned) => (Ending::injected(planned_reason.unwrap_or(Reason::PlatformError)), Some(hold)),
            hold = fired(lifetime) => (Ending { injected: life.lifetime_is_injected, ..Ending::new(Reason::Timeout) }, Some(hold)),
            Some(hold) = idle => (Ending::new(Reason::IdleTimeout), Some(hold)),
            () = live.main.runtime.gone() => {
                self.notice_memory_kill(live);
                (Ending::new(Reason::PlatformError).because("its init process died"), None)
            }
            never = chores => (never, None),
        };
        self.end(ending);
    }

    async fn give_grace(&self, main: Option<ProcessHandle>) {
        let delay = self
            .state
            .borrow()
            .delay
            .map(|delay| self.core.clock.after(delay));
        let wait = async {
            if let Some(main) = &main {
                main.signal_group(Signal::INT.as_raw()).await;
            }
            if let Some(delay) = delay {
                self.state.send_modify(|state| state.hold = None);
                let hold = delay.fired().await;
                self.state.send_modify(|state| state.hold = Some(hold));
            } else if main.is_some() {
                drop(tokio::time::timeout(GRACE, self.main.finished()).await);
            }
        };
        self.core.stopping.run_until_cancelled(wait).await;
    }

    /// The one place where a sandbox ends. Its result shows only once all that it leaves is in place.
    async fn finish(self: &Arc<Self>, live: Option<Arc<Live>>, mut ending: Ending) {
        if let Some(live) = &live {
            self.measure();
            self.add_sample();
            live.runtime.kill().await;
            live.link.close();
        }
        self.followers.close();
        self.followers.wait().await;
        self.close_main(&ending).await;
        if let Some(live) = &live {
            self.measure();
            self.commit_volumes(&live.main, &mut ending).await;
        }
        let mut status = self.status();
        status.enter(Phase::Terminated(ending));
        self.save(self.record_with(status.clone())).await;
        self.core.sandboxes.retire(self);
        self.state
            .send_modify(|state| (state.status, state.live, state.hold) = (status, None, None));
        self.core.logs.wake();

        if self.definition.exit_snapshot {
            self.take_exit_snapshot(live.as_deref()).await;
        }
        if let Some(live) = live {
            let _alone = live.file_work.write().await;
            live.runtime.destroy().await;
        }
        self.core.sandboxes.forget_the_spent().await;
    }

    /// For a main process that never ran, or that stood for no command.
    async fn close_main(&self, ending: &Ending) {
        if self.main.outcome().is_some() {
            return;
        }
        let (outcome, complaint) = match (&ending.detail, ending.reason) {
            (Some(detail), Reason::StartFailed) => {
                (Outcome::Code(ending.exit_code), format!("{detail}\n"))
            }
            _ => (Outcome::Interrupted, String::new()),
        };
        self.main.never_ran(outcome, &complaint, &self.space).await;
    }

    /// A container's last commit. No caller waits for its result, so a failure goes into the ending.
    pub(super) async fn commit_volumes(&self, container: &Container, ending: &mut Ending) {
        if let Err(error) = container.blueprint.volumes.commit(&container.runtime).await {
            tracing::error!(
                "the last writes of {} to its volumes are lost: {error}",
                self.id
            );
            ending.add_detail(format!("its last writes to volumes are lost: {error}"));
        }
    }
}
