//! Containers beside the main one. They share its limits, and have their own files and network.

use std::sync::{Arc, OnceLock, Weak};

use sandlot_net::{Attachment, ContainerNetwork, Egress, Layout};
use sandlot_runtime::ProcessHandle;
use tokio::sync::watch;
use tracing::Instrument;

use super::container::{Container, ContainerConfig, Live};
use super::supervisor::{close_main, outcome_of, start_main};
use super::variables::Platform;
use super::{ContainerSpec, Sandbox, until};
use crate::clock::unix_time;
use crate::ids::{self, SidecarId};
use crate::model::{Ending, Event, Lifecycle, Outcome, Reason, Role};
use crate::process::Process;
use crate::record::SidecarRecord;
use crate::{Error, Result};

const MAX_RUNNING: usize = 64;
const MAX_LISTED: usize = 1000;

pub struct Sidecar {
    pub id: SidecarId,
    pub name: String,
    pub(super) main: Arc<Process>,
    container: OnceLock<Weak<Container>>,
    lifecycle: watch::Sender<Lifecycle>,
}

impl Sidecar {
    fn new(id: SidecarId, name: String, main: Process, lifecycle: Lifecycle) -> Self {
        Self {
            id,
            name,
            main: Arc::new(main),
            container: OnceLock::new(),
            lifecycle: watch::Sender::new(lifecycle),
        }
    }

    /// `None` unless it has ended.
    pub(super) fn from_record(record: &SidecarRecord) -> Option<Self> {
        let (id, name) = (record.id.clone(), record.name.clone());
        let lifecycle = Lifecycle::terminated(&record.status)?;
        Some(Self::new(
            id,
            name,
            Process::from_record(&record.main),
            lifecycle,
        ))
    }

    pub(super) fn record(&self) -> SidecarRecord {
        SidecarRecord {
            id: self.id.clone(),
            name: self.name.clone(),
            status: self.lifecycle.borrow().status(),
            main: self.main.record(),
        }
    }

    pub fn result(&self) -> Option<Ending> {
        self.lifecycle.borrow().result().cloned()
    }

    pub async fn ended(&self) {
        until(&self.lifecycle, |it| it.result().map(drop)).await;
    }

    pub async fn terminate(&self) {
        self.stop(Ending::new(Reason::UserTerminated));
        self.ended().await;
    }

    pub(super) fn container(&self) -> Result<Arc<Container>> {
        let container = self.container.get().and_then(Weak::upgrade);
        (container.filter(|_| self.result().is_none()))
            .ok_or_else(|| Error::Conflict(format!("Container '{}' is not running.", self.name)))
    }

    fn apply(&self, event: Event) {
        (self.lifecycle).send_if_modified(|lifecycle| lifecycle.apply(event, unix_time()));
    }

    fn stop(&self, ending: Ending) {
        let delay = None;
        self.apply(Event::Stop { ending, delay });
    }

    async fn ending(&self) -> Ending {
        until(&self.lifecycle, |it| it.ending().cloned()).await
    }
}

/// The sidecars of one sandbox.
pub struct Sidecars<'a> {
    sandbox: &'a Arc<Sandbox>,
}

impl<'a> Sidecars<'a> {
    pub(super) fn new(sandbox: &'a Arc<Sandbox>) -> Self {
        Self { sandbox }
    }

    /// Oldest first.
    pub fn list(&self, include_ended: bool) -> Vec<Arc<Sidecar>> {
        let mut all = self.sandbox.recorder.with_sidecars(|all| all.clone());
        all.retain(|sidecar| include_ended || sidecar.result().is_none());
        all
    }

    pub fn get(&self, id: &SidecarId) -> Result<Arc<Sidecar>> {
        self.sandbox.recorder.sidecar(id)
    }

    /// The latest of that name.
    pub fn named(&self, name: &str, include_ended: bool) -> Result<Arc<Sidecar>> {
        let found = self
            .list(include_ended)
            .into_iter()
            .rfind(|it| it.name == name);
        found.ok_or_else(|| Error::NotFound(format!("Container with name '{name:.80}' not found.")))
    }

    /// Not cancel-safe.
    pub async fn add(
        &self,
        name: String,
        spec: ContainerSpec,
        egress: Egress,
    ) -> Result<Arc<Sidecar>> {
        ids::check_name("container", &name)?;
        if name == "main" {
            return Err(Error::Invalid(
                "The name 'main' is reserved for the Sandbox's own container.".into(),
            ));
        }
        let (sandbox, context) = (self.sandbox, &self.sandbox.context);
        let egress = match sandbox.definition().block_network {
            true => Egress::Blocked,
            false => egress,
        };
        let network = context.network.settings(&egress, false).await?;
        let platform = Platform {
            sandbox_id: &sandbox.id,
            role: &Role::Sidecar,
            cores: Some(sandbox.definition().resources.cpu_reserved()),
            strict: context.config.strict,
        };
        let mut config = ContainerConfig::resolve(context, spec, network, platform).await?;
        let (live, token) = sandbox.live_with_token().await?;
        let id = ids::new("ctr");
        let main = Process::new(
            id.clone().into(),
            &config.argv,
            Some(name.clone()),
            config.mask.clone(),
        );
        let sidecar = Sidecar::new(id.into(), name, main, Lifecycle::starting(unix_time()));
        let sidecar = (sandbox.recorder).with_sidecars(|all| reserve(all, sidecar))?;
        (sandbox.recorder).update(|history| history.differences.extend(&config.differences));

        let created =
            self.create_container(&live, config.take_runtime_spec(), &sidecar.name, egress);
        let (runtime, network) = match created.await {
            Ok(created) => created,
            Err(error) => {
                sidecar.stop(Ending::start_failed(&error));
                finish(sandbox, &sidecar, sidecar.ending().await).await;
                return Err(error);
            }
        };
        let identity = (sidecar.id.clone(), sidecar.name.clone());
        let container = Container::new(runtime, Arc::new(network), config, Some(identity));
        sidecar.container.get_or_init(|| Arc::downgrade(&container));
        let started = start_main(sandbox, &container, &sidecar.main, None).await;
        match &started {
            Ok(_) => sidecar.apply(Event::Started { has_probe: false }),
            Err(error) => sidecar.stop(Ending::start_failed(error)),
        }
        let (owner, supervised) = (sandbox.clone(), sidecar.clone());
        let run = async move {
            supervise(
                &owner,
                &live,
                &supervised,
                &container,
                started.ok().flatten(),
            )
            .await;
            drop(token);
        };
        let span = tracing::debug_span!("sidecar", sandbox = %sandbox.id, name = sidecar.name);
        tokio::spawn(run.instrument(span));
        Ok(sidecar)
    }

