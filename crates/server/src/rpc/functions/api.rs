//! The server's side of [`Api`]: the wire formats of functions, and the listeners to serve.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use sandlot_core::Result;
use sandlot_core::functions::{Api, Container, Endpoint, Function, Settings};
use sandlot_net::EndpointListener;
use sandlot_proto::client::object::HandleMetadataOneof::{
    ClassHandleMetadata, FunctionHandleMetadata,
};
use sandlot_proto::client::{AppLayout, ContainerArguments, DataFormat, FunctionInput, Object};
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use super::handles;
use super::settings::{decode_definition, settings};
use crate::grpc::Caller;
use crate::{Server, transport, web};

enum Listener {
    Container(TcpListener, Container),
    Endpoint(EndpointListener, Arc<Endpoint>),
}

/// The core needs this before there is a server, so listeners pass through a channel.
pub(crate) struct FunctionApi(mpsc::UnboundedSender<Listener>);

pub(crate) struct Listeners(mpsc::UnboundedReceiver<Listener>);

impl FunctionApi {
    pub fn new() -> (Self, Listeners) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), Listeners(receiver))
    }
}

impl Listeners {
    /// Returns when the server closes.
    pub async fn serve(mut self, server: Arc<Server>) {
        while let Some(Some(listener)) = server.closed.run_until_cancelled(self.0.recv()).await {
            match listener {
                Listener::Container(listener, container) => {
                    let (ended, caller) = (
                        container.ended.clone(),
                        Caller::Container(Arc::new(container)),
                    );
                    tokio::spawn(transport::serve(listener, server.clone(), caller, ended));
                }
                Listener::Endpoint(listener, endpoint) => {
                    tokio::spawn(web::serve(listener, server.core.clone(), endpoint));
                }
            }
        }
    }
}

impl Api for FunctionApi {
    fn settings(&self, definition: &Bytes, options: &[Bytes]) -> Result<Settings> {
        settings(definition, options)
    }

    fn entrypoint_arguments(&self, function: &Function, task_id: &str) -> Result<Vec<u8>> {
        let arguments = ContainerArguments {
            task_id: task_id.to_owned(),
            function_id: function.id.clone(),
            function_def: Some(decode_definition(&function.settings.wire)?),
            serialized_params: function.binding.parameters.clone(),
            app_id: function.app_id().to_owned(),
            environment_name: function.layout.environment.clone(),
            app_layout: Some(layout(function)?),
        };
        Ok(arguments.encode_to_vec())
    }

    fn empty_input(&self) -> Bytes {
        let input = FunctionInput {
            data_format: DataFormat::Pickle.into(),
            ..Default::default()
        };
        input.encode_to_vec().into()
    }

    fn serve_container(&self, listener: TcpListener, container: Container) {
        drop(self.0.send(Listener::Container(listener, container)));
    }

    fn serve_endpoint(&self, listener: EndpointListener, endpoint: Arc<Endpoint>) {
        drop(self.0.send(Listener::Endpoint(listener, endpoint)));
    }

    fn warn(&self, text: &str) {
        crate::warn_once(text);
    }
}

fn layout(function: &Function) -> Result<AppLayout> {
    // The entrypoint looks up each dependency's id here, and needs nothing more of it.
    let dependencies = function.settings.template.dependency_ids.iter();
    let mut objects: BTreeMap<_, _> = dependencies.map(|id| (id.clone(), None)).collect();
    let mut function_ids = BTreeMap::new();
    for (name, each) in &function.layout.functions {
        let (id, metadata) = (&each.definition.id, handles::of_published(each)?);
        objects.insert(id.clone(), Some(FunctionHandleMetadata(metadata)));
        function_ids.insert(name.clone(), id.clone());
    }
    let class_ids = function.layout.classes.clone();
    for id in class_ids.values() {
        objects.insert(id.clone(), Some(ClassHandleMetadata(Default::default())));
    }
    let object = |(object_id, handle_metadata_oneof)| Object {
        object_id,
        handle_metadata_oneof,
    };
    Ok(AppLayout {
        objects: objects.into_iter().map(object).collect(),
        function_ids,
        class_ids,
    })
}
