//! The devices that the operator has lent, each of which one container has at a time.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::cdi::{self, Edits};
use crate::error::{Error, Result};
use crate::{Container, ContainerSpec, ProcessSpec, RuntimeOptions};

/// Keeps the driver's folders in the cache when a package manager rebuilds it.
const LINKER_SETTINGS: &str = "/etc/ld.so.conf.d/00-gpu.conf";
const LDCONFIG_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GpuRequest {
    /// Such as `T4`.
    pub kind: String,
    pub count: u32,
}

#[derive(Clone)]
pub struct Gpus(Arc<Pool>);

struct Pool {
    names: Vec<String>,
    edits: Vec<Edits>,
    free: Mutex<BTreeSet<usize>>,
    /// One for each free device. Those who wait are served in order.
    permits: Arc<Semaphore>,
}

/// Devices that are a container's until this is dropped.
pub struct GpuLease {
    pool: Arc<Pool>,
    devices: Vec<usize>,
    _permits: OwnedSemaphorePermit,
}

impl Gpus {
    pub(crate) fn lend(options: &RuntimeOptions) -> Result<Self> {
        let names = &options.gpus;
        let edits = cdi::find(names, &options.cdi_dirs)?;
        // A spec names one device in several ways: by index, by UUID, and as one of `all`.
        let includes = |a: &Edits, b: &Edits| {
            !b.paths.is_empty() && b.paths.iter().all(|it| a.paths.contains(it))
        };
        for (at, (name, own)) in names.iter().zip(&edits).enumerate() {
            let overlaps = |(earlier, other): &(&String, &Edits)| {
                *earlier == name || includes(own, other) || includes(other, own)
            };
            if let Some((earlier, _)) = names.iter().zip(&edits).take(at).find(overlaps) {
                let problem = format!("--gpu {earlier} and --gpu {name} lend the same device");
                return Err(Error::host(problem, "Name each device once"));
            }
        }
        Ok(Self(Arc::new(Pool {
            names: names.clone(),
            free: Mutex::new((0..edits.len()).collect()),
            permits: Arc::new(Semaphore::new(edits.len())),
            edits,
        })))
    }

    /// Refuses a request that could never be served. Returns the warnings for one that can.
    pub(crate) fn check(&self, request: &GpuRequest) -> Result<Vec<String>> {
        let (names, GpuRequest { kind, count }) = (&self.0.names, request);
        if *count as usize > names.len() {
            return Err(Error::Unsupported(format!(
                "gpu= asks for {count} GPUs, and sandlot was lent {}. Ask for fewer, or start it \
                 with one --gpu for each.",
                names.len()
            )));
        }
        let mut warnings = vec![format!(
            "The GPU type {kind:.40} has no effect in sandlot: gpu= gets one of {}.",
            names.join(", ")
        )];
        let hooks = BTreeSet::from_iter(self.0.edits.iter().flat_map(|it| &it.skipped_hooks));
        let skipped = |hook| format!("sandlot runs no CDI hook, and `{hook}` has no effect.");
        warnings.extend(hooks.into_iter().map(skipped));
        Ok(warnings)
    }

    /// `None` unless that many are free and nobody waits.
    pub fn try_lease(&self, count: u32) -> Option<GpuLease> {
        Some(self.take(self.0.permits.clone().try_acquire_many_owned(count).ok()?))
    }

    /// Waits until that many are free. Cancel safe.
    pub async fn lease(&self, count: u32) -> Result<GpuLease> {
        let permits = self.0.permits.clone().acquire_many_owned(count).await;
        Ok(self.take(permits.or(Err(Error::Gone))?))
    }

    fn take(&self, permits: OwnedSemaphorePermit) -> GpuLease {
        let mut free = self.0.free.lock();
        GpuLease {
            pool: self.0.clone(),
            devices: (0..permits.num_permits())
                .filter_map(|_| free.pop_first())
                .collect(),
            _permits: permits,
        }
    }
}

impl GpuLease {
    pub fn apply(&self, spec: &mut ContainerSpec) {
        let mut seen = BTreeSet::new();
        for edits in self.edits() {
            let paths = edits
                .paths
                .iter()
                .filter(|it| seen.insert(it.target.clone()));
            spec.devices.extend(paths.cloned());
            let links = edits
                .links
                .iter()
                .filter(|(path, _)| seen.insert(path.into()));
            spec.links.extend(links.cloned());
        }
        let folders = self.library_folders();
        if !folders.is_empty() {
            let settings = folders.join("\n") + "\n";
            spec.files
                .push((LINKER_SETTINGS.to_owned(), settings.into()));
        }
    }

    pub fn variables(&self) -> impl Iterator<Item = (String, String)> {
        self.edits().flat_map(|edits| edits.env.iter().cloned())
    }

    /// Runs the image's own `ldconfig` inside the container. An image without one has no cache.
    pub async fn update_library_cache(&self, container: &Container) {
        let folders = self.library_folders();
        if folders.is_empty() {
            return;
        }
        let process = ProcessSpec {
            argv: ["ldconfig".to_owned()].into_iter().chain(folders).collect(),
            ..ProcessSpec::default()
        };
        if let Ok(process) = container.spawn(process).await {
            let _ = tokio::time::timeout(LDCONFIG_TIMEOUT, process.handle.wait()).await;
        }
    }

    fn edits(&self) -> impl Iterator<Item = &Edits> {
        self.devices.iter().map(|&device| &self.pool.edits[device])
    }

    fn library_folders(&self) -> Vec<String> {
        let folders = self.edits().flat_map(|edits| &edits.library_folders);
        BTreeSet::from_iter(folders).into_iter().cloned().collect()
    }
}

impl Drop for GpuLease {
    /// The permits go back after this, so whoever gets them finds the devices.
    fn drop(&mut self) {
        self.pool.free.lock().extend(&self.devices);
    }
}
