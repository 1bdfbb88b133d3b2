//! `sandlot dashboard`.

use std::io::{self, Write};

use sandlot_proto::control::GetDashboardResponse;

use crate::control::Control;
use crate::options::Home;

pub async fn run(home: Home) -> anyhow::Result<()> {
    let daemon = Control::find(&home.path()?)?;
    let GetDashboardResponse { url } = daemon.call("GetDashboard", ()).await?;
    Ok(writeln!(io::stdout(), "{url}")?)
}
