//! All of one daemon's state, from its start to its stop.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sandlot_home::DaemonDir;
use sandlot_image::{Images, ImagesConfig};
use sandlot_net::{Network, NetworkConfig};
use sandlot_runtime::{Runtime, RuntimeConfig};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::apps::Apps;
use crate::clock::Clock;
use crate::faults::{self, Faults};
use crate::functions::Functions;
use crate::logs::Logs;
use crate::process::SpoolSpace;
use crate::sandboxes::Sandboxes;
use crate::secrets::Secrets;
use crate::store::{Records, Store};
use crate::volumes::Volumes;
use crate::{Config, Error, Result};

const DEFAULT_OUTPUT_LIMIT: u64 = 16 << 30;
/// A short run ends before the first tidying, and so never pays for it.
const FIRST_TIDYING: Duration = Duration::from_secs(1);
const BETWEEN_TIDYINGS: Duration = Duration::from_secs(60);

pub struct Core {
    pub config: Config,
    pub dir: DaemonDir,
    pub runtime: Runtime,
    pub network: Network,
    pub images: Images,
    pub apps: Apps,
    pub secrets: Secrets,
    pub volumes: Volumes,
    pub functions: Functions,
    pub sandboxes: Sandboxes,
    pub records: Records,
    pub logs: Logs,
    pub clock: Clock,
    pub faults: Faults,
    /// Cancelled when the daemon begins to stop.
    pub stopping: CancellationToken,
    /// Sandboxes' owner tasks, and other work that the stop waits for.
    pub(crate) owners: TaskTracker,
}

impl Core {
    /// `port` is the daemon's own, which sandboxes must never reach.
    pub async fn open(config: Config, port: u16) -> Result<Arc<Self>> {
        let faults = Faults::default();
        if let Some(path) = &config.faults {
            let loaded = faults.load(&faults::read_file(path)?);
            loaded.map_err(|error| Error::Invalid(format!("{}, {error}", path.display())))?;
        }
        let dir = DaemonDir::create(&config.home)?;
        let path = dir.path.clone();
        let opened = Self::open_in(dir, config, faults, port).await;
        let core = Arc::new(opened.inspect_err(|_| drop(std::fs::remove_dir_all(path)))?);
        core.records
            .close_those_of_dead_daemons(&core.config.home)
            .await?;
        core.owners.spawn(core.clone().keep_house());
        Ok(core)
    }

    async fn open_in(dir: DaemonDir, config: Config, faults: Faults, port: u16) -> Result<Self> {
        let (state, durable) = (state_folder(&config, &dir).to_owned(), !config.fresh);
        let store = tokio::task::spawn_blocking(move || Store::open(&state, durable));
        std::fs::create_dir(output_folder(&dir))
            .map_err(Error::during("making the folder for output"))?;
        let network = Network::new(NetworkConfig {
            home: config.home.clone(),
            daemon_port: port,
            allow_host: config.allow_host.clone(),
            allow_net: config.allow_net.clone(),
            share_mirrors: config.share_mirrors,
            offline: config.offline,
        })?;
        let name = dir.id.clone();
        let scratch = dir.runtime_scratch();
        let cgroup_parent = config.cgroup_parent.clone();
        let runtime = Runtime::start(RuntimeConfig {
            name,
            scratch,
            cgroup_parent,
            options: config.runtime.clone(),
        })
        .await?;
        let images = ImagesConfig {
            home: config.home.clone(),
            daemon_id: dir.id.clone(),
            scratch: dir.path.join("images"),
            fresh: config.fresh,
            pull: config.pull,
            registry_mirror: config.registry_mirror.clone(),
            offline: config.offline,
        };
        let opened = async {
            let store = store.await??;
            let images = Images::open(images, runtime.clone(), network.clone())?;
            let volumes = Volumes::new(
                &config,
                &dir,
                store.clone(),
                runtime.clone(),
                images.clone(),
            )?;
            Ok::<_, Error>((store, images, volumes))
        };
        let (store, images, volumes) = match opened.await {
            Ok(opened) => opened,
            Err(error) => {
                runtime.shutdown().await;
                return Err(error);
            }
        };
        Ok(Self {
            apps: Apps::new(store.clone(), &dir.id),
            functions: Functions::new(store.clone()),
            secrets: Secrets::new(store.clone()),
            volumes,
            records: Records(store),
            sandboxes: Sandboxes::default(),
            logs: Logs::default(),
            clock: Clock::default(),
            stopping: CancellationToken::new(),
            owners: TaskTracker::new(),
            config,
            dir,
            runtime,
            network,
            images,
            faults,
        })
    }

