//! The options that several commands share. Each has a `SANDLOT_*` variable.

use std::num::{NonZeroU16, NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use ipnet::IpNet;
use sandlot_builder::Pull;
use sandlot_core::Config;
use sandlot_net::{Mock, Recording};
use sandlot_runtime::{Backend, RuntimeOptions};

#[derive(clap::Args, Clone)]
pub struct Home {
    /// Where all state is kept [default: $XDG_DATA_HOME/sandlot]
    #[arg(long, env = "SANDLOT_HOME", value_name = "DIR", global = true)]
    home: Option<PathBuf>,
}

impl Home {
    /// Every command finds its home here, so every command refuses a folder that is not one.
    pub fn path(&self) -> anyhow::Result<PathBuf> {
        let path = self.locate()?;
        sandlot_home::check(&path)?;
        Ok(path)
    }

    fn locate(&self) -> anyhow::Result<PathBuf> {
        if let Some(home) = &self.home {
            return std::path::absolute(home)
                .with_context(|| format!("locating the home {}", home.display()));
        }
        let data = std::env::var_os("XDG_DATA_HOME")
            .map(PathBuf::from)
            .filter(|folder| folder.is_absolute())
            .or_else(|| Some(std::env::home_dir()?.join(".local/share")))
            .context("this user has no home folder to keep state in; pass --home")?;
        Ok(data.join("sandlot"))
    }
}

/// Where images are kept, and where they come from.
#[derive(clap::Args, Clone)]
pub struct StoreOptions {
    #[command(flatten)]
    pub home: Home,
    /// When to ask a registry for an image: missing, always or never
    #[arg(
        long,
        env = "SANDLOT_PULL",
        value_name = "WHEN",
        default_value = "missing",
        global = true
    )]
    pull: Pull,
    /// Ask this registry in place of Docker Hub
    #[arg(
        long,
        env = "SANDLOT_REGISTRY_MIRROR",
        value_name = "URL",
        global = true
    )]
    #[arg(hide_env_values = true)]
    registry_mirror: Option<String>,
    /// Let nothing leave the machine: no pulls, no stand-in builds, no egress
    #[arg(long, env = "SANDLOT_OFFLINE", value_parser = BoolishValueParser::new(), global = true)]
    offline: bool,
}

impl StoreOptions {
    pub fn config(&self) -> anyhow::Result<Config> {
        Ok(Config {
            home: self.home.path()?,
            pull: self.pull,
            registry_mirror: self.registry_mirror.clone(),
            offline: self.offline,
            ..Config::default()
        })
    }
}

