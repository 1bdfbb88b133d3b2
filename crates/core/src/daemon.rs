//! Builds one daemon's services, runs their periodic work, and stops them in order.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sandlot_builder::{Builder, BuilderConfig};
use sandlot_content::ContentStore;
use sandlot_home::{DaemonDir, Durability, database};
use sandlot_image::{Catalog, CatalogConfig, Images};
use sandlot_net::{Network, NetworkConfig, Recording};
use sandlot_runtime::{Limit, Runtime, RuntimeConfig};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::apps::Apps;
use crate::builds::Builds;
use crate::clock::Clock;
use crate::collections::Collections;
use crate::faults::{self, Faults};
use crate::functions::{Api, Functions, Starter};
use crate::kept::KeptFiles;
use crate::logs::Logs;
use crate::records::Records;
use crate::sandbox::{Context, Inspector, Meter, Sandboxes};
use crate::secrets::Secrets;
use crate::store::Store;
use crate::volumes::Volumes;
use crate::workspace::Workspace;
use crate::{Config, Error, Result, clear_dead_daemons};

/// A short run ends before the first pruning, and so never pays for it.
const FIRST_PRUNING: Duration = Duration::from_secs(1);
const BETWEEN_PRUNINGS: Duration = Duration::from_secs(60);
/// If the daemon dies, its sandboxes' durations are too short by at most this.
const BETWEEN_LOOKS: Duration = Duration::from_secs(5);

/// Hands out the services. No service refers back to it.
pub struct Core {
    dir: DaemonDir,
    /// The services beneath sandboxes.
    context: Arc<Context>,
    sandboxes: Sandboxes,
    builds: Builds,
    functions: Arc<Functions>,
    workspace: Workspace,
    inspector: Inspector,
    collections: Collections,
    store: Store,
    background: TaskTracker,
}

impl Core {
    /// `port` is the daemon's own, which sandboxes must never reach.
    pub async fn open(config: Config, port: u16, api: Arc<dyn Api>) -> Result<Arc<Self>> {
        let config = Arc::new(config);
        let has_one_died = clear_dead_daemons(&config.home).await;
        let prepare = {
            let config = config.clone();
            move || Ok::<_, Error>((load_faults(&config)?, DaemonDir::create(&config.home)?))
        };
        let (faults, dir) = spawn_blocking(prepare).await??;
        let (context, store) = match open_context(&dir, config, faults, port).await {
            Ok((context, store)) => (Arc::new(context), store),
            Err(error) => {
                drop(spawn_blocking(move || dir.remove()).await);
                return Err(error);
            }
        };
        let sandboxes = Sandboxes::new(context.clone());
        let builds = Builds {
            context: context.clone(),
            sandboxes: sandboxes.clone(),
        };
        let starter = Starter::new(api, &context, sandboxes.clone(), builds.clone());
        let state = state_folder(&context.config, &dir);
        let functions = Arc::new(Functions::new(
            store.clone(),
            state,
            context.apps.clone(),
            starter,
        ));
        let workspace = Workspace {
            apps: context.apps.clone(),
            sandboxes: sandboxes.clone(),
            functions: functions.clone(),
            logs: context.logs.clone(),
        };
        let core = Arc::new(Self {
            collections: Collections::new(&context.config, &dir, context.clock.clone()),
            inspector: Inspector::new(context.clone(), sandboxes.clone()),
            store,
            dir,
            context,
            sandboxes,
            builds,
            functions,
            workspace,
            background: TaskTracker::new(),
        });
        let closed = core.context.records.close_orphans().await;
        warn_if_failed("ending the records of a dead daemon", closed);
        core.background
            .spawn(core.clone().prune_periodically(has_one_died));
        core.background.spawn(core.clone().watch_the_home());
        Ok(core)
    }

    /// Unique among the daemons of a home.
    pub fn id(&self) -> &str {
        &self.dir.id
    }

    /// The daemon's own, which goes with it.
    pub fn folder(&self) -> &std::path::Path {
        &self.dir.path
    }

    pub fn config(&self) -> &Config {
        &self.context.config
    }

    pub fn sandboxes(&self) -> &Sandboxes {
        &self.sandboxes
    }

    pub fn functions(&self) -> &Arc<Functions> {
        &self.functions
    }

    pub fn workspace(&self) -> &Workspace {
        &self.workspace
    }

