//! What the SDK is told about a function, so that it can call it.

use std::collections::BTreeMap;
use std::sync::Arc;

use sandlot_core::Result;
use sandlot_core::functions::{self, Endpoint, Published};
use sandlot_proto::client::function_data::RankedFunction;
use sandlot_proto::client::*;

use super::parameters;
use super::settings::decode_definition;

pub(super) type Endpoints = BTreeMap<String, Arc<Endpoint>>;

fn url(endpoints: &Endpoints, method: &str) -> String {
    endpoints
        .get(method)
        .map(|each| each.url())
        .unwrap_or_default()
}

/// It names no input plane, which would make callers use another family of RPCs.
pub(super) fn metadata(
    app_id: &str,
    definition: &Function,
    endpoints: &Endpoints,
) -> FunctionHandleMetadata {
    let method = |(name, method): (&String, &MethodDefinition)| {
        let metadata = FunctionHandleMetadata {
            function_name: method.function_name.clone(),
            function_type: method.function_type,
            web_url: url(endpoints, name),
            is_method: true,
            use_method_name: name.clone(),
            supported_input_formats: method.supported_input_formats.clone(),
            supported_output_formats: method.supported_output_formats.clone(),
            app_id: app_id.to_owned(),
            ..Default::default()
        };
        (name.clone(), metadata)
    };
    FunctionHandleMetadata {
        function_name: definition.function_name.clone(),
        function_type: definition.function_type,
        web_url: url(endpoints, ""),
        class_parameter_info: definition.class_parameter_info.clone(),
        method_handle_metadata: definition.method_definitions.iter().map(method).collect(),
        supported_input_formats: definition.supported_input_formats.clone(),
        supported_output_formats: definition.supported_output_formats.clone(),
        app_id: app_id.to_owned(),
        ..Default::default()
    }
}

pub(super) fn of_published(published: &Published) -> Result<FunctionHandleMetadata> {
    let (definition, endpoints) = (&published.definition, &published.endpoints);
    Ok(metadata(
        &definition.app_id,
        &decode_definition(&definition.wire)?,
        endpoints,
    ))
}

/// The URLs of a variant carry its parameters.
pub(super) fn of_function(
    function: &functions::Function,
) -> Result<(FunctionHandleMetadata, FunctionData)> {
    let (definition, endpoints) = (
        decode_definition(&function.settings.wire)?,
        &function.base.endpoints,
    );
    let mut metadata = metadata(function.app_id(), &definition, endpoints);
    if function.id != function.base_id() {
        metadata.base_function_id = function.base_id().to_owned();
    }
    if let Some(query) = parameters::to_query(&definition, &function.binding.parameters) {
        let methods = metadata.method_handle_metadata.values_mut();
        for method in methods.filter(|each| !each.web_url.is_empty()) {
            method.web_url = format!("{}?{query}", method.web_url);
        }
    }
    Ok((metadata, data(with_urls(definition, endpoints))))
}

/// The definition without its code, and with the URLs that the SDK prints.
pub(super) fn with_urls(mut definition: Function, endpoints: &Endpoints) -> Function {
    for (name, method) in &mut definition.method_definitions {
        method.web_url = url(endpoints, name);
    }
    Function {
        web_url: url(endpoints, ""),
        function_serialized: Default::default(),
        class_serialized: Default::default(),
        ..definition
    }
}

/// What `Function.info()` is made from.
pub(super) fn data(definition: Function) -> FunctionData {
    FunctionData {
        module_name: definition.module_name.clone(),
        function_name: definition.function_name.clone(),
        function_type: definition.function_type,
        timeout_secs: definition.timeout_secs,
        startup_timeout_secs: definition.startup_timeout_secs,
        autoscaler_settings: definition.autoscaler_settings,
        untrusted: definition.untrusted,
        schedule: definition.schedule.clone(),
        web_url: definition.web_url.clone(),
        webhook_config: definition.webhook_config.clone(),
        is_class: definition.is_class,
        class_parameter_info: definition.class_parameter_info.clone(),
        method_definitions: definition.method_definitions.clone(),
        method_definitions_set: definition.method_definitions_set,
        ranked_functions: vec![RankedFunction {
            rank: 0,
            function: Some(definition),
        }],
        ..Default::default()
    }
}
