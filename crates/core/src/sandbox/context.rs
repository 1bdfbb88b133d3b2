//! The services that a sandbox uses. None of them knows of sandboxes.

use std::path::PathBuf;
use std::sync::Arc;

use sandlot_builder::Builder;
use sandlot_image::Images;
use sandlot_net::Network;
use sandlot_runtime::Runtime;
use tokio_util::sync::CancellationToken;

use super::Meter;
use crate::Config;
use crate::apps::Apps;
use crate::clock::Clock;
use crate::faults::Faults;
use crate::kept::KeptFiles;
use crate::logs::Logs;
use crate::records::Records;
use crate::secrets::Secrets;
use crate::volumes::Volumes;

pub(crate) struct Context {
    pub config: Arc<Config>,
    /// This daemon's id.
    pub daemon: String,
    /// Holds the output that clients have yet to read.
    pub spool_folder: PathBuf,
    pub runtime: Runtime,
    pub network: Network,
    pub images: Images,
    pub builder: Builder,
    pub apps: Arc<Apps>,
    pub secrets: Arc<Secrets>,
    pub volumes: Volumes,
    pub records: Records,
    pub kept: KeptFiles,
    pub logs: Logs,
    pub clock: Clock,
    pub faults: Arc<Faults>,
    pub meter: Meter,
    /// Cancelled when the daemon begins to stop.
    pub stopping: CancellationToken,
}
