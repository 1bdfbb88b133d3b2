//! Modal's RPCs. Each handler decodes, calls the core and encodes; V1 and V2 share theirs.

mod apps;
mod create;
mod decode;
mod dicts;
mod egress;
mod encode;
mod exec;
mod files;
pub(crate) mod functions;
mod images;
mod lifecycle;
mod logs;
mod lookup;
mod mounts;
mod network;
mod queues;
mod refused;
mod runtime;
mod secrets;
mod sidecars;
mod streams;
mod usage;
mod volume_files;
mod volumes;
mod workspace;

use crate::grpc::Rpcs;

pub(crate) fn all() -> Rpcs {
    let mut rpcs = Rpcs::default();
    apps::register(&mut rpcs);
    create::register(&mut rpcs);
    dicts::register(&mut rpcs);
    exec::register(&mut rpcs);
    files::register(&mut rpcs);
    functions::register(&mut rpcs);
    images::register(&mut rpcs);
    lifecycle::register(&mut rpcs);
    logs::register(&mut rpcs);
    lookup::register(&mut rpcs);
    mounts::register(&mut rpcs);
    network::register(&mut rpcs);
    queues::register(&mut rpcs);
    refused::register(&mut rpcs);
    secrets::register(&mut rpcs);
    sidecars::register(&mut rpcs);
    streams::register(&mut rpcs);
    usage::register(&mut rpcs);
    volume_files::register(&mut rpcs);
    volumes::register(&mut rpcs);
    workspace::register(&mut rpcs);
    crate::control::register(&mut rpcs);
    crate::inspect::register(&mut rpcs);
    rpcs
}
