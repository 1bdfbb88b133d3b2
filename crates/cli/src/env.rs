//! `sandlot env`.

use std::io::{self, Write};

use crate::discovery;
use crate::options::Home;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    home: Home,
    /// Print one JSON object, in place of lines for `eval "$(sandlot env)"`
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let variables = discovery::newest_serve(&args.home.path()?)?;
    let mut out = io::stdout().lock();
    if args.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&variables)?)?;
    } else {
        for (name, value) in &variables {
            writeln!(out, "export {name}={}", shlex::try_quote(value)?)?;
        }
    }
    Ok(())
}