#[derive(clap::Args, Clone)]
pub struct DaemonOptions {
    #[command(flatten)]
    pub store: StoreOptions,
    /// Start with no apps, volumes, secrets, snapshots or records, and drop them at exit
    #[arg(long, env = "SANDLOT_FRESH", value_parser = BoolishValueParser::new())]
    fresh: bool,
    /// Behave as Modal is reported to, even where that makes working code fail
    #[arg(long, env = "SANDLOT_STRICT", value_parser = BoolishValueParser::new())]
    strict: bool,
    /// Whose files to keep after their end, for `shell`, `cp` and `diff`: failed, all or none
    #[arg(
        long,
        env = "SANDLOT_KEEP",
        value_name = "WHOSE",
        default_value = "failed"
    )]
    keep: sandlot_core::Keep,
    /// Load fault rules from this TOML file
    #[arg(long, env = "SANDLOT_FAULTS", value_name = "FILE")]
    faults: Option<PathBuf>,
    /// Make the HTTP gateway ask for this payment, in dollars, for each call; no money moves
    #[arg(long, env = "SANDLOT_GATEWAY_PRICE", value_name = "AMOUNT", value_parser = price)]
    gateway_price: Option<u64>,

    /// Let sandboxes reach this port of the host's loopback as host.sandlot.internal (repeatable)
    #[arg(
        long,
        env = "SANDLOT_ALLOW_HOST",
        value_name = "PORT",
        value_delimiter = ','
    )]
    #[arg(help_heading = "Network", value_parser = port)]
    allow_host: Vec<NonZeroU16>,
    /// Let sandboxes reach this private range (repeatable)
    #[arg(
        long,
        env = "SANDLOT_ALLOW_NET",
        value_name = "CIDR",
        value_delimiter = ','
    )]
    #[arg(help_heading = "Network", value_parser = range)]
    allow_net: Vec<IpNet>,
    /// Give sandboxes private ranges and the host's mirror, proxy and CA settings, as builds have
    #[arg(long, env = "SANDLOT_SHARE_MIRRORS", value_parser = BoolishValueParser::new())]
    #[arg(help_heading = "Network")]
    share_mirrors: bool,
    /// Answer HTTP and HTTPS to NAME from a plain HTTP server on this port of the host's loopback (repeatable)
    #[arg(
        long,
        env = "SANDLOT_MOCK",
        value_name = "NAME=PORT",
        value_delimiter = ','
    )]
    #[arg(help_heading = "Network")]
    mock: Vec<Mock>,
    /// Keep the HTTP and HTTPS exchanges of sandboxes, functions and build steps in this folder
    #[arg(
        long,
        env = "SANDLOT_RECORD",
        value_name = "DIR",
        help_heading = "Network"
    )]
    record: Option<PathBuf>,
    /// Answer HTTP and HTTPS from a folder that --record made, and let nothing leave the machine
    #[arg(
        long,
        env = "SANDLOT_REPLAY",
        value_name = "DIR",
        help_heading = "Network"
    )]
    replay: Option<PathBuf>,

    /// Make a plain memory= or cpu= a hard limit, as on a crowded host
    #[arg(long, env = "SANDLOT_ENFORCE_REQUESTS", value_parser = BoolishValueParser::new())]
    #[arg(help_heading = "Limits")]
    enforce_requests: bool,
    /// Where the host cannot enforce a limit, run without it and warn, instead of refusing
    #[arg(long, env = "SANDLOT_IGNORE_LIMITS", value_parser = BoolishValueParser::new())]
    #[arg(help_heading = "Limits")]
    ignore_limits: bool,
    /// The most that each sandbox may write to its own filesystem, such as 64MiB
    #[arg(long, env = "SANDLOT_DISK_LIMIT", value_name = "SIZE", value_parser = size)]
    #[arg(help_heading = "Limits")]
    disk_limit: Option<u64>,
    /// The most output that is kept for each sandbox, over all its processes
    #[arg(long, env = "SANDLOT_OUTPUT_LIMIT", value_name = "SIZE", value_parser = size)]
    #[arg(help_heading = "Limits")]
    output_limit: Option<u64>,
    /// The most processes and threads that each sandbox may have
    #[arg(
        long,
        env = "SANDLOT_PIDS_LIMIT",
        value_name = "N",
        help_heading = "Limits"
    )]
    pids_limit: Option<NonZeroU64>,
    /// The most sandboxes that may run at once
    #[arg(
        long,
        env = "SANDLOT_MAX_SANDBOXES",
        value_name = "N",
        help_heading = "Limits"
    )]
    max_sandboxes: Option<NonZeroUsize>,
    /// A delegated cgroup to work beneath, where there is no systemd to ask
    #[arg(
        long,
        env = "SANDLOT_CGROUP_PARENT",
        value_name = "PATH",
        help_heading = "Limits"
    )]
    cgroup_parent: Option<PathBuf>,

    /// What sandboxes and functions run on
    #[arg(
        long,
        env = "SANDLOT_RUNTIME",
        value_enum,
        ignore_case = true,
        default_value = "container"
    )]
    #[arg(help_heading = "Runtime")]
    runtime: RuntimeName,
    /// gVisor's binary, if it is not on PATH
    #[arg(
        long,
        env = "SANDLOT_RUNSC",
        value_name = "PATH",
        help_heading = "Runtime"
    )]
    runsc: Option<PathBuf>,
    /// Let sandboxes make user namespaces, and run Docker if they ask; this weakens their boundary
    #[arg(long, env = "SANDLOT_ALLOW_NESTING", value_parser = BoolishValueParser::new())]
    #[arg(help_heading = "Runtime")]
    allow_nesting: bool,
    /// Lend this CDI device, such as nvidia.com/gpu=0, to those who ask for a GPU (repeatable)
    #[arg(
        long,
        env = "SANDLOT_GPU",
        value_name = "DEVICE",
        value_delimiter = ','
    )]
    #[arg(help_heading = "Runtime")]
    gpu: Vec<String>,
    /// Read CDI specs from here, in place of /etc/cdi and /var/run/cdi (repeatable)
    #[arg(
        long,
        env = "SANDLOT_CDI_DIR",
        value_name = "DIR",
        value_delimiter = ','
    )]
    #[arg(help_heading = "Runtime")]
    cdi_dir: Vec<PathBuf>,
    /// Run gpu= sandboxes without a GPU, with a warning, instead of refusing them
    #[arg(long, env = "SANDLOT_IGNORE_GPU", value_parser = BoolishValueParser::new())]
    #[arg(help_heading = "Runtime")]
    ignore_gpu: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum RuntimeName {
    /// Namespaces of the host's kernel
    Container,
    /// gVisor's kernel, through runsc
    Gvisor,
}

