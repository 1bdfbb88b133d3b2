//! `sandlot dashboard`.

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use anyhow::{Context, ensure};
use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGTERM};
use sandlot_core::records::Records;
use sandlot_proto::control::GetDashboardResponse;

use crate::control::Control;
use crate::options::Home;
use crate::signals::Signals;

pub async fn run(home: Home) -> anyhow::Result<()> {
    let home = home.path()?;
    for daemon in Control::candidates(&home) {
        if let Ok(GetDashboardResponse { url }) = daemon.call("GetDashboard", ()).await {
            return Ok(writeln!(io::stdout(), "{url}")?);
        }
    }
    // A script that reads the address would wait for ever.
    ensure!(
        io::stdout().is_terminal(),
        "no daemon is serving the home {}; start one with `sandlot serve`, \
         or run `sandlot dashboard` on a terminal, where it serves the records itself",
        home.display()
    );
    serve(&home).await
}

async fn serve(home: &Path) -> anyhow::Result<()> {
    let mut signals = Signals::catch(&[SIGHUP, SIGINT, SIGTERM])?;
    let records = Records::open(home).await?.with_context(|| {
        format!(
            "the home {} has no records yet; run something with `sandlot run`, or choose another --home",
            home.display()
        )
    })?;
    let started = sandlot_server::serve_dashboard(records).await;
    let (url, serving) = started.context("opening a port for the dashboard")?;
    writeln!(io::stdout(), "{url}")?;
    tracing::info!(
        "no daemon is running, so this command serves the dashboard; stop it with Ctrl-C"
    );
    tokio::select! {
        failed = serving => failed.context("serving the dashboard"),
        _ = signals.next() => Ok(()),
    }
}
