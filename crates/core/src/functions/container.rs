//! A function's container: a sandbox that runs the SDK's entrypoint, and takes inputs from a pool.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use sandlot_net::ContainerNetwork;
use tokio_util::sync::CancellationToken;

use super::schedule::{Schedule, State, Worker};
use super::{Function, Functions, Input, Outcome, Pool, sdk};
use crate::clock::{Moment, fired};
use crate::ids::SandboxId;
use crate::model::{Ending, Parent, Reason, Role};
use crate::sandbox::{Sandbox, SandboxSpec};
use crate::secrets::Values;
use crate::{Error, Result};

const ARGUMENTS_PATH: &str = "/__modal/container-arguments";
/// What keeps a sandbox from being made, such as a full daemon, often passes.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(300);
const STDERR_LINES: usize = 10;

#[derive(Clone)]
pub struct Container {
    pub sandbox_id: String,
    /// The definition that it was started from.
    pub function: Arc<Function>,
    /// Cancelled once its sandbox has ended.
    pub ended: CancellationToken,
    pub(super) functions: Arc<Functions>,
    pub(super) pool: Arc<Pool>,
}

impl Container {
    /// What the sandboxes that it creates record of it.
    pub fn as_parent(&self) -> Parent {
        Parent {
            sandbox_id: self.sandbox_id.as_str().into(),
            block_network: self.function.block_network,
        }
    }

    /// Asked again before it has answered, it gets the same one. `None` tells it to exit.
    pub async fn next_input(&self) -> Option<Input> {
        self.tell(Schedule::ready);
        let next = |worker: &Worker| match &worker.state {
            State::Busy(job) => Some(Some(job.input.clone())),
            State::Leaving => Some(None),
            State::Starting | State::Idle => None,
        };
        self.until(next).await.flatten()
    }

    pub fn input(&self) -> Option<Input> {
        let mut schedule = self.pool.0.lock();
        Some(schedule.worker(&self.sandbox_id)?.job()?.input.clone())
    }

    /// Waits until it holds an input that was cancelled, and gives its id.
    pub async fn cancelled_input(&self) -> Option<String> {
        self.until(|worker| {
            Some(
                worker
                    .job()
                    .filter(|job| job.is_cancelled)?
                    .input
                    .id
                    .clone(),
            )
        })
        .await
    }

    pub fn answer(&self, input_id: &str, outcome: Outcome) {
        self.tell(|schedule, id, now| schedule.answered(id, input_id, outcome, now));
    }

    pub fn import_failed(&self, outcome: Outcome) {
        self.tell(|schedule, id, now| schedule.import_failed(id, outcome, now));
    }

    /// It has asked for the result of a call, which may need a container of this same function.
    pub fn begin_to_wait(&self) {
        self.tell(|schedule, id, _| schedule.worker(id).map(Worker::begin_to_wait));
    }

    /// It finishes its input, and takes no more.
    pub fn retire(&self) {
        self.tell(|schedule, id, now| schedule.worker(id).map(|worker| worker.retire(now)));
    }

    fn tell<T>(&self, event: impl FnOnce(&mut Schedule, &str, Moment) -> T) -> T {
        self.pool.change(&self.functions, |schedule, now| {
            event(schedule, &self.sandbox_id, now)
        })
    }

    /// `None` once the container is gone.
    async fn until<T>(&self, pick: impl Fn(&Worker) -> Option<T>) -> Option<T> {
        loop {
            let mut news = {
                let mut schedule = self.pool.0.lock();
                let worker = schedule.worker(&self.sandbox_id)?;
                if let Some(found) = pick(worker) {
                    return Some(found);
                }
                worker.news.subscribe()
            };
            news.changed().await.ok()?;
        }
    }

    /// The container's whole life.
    pub(super) async fn run(self) {
        let cause = match Box::pin(self.launch()).await {
            Ok(sandbox) => {
                self.tell(Schedule::launched);
                let ending = self.supervise(&sandbox).await;
                cause_of(&sandbox, &ending)
            }
            Err(error) => {
                tokio::time::sleep(PAUSE_AFTER_REFUSAL).await;
                error.to_string()
            }
        };
        self.ended.cancel();
        self.tell(|schedule, id, _| schedule.gone(id, &cause));
    }