    /// With a network namespace of its own, on the bridge that the first sidecar brings.
    async fn create_container(
        &self,
        live: &Live,
        spec: sandlot_runtime::ContainerSpec,
        name: &str,
        egress: Egress,
    ) -> Result<(sandlot_runtime::Container, ContainerNetwork)> {
        let context = &self.sandbox.context;
        let namespace = async {
            context
                .runtime
                .open_empty_network()
                .await
                .map_err(std::io::Error::other)
        };
        let (bridge, name) = (live.network.bridge(namespace).await?, name.to_owned());
        let attachment = Attachment {
            egress,
            layout: Layout::Sidecar { bridge, name },
            faults: super::connection_faults::of(self.sandbox),
            ..Attachment::default()
        };
        let container = live.runtime.add_container(spec).await?;
        let attach = async {
            let (sockets, source) = (container.take_sockets()?, Arc::new(container.clone()));
            Ok(context.network.attach(sockets, source, attachment).await?)
        };
        match attach.await {
            Ok(network) => Ok((container, network)),
            Err(error) => {
                container.kill().await;
                Err(error)
            }
        }
    }
}

fn reserve(sidecars: &mut Vec<Arc<Sidecar>>, new: Sidecar) -> Result<Arc<Sidecar>> {
    let running = || sidecars.iter().filter(|sidecar| sidecar.result().is_none());
    if running().any(|sidecar| sidecar.name == new.name) {
        return Err(Error::AlreadyExists(format!(
            "A container named '{}' already exists in this Sandbox.",
            new.name
        )));
    }
    if running().count() >= MAX_RUNNING || sidecars.len() >= MAX_LISTED {
        return Err(Error::Exhausted(format!(
            "A Sandbox runs at most {MAX_RUNNING} sidecars at once, and {MAX_LISTED} in its life."
        )));
    }
    let new = Arc::new(new);
    sidecars.push(new.clone());
    Ok(new)
}

/// Waits until the sidecar exits or is stopped, and ends it.
async fn supervise(
    sandbox: &Sandbox,
    live: &Live,
    sidecar: &Sidecar,
    container: &Container,
    main: Option<ProcessHandle>,
) {
    let exited = async {
        match &main {
            Some(main) => outcome_of(sandbox, live, main.wait().await),
            None => {
                container.runtime.gone().await;
                Outcome::Interrupted
            }
        }
    };
    let committing = async {
        container
            .commit_in_background(sandbox.has_run.subscribe())
            .await;
        std::future::pending().await
    };
    let outcome = tokio::select! {
        _ = sidecar.ending() => Outcome::Interrupted,
        outcome = exited => outcome,
        never = committing => never,
    };
    sidecar.stop(match outcome {
        Outcome::Interrupted => Ending::new(Reason::UserTerminated),
        outcome => Ending::exit(outcome.exit_code()),
    });
    if main.is_some() {
        sidecar.main.finish(outcome);
    }
    let mut ending = sidecar.ending().await;
    container.runtime.kill().await;
    container.network.close();
    container.commit_at_end(&sandbox.id, &mut ending).await;
    finish(sandbox, sidecar, ending).await;
}

async fn finish(sandbox: &Sandbox, sidecar: &Sidecar, ending: Ending) {
    tracing::debug!(%ending, "ended");
    close_main(sandbox, &sidecar.main, &ending).await;
    sidecar.apply(Event::Finished(ending));
    sandbox.recorder.dirty.set();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sandbox_has_a_thousand_sidecars_in_its_life() {
        let mut sidecars = Vec::new();
        let mut add = || {
            let main = Process::new("main".into(), &[], None, Arc::default());
            let sidecar = Sidecar::new("id".into(), "side".into(), main, Lifecycle::starting(0.0));
            reserve(&mut sidecars, sidecar)
        };
        for _ in 0..1000 {
            let sidecar = add().unwrap();
            sidecar.stop(Ending::exit(0));
            sidecar.apply(Event::Finished(Ending::exit(0)));
        }
        assert!(matches!(add(), Err(Error::Exhausted(text)) if text.contains("1000 in its life")));
    }
}
