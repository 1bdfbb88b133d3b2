//! The OCI bundle from which runsc starts the guest.

use std::fs;

use rustix::thread::CapabilitySet;
use serde_json::{Value, json};

use super::{CGROUP, GUEST_CGROUP, GUEST_HUB, HUB, ROOT};
use crate::container::confine;
use crate::failure::{Result, Step};
use crate::protocol::{Gvisor, Setup};
use crate::{GUEST_INIT, TOOL_DIRECTORY, TOOL_NAME};

/// The bundle is runsc's root folder.
pub fn write(setup: &Setup, gvisor: &Gvisor) -> Result<()> {
    let spec = json!({
        "ociVersion": "1.0.2",
        "hostname": setup.hostname,
        "root": {"path": format!("/{ROOT}")},
        "process": process(gvisor),
        "mounts": mounts(),
        "linux": {
            "namespaces": (["pid", "mount", "ipc", "uts"].map(|kind| json!({"type": kind}))),
        },
    });
    fs::write("/config.json", spec.to_string()).step("writing runsc's bundle")
}

fn process(gvisor: &Gvisor) -> Value {
    let capabilities = confine::KEPT | CapabilitySet::SYS_ADMIN;
    let capabilities = capabilities
        .iter_names()
        .map(|(name, _)| format!("CAP_{name}"));
    let capabilities: Vec<_> = capabilities.collect();
    // gVisor crashes where a cgroup refuses it a thread, so it counts processes itself. One is init.
    let limit = |count: u64| json!({"type": "RLIMIT_NPROC", "soft": count + 1, "hard": count + 1});
    json!({
        "args": [format!("/{TOOL_DIRECTORY}/{TOOL_NAME}"), GUEST_INIT],
        // Without it, runsc reads the image's /etc/passwd.
        "env": ["HOME=/"],
        "cwd": "/",
        "user": {"uid": 0, "gid": 0},
        "capabilities": {
            "bounding": capabilities,
            "effective": capabilities,
            "permitted": capabilities,
        },
        "rlimits": Vec::from_iter(gvisor.processes.map(limit)),
    })
}

/// runsc adds /proc, /sys, /dev and /dev/pts.
fn mounts() -> Value {
    let bind = |source: &str, destination: &str| {
        json!({
            "type": "bind",
            "source": format!("/{source}"),
            "destination": format!("/{destination}"),
            "options": ["rbind", "rslave"],
        })
    };
    json!([
        {"type": "tmpfs", "source": "shm", "destination": "/dev/shm", "options": ["mode=1777"]},
        bind(HUB, GUEST_HUB),
        bind(CGROUP, GUEST_CGROUP),
    ])
}
