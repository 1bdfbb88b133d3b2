//! Functions and classes: defining them, calling them, and serving their containers.

mod api;
mod calls;
mod classes;
mod container;
mod data;
mod define;
mod handles;
pub(crate) mod parameters;
mod payloads;
mod proxy_tokens;
mod scaling;
mod settings;

pub(crate) use self::api::FunctionApi;
pub(crate) use self::calls::build_call;
pub(crate) use self::container::check_blob_access;
pub(crate) use self::settings::decode_definition;
use crate::grpc::Rpcs;

pub(super) fn register(rpcs: &mut Rpcs) {
    define::register(rpcs);
    classes::register(rpcs);
    scaling::register(rpcs);
    calls::register(rpcs);
    data::register(rpcs);
    container::register(rpcs);
    proxy_tokens::register(rpcs);
}
