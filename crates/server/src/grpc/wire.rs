//! Reads requests by their descriptors, for what applies to many methods alike.

use std::collections::HashMap;
use std::sync::LazyLock;

use prost::encoding::{WireType, decode_key, decode_varint};
use prost_reflect::{DescriptorPool, FieldDescriptor, MessageDescriptor, MethodDescriptor};

use super::Call;

pub(super) static POOL: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(sandlot_proto::DESCRIPTORS).expect("written by the build")
});

/// Every method of `proto/`, by its path.
pub(super) static METHODS: LazyLock<HashMap<String, MethodDescriptor>> = LazyLock::new(|| {
    let mut methods = HashMap::new();
    for service in POOL.services() {
        for method in service.methods() {
            methods.insert(
                format!("/{}/{}", service.full_name(), method.name()),
                method,
            );
        }
    }
    methods
});

pub(super) fn request_type(call: &Call) -> Option<MessageDescriptor> {
    METHODS.get(call.path()).map(MethodDescriptor::input)
}

/// Each known field that `bytes` holds, with its encoded value. It stops at anything malformed,
/// which decoding then refuses.
pub(super) fn fields(
    message: MessageDescriptor,
    mut bytes: &[u8],
) -> impl Iterator<Item = (FieldDescriptor, &[u8])> {
    std::iter::from_fn(move || next_field(&mut bytes))
        .filter_map(move |(number, value)| Some((message.get_field(number)?, value)))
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
    let (_, value) = fields(request_type(call)?, request)
        .filter(|(field, _)| field.name() == name)
        .last()?;
    str::from_utf8(value).ok().filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use prost::Message;
    use sandlot_proto::client::SandboxWaitRequest;

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

        #[test]
        fn fields_are_found_whatever_follows_them(id in "\\PC{1,200}", timeout in 1.0..9.0f32, junk: Vec<u8>) {
            let bytes = [SandboxWaitRequest { sandbox_id: id.clone(), timeout }.encode_to_vec(), junk].concat();
            let message = POOL.get_message_by_name("modal.client.SandboxWaitRequest").unwrap();
            let found: Vec<_> = fields(message, &bytes).map(|(field, value)| (field.number(), value)).collect();
            prop_assert_eq!(&found[..2], [(1, id.as_bytes()), (2, &timeout.to_le_bytes())]);
        }
    }
}