    async fn launch(&self) -> Result<Arc<Sandbox>> {
        let (functions, function) = (&self.functions, &self.function);
        let api = functions.api()?;
        let (mut spec, arguments) = api
            .describe(function, &SandboxId::parse(&self.sandbox_id).task_id())
            .await?;
        let image = functions.images.get(&function.image_id).await?;
        let mut variables = Values::from_iter(image.config.env.clone());
        variables.extend(functions.network.settings(&spec.egress, true).await?.env);
        variables.extend(
            functions
                .secrets
                .resolve(spec.container.variables.clone())
                .await?
                .values,
        );
        let environment = functions.apps.running(&function.app_id).await?.environment;

        let container = &mut spec.container;
        container
            .mount_ids
            .retain(|id| *id != function.sdk_mount_id);
        container.command = ["python", "-u", "-m", "modal._container_entrypoint"]
            .map(String::from)
            .into();
        container.workdir = Some(image.config.workdir.clone().unwrap_or("/root".into()));
        container.files.push((ARGUMENTS_PATH.into(), arguments));
        sdk::add_to(container, &image, sdk::prepare(functions, function).await?);
        spec.labels
            .tags
            .insert("function".into(), function.name.clone());

        let (this, server) = (self.clone(), api.clone());
        let before_start = move |link: Arc<ContainerNetwork>| async move {
            let listener = link.listen_inside().await?;
            let address = listener
                .local_addr()
                .map_err(Error::during("listening inside the container"))?;
            let mut own = extended_lists(&variables);
            own.extend(
                [
                    ("MODAL_SERVER_URL", format!("http://{address}")),
                    ("MODAL_IS_REMOTE", "1".into()),
                    ("MODAL_CONTAINER_ARGUMENTS_PATH", ARGUMENTS_PATH.into()),
                    ("MODAL_ENVIRONMENT", environment),
                    ("MODAL_IMAGE_ID", this.function.image_id.clone()),
                ]
                .map(|(name, value)| (name.to_owned(), value)),
            );
            server.serve(listener, this);
            Ok(own)
        };
        let spec = SandboxSpec {
            id: self.sandbox_id.as_str().into(),
            app_id: function.app_id.as_str().into(),
            role: Role::Function(function.id.as_str().into()),
            before_start: Some(Box::new(|link| before_start(link).boxed())),
            ..spec
        };
        let created = functions.sandboxes.create(spec).await?;
        // Whoever built the image has been told of its stand-ins.
        let warnings = created
            .warnings
            .iter()
            .filter(|text| !image.stand_ins.contains(text));
        warnings.for_each(|text| api.warn(text));
        Ok(created.sandbox)
    }

    /// Ends the sandbox at the deadline that the schedule has for it, and returns once it has ended.
    async fn supervise(&self, sandbox: &Sandbox) -> Ending {
        let mut deadline = None;
        loop {
            let timer = deadline.map(|deadline| self.functions.clock.at(deadline));
            let moved =
                self.until(move |worker| (worker.deadline != deadline).then_some(worker.deadline));
            tokio::select! {
                biased;
                ending = sandbox.ended() => return ending,
                Some(new) = moved => deadline = new,
                _hold = fired(timer) => {
                    if let Some(ending) = self.tell(Schedule::expire) {
                        sandbox.end(ending);
                    }
                }
            }
        }
    }
}

/// The variables that are lists, with what the entrypoint needs put before what the user gave.
fn extended_lists(given: &Values) -> Values {
    let proxy_exemptions = given.get("no_proxy").or(given.get("NO_PROXY"));
    let lists = [
        ("PYTHONPATH", "/pkg/:/root/", ":", given.get("PYTHONPATH")),
        ("no_proxy", "127.0.0.1", ",", proxy_exemptions),
    ];
    let has_proxy = given
        .keys()
        .any(|name| name.to_ascii_lowercase().ends_with("_proxy"));
    let mut extended = Values::new();
    for (name, own, separator, before) in lists {
        let list = match before.map(String::as_str) {
            _ if name == "no_proxy" && !has_proxy => continue,
            // It means every host only while it stands alone.
            Some("*") => continue,
            None | Some("") => own.to_owned(),
            Some(before) => [own, before].join(separator),
        };
        extended.insert(name.to_owned(), list);
    }
    extended
}

fn cause_of(sandbox: &Sandbox, ending: &Ending) -> String {
    let mut cause = format!("{ending} See `sandlot explain {}`.", sandbox.id);
    let stderr = sandbox.record().main.stderr.end;
    let lines: Vec<_> = stderr.lines().collect();
    if ending.reason == Reason::Failed && !lines.is_empty() {
        cause += " Its last output:\n";
        cause += &lines[lines.len().saturating_sub(STDERR_LINES)..].join("\n");
    }
    cause
}
