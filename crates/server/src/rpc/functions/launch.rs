//! What a function's container is started with, and its own way to the API.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Weak};

use futures::FutureExt;
use futures::future::BoxFuture;
use prost::Message;
use sandlot_core::functions::{self, Api, Container};
use sandlot_core::sandbox::{ContainerSpec, SandboxSpec};
use sandlot_core::{Core, Error, Result};
use sandlot_net::Egress;
use sandlot_proto::client::object::HandleMetadataOneof;
use sandlot_proto::client::{AppLayout, ContainerArguments, Function, Object};
use tokio::net::TcpListener;

use super::define::metadata;
use crate::grpc::Caller;
use crate::rpc::decode;
use crate::{Server, transport};

pub(crate) struct Launcher(pub Weak<Server>);

impl Api for Launcher {
    fn describe<'a>(
        &'a self,
        function: &'a functions::Function,
        task_id: &'a str,
    ) -> BoxFuture<'a, Result<(SandboxSpec, Vec<u8>)>> {
        async move {
            let server = self.0.upgrade();
            let server =
                server.ok_or_else(|| Error::Conflict("The sandlot daemon is stopping.".into()))?;
            let definition = definition_of(function)?;
            let spec = sandbox(definition.clone());
            let arguments = arguments(&server.core, function, definition, task_id).await?;
            Ok((spec, arguments.encode_to_vec()))
        }
        .boxed()
    }

    fn serve(&self, listener: TcpListener, container: Container) {
        if let Some(server) = self.0.upgrade() {
            let ended = container.ended.clone();
            tokio::spawn(transport::serve(
                listener,
                server,
                Caller::Container(Arc::new(container)),
                ended,
            ));
        }
    }

    fn warn(&self, text: &str) {
        crate::warn_once(text);
    }
}

/// The ids of all that deployed functions are started with, which pruning must spare.
pub async fn needs_of_deployed_apps(core: &Core) -> Result<HashSet<String>> {
    let mut ids = HashSet::new();
    for (function, images) in core.functions().deployed_functions().await? {
        let definition = definition_of(&function)?;
        let objects = definition.object_dependencies.into_iter();
        ids.extend(images);
        ids.extend(definition.mount_ids);
        ids.extend(objects.map(|object| object.object_id));
    }
    Ok(ids)
}

fn definition_of(function: &functions::Function) -> Result<Function> {
    Function::decode(function.wire.clone())
        .map_err(Error::during("reading a function's definition"))
}

fn sandbox(definition: Function) -> SandboxSpec {
    let resources = definition.resources.unwrap_or_default();
    SandboxSpec {
        resources: decode::resources(&resources),
        skip_thread_variables: resources.skip_num_threads_env_vars,
        egress: if definition.block_network {
            Egress::Blocked
        } else {
            Egress::default()
        },
        container: ContainerSpec {
            mount_ids: definition.mount_ids,
            volumes: decode::volume_mounts(definition.volume_mounts),
            variables: decode::variables(definition.secret_ids, BTreeMap::new(), Vec::new()),
            ..Default::default()
        },
        ..Default::default()
    }
}

async fn arguments(
    core: &Arc<Core>,
    function: &functions::Function,
    definition: Function,
    task_id: &str,
) -> Result<ContainerArguments> {
    let app = core.apps().running(&function.app_id).await?;
    // The entrypoint looks up each dependency's id here, and needs nothing more of it.
    let mut objects: BTreeMap<_, _> = definition
        .object_dependencies
        .iter()
        .map(|each| (each.object_id.clone(), None))
        .collect();
    for id in app.body.functions.values() {
        let sibling = core.functions().function(id).await?;
        let handle = metadata(&app.id, &definition_of(&sibling)?);
        objects.insert(
            id.clone(),
            Some(HandleMetadataOneof::FunctionHandleMetadata(handle)),
        );
    }
    let object = |(object_id, handle_metadata_oneof)| Object {
        object_id,
        handle_metadata_oneof,
    };
    Ok(ContainerArguments {
        task_id: task_id.to_owned(),
        function_id: function.id.clone(),
        function_def: Some(definition),
        app_id: app.id,
        environment_name: app.environment,
        app_layout: Some(AppLayout {
            objects: objects.into_iter().map(object).collect(),
            function_ids: app.body.functions,
            ..Default::default()
        }),
    })
}
