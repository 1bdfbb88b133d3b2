//! Apps, sandboxes, output, volumes, secrets, faults and records. Knows nothing of the wire.
//!
//! [`Core`] builds the services and hands them out. Each module imports only those in the rows
//! beneath its own:
//!
//! ```text
//! daemon
//! workspace
//! functions
//! builds
//! steps
//! sandbox
//! apps, secrets, volumes, collections, records, faults
//! output, kept
//! process, report, store, logs
//! record
//! model, ids, clock and the other plain values
//! ```

pub mod apps;
pub mod builds;
pub mod clock;
pub mod collections;
mod config;
mod daemon;
mod dead_daemons;
mod dirty;
mod error;
pub mod faults;
pub mod functions;
mod home_copy;
pub mod ids;
pub mod kept;
pub mod logs;
mod mask;
pub mod model;
pub mod output;
pub mod process;
pub mod record;
pub mod records;
pub mod report;
pub mod sandbox;
pub mod secrets;
mod steps;
pub mod store;
pub mod tags;
pub mod text;
pub mod volumes;
pub mod workspace;

pub use config::{Config, Keep};
pub use daemon::Core;
pub use dead_daemons::clear_dead_daemons;
pub use error::{Code, Error, Result};

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(7);
    proptest::test_runner::Config {
        rng_seed,
        cases: 128,
        failure_persistence: None,
        ..Default::default()
    }
}
