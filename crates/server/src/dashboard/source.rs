//! Where records come from: a daemon, which has the freshest, or just the home's files.

use std::sync::Arc;

use sandlot_core::ids::SandboxId;
use sandlot_core::output::{self, KeptOutput};
use sandlot_core::record::Record;
use sandlot_core::records::{RecordFilter, RecordPage, Records, Survey};
use sandlot_core::{Core, Result};

pub(super) enum Source {
    Daemon(Arc<Core>),
    Home(Records),
}

impl Source {
    pub async fn search(&self, filter: RecordFilter) -> Result<RecordPage> {
        match self {
            Self::Daemon(core) => core.sandboxes().search(filter).await,
            Self::Home(records) => records.list(filter).await,
        }
    }

    pub async fn survey(&self, filter: RecordFilter) -> Result<Survey> {
        match self {
            Self::Daemon(core) => core.sandboxes().survey(filter).await,
            Self::Home(records) => {
                records.close_orphans().await?;
                records.survey(filter).await
            }
        }
    }

    pub async fn record(&self, id: &str) -> Result<Record> {
        match self {
            Self::Daemon(core) => core.sandboxes().record(id).await,
            Self::Home(records) => {
                records.close_orphans().await?;
                records.get(&SandboxId::parse(id)).await
            }
        }
    }

    pub async fn output(&self, id: &str) -> Result<(Record, KeptOutput)> {
        match self {
            Self::Daemon(core) => core.sandboxes().output(id).await,
            Self::Home(records) => {
                let record = self.record(id).await?;
                let folder = output::folder(records.folder(), &record.id);
                let output = KeptOutput::open(folder, &record).await?;
                Ok((record, output))
            }
        }
    }

    /// An app that has stopped is forgotten long before its sandboxes are, so those are asked too.
    pub async fn app_name(&self, id: &str) -> Result<Option<String>> {
        if let Self::Daemon(core) = self
            && let Ok(app) = core.apps().get(id).await
        {
            return Ok(Some(app.title().to_owned()));
        }
        let filter = RecordFilter {
            app_id: Some(id.into()),
            limit: Some(1),
            ..RecordFilter::default()
        };
        let record = self.search(filter).await?.records.pop();
        Ok(record.map(|record| record.definition.app_name))
    }
}
