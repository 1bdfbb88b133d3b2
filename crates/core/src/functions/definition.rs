//! A function as it was defined. A deployed one is stored, so a new field needs a default.

use std::time::Duration;

use bytes::Bytes;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::store::Kind;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Function {
    pub id: String,
    pub app_id: String,
    pub name: String,
    /// The version of the app that published it.
    pub app_version: u32,
    pub image_id: String,
    /// The mount that holds the caller's SDK.
    pub sdk_mount_id: String,
    pub secret_ids: Vec<String>,
    pub block_network: bool,
    /// Its containers may use the API for nothing but their own inputs.
    pub is_restricted: bool,
    pub limits: Limits,
    pub retries: Retries,
    /// The definition as the SDK's entrypoint reads it.
    #[serde(serialize_with = "to_hex", deserialize_with = "from_hex")]
    pub wire: Bytes,
}

impl Kind for Function {
    const NAME: &'static str = "Function";
    const ID_PREFIX: &'static str = "fu";
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Limits {
    /// For one attempt at one input.
    pub timeout: Duration,
    pub startup_timeout: Duration,
    pub idle_timeout: Duration,
    pub max_containers: Option<usize>,
    pub is_single_use: bool,
}

/// More than this would exhaust a small machine's memory with interpreters alone.
pub const MAX_CONTAINERS: usize = 64;

impl Limits {
    /// How many inputs may run at once.
    pub(super) fn containers(&self) -> usize {
        static DEFAULT: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| {
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            (2 * cores).clamp(4, 32)
        });
        self.max_containers
            .unwrap_or(*DEFAULT)
            .clamp(1, MAX_CONTAINERS)
    }
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Retries {
    pub count: u32,
    pub first_delay: Duration,
    pub longest_delay: Duration,
    pub backoff: f32,
}

impl Retries {
    /// The pause after an input's failures so far, or `None` if it has had its last attempt.
    pub(super) fn delay_after(&self, failures: u32) -> Option<Duration> {
        let factor = f64::from(self.backoff)
            .max(1.0)
            .powf(f64::from(failures) - 1.0)
            .min(1e9);
        let delay = Duration::try_from_secs_f64(self.first_delay.as_secs_f64() * factor);
        (failures <= self.count).then(|| delay.unwrap_or(Duration::MAX).min(self.longest_delay))
    }
}

fn to_hex<S: Serializer>(bytes: &Bytes, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(&hex::encode(bytes))
}

fn from_hex<'de, D: Deserializer<'de>>(input: D) -> Result<Bytes, D::Error> {
    let bytes = hex::decode(String::deserialize(input)?);
    bytes.map(Bytes::from).map_err(D::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_grow_up_to_the_longest_and_then_run_out() {
        let retries = Retries {
            count: 4,
            first_delay: Duration::from_secs(1),
            longest_delay: Duration::from_secs(5),
            backoff: 2.0,
        };
        let delays = [1, 2, 3, 4, 5].map(|n| retries.delay_after(n).map(|delay| delay.as_secs()));
        assert_eq!(delays, [Some(1), Some(2), Some(4), Some(5), None]);
        for backoff in [f32::NAN, f32::INFINITY, -1.0] {
            let delay = Retries { backoff, ..retries }.delay_after(4).unwrap();
            assert!((retries.first_delay..=retries.longest_delay).contains(&delay));
        }
    }
}
