//! The values of a class's `modal.parameter()` fields, from a caller or from the query of a URL.

use bytes::Bytes;
use prost::Message;
use sandlot_core::text::quoted;
use sandlot_core::{Error, Result};
use sandlot_proto::client::class_parameter_info::ParameterSerializationFormat;
use sandlot_proto::client::class_parameter_spec::DefaultOneof;
use sandlot_proto::client::class_parameter_value::ValueOneof;
use sandlot_proto::client::*;

/// `None` for a class with a constructor of its own, whose arguments are pickled.
fn schema(definition: &Function) -> Option<&[ClassParameterSpec]> {
    let info = definition.class_parameter_info.as_ref()?;
    (info.format() == ParameterSerializationFormat::ParamSerializationFormatProto)
        .then_some(&info.schema)
}

/// One encoding for equal values, and none for the defaults, so that they share their containers.
pub(super) fn normalize(definition: &Function, given: Bytes) -> Bytes {
    match (schema(definition), ClassParameterSet::decode(given.clone())) {
        _ if !definition.is_class => Bytes::new(),
        (Some(schema), Ok(set)) => encode(schema, set.parameters),
        _ => given,
    }
}

fn encode(schema: &[ClassParameterSpec], mut parameters: Vec<ClassParameterValue>) -> Bytes {
    let is_default = |spec: &ClassParameterSpec| {
        let given = parameters.iter().find(|each| each.name == spec.name);
        given.is_some_and(|given| given.value_oneof == default_of(spec))
    };
    if parameters.len() == schema.len() && schema.iter().all(is_default) {
        return Bytes::new();
    }
    parameters.sort_by(|a, b| a.name.cmp(&b.name));
    ClassParameterSet { parameters }.encode_to_vec().into()
}

fn default_of(spec: &ClassParameterSpec) -> Option<ValueOneof> {
    Some(match spec.default_oneof.clone()? {
        DefaultOneof::StringDefault(text) => ValueOneof::StringValue(text),
        DefaultOneof::IntDefault(number) => ValueOneof::IntValue(number),
        DefaultOneof::PickleDefault(bytes) => ValueOneof::PickleValue(bytes),
        DefaultOneof::BytesDefault(bytes) => ValueOneof::BytesValue(bytes),
        DefaultOneof::BoolDefault(flag) => ValueOneof::BoolValue(flag),
    })
}

/// Other names in the query are the endpoint's own.
pub(crate) fn from_query(definition: &Function, query: &str) -> Result<Bytes> {
    let schema = schema(definition).unwrap_or_default();
    let value = |spec: &ClassParameterSpec| {
        let name = &spec.name;
        let full_type = spec.full_type.as_ref().map(GenericPayloadType::base_type);
        let kind = full_type.filter(|kind| *kind != ParameterType::ParamTypeUnspecified);
        let kind = kind.unwrap_or(spec.r#type());
        let mut pairs = form_urlencoded::parse(query.as_bytes());
        let value = match pairs.find(|(key, _)| key == name) {
            Some((_, text)) => parse(kind, &text)
                .ok_or_else(|| format!("{} is no value for the parameter {name}.", quoted(&text))),
            None => default_of(spec).ok_or_else(|| {
                format!(
                    "The class's parameter {name} has no default. Add ?{name}=VALUE to the URL."
                )
            }),
        };
        Ok(ClassParameterValue {
            name: name.clone(),
            r#type: kind.into(),
            value_oneof: Some(value.map_err(Error::Invalid)?),
        })
    };
    Ok(encode(
        schema,
        schema.iter().map(value).collect::<Result<_>>()?,
    ))
}

fn parse(kind: ParameterType, text: &str) -> Option<ValueOneof> {
    Some(match kind {
        ParameterType::ParamTypeString => ValueOneof::StringValue(text.to_owned()),
        ParameterType::ParamTypeInt => ValueOneof::IntValue(text.parse().ok()?),
        ParameterType::ParamTypeBytes => ValueOneof::BytesValue(text.to_owned().into()),
        ParameterType::ParamTypeBool => {
            ValueOneof::BoolValue(text.to_ascii_lowercase().parse().ok()?)
        }
        _ => return None,
    })
}

/// `None` if there are no values.
pub(super) fn to_query(definition: &Function, parameters: &Bytes) -> Option<String> {
    let set = schema(definition).and(ClassParameterSet::decode(parameters.clone()).ok())?;
    let pairs = set.parameters.into_iter().filter_map(|each| {
        let text = match each.value_oneof? {
            ValueOneof::StringValue(text) => text,
            ValueOneof::IntValue(number) => number.to_string(),
            ValueOneof::BoolValue(flag) => flag.to_string(),
            ValueOneof::BytesValue(bytes) => String::from_utf8(bytes.into()).ok()?,
            ValueOneof::PickleValue(_) => return None,
        };
        Some((each.name, text))
    });
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(pairs)
        .finish();
    Some(query).filter(|query| !query.is_empty())
}
