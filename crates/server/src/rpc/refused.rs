//! The features of Modal's API that sandlot does not serve, with what to use instead.

use crate::grpc::Rpcs;

pub(super) fn register(rpcs: &mut Rpcs) {
    rpcs.refuse(
        &["ContainerExec"],
        "`modal container exec` and `modal shell ID` of SDK 1.3. Use the command of 1.4.3 or later",
    );
    rpcs.refuse(
        &["Sx"],
        "persistent Sandboxes. Use an ordinary one, and snapshot_filesystem() to keep its files",
    );
    rpcs.refuse(
        &["SandboxSnapshot", "SandboxRestore", "TaskSnapshotMemory"],
        "memory snapshots. Use snapshot_filesystem()",
    );
    rpcs.refuse(&["Proxy"], "proxies. Leave proxy= out");
    rpcs.refuse(&["SharedVolume"], "network file systems. Use a Volume");
    rpcs.refuse(
        &["Tunnel"],
        "modal.forward. Open the port with encrypted_ports= on a Sandbox",
    );
    rpcs.refuse(
        &["TokenFlow"],
        "logging in. `sandlot run` and `sandlot env` set the token",
    );
}
