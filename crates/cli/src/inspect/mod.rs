//! `sandlot ps` and `sandlot explain`. They ask a daemon if one runs, and else read the home.

mod chart;
mod post_mortem;
mod table;

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::bail;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, future, stream};
use sandlot_core::clock::unix_time;
use sandlot_core::record::Record;
use sandlot_core::records::{RecordFilter, Records};
use sandlot_core::report::{SandboxReport, words};
use sandlot_proto::control::{ListRecordsRequest, StoredRecord};

use crate::control::{self, Control};
use crate::options::{Home, duration};

type Found = BoxStream<'static, anyhow::Result<Record>>;

#[derive(clap::Args)]
pub struct Ps {
    #[command(flatten)]
    home: Home,
    /// Show those that have ended too
    #[arg(long, short)]
    all: bool,
    /// Show only those created within this time, such as 10m
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    since: Option<Duration>,
    /// Print a list of the objects that `explain --json` prints
    #[arg(long)]
    json: bool,
}

pub async fn ps(args: Ps) -> anyhow::Result<()> {
    let oldest = args.since.map_or(0.0, |it| unix_time() - it.as_secs_f64());
    let search = RecordFilter {
        running_only: !args.all,
        ..RecordFilter::default()
    };
    let mut records = find(&args.home.path()?, search)
        .await?
        .try_take_while(|record| future::ok(record.created_at >= oldest))
        .try_filter(|record| future::ready(args.all || record.status.result().is_none()));
    let mut out = BufWriter::new(io::stdout());
    if args.json {
        let mut separator = "";
        write!(out, "[")?;
        while let Some(record) = records.try_next().await? {
            let account = serde_json::to_string(&SandboxReport::from(&record))?;
            write!(out, "{separator}{account}")?;
            separator = ",\n";
        }
        writeln!(out, "]")?;
    } else {
        let header = [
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
        let mut rows = vec![header.map(String::from)];
        while let Some(record) = records.try_next().await? {
            rows.push(row(&record));
        }
        for line in table::lines(&rows) {
            writeln!(out, "{line}")?;
        }
    }
    Ok(out.flush()?)
}

fn row(record: &Record) -> [String; 9] {
    let (usage, ending) = (record.history.usage, record.status.result());
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
    [
        record.id.to_string(),
        words::brief(&record.definition.app_name, 24),
        words::brief(&or_dash(record.labels.name.clone()), 24),
        record.status.phase.name().into(),
        words::span(unix_time() - record.created_at),
        words::size(usage.peak_memory_bytes),
        words::span(usage.cpu_seconds),
        or_dash(ending.map(|ending| ending.exit_code.to_string())),
        or_dash(ending.map(|_| words::state(record))),
    ]
}

#[derive(clap::Args)]
pub struct Explain {
    #[command(flatten)]
    home: Home,
    /// The sandbox's id, or its name [default: the newest sandbox]
    #[arg(value_name = "ID")]
    sandbox: Option<String>,
    /// Print the sandbox as the run report has it
    #[arg(long)]
    json: bool,
}

pub async fn explain(args: Explain) -> anyhow::Result<()> {
    let home = args.home.path()?;
    let search = RecordFilter {
        sandbox: args.sandbox.as_ref().map(|id| id.trim().to_owned()),
        ..RecordFilter::default()
    };
    let mut record = find(&home, search.clone()).await?.try_next().await?;
    if record.is_none() && args.sandbox.is_some() {
        // A daemon with --fresh knows nothing of the home's records.
        record = stored(&home, search).await?.try_next().await?;
    }
    let Some(record) = record else {
        bail!(
            "the home {} has no record of {}; `sandlot ps --all` lists what it has, \
             and a daemon with --fresh leaves none behind",
            home.display(),
            words::brief(args.sandbox.as_deref().unwrap_or("any sandbox"), 80)
        );
    };
    let text = if args.json {
        serde_json::to_string_pretty(&SandboxReport::from(&record))?
    } else {
        post_mortem::lines(&record).join("\n")
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}

async fn find(home: &Path, search: RecordFilter) -> anyhow::Result<Found> {
    let request = ListRecordsRequest {
        sandbox: search.sandbox.clone(),
        running_only: search.running_only,
    };
    for daemon in Control::candidates(home) {
        let replies = match daemon.stream("ListRecords", request.clone()).await {
            Ok(replies) => replies,
            Err(status) if control::is_absent(&status) => continue,
            Err(status) => return Err(daemon.error_for(status)),
        };
        let records = replies.map(move |reply| {
            let StoredRecord { json } = reply.map_err(|status| daemon.error_for(status))?;
            Ok(serde_json::from_slice(&json)?)
        });
        return Ok(records.boxed());
    }
    stored(home, search).await
}

async fn stored(home: &Path, search: RecordFilter) -> anyhow::Result<Found> {
    Ok(match Records::open(home).await? {
        Some(records) => records.stream(search).err_into().boxed(),
        None => stream::empty().boxed(),
    })
}
