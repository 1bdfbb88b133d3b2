//! From a request to a sandbox that has its place in the table, and a supervisor.

use std::sync::Arc;

use sandlot_net::{Egress, TunnelGroup};
use sandlot_parity::Difference;
use sandlot_runtime::{Backend, Choice, Limit, RuntimeRequest};
use tracing::Instrument;

use super::container::ContainerConfig;
use super::recorder::{Identity, Recorder};
use super::supervisor::{Launch, Supervisor, Triggers};
use super::table::Table;
use super::variables::Platform;
use super::{Context, Sandbox, SandboxSpec, limits};
use crate::apps::{App, AppState};
use crate::clock::unix_time;
use crate::faults::{Operation, Plan, Target};
use crate::model::{Definition, Ending, Lifecycle, Reason, Role};
use crate::process::Process;
use crate::record::History;
use crate::store::Object;
use crate::{Error, Result};

pub struct Created {
    pub sandbox: Arc<Sandbox>,
    /// For the user who asked.
    pub warnings: Vec<String>,
}

pub(super) async fn create(
    context: &Arc<Context>,
    table: &Arc<Table>,
    mut spec: SandboxSpec,
) -> Result<Created> {
    spec.check()?;
    let (apps, app_id, is_internal) = (&context.apps, spec.app_id.clone(), spec.role.is_internal());
    let stops = apps.stops();
    let app = match is_internal {
        true => apps.get(&app_id).await.ok(),
        false => Some(apps.running(&app_id).await?),
    };
    let target = Target {
        app: app.as_ref().map(|app| app.title().to_owned()),
        labels: spec.labels.clone(),
        number: None,
    };
    if !is_internal {
        context.faults.fail_call(Operation::Create, &target)?;
    }
    let is_function = spec.role.function_id().is_some();
    let network = context.network.settings(&spec.egress, is_function).await?;
    let platform = Platform {
        sandbox_id: &spec.id,
        role: &spec.role,
        cores: (!spec.skip_thread_variables).then(|| spec.resources.cpu_reserved()),
        strict: context.config.strict,
    };
    let container = std::mem::take(&mut spec.container);
    let mut container = ContainerConfig::resolve(context, container, network, platform).await?;
    if let (Some(_), Some(app)) = (&spec.labels.name, &app) {
        container.differences.extend(check_naming(context, app)?);
    }
    let created = admit(context, table, spec, container, app.as_ref(), &target)?;
    created.sandbox.save().await;
    // A stop that came between the look at the app and the admission has missed this sandbox.
    if !is_internal
        && apps.stops() != stops
        && let Err(Error::Conflict(_)) = apps.running(&app_id).await
    {
        created.sandbox.end(Ending::new(Reason::AppStopped));
    }
    Ok(created)
}

/// Modal documents that only a deployed app can have named sandboxes.
pub(super) fn check_naming(context: &Context, app: &Object<App>) -> Result<Option<Difference>> {
    let difference = Difference::NamedSandboxNeedsDeployedApp;
    match app.body.state {
        AppState::Deployed => Ok(None),
        _ if context.config.strict => Err(Error::Invalid(difference.on_modal().into())),
        _ => Ok(Some(difference)),
    }
}

/// An app's functions reach the tunnels of the sandboxes that any of them has created.
fn tunnel_group(table: &Table, spec: &SandboxSpec) -> TunnelGroup {
    let parent = (spec.parent.as_ref()).and_then(|parent| table.get(&parent.sandbox_id));
    match parent {
        _ if spec.role.function_id().is_some() => TunnelGroup::Client(spec.app_id.to_string()),
        Some(parent) => TunnelGroup::Server(parent.definition().app_id.to_string()),
        None => TunnelGroup::None,
    }
}

pub(super) fn choose_runtime(context: &Context, mut request: RuntimeRequest) -> Result<Choice> {
    if context.config.ignore_gpu && context.config.runtime.gpus.is_empty() {
        request.gpus.clear();
    }
    Ok(context.runtime.choose(&request)?)
}

