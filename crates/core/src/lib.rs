//! Apps, sandboxes, output, volumes, secrets, faults and records. Knows nothing of the wire.

pub mod account;
pub mod apps;
mod builds;
pub mod clock;
mod config;
mod daemon;
mod error;
pub mod faults;
pub mod functions;
pub mod ids;
pub mod logs;
mod mask;
pub mod process;
pub mod record;
pub mod sandbox;
pub mod sandboxes;
pub mod search;
pub mod secrets;
pub mod store;
pub mod tags;
pub mod text;
pub mod volumes;

pub use builds::BuildInputs;
pub use config::Config;
pub use daemon::Core;
pub use error::{Error, Result};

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
