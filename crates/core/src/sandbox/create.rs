//! Admits a new sandbox, and hands it to its owner task.

use std::sync::Arc;

use sandlot_net::Egress;
use tracing::Instrument;

use super::container::Blueprint;
use super::owner::{self, Launch};
use super::{Data, Ending, Reason, Sandbox, SandboxSpec, limits};
use crate::faults::{Operation, Target};
use crate::process::Process;
use crate::record::{Definition, History, Phase, Status};
use crate::secrets::Values;
use crate::{Core, Error, Result, ids};

const THREAD_VARIABLES: [&str; 3] = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"];

pub struct Created {
    pub sandbox: Arc<Sandbox>,
    /// For the user who asked.
    pub warnings: Vec<String>,
}

impl Core {
    /// As on Modal, the id exists at once and the sandbox starts afterwards.
    pub async fn create_sandbox(self: &Arc<Self>, spec: SandboxSpec) -> Result<Created> {
        spec.check()?;
        let stops = self.apps.stops();
        let app = self.apps.running(&spec.app_id).await?;
        let app_name = app.title().to_owned();
        let target = Target {
            app: Some(app_name.clone()),
            labels: spec.labels.clone(),
        };
        self.faults.fail_call(Operation::Create, &target)?;
        let network = self
            .network
            .settings(&spec.egress, spec.function_id.is_some())
            .await?;
        let mut blueprint = Blueprint::draw(self, spec.container, network).await?;
        let plan = self.faults.at_create(&target);
        let resources =
            limits::tighten(spec.resources, self.config.enforce_requests, &plan.limits)?;
        let mut warnings = blueprint.image.stand_ins.clone();
        let limits = limits::enforceable(self, &resources, &mut warnings)?;
        let lifetime = spec.timeout.into_iter().chain(plan.limits.timeout).min();

        let threads = resources.cpu_reserved().ceil().max(1.0).to_string();
        let threads = THREAD_VARIABLES
            .iter()
            .filter(|_| !spec.skip_thread_variables)
            .map(|name| (*name, threads.clone()));
        blueprint.fill_in(threads);
        blueprint
            .env
            .extend(identity_variables(&spec.id, &blueprint.image.id));
        if spec.function_id.is_some() {
            blueprint.env.remove("MODAL_SANDBOX_ID");
        }

        let definition = Definition {
            app_id: app.id,
            app_name,
            environment: app.environment,
            image_id: blueprint.image.id.clone(),
            stand_ins: blueprint.image.stand_ins.clone(),
            timeout: lifetime.map(|time| time.as_secs_f64()),
            idle_timeout: spec.idle_timeout.map(|time| time.as_secs_f64()),
            resources,
            block_network: spec.egress == Egress::Blocked,
            exit_snapshot: spec.exit_snapshot,
            function_id: spec.function_id,
            parent: spec.parent,
        };
        let main = Process::new("main".into(), &blueprint.argv, None, blueprint.mask.clone());
        let history = History {
            injected: plan.notes.clone(),
            ..History::default()
        };
        let data = Data {
            labels: spec.labels,
            history,
            ..Data::default()
        };
        let is_held_back = plan.failed_start.is_some() || !plan.delay_start.is_zero();
        let status = Status::new(if is_held_back {
            Phase::Scheduled
        } else {
            Phase::Starting
        });
        let sandbox = Arc::new(Sandbox::new(self, spec.id, definition, main, status, data));
        let record = sandbox.record();

        let launch = Launch {
            blueprint,
            limits,
            egress: spec.egress,
            ports: spec.ports,
            before_start: spec.before_start,
        };
        let life = owner::Life {
            lifetime_is_injected: lifetime != spec.timeout,
            memory_limit_is_injected: plan.limits.memory.is_some()
                && plan.limits.memory == resources.memory_limit,
            lifetime,
            idle_timeout: spec.idle_timeout,
            probe: spec.probe,
            plan,
        };
        let owner = owner::run(sandbox.clone(), launch, life, self.clock.hold());
        let owner = self
            .owners
            .track_future(owner.instrument(tracing::info_span!("sandbox", id = sandbox.id)));
        self.sandboxes.admit(&sandbox, self.config.max_sandboxes)?;
        tokio::spawn(owner);
        sandbox.save(record).await;
        // A stop that came between the look at the app and the admission has missed this one.
        if self.apps.stops() != stops
            && let Err(Error::Conflict(_)) = self.apps.running(&spec.app_id).await
        {
            sandbox.end(Ending::new(Reason::AppStopped));
        }
        Ok(Created { sandbox, warnings })
    }
}

/// The variables that Modal reserves.
pub(super) fn identity_variables(sandbox_id: &str, image_id: &str) -> Values {
    let variables = [
        ("MODAL_SANDBOX_ID", sandbox_id),
        ("MODAL_TASK_ID", &ids::task_of(sandbox_id)),
        ("MODAL_IMAGE_ID", image_id),
        ("MODAL_REGION", "local"),
        ("MODAL_CLOUD_PROVIDER", "CLOUD_PROVIDER_UNSPECIFIED"),
    ];
    variables
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .collect()
}
