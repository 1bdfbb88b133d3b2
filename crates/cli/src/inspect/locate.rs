//! Finds records, and the daemon that owns each, wherever in the home they are.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use futures::future::join_all;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use sandlot_core::record::Record;
use sandlot_core::records::{RecordFilter, Records};
use sandlot_core::report::words;
use sandlot_proto::control::{ListRecordsRequest, StoredRecord};

use crate::control::{self, Control};
use crate::discovery::Address;
use crate::options::Home;

/// A daemon in another terminal may have been suspended there.
const PATIENCE_WITH_OTHERS: Duration = Duration::from_secs(5);

pub type RecordStream = BoxStream<'static, anyhow::Result<Record>>;

/// The arguments that name one sandbox.
#[derive(clap::Args)]
pub struct Target {
    #[command(flatten)]
    pub home: Home,
    /// The sandbox's id, or its name [default: the newest sandbox]
    #[arg(value_name = "ID")]
    pub sandbox: Option<String>,
}

pub struct Located {
    pub home: PathBuf,
    pub record: Record,
    /// A running daemon that has its record. If the sandbox runs, this is its own.
    pub daemon: Option<Control>,
}

impl Target {
    pub async fn locate(&self) -> anyhow::Result<Located> {
        let home = self.home.path()?;
        let filter = RecordFilter {
            sandbox: self.sandbox.as_ref().map(|id| id.trim().to_owned()),
            ..RecordFilter::default()
        };
        newest(&home, filter).await?.with_context(|| {
            format!(
                "the home {} has no record of {}; `sandlot ps --all` lists what it has, \
                 and a daemon with --fresh leaves none behind",
                home.display(),
                words::brief(self.sandbox.as_deref().unwrap_or("any sandbox"), 80)
            )
        })
    }
}

/// The newest match of the daemon that the variables name, or else of the whole home.
pub async fn newest(home: &Path, mut filter: RecordFilter) -> anyhow::Result<Option<Located>> {
    filter.limit = Some(1);
    let mut found = Vec::new();
    if let Some(daemon) = Control::exported(home)
        && let Some(mut records) = ask(&daemon, &filter).await?
    {
        found.extend(records.try_next().await?.map(|it| (it, Some(daemon))));
        if found.is_empty() && filter.sandbox.is_none() {
            return Ok(None);
        }
    }
    if found.is_empty() {
        let private = of_private_daemons(home, &filter).await.into_iter();
        found.extend(private.map(|(record, daemon)| (record, Some(daemon))));
        found.extend(
            stored(home, filter.clone())
                .await?
                .try_next()
                .await?
                .map(|it| (it, None)),
        );
    }
    let newest = found
        .into_iter()
        .max_by(|a, b| a.0.created_at.total_cmp(&b.0.created_at));
    let Some((mut record, mut daemon)) = newest else {
        return Ok(None);
    };
    // Its own daemon knows more than it has stored.
    let owner = Address::of(home, &record.daemon).and_then(|it| Control::new(&it.variables).ok());
    if let Some(owner) = owner.filter(|it| daemon.as_ref().map(Control::url) != Some(it.url())) {
        filter.sandbox = Some(record.id.to_string());
        if let Some(fresh) = ask_briefly(&owner, &filter).await.pop() {
            (record, daemon) = (fresh, Some(owner));
        }
    }
    let home = home.to_owned();
    Ok(Some(Located {
        home,
        record,
        daemon,
    }))
}

/// What `ps` lists, newest first: the records of the daemon that the variables name, or of the
/// home's `serve`. With neither, those of the home and of each `run` with `--fresh`.
pub async fn list(home: &Path, filter: RecordFilter) -> anyhow::Result<RecordStream> {
    for daemon in Control::candidates(home) {
        if let Some(records) = ask(&daemon, &filter).await? {
            return Ok(records);
        }
    }
    let private = of_private_daemons(home, &filter).await.into_iter();
    let mut private: Vec<_> = private.map(|(record, _)| record).collect();
    private.sort_by(|a, b| a.created_at.total_cmp(&b.created_at));
    let stored = stored(home, filter)
        .await?
        .map_ok(Some)
        .chain(stream::iter([Ok(None)]));
    let merged = stored.map_ok(move |next: Option<Record>| {
        let at = next.as_ref().map_or(0.0, |record| record.created_at);
        let newer = private.split_off(private.partition_point(|it| it.created_at < at));
        stream::iter(newer.into_iter().rev().chain(next)).map(Ok)
    });
    Ok(merged.try_flatten().boxed())
}

async fn of_private_daemons(home: &Path, filter: &RecordFilter) -> Vec<(Record, Control)> {
    let private = Address::all(home).filter(|address| address.is_private);
    let daemons = private.filter_map(|address| Control::new(&address.variables).ok());
    let asked = daemons.map(async |daemon| {
        let records = ask_briefly(&daemon, filter).await.into_iter();
        Vec::from_iter(records.map(|record| (record, daemon.clone())))
    });
    join_all(asked).await.into_iter().flatten().collect()
}

/// Nothing, if the daemon does not answer soon.
async fn ask_briefly(daemon: &Control, filter: &RecordFilter) -> Vec<Record> {
    match tokio::time::timeout(PATIENCE_WITH_OTHERS, ask(daemon, filter)).await {
        // It may stop at any moment.
        Ok(Ok(Some(records))) => records.try_collect().await.unwrap_or_default(),
        Ok(_) => Vec::new(),
        Err(_) => {
            tracing::warn!(
                "the daemon at {} does not answer; is it suspended?",
                daemon.url()
            );
            Vec::new()
        }
    }
}

/// `None` if the daemon has gone.
async fn ask(daemon: &Control, filter: &RecordFilter) -> anyhow::Result<Option<RecordStream>> {
    let request = ListRecordsRequest {
        sandbox: filter.sandbox.clone(),
        running_only: filter.running_only,
        failed_only: filter.failed_only,
        with_running_build_steps: filter.with_running_build_steps,
        limit: filter.limit.unwrap_or(0),
    };
    let replies = match daemon.stream("ListRecords", request).await {
        Ok(replies) => replies,
        Err(status) if control::is_absent(&status) => return Ok(None),
        Err(status) => return Err(daemon.error_for(status)),
    };
    let daemon = daemon.clone();
    let records = replies.map(move |reply| {
        let StoredRecord { json } = reply.map_err(|status| daemon.error_for(status))?;
        Ok(serde_json::from_slice(&json)?)
    });
    Ok(Some(records.boxed()))
}

async fn stored(home: &Path, filter: RecordFilter) -> anyhow::Result<RecordStream> {
    Ok(match Records::open(home).await? {
        Some(records) => records.stream(filter).err_into().boxed(),
        None => stream::empty().boxed(),
    })
}