    pub fn inspector(&self) -> &Inspector {
        &self.inspector
    }

    pub fn builds(&self) -> &Builds {
        &self.builds
    }

    pub fn apps(&self) -> &Apps {
        &self.context.apps
    }

    pub fn secrets(&self) -> &Secrets {
        &self.context.secrets
    }

    pub fn volumes(&self) -> &Volumes {
        &self.context.volumes
    }

    pub fn collections(&self) -> &Collections {
        &self.collections
    }

    pub fn images(&self) -> &Images {
        &self.context.images
    }

    pub fn content(&self) -> &ContentStore {
        self.images().catalog().content()
    }

    pub fn network(&self) -> &Network {
        &self.context.network
    }

    pub fn logs(&self) -> &Logs {
        &self.context.logs
    }

    pub fn clock(&self) -> &Clock {
        &self.context.clock
    }

    pub fn faults(&self) -> &Faults {
        &self.context.faults
    }

    /// Says now which limits would be refused, since an SDK builds its image before it names any.
    pub fn warn_of_missing_limits(&self) {
        let limits = [Limit::Memory, Limit::Cpu].into_iter();
        let mut missing = limits.filter_map(|limit| self.context.runtime.check_limit(limit).err());
        if let Some(error) = missing.next().filter(|_| !self.config().ignore_limits) {
            let error = error.to_string();
            tracing::warn!(
                "{}. A sandbox that asks for one will be refused, unless you pass --ignore-limits.",
                error.trim_end_matches('.')
            );
        }
    }

    /// Cancelled when the daemon begins to stop.
    pub fn stopping(&self) -> &CancellationToken {
        &self.context.stopping
    }

    /// Returns false if the daemon begins to stop first.
    async fn pause(&self, time: Duration) -> bool {
        let slept = self
            .stopping()
            .run_until_cancelled(tokio::time::sleep(time));
        slept.await.is_some()
    }

    async fn watch_the_home(self: Arc<Self>) {
        while self.pause(BETWEEN_LOOKS).await {
            // A save of a record fails for the same reasons, and is warned of.
            drop(self.sandboxes.mark_seen().await);
            // The next pruning warns of a failure.
            drop(self.context.kept.prune_if_disk_is_low().await);
        }
    }

    async fn prune_periodically(self: Arc<Self>, has_one_died: bool) {
        if has_one_died {
            warn_if_failed("pruning apps", self.apps().prune().await);
        }
        let mut pause = FIRST_PRUNING;
        while self.pause(pause).await {
            self.sandboxes.evict_ended().await;
            warn_if_failed("pruning apps", self.apps().prune().await);
            warn_if_failed("pruning kept files", self.context.kept.prune().await);
            warn_if_failed("pruning records", self.context.records.prune().await);
            let volumes = self.stopping().run_until_cancelled(self.volumes().tidy());
            warn_if_failed("tidying volumes", volumes.await.unwrap_or(Ok(())));
            warn_if_failed("tidying Dicts and Queues", self.collections.tidy().await);
            pause = BETWEEN_PRUNINGS;
        }
    }

    /// Ends every sandbox, and takes no more. Records can still be read.
    pub async fn end_sandboxes(&self) {
        let ended = self.sandboxes.end_all();
        self.stopping().cancel();
        self.background.close();
        tokio::join!(ended, self.background.wait());
    }

    pub async fn shutdown(&self) {
        self.end_sandboxes().await;
        warn_if_failed(
            "keeping sandboxes in the home",
            self.sandboxes.move_to_home().await,
        );
        if !self.config().fresh {
            self.sandboxes.save_all().await;
            warn_if_failed("stopping this run's apps", self.apps().stop_own().await);
            let removed = self.collections.shutdown().await;
            warn_if_failed("removing ephemeral Dicts and Queues", removed);
        }
        self.context.builder.shutdown().await;
        self.images().shutdown().await;
        self.volumes().shutdown().await;
        if !self.config().fresh {
            let written = self.store.call(|db| Ok(database::checkpoint(db)?)).await;
            warn_if_failed("closing state.db", written);
        }
        // What sandboxes' users own is out of the daemon's own reach.
        let runtime = &self.context.runtime;
        for folder in
            ["images", "volumes", crate::kept::FOLDER].map(|name| self.dir.path.join(name))
        {
            if tokio::fs::try_exists(&folder).await.unwrap_or(true) {
                let removed = runtime.tree_jobs().remove(&folder).await;
                warn_if_failed("removing scratch files", removed.map_err(Error::from));
            }
        }
        runtime.shutdown().await;
        let removed = tokio::fs::remove_dir_all(&self.dir.path).await;
        let removed = removed.map_err(Error::during(self.dir.path.display()));
        warn_if_failed("removing the daemon's folder", removed);
    }
}

