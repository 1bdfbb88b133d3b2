//! The messages and enums of `proto/`. There are no generated services: the server keeps its own
//! table of methods.

// Names and shapes are dictated by the wire.
#[allow(clippy::enum_variant_names, clippy::large_enum_variant)]
mod packages {
    include!(concat!(env!("OUT_DIR"), "/packages.rs"));
}

pub use packages::modal::{client, task_command_router as router};
pub use packages::sandlot::control;

/// Everything in `proto/` and all that it imports, as an encoded `FileDescriptorSet`.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.binpb"));
