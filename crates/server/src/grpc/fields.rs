//! Applies the tables in `fields/`, which class each field of a request as honoured, warned or refused.

use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use prost_reflect::{Cardinality, Kind, MessageDescriptor};
use serde::Deserialize;

use super::{Call, RpcError, RpcResult, wire};

const FILES: &[&str] = &[
    include_str!("../../fields/collections.toml"),
    include_str!("../../fields/function.toml"),
    include_str!("../../fields/image.toml"),
    include_str!("../../fields/parts.toml"),
    include_str!("../../fields/sandbox.toml"),
    include_str!("../../fields/volume.toml"),
];

/// `--gpu` lifts the refusal of these, and `--ignore-gpu` turns it into a warning.
const GPU_FIELDS: [&str; 2] = ["gpu_config", "ranked_gpus"];

/// One message's fields. A warned or refused one has the text that the user gets.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Classes {
    honoured: Vec<String>,
    warned: BTreeMap<String, String>,
    refused: BTreeMap<String, String>,
}

static TABLE: LazyLock<HashMap<String, Classes>> = LazyLock::new(|| {
    FILES
        .iter()
        .flat_map(|file| toml::from_str::<HashMap<_, _>>(file).expect("checked by a test"))
        .collect()
});

pub(super) fn apply(call: &Call, request: &[u8]) -> RpcResult<()> {
    wire::request_type(call).map_or(Ok(()), |message| apply_to(call, message, request))
}

fn apply_to(call: &Call, message: MessageDescriptor, bytes: &[u8]) -> RpcResult<()> {
    if message.is_map_entry() {
        return wire::fields(message, bytes).try_for_each(|(field, value)| match field.kind() {
            Kind::Message(inner) => apply_to(call, inner, value),
            _ => Ok(()),
        });
    }
    let Some(classes) = TABLE.get(message.full_name()) else {
        return Ok(());
    };
    // Build steps get none.
    let lends_gpus = !call.core().config().runtime.gpus.is_empty() && message.name() != "Image";
    for (field, value) in wire::fields(message, bytes) {
        let name = field.name();
        if classes.honoured.iter().any(|honoured| honoured == name) {
            if let Kind::Message(inner) = field.kind() {
                apply_to(call, inner, value)?;
            }
        } else if field.cardinality() != Cardinality::Repeated
            && value.iter().all(|byte| *byte == 0)
        {
            // The SDKs send empty messages and zeros for options that were not given.
        } else if GPU_FIELDS.contains(&name) && lends_gpus {
        } else if GPU_FIELDS.contains(&name) && call.core().config().ignore_gpu {
            call.warn("gpu= has no effect: this sandlot daemon runs with --ignore-gpu.");
        } else if let Some(text) = classes.refused.get(name) {
            return Err(RpcError::unsupported(text));
        } else if let Some(text) = classes.warned.get(name) {
            call.warn(text);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_field_of_a_listed_message_has_exactly_one_class() {
        for (message, classes) in TABLE.iter() {
            let mut classed: Vec<_> = classes
                .honoured
                .iter()
                .chain(classes.warned.keys())
                .chain(classes.refused.keys())
                .cloned()
                .collect();
            let described = wire::POOL.get_message_by_name(message).unwrap();
            let mut declared: Vec<_> = described
                .fields()
                .map(|field| field.name().to_owned())
                .collect();
            classed.sort();
            declared.sort();
            assert_eq!(classed, declared, "{message}");
        }
    }
}
