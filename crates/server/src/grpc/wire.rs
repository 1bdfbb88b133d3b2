//! Reads requests by their descriptors, for what applies to many methods alike.

use std::collections::HashMap;
use std::sync::LazyLock;

use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint};
use prost_types::{DescriptorProto, FieldDescriptorProto, FileDescriptorSet};

use super::Call;

#[derive(Default)]
pub(super) struct Schema {
    /// By full name, without a leading dot.
    pub messages: HashMap<String, Vec<FieldDescriptorProto>>,
    /// The name of each method's request, by the method's path.
    pub requests: HashMap<String, String>,
}

pub(super) static SCHEMA: LazyLock<Schema> = LazyLock::new(|| {
    let mut schema = Schema::default();
    for mut file in FileDescriptorSet::decode(sandlot_proto::DESCRIPTORS)
        .expect("written by the build")
        .file
    {
        for service in &file.service {
            for method in &service.method {
                let path = format!("/{}.{}/{}", file.package(), service.name(), method.name());
                schema
                    .requests
                    .insert(path, method.input_type().trim_start_matches('.').to_owned());
            }
        }
        let messages = std::mem::take(&mut file.message_type);
        schema.add(file.package(), messages);
    }
    schema
});

impl Schema {
    fn add(&mut self, scope: &str, messages: Vec<DescriptorProto>) {
        for message in messages {
            let name = format!("{scope}.{}", message.name());
            self.add(&name, message.nested_type);
            self.messages.insert(name, message.field);
        }
    }
}

/// Each known field that `bytes` holds, with its encoded value. It stops at anything malformed,
/// which decoding then refuses.
pub(super) fn fields<'a>(
    message: &str,
    mut bytes: &'a [u8],
) -> impl Iterator<Item = (&'static FieldDescriptorProto, &'a [u8])> + use<'a> {
    let known = SCHEMA.messages.get(message).map_or(&[][..], Vec::as_slice);
    std::iter::from_fn(move || next_field(&mut bytes)).filter_map(|(number, value)| {
        Some((
            known.iter().find(|field| field.number() as u32 == number)?,
            value,
        ))
    })
}

fn next_field<'a>(bytes: &mut &'a [u8]) -> Option<(u32, &'a [u8])> {
    loop {
        let (number, kind) = decode_key(bytes).ok()?;
        let length = match kind {
            WireType::Varint => 1 + bytes.iter().position(|byte| *byte < 0x80)?,
            WireType::ThirtyTwoBit => 4,
            WireType::SixtyFourBit => 8,
            WireType::LengthDelimited => decode_varint(bytes).ok()?.try_into().ok()?,
            WireType::StartGroup | WireType::EndGroup => continue,
        };
        return Some((number, bytes.split_off(..length)?));
    }
}

/// A string field of the call's request, unless it is empty.
pub(super) fn text<'a>(call: &Call, request: &'a [u8], name: &str) -> Option<&'a str> {
    let (_, value) = fields(SCHEMA.requests.get(call.path())?, request)
        .filter(|(field, _)| field.name() == name)
        .last()?;
    str::from_utf8(value).ok().filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use sandlot_proto::client::SandboxWaitRequest;

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

        #[test]
        fn fields_are_found_whatever_follows_them(id in "\\PC{1,200}", timeout in 1.0..9.0f32, junk: Vec<u8>) {
            let bytes = [SandboxWaitRequest { sandbox_id: id.clone(), timeout }.encode_to_vec(), junk].concat();
            let found: Vec<_> = fields("modal.client.SandboxWaitRequest", &bytes).map(|(field, value)| (field.name(), value)).collect();
            prop_assert_eq!(&found[..2], [("sandbox_id", id.as_bytes()), ("timeout", &timeout.to_le_bytes())]);
        }
    }
}
