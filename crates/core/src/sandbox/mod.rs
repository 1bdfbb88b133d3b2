//! Sandboxes, of every role.
//!
//! [`Sandboxes`] admits one and hands it to a supervisor task, which starts it, watches it and ends
//! it. Everyone else has a [`Sandbox`], through which they ask and wait. Its phase changes only by
//! the events of `model::Lifecycle`.

mod connection_faults;
mod container;
mod context;
mod create;
mod diagnosis;
mod earlier_logs;
mod exec;
mod exec_list;
mod export;
mod files;
mod handle;
mod idle;
mod inspector;
mod limits;
mod meter;
mod probe;
mod recorder;
mod sampler;
mod service;
mod sidecars;
mod spec;
mod supervisor;
mod table;
mod variables;

use tokio::sync::watch;

pub(crate) use self::context::Context;
pub use self::create::Created;
pub use self::files::{Files, SNAPSHOT_TTL};
pub use self::handle::Sandbox;
pub use self::inspector::{Inspector, OpenedShell, Shell};
pub(crate) use self::meter::Meter;
pub use self::service::{Listing, Sandboxes, Scope};
pub use self::sidecars::{Sidecar, Sidecars};
pub(crate) use self::spec::StepHooks;
pub use self::spec::{
    BeforeStart, Check, ContainerSpec, DEFAULT_LIFETIME, ExecSpec, Probe, SandboxSpec, Terminal,
};
pub use sandlot_tree::Change;

/// Waits until `pick` finds something in the watched value.
async fn until<S, T>(watched: &watch::Sender<S>, mut pick: impl FnMut(&S) -> Option<T>) -> T {
    let mut updates = watched.subscribe();
    loop {
        if let Some(found) = pick(&updates.borrow_and_update()) {
            return found;
        }
        // It cannot fail while the sender is borrowed.
        drop(updates.changed().await);
    }
}