/// Blocks.
fn load_faults(config: &Config) -> Result<Faults> {
    let faults = Faults::default();
    if let Some(path) = &config.faults {
        let loaded = faults.load(&faults::read_file(path)?);
        loaded.map_err(|error| Error::Invalid(format!("{}, {error}", path.display())))?;
    }
    Ok(faults)
}

/// Where named objects and records are kept.
fn state_folder<'a>(config: &'a Config, dir: &'a DaemonDir) -> &'a Path {
    if config.fresh {
        &dir.path
    } else {
        &config.home
    }
}

/// Opens state.db three times: for named objects, for searches of records, and for their saves.
fn open_stores(folder: PathBuf, fresh: bool) -> impl Future<Output = Result<[Store; 3]>> {
    let durability = if fresh {
        Durability::Volatile
    } else {
        Durability::Durable
    };
    let open = move || Store::open(&folder, durability);
    let opened = spawn_blocking(move || Ok([open()?, open()?, open()?]));
    async { opened.await? }
}

async fn open_context(
    dir: &DaemonDir,
    config: Arc<Config>,
    faults: Faults,
    port: u16,
) -> Result<(Context, Store)> {
    if config.copies_home {
        crate::home_copy::copy_databases(&config.home, &dir.path).await?;
    }
    let stores = open_stores(state_folder(&config, dir).to_owned(), config.fresh);
    let spool_folder = dir.path.join("spool");
    let made = tokio::fs::create_dir(&spool_folder).await;
    made.map_err(Error::during("making the folder for output"))?;
    let network = Network::new(NetworkConfig {
        home: config.home.clone(),
        daemon_port: port,
        allow_host: config.allow_host.clone(),
        allow_net: config.allow_net.clone(),
        share_mirrors: config.share_mirrors,
        offline: config.offline,
        mocks: config.mocks.clone(),
        recording: config.recording.clone(),
    })?;
    let runtime = Runtime::start(RuntimeConfig {
        name: dir.id.clone(),
        scratch: dir.runtime_scratch(),
        cgroup_parent: config.cgroup_parent.clone(),
        options: config.runtime.clone(),
    })
    .await?;
    let catalog = CatalogConfig {
        home: config.home.clone(),
        daemon_id: dir.id.clone(),
        fresh: config.fresh,
        sees_home: config.copies_home,
    };
    let builder = BuilderConfig {
        strict: config.strict,
        rerun_cached_steps: matches!(config.recording, Some(Recording::Record(_))),
        pull: config.pull,
        registry_mirror: config.registry_mirror.clone(),
        offline: config.offline,
    };
    let rest = async {
        let [store, reader, writer] = stores.await?;
        let images = Images::open(Catalog::open(catalog)?, runtime.tree_jobs().clone());
        let uploads = images.catalog().content().uploads.clone();
        let context = Context {
            daemon: dir.id.clone(),
            spool_folder,
            runtime: runtime.clone(),
            builder: Builder::new(builder, images.clone(), network.clone())?,
            network,
            volumes: Volumes::new(&config, dir, store.clone(), runtime.clone(), uploads)?,
            kept: KeptFiles::new(
                state_folder(&config, dir),
                runtime.tree_jobs().clone(),
                images.clone(),
            ),
            images,
            apps: Arc::new(Apps::new(store.clone(), &config.home, &dir.id)),
            secrets: Arc::new(Secrets::new(store.clone())),
            records: Records::new(&config.home, state_folder(&config, dir), reader, writer),
            logs: Logs::default(),
            clock: Clock::default(),
            faults: Arc::new(faults),
            meter: Meter::start()?,
            stopping: CancellationToken::new(),
            config: config.clone(),
        };
        if config.copies_home {
            crate::volumes::copy_from_home(&context.volumes).await?;
        }
        Ok((context, store))
    };
    let opened = rest.await;
    if opened.is_err() {
        runtime.shutdown().await;
    }
    opened
}

fn warn_if_failed(doing: &str, result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!("{doing}: {error}");
    }
}
