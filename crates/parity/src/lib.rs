//! What passes in sandlot by default, and is reported to fail or differ on Modal.
//!
//! `--strict` makes sandlot behave as Modal does. Without it, a difference that sandlot sees happen
//! becomes a `differs_on_modal` finding. The texts are in `differences.toml`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

/// Records store these by name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Difference {
    VolumeIsLink,
    VolumeOverFiles,
    HardLinkOnVolume,
    HashSeed,
    ImageVariableOverridden,
    StreamEndsWithCommand,
    NamedSandboxNeedsDeployedApp,
    EmptyArg,
    ContinuedJsonString,
    CopyFromDigest,
    EmptyRun,
    BuilderLacks,
}

#[derive(Deserialize)]
struct Row {
    on_modal: String,
}

static TABLE: LazyLock<BTreeMap<Difference, Row>> = LazyLock::new(|| {
    toml::from_str(include_str!("../differences.toml")).expect("a test reads the table")
});

impl Difference {
    /// One sentence on what Modal does, and on what to write instead.
    pub fn on_modal(self) -> &'static str {
        &TABLE[&self].on_modal
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_difference_has_a_row() {
        assert_eq!(TABLE.len(), Difference::BuilderLacks as usize + 1);
        assert!(
            TABLE
                .values()
                .all(|row| row.on_modal.starts_with("On Modal"))
        );
    }
}
