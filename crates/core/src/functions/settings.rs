//! What a function's definition asks for, decoded once.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;

use super::Schedule;
use crate::model::Resources;
use crate::volumes::VolumeMount;

/// More than this would exhaust a small machine's memory with interpreters alone.
pub const MAX_CONTAINERS: usize = 64;

#[derive(Clone, Default)]
pub struct Settings {
    /// The definition as the SDK's entrypoint reads it, with any options applied.
    pub wire: Bytes,
    pub template: Template,
    /// Its containers may use the API for nothing but their own inputs.
    pub is_restricted: bool,
    /// It is a class or a web endpoint, whose code may have to run when its container ends.
    pub has_exit_hooks: bool,
    pub limits: Limits,
    pub scaling: Scaling,
    pub retries: Retries,
    pub schedule: Option<Schedule>,
    /// By the name of the class's method, which is empty for a plain function.
    pub web: BTreeMap<String, WebSettings>,
}

/// What each container is made from.
#[derive(Clone, Default)]
pub struct Template {
    pub image_id: String,
    pub mount_ids: Vec<String>,
    pub secret_ids: Vec<String>,
    pub volumes: Vec<VolumeMount>,
    pub resources: Resources,
    pub runtime: sandlot_runtime::RuntimeRequest,
    pub skip_thread_variables: bool,
    pub block_network: bool,
    /// The other objects that the function's code refers to.
    pub dependency_ids: Vec<String>,
}

#[derive(Debug, Clone, Default)]
pub struct WebSettings {
    /// Chosen by the user, in place of the app's and the function's names.
    pub label: Option<String>,
    /// Tells an app that is not deployed from its deployment.
    pub dev_suffix: Option<String>,
    pub requires_proxy_auth: bool,
}

/// The bounds on one container. A job is one input, or one batch of them.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// For one attempt at one job.
    pub timeout: Duration,
    pub startup_timeout: Duration,
    pub is_single_use: bool,
    /// At least 1.
    pub max_jobs: usize,
    /// Past this many jobs for each container, another one starts. From 1 to `max_jobs`.
    pub target_jobs: usize,
    /// At least 1.
    pub batch_size: usize,
    /// How long an input waits for others to fill its batch.
    pub batch_wait: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(300),
            startup_timeout: Duration::from_secs(300),
            is_single_use: false,
            max_jobs: 1,
            target_jobs: 1,
            batch_size: 1,
            batch_wait: Duration::ZERO,
        }
    }
}

/// How many containers there are. It can be changed while they run.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Scaling {
    pub min_containers: usize,
    pub max_containers: Option<usize>,
    /// Idle ones that are kept ready while the function has work.
    pub buffer_containers: usize,
    pub idle_timeout: Duration,
}

impl Default for Scaling {
    fn default() -> Self {
        Self {
            min_containers: 0,
            max_containers: None,
            buffer_containers: 0,
            idle_timeout: Duration::from_secs(60),
        }
    }
}

impl Scaling {
    /// The most containers that may run, nested calls aside.
    pub(super) fn cap(&self) -> usize {
        static DEFAULT: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| {
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            (2 * cores).clamp(4, 32)
        });
        self.max_containers
            .unwrap_or(self.min_containers.max(*DEFAULT))
            .clamp(1, MAX_CONTAINERS)
    }
}

#[derive(Debug, Clone, Copy, Default)]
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
