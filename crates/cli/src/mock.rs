//! `sandlot mock`: changes the mocks of a running daemon.

use sandlot_proto::control::AddMockRequest;

use crate::control::Control;
use crate::options::Home;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    home: Home,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Answer for a host name from a port of the host's loopback, in the sandboxes that start next
    Add {
        #[arg(value_name = "NAME=PORT", value_parser = checked)]
        mock: String,
    },
    /// Remove the mocks that were added, and keep those of --mock
    Clear,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let daemon = Control::find(&args.home.path()?)?;
    match args.command {
        Command::Add { mock } => daemon.call("AddMock", AddMockRequest { mock }).await,
        Command::Clear => daemon.call("ClearMocks", ()).await,
    }
}

fn checked(text: &str) -> sandlot_net::Result<String> {
    text.parse::<sandlot_net::Mock>().map(|_| text.to_owned())
}
