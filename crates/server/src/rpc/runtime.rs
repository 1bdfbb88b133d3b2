//! What a definition asks of the runtime: its kind, Docker, and GPUs.

use sandlot_proto::client::{GpuConfig, Resources};
use sandlot_runtime::{GpuRequest, Requested, RuntimeRequest};

/// `ranked` goes before the GPU in `resources`.
pub(crate) fn request(
    runtime: &str,
    resources: Option<&Resources>,
    ranked: &[GpuConfig],
) -> RuntimeRequest {
    let runtime = match runtime {
        "" => Requested::Default,
        "gvisor" => Requested::Gvisor,
        "vm" => Requested::Vm("runtime=\"vm\""),
        _ => Requested::Unknown,
    };
    RuntimeRequest {
        runtime,
        docker: None,
        gpus: gpus(resources, ranked),
    }
}

fn gpus(resources: Option<&Resources>, ranked: &[GpuConfig]) -> Vec<GpuRequest> {
    let single = resources.and_then(|it| it.gpu_config.as_ref());
    let configs = ranked.iter().chain(single);
    let asked = configs.filter(|gpu| gpu.count > 0 || !gpu.gpu_type.is_empty());
    let request = |gpu: &GpuConfig| GpuRequest {
        kind: gpu.gpu_type.clone(),
        count: gpu.count.max(1),
    };
    asked.map(request).collect()
}

/// Returns whether `name` is an experimental option for the runtime.
pub(super) fn apply_option(request: &mut RuntimeRequest, name: &str) -> bool {
    match name {
        "vm_runtime" => request.runtime = Requested::Vm("vm_runtime"),
        "enable_docker" | "enable_docker_in_gvisor" => request.docker = Some(name.to_owned()),
        _ => return false,
    }
    true
}