/// Consults the fault rules last, so that a create which is refused uses none of them up.
fn admit(
    context: &Arc<Context>,
    table: &Arc<Table>,
    spec: SandboxSpec,
    container: ContainerConfig,
    app: Option<&Object<App>>,
    target: &Target,
) -> Result<Created> {
    let mut choice = choose_runtime(context, spec.runtime.clone())?;
    // A build that a container asked for gets no nearer to the host's kernel than that container.
    if spec.role == Role::BuildStep && spec.parent.is_none() {
        choice.backend = Backend::Container;
    }
    let asked = limits::requested(spec.resources, context.config.enforce_requests)?;
    let bounds_for = |resources| match spec.role.is_internal() {
        true => limits::internal(context, spec.parent.is_some()),
        false => limits::enforceable(context, resources),
    };
    bounds_for(asked)?;
    // The vacancy holds the table's lock.
    let tunnel_group = tunnel_group(table, &spec);
    let name = spec.labels.name.as_deref();
    let vacancy = table.reserve(&spec.app_id, name, &spec.role)?;
    let plan = match spec.role.is_internal() {
        true => Plan::default(),
        false => context
            .faults
            .at_create(target, (spec.role == Role::User).then_some(&spec.id)),
    };
    let bounds = bounds_for(limits::tightened(asked, &plan.limits))?;
    let lifetime = spec.timeout.into_iter().chain(plan.limits.timeout).min();

    let definition = Definition {
        app_id: spec.app_id,
        app_name: target.app.clone().unwrap_or_default(),
        environment: app.map(|app| app.environment.clone()).unwrap_or_default(),
        image_id: container.image.id.clone(),
        stand_ins: container.image.stand_ins.clone(),
        workdir: Some(container.workdir.clone()),
        timeout: lifetime.map(|time| time.as_secs_f64()),
        idle_timeout: spec.idle_timeout.map(|time| time.as_secs_f64()),
        resources: bounds.resources,
        is_measured: context.runtime.check_limit(Limit::Memory).is_ok(),
        block_network: spec.egress == Egress::Blocked,
        exit_snapshot: spec.exit_snapshot,
        role: spec.role,
        runtime: choice.backend.name().to_owned(),
        parent: spec.parent,
    };
    let warnings = [
        definition.stand_ins.clone(),
        choice.warnings,
        bounds.warnings,
    ]
    .concat();
    let history = History {
        injected: plan.notes.clone(),
        differences: container.differences.iter().copied().collect(),
        ..History::default()
    };
    let identity = Identity {
        id: spec.id,
        daemon: context.daemon.clone(),
        created_at: unix_time(),
        definition,
    };
    let is_delayed = plan.failed_start.is_some() || !plan.delay_start.is_zero();
    let lease = (choice.gpus > 0 && !is_delayed)
        .then(|| context.runtime.gpus().try_lease(choice.gpus))
        .flatten();
    let lifecycle = match is_delayed || choice.gpus > 0 && lease.is_none() {
        true => Lifecycle::scheduled(identity.created_at),
        false => Lifecycle::starting(identity.created_at),
    };
    let lifecycle = lifecycle.with_exit_grace(spec.exit_grace);
    let main = Process::new("main".into(), &container.argv, None, container.mask.clone());
    let recorder = Recorder::new(identity, spec.labels, history, main);
    let mut sandbox = Sandbox::new(context, recorder, lifecycle);
    sandbox.number = plan.number;
    let sandbox = Arc::new(sandbox);

    let (taps, changes) = spec.step.map(|step| (step.taps, step.changes)).unzip();
    let launch = Launch {
        taps,
        container,
        backend: choice.backend,
        limits: bounds.limits,
        egress: spec.egress,
        tunnel_group,
        ports: spec.ports,
        before_start: spec.before_start,
    };
    let triggers = Triggers {
        lifetime_is_injected: lifetime != spec.timeout,
        memory_limit_is_injected: plan.limits.memory.is_some()
            && plan.limits.memory == bounds.resources.memory_limit,
        lifetime,
        idle_timeout: spec.idle_timeout,
        probe: spec.probe,
        gpus: choice.gpus,
        plan,
    };
    let supervisor = Supervisor::new(sandbox.clone(), table.clone(), triggers, lease, changes);
    let span = tracing::info_span!(parent: None, "sandbox", id = %sandbox.id);
    let run = supervisor.run(Box::new(launch), context.clock.hold());
    vacancy.fill(&sandbox, run.instrument(span));
    Ok(Created { sandbox, warnings })
}
