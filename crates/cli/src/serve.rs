//! `sandlot serve`.

use std::net::{SocketAddr, ToSocketAddrs};

use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGTERM};
use sandlot_server::Daemon;

use crate::discovery::{Address, ServeFile};
use crate::options::DaemonOptions;
use crate::signals::Signals;

#[derive(clap::Args)]
pub struct Args {
    /// The address to serve on. Port 0 picks a free one
    #[arg(
        long,
        env = "SANDLOT_LISTEN",
        value_name = "ADDR",
        default_value = "127.0.0.1:7263"
    )]
    #[arg(value_parser = address)]
    listen: SocketAddr,
    #[command(flatten)]
    daemon: DaemonOptions,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut signals = Signals::catch(&[SIGHUP, SIGINT, SIGTERM])?;
    let config = args.daemon.config()?;
    let home = config.home.clone();
    let daemon = Daemon::start(config, args.listen).await?;

    if let Err(error) = daemon.core().functions().deployments().run_deployed().await {
        tracing::warn!("starting the schedules of deployed apps: {error}");
    }
    let serve_file =
        Address::publish(&daemon).and_then(|()| ServeFile::publish(&home, daemon.env()));
    if serve_file.is_ok() {
        daemon.core().warn_of_missing_limits();
        tracing::info!("serving on {}", daemon.url());
        tracing::info!("point a shell at it with: eval \"$(sandlot env)\"");
        signals.next().await;
    }
    let outcome = serve_file.map(drop);
    daemon.shutdown().await;
    outcome
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let advice = "write a host and a port, such as 127.0.0.1:7263";
    let addresses = text
        .to_socket_addrs()
        .map_err(|error| format!("{error}; {advice}"))?;
    // The Python SDK cannot parse an IPv6 address in a URL.
    addresses
        .min_by_key(SocketAddr::is_ipv6)
        .ok_or_else(|| advice.to_owned())
}