    pub(crate) fn spool_space(&self) -> Arc<SpoolSpace> {
        SpoolSpace::new(
            output_folder(&self.dir),
            self.config.output_limit.unwrap_or(DEFAULT_OUTPUT_LIMIT),
        )
    }

    async fn keep_house(self: Arc<Self>) {
        report(
            "clearing up after a dead daemon",
            self.clear_dead_daemons().await,
        );
        let mut pause = FIRST_TIDYING;
        while self
            .stopping
            .run_until_cancelled(tokio::time::sleep(pause))
            .await
            .is_some()
        {
            self.sandboxes.forget_the_spent().await;
            report("tidying apps", self.tidy_apps().await);
            report("pruning records", self.records.prune().await);
            let volumes = self.stopping.run_until_cancelled(self.volumes.tidy());
            report("tidying volumes", volumes.await.unwrap_or(Ok(())));
            pause = BETWEEN_TIDYINGS;
        }
    }

    async fn clear_dead_daemons(&self) -> Result<()> {
        let dead = DaemonDir::claim_dead(&self.config.home)
            .map_err(Error::during("listing the home's daemons"))?;
        for dir in &dead {
            self.runtime
                .tree_jobs()
                .clear_dead(&dir.id, &dir.runtime_scratch())
                .await?;
            self.runtime.tree_jobs().remove(&dir.path).await?;
        }
        if dead.is_empty() {
            Ok(())
        } else {
            self.tidy_apps().await
        }
    }

    /// Ends every sandbox, and takes no more. Records can still be read.
    pub async fn end_sandboxes(&self) {
        self.sandboxes.close();
        self.sandboxes
            .running()
            .iter()
            .for_each(|sandbox| sandbox.abandon());
        self.stopping.cancel();
        self.owners.close();
        self.owners.wait().await;
    }

    pub async fn shutdown(&self) {
        self.end_sandboxes().await;
        if !self.config.fresh {
            // Clients may have waited and read since each one's end.
            for sandbox in self.sandboxes.in_memory() {
                sandbox.save(sandbox.record()).await;
            }
            report("stopping this run's apps", self.stop_own_apps().await);
        }
        self.sandboxes.clear();
        self.images.shutdown().await;
        self.volumes.shutdown().await;
        // What sandboxes' users own is out of the daemon's own reach.
        for folder in ["images", "volumes"]
            .map(|name| self.dir.path.join(name))
            .iter()
            .filter(|path| path.exists())
        {
            report(
                "removing scratch files",
                self.runtime
                    .tree_jobs()
                    .remove(folder)
                    .await
                    .map_err(Error::from),
            );
        }
        self.runtime.shutdown().await;
        let removed = tokio::fs::remove_dir_all(&self.dir.path).await;
        report(
            "removing the daemon's folder",
            removed.map_err(Error::during(self.dir.path.display())),
        );
    }
}

/// Where named objects and records are kept.
fn state_folder<'a>(config: &'a Config, dir: &'a DaemonDir) -> &'a Path {
    if config.fresh {
        &dir.path
    } else {
        &config.home
    }
}

fn output_folder(dir: &DaemonDir) -> PathBuf {
    dir.path.join("output")
}

fn report(doing: &str, result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!("{doing}: {error}");
    }
}
