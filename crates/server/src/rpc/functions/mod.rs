//! Plain functions: defining them, calling them, and serving their containers.

mod calls;
mod container;
mod define;
mod launch;

pub(crate) use self::container::check_blob_access;
pub(crate) use self::launch::Launcher;
pub use self::launch::needs_of_deployed_apps;
use crate::grpc::Rpcs;

pub(super) fn register(rpcs: &mut Rpcs) {
    define::register(rpcs);
    calls::register(rpcs);
    container::register(rpcs);
}
