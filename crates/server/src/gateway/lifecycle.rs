//! Creating a sandbox, asking after it, and ending it.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use sandlot_core::faults::Operation;
use sandlot_core::ids::SandboxId;
use sandlot_core::model::{CORES, Ending, LIFETIME_SECONDS, Reason, Resources};
use sandlot_core::sandbox::{ContainerSpec, DEFAULT_LIFETIME, Sandbox, SandboxSpec};
use sandlot_core::store::Creation;
use sandlot_core::{Core, Error};
use sandlot_image::Image;
use sandlot_net::Egress;
use sandlot_runtime::{GpuRequest, RuntimeRequest};
use serde::Deserialize;
use serde_json::{Value, json};

use super::body::Body;
use crate::http_error::{HttpError, HttpResult};
use crate::{Server, warn_once};

const APP: &str = "sandlot-gateway";
const DEFAULT_IMAGE: &str = "python:3.11-slim";

/// As in the SDK: a request, or a request and a limit.
#[derive(Clone, Copy, Deserialize)]
#[serde(untagged)]
enum Amount {
    Request(f64),
    Limited(f64, f64),
}

impl Amount {
    fn all(self, holds: impl Fn(f64) -> bool) -> bool {
        holds(self.request()) && self.limit().is_none_or(holds)
    }

    fn request(self) -> f64 {
        let (Self::Request(request) | Self::Limited(request, _)) = self;
        request
    }

    fn limit(self) -> Option<f64> {
        match self {
            Self::Request(_) => None,
            Self::Limited(_, limit) => Some(limit),
        }
    }
}

pub(super) async fn create(
    State(server): State<Arc<Server>>,
    mut body: Body,
) -> HttpResult<Json<Value>> {
    let core = &server.core;
    let image: Option<String> = body.optional("image", "a string, such as \"debian:bookworm\"")?;
    let lifetime = body.optional_if(
        "timeout",
        "a whole number of seconds from 10 to 86400",
        |seconds: &f64| seconds.fract() == 0.0 && LIFETIME_SECONDS.contains(&(*seconds as u64)),
    )?;
    let resources = resources(&mut body)?;
    let egress = match body.optional("block_network", "true or false")? {
        Some(true) => Egress::Blocked,
        _ => Egress::default(),
    };
    let gpu: Option<String> = body.optional("gpu", "a string")?;
    body.finish()?;
    let gpus = Vec::from_iter(
        gpu.filter(|gpu| !gpu.is_empty())
            .map(|gpu| gpus(core, &gpu))
            .transpose()?,
    );

    let image = obtain(core, image.unwrap_or_else(|| DEFAULT_IMAGE.into())).await?;
    let spec = SandboxSpec {
        id: SandboxId::ulid(),
        app_id: core
            .apps()
            .lookup("", APP, Creation::IfMissing)
            .await?
            .id
            .into(),
        container: ContainerSpec {
            image_id: image.id.clone(),
            without_main_process: true,
            ..Default::default()
        },
        resources,
        timeout: Some(lifetime.map_or(DEFAULT_LIFETIME, Duration::from_secs_f64)),
        egress,
        runtime: RuntimeRequest {
            gpus,
            ..Default::default()
        },
        ..Default::default()
    };
    let created = core.sandboxes().create(spec).await?;
    created
        .warnings
        .into_iter()
        .for_each(|warning| warn_once(&warning));
    Ok(Json(json!({"sandbox_id": created.sandbox.id})))
}

fn resources(body: &mut Body) -> HttpResult<Resources> {
    let cpu = body.optional_if(
        "cpu",
        "a number of cores from 0.01 to 1024, or a pair [request, limit]",
        |cpu: &Amount| cpu.all(|cores| CORES.contains(&cores)),
    )?;
    let memory = body.optional_if(
        "memory",
        "a whole number of MiB from 1 to 16777216, or a pair [request, limit]",
        |memory: &Amount| {
            memory.all(|mib| mib.fract() == 0.0 && (1.0..=16_777_216.0).contains(&mib))
        },
    )?;
    let bytes = |mib| (mib as u64) << 20;
    Ok(Resources {
        cpu_request: cpu.map(Amount::request),
        cpu_limit: cpu.and_then(Amount::limit),
        memory_request: memory.map(Amount::request).map(bytes),
        memory_limit: memory.and_then(Amount::limit).map(bytes),
    })
}

/// A pull outlives its request, so that a client with a short timeout succeeds on a later try.
async fn obtain(core: &Arc<Core>, name: String) -> HttpResult<Image> {
    let core = core.clone();
    let pull = async move {
        core.stopping()
            .run_until_cancelled(core.builds().resolve(&name, false))
            .await
    };
    let pulled = tokio::spawn(pull).await.map_err(Error::from)?;
    let pulled = pulled.ok_or_else(|| Error::Failed("The sandlot daemon is stopping.".into()))?;
    pulled.map_err(|error| match error {
        // To a client, 404 means that its sandbox has gone.
        Error::NotFound(text) => HttpError::invalid(text),
        other => other.into(),
    })
}

async fn named(server: &Server, mut body: Body) -> HttpResult<Arc<Sandbox>> {
    let id = body.sandbox_id()?;
    body.finish()?;
    Ok(server.core.sandboxes().get(&id).await?)
}

pub(super) async fn status(
    State(server): State<Arc<Server>>,
    body: Body,
) -> HttpResult<Json<Value>> {
    let sandbox = named(&server, body).await?;
    let reason = sandbox.status().result().map(|ending| ending.reason);
    let status = if reason.is_some() {
        "terminated"
    } else {
        "running"
    };
    Ok(Json(
        json!({"sandbox_id": sandbox.id, "status": status, "termination_reason": reason}),
    ))
}

pub(super) async fn terminate(
    State(server): State<Arc<Server>>,
    body: Body,
) -> HttpResult<Json<Value>> {
    let sandbox = named(&server, body).await?;
    sandbox.fail_call(Operation::Terminate)?;
    sandbox.end(Ending::new(Reason::UserTerminated));
    sandbox.ended().await;
    Ok(Json(json!({"status": "terminated"})))
}

/// Reads `T4` or `T4:2`.
fn gpus(core: &sandlot_core::Core, asked: &str) -> Result<GpuRequest, Error> {
    if core.config().runtime.gpus.is_empty() {
        if !core.config().ignore_gpu {
            return Err(Error::Unsupported(
                "sandlot was lent no GPU. Start it with --gpu to lend one, or with --ignore-gpu to run without one.".into(),
            ));
        }
        warn_once("`gpu` has no effect: this sandlot daemon runs with --ignore-gpu.");
    }
    let (kind, count) = asked.split_once(':').unwrap_or((asked, "1"));
    let count = count.parse().ok().filter(|count| *count > 0);
    Ok(GpuRequest {
        kind: kind.to_owned(),
        count: count
            .ok_or_else(|| Error::Invalid("`gpu` must be like T4, or T4:2 for two.".into()))?,
    })
}