impl DaemonOptions {
    pub fn config(&self) -> anyhow::Result<Config> {
        let store = self.store.config()?;
        let recording = match (self.record.clone(), self.replay.clone()) {
            (Some(_), Some(_)) => {
                anyhow::bail!("--record and --replay cannot be used together; give one")
            }
            (Some(_), None) if store.offline => {
                anyhow::bail!("--record needs the network; leave --offline out")
            }
            (record, replay) => record
                .map(Recording::Record)
                .or(replay.map(Recording::Replay)),
        };
        Ok(Config {
            offline: store.offline || self.replay.is_some(),
            mocks: self.mock.clone(),
            recording,
            fresh: self.fresh,
            strict: self.strict,
            keep: self.keep,
            faults: self.faults.clone(),
            gateway_price: self.gateway_price,
            allow_host: self.allow_host.iter().map(|port| port.get()).collect(),
            allow_net: self.allow_net.clone(),
            share_mirrors: self.share_mirrors,
            enforce_requests: self.enforce_requests,
            ignore_limits: self.ignore_limits,
            disk_limit: self.disk_limit,
            output_limit: self.output_limit,
            pids_limit: self.pids_limit.map(NonZeroU64::get),
            max_sandboxes: self.max_sandboxes.map(NonZeroUsize::get),
            cgroup_parent: self.cgroup_parent.clone(),
            ignore_gpu: self.ignore_gpu,
            runtime: RuntimeOptions {
                backend: match self.runtime {
                    RuntimeName::Container => Backend::Container,
                    RuntimeName::Gvisor => Backend::Gvisor,
                },
                runsc: self.runsc.clone(),
                allow_nesting: self.allow_nesting,
                gpus: self.gpu.iter().map(|name| name.trim().to_owned()).collect(),
                cdi_dirs: self.cdi_dir.clone(),
            },
            ..store
        })
    }
}

/// Makes an empty variable count as unset, which is how CI systems pass a missing input.
pub fn without_empty_variables(command: clap::Command) -> clap::Command {
    command
        .mut_args(|option| match option.get_env().and_then(std::env::var_os) {
            Some(value) if value.is_empty() => option.env(None),
            _ => option,
        })
        .mut_subcommands(without_empty_variables)
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    humantime::parse_duration(&text.to_ascii_lowercase())
        .map_err(|_| "write a duration with its unit, such as 90s or 1h")
}

/// In millionths of a dollar.
fn price(text: &str) -> Result<u64, &'static str> {
    let number = text.trim().trim_start_matches('$');
    let (dollars, fraction) = number.split_once('.').unwrap_or((number, ""));
    let fraction = fraction.trim_end_matches('0');
    match format!("{dollars}{fraction:0<6}").parse() {
        Ok(price @ 1..=1_000_000_000_000) if fraction.len() <= 6 => Ok(price),
        _ => Err("write a price in dollars from 0.000001 to 1000000, such as 0.01"),
    }
}

fn port(text: &str) -> Result<NonZeroU16, &'static str> {
    text.trim()
        .parse()
        .map_err(|_| "write a port from 1 to 65535")
}

fn range(text: &str) -> Result<IpNet, &'static str> {
    text.trim()
        .parse()
        .map_err(|_| "write a range such as 10.0.0.0/8, or 10.1.2.3/32 for one address")
}

fn size(text: &str) -> Result<u64, &'static str> {
    match text.trim().parse() {
        Ok(ByteSize(bytes)) if bytes > 0 => Ok(bytes),
        _ => Err("write a size above zero, such as 64MiB or 2GB"),
    }
}
