//! `sandlot ps`.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use futures::{TryStreamExt, future};
use sandlot_core::clock::unix_time;
use sandlot_core::model::Role;
use sandlot_core::record::{Record, SidecarRecord};
use sandlot_core::records::RecordFilter;
use sandlot_core::report::{SandboxReport, words};

use super::{locate, table};
use crate::options::{Home, duration};

const HEADER: [&str; 9] = [
    "ID",
    "APP",
    "NAME",
    "STATE",
    "AGE",
    "PEAK MEMORY",
    "CPU",
    "EXIT",
    "CAUSE",
];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    home: Home,
    /// Show those that have ended too
    #[arg(long, short)]
    all: bool,
    /// Show those that have failed, running or not: by their ending, or by one of their commands
    #[arg(long)]
    failed: bool,
    /// Show only those created within this time, such as 10m
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    since: Option<Duration>,
    /// Print a list of the objects that `explain --json` prints
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let oldest = args.since.map_or(0.0, |it| unix_time() - it.as_secs_f64());
    let with_ended = args.all || args.failed;
    let filter = RecordFilter {
        running_only: !with_ended,
        failed_only: args.failed,
        with_running_build_steps: true,
        ..RecordFilter::default()
    };
    let mut records = locate::list(&args.home.path()?, filter)
        .await?
        .try_take_while(|record| future::ok(record.created_at >= oldest))
        .try_filter(|record| future::ready(with_ended || record.status.result().is_none()));
    let mut out = BufWriter::new(io::stdout());
    if args.json {
        let mut separator = "";
        write!(out, "[")?;
        while let Some(record) = records.try_next().await? {
            let report = serde_json::to_string(&SandboxReport::from(&record))?;
            write!(out, "{separator}{report}")?;
            separator = ",\n";
        }
        writeln!(out, "]")?;
    } else {
        let mut rows = vec![HEADER.map(String::from)];
        while let Some(record) = records.try_next().await? {
            rows.push(row(&record));
            rows.extend(record.sidecars.iter().map(sidecar_row));
        }
        for line in table::lines(&rows) {
            writeln!(out, "{line}")?;
        }
    }
    Ok(out.flush()?)
}

fn or_dash(text: Option<String>) -> String {
    text.unwrap_or_else(|| "-".into())
}

fn row(record: &Record) -> [String; 9] {
    let ending = record.status.result();
    let name = match record.definition.role {
        Role::BuildStep => {
            let command = record.main.argv.last().map_or("", String::as_str);
            words::brief(&format!("(build) {command}"), 40)
        }
        _ => words::brief(&or_dash(record.labels.name.clone()), 24),
    };
    let mut cause = Vec::from_iter(ending.map(|_| words::state(record)));
    if let failed @ 1.. = record.history.failed_commands {
        cause.push(words::count(failed as usize, "failed command"));
    }
    [
        record.id.to_string(),
        words::brief(&record.definition.app_name, 24),
        name,
        record.status.phase.name().into(),
        words::span(unix_time() - record.created_at),
        words::peak_memory(record),
        words::span(record.history.usage.cpu_seconds),
        or_dash(ending.map(|ending| ending.exit_code.to_string())),
        or_dash((!cause.is_empty()).then(|| cause.join(", "))),
    ]
}

/// It goes beneath its sandbox, whose usage includes its own.
fn sidecar_row(sidecar: &SidecarRecord) -> [String; 9] {
    let ending = sidecar.status.result();
    [
        "└ sidecar".into(),
        or_dash(None),
        words::brief(&sidecar.name, 24),
        sidecar.status.phase.name().into(),
        words::span(unix_time() - sidecar.main.received_at),
        or_dash(None),
        or_dash(None),
        or_dash(ending.map(|ending| ending.exit_code.to_string())),
        or_dash(ending.map(|ending| ending.reason.to_string())),
    ]
}
