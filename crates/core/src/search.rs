//! Goes through the records that a person asks for, a page at a time.

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};

use crate::record::Record;
use crate::store::{RecordFilter, Records};
use crate::{Core, Error, Result, ids};

const PAGE: u32 = 64;

#[derive(Debug, Default, Clone)]
pub struct Search {
    /// A sandbox's id, its task's, or its name.
    pub sandbox: Option<String>,
    pub running_only: bool,
}

impl Records {
    /// Newest first.
    pub fn search(&self, search: Search) -> BoxStream<'static, Result<Record>> {
        let records = self.clone();
        let found = async move {
            if let Some(id) = &search.sandbox {
                match records.get(&ids::sandbox_of(id)).await {
                    Ok(record) => return Ok(stream::iter([Ok(record)]).boxed()),
                    Err(Error::NotFound(_)) => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(records.pages(RecordFilter {
                name: search.sandbox,
                running_only: search.running_only,
                limit: Some(PAGE),
                ..RecordFilter::default()
            }))
        };
        stream::once(found).try_flatten().boxed()
    }

    fn pages(self, first: RecordFilter) -> BoxStream<'static, Result<Record>> {
        let next = |(records, mut filter): (Self, RecordFilter)| async move {
            let page = records.list(filter.clone()).await?;
            let Some(last) = page.last() else {
                return Ok::<_, Error>(None);
            };
            filter.created_before = Some(last.created_at);
            Ok(Some((stream::iter(page).map(Ok), (records, filter))))
        };
        stream::try_unfold((self, first), next)
            .try_flatten()
            .boxed()
    }
}

impl Core {
    /// Ends the records of daemons that have died since this one started.
    pub async fn close_orphaned_records(&self) -> Result<()> {
        let home = &self.config.home;
        self.records.close_those_of_dead_daemons(home).await
    }

    /// [`Records::search`], with this daemon's sandboxes measured afresh.
    pub async fn search(
        self: &Arc<Self>,
        search: Search,
    ) -> Result<BoxStream<'static, Result<Record>>> {
        self.close_orphaned_records().await?;
        let core = self.clone();
        let found = self.records.search(search);
        Ok(found.map_ok(move |stored| core.freshened(stored)).boxed())
    }
}
