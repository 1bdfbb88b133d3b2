//! All that can be done with a daemon's sandboxes as a whole: create, find, list and stop them.

use std::path::PathBuf;
use std::sync::Arc;

use futures::future::join_all;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use super::recorder::Recorder;
use super::table::Table;
use super::{Context, Created, Sandbox, SandboxSpec, create, diagnosis, earlier_logs, export};
use crate::ids::{self, AppId, SandboxId};
use crate::logs::Entry;
use crate::model::{Ending, Lifecycle, Reason, Role};
use crate::output::{self, KeptOutput};
use crate::record::Record;
use crate::records::{RecordFilter, RecordPage, Survey};
use crate::store::environment_or_default;
use crate::tags::Tags;
use crate::{Error, Result};

/// Whose sandboxes to list.
#[derive(Debug, Clone)]
pub enum Scope {
    App(AppId),
    /// An empty name is the default environment.
    Environment(String),
}

impl Scope {
    fn holds(&self, sandbox: &Sandbox) -> bool {
        let definition = sandbox.definition();
        match self {
            Self::App(id) => definition.app_id == *id,
            Self::Environment(name) => definition.environment == environment_or_default(name),
        }
    }
}

/// One page of `Sandbox.list`.
#[derive(Debug, Clone)]
pub struct Listing {
    pub scope: Scope,
    pub tags: Tags,
    pub include_ended: bool,
    pub created_before: Option<f64>,
    pub limit: u32,
}

#[derive(Clone)]
pub struct Sandboxes {
    context: Arc<Context>,
    table: Arc<Table>,
}

impl Sandboxes {
    pub(crate) fn new(context: Arc<Context>) -> Self {
        Self {
            table: Arc::new(Table::new(context.config.max_sandboxes)),
            context,
        }
    }

    /// As on Modal, the id exists at once and the sandbox starts afterwards.
    /// Refuses what every create with this request would.
    pub fn check_runtime(&self, request: sandlot_runtime::RuntimeRequest) -> Result<()> {
        create::choose_runtime(&self.context, request).map(drop)
    }

    pub async fn create(&self, spec: SandboxSpec) -> Result<Created> {
        create::create(&self.context, &self.table, spec).await
    }

    /// Takes a sandbox's id or its task's. Another daemon's sandbox is found only once it has ended.
    pub async fn get(&self, id: &str) -> Result<Arc<Sandbox>> {
        let id = SandboxId::parse(id);
        match self.table.get(&id) {
            Some(sandbox) => Ok(sandbox),
            None => self.revive(self.context.records.get(&id).await?),
        }
    }

    /// The sandbox of a stored record.
    fn revive(&self, record: Record) -> Result<Arc<Sandbox>> {
        if let Some(sandbox) = self.table.get(&record.id) {
            return Ok(sandbox);
        }
        let lifecycle = Lifecycle::terminated(&record.status).ok_or_else(|| {
            Error::NotFound(format!(
                "Sandbox with ID '{}' not found: it belongs to another sandlot daemon.",
                record.id
            ))
        })?;
        let recorder = Recorder::from_record(record);
        Ok(Arc::new(Sandbox::new(&self.context, recorder, lifecycle)))
    }

    pub async fn named(
        &self,
        app_id: &AppId,
        name: &str,
        include_ended: bool,
    ) -> Result<Arc<Sandbox>> {
        if let Some(sandbox) = self.table.named(app_id, name) {
            return Ok(sandbox);
        }
        if include_ended {
            let filter = RecordFilter {
                app_id: Some(app_id.clone()),
                name: Some(name.to_owned()),
                ended_only: true,
                limit: Some(1),
                ..RecordFilter::default()
            };
            if let Some(record) = self.context.records.list(filter).await?.records.pop() {
                return self.revive(record);
            }
        }
        Err(Error::NotFound(format!(
            "Sandbox with name '{name:.80}' not found."
        )))
    }

    /// Takes what a person types: an id, or the name of one that runs.
    pub async fn by_id_or_name(&self, text: &str) -> Result<Arc<Sandbox>> {
        let mut named = self.running();
        named.retain(|sandbox| sandbox.labels().name.as_deref() == Some(text));
        match &named[..] {
            [] => self.get(text).await,
            [only] => Ok(only.clone()),
            _ => Err(Error::Invalid(
                "Sandboxes of several apps have that name. Give the id, which `sandlot ps` shows."
                    .into(),
            )),
        }
    }

    pub async fn rename(&self, sandbox: &Arc<Sandbox>, name: String) -> Result<()> {
        ids::check_name("Sandbox", &name)?;
        let app = self.context.apps.get(&sandbox.definition().app_id).await?;
        let difference = create::check_naming(&self.context, &app)?;
        self.table.rename(sandbox, name)?;
        difference
            .into_iter()
            .for_each(|it| sandbox.note_difference(it));
        Ok(())
    }

    /// Users' sandboxes and functions' containers, newest first.
    pub fn running(&self) -> Vec<Arc<Sandbox>> {
        let mut running = self.table.running();
        running.retain(|sandbox| !sandbox.definition().role.is_internal());
        running
    }

    pub fn running_in(&self, scope: &Scope) -> Vec<Arc<Sandbox>> {
        let mut running = self.running();
        running.retain(|sandbox| scope.holds(sandbox));
        running
    }

    /// Users' sandboxes, newest first. Only the last page is empty.
    pub async fn list(&self, listing: Listing) -> Result<Vec<Arc<Sandbox>>> {
        let fits = |sandbox: &Arc<Sandbox>| {
            let has = |(name, value)| sandbox.labels().tags.get(name) == Some(value);
            sandbox.definition().role == Role::User
                && listing
                    .created_before
                    .is_none_or(|at| sandbox.created_at < at)
                && listing.scope.holds(sandbox)
                && listing.tags.iter().all(has)
        };
        let limit = listing.limit as usize;
        if !listing.include_ended {
            return Ok(self
                .running()
                .into_iter()
                .filter(fits)
                .take(limit)
                .collect());
        }
        let filter = RecordFilter {
            daemon: Some(self.context.daemon.clone()),
            app_id: match &listing.scope {
                Scope::App(id) => Some(id.clone()),
                Scope::Environment(_) => None,
            },
            created_before: listing.created_before,
            ..RecordFilter::default()
        };
        let (mut records, mut page) = (self.context.records.stream(filter), Vec::new());
        while page.len() < limit
            && let Some(record) = records.try_next().await?
        {
            page.extend(self.revive(record).ok().filter(fits));
        }
        Ok(page)
    }

    /// A record of this daemon or of another, as fresh as can be had.
    pub async fn record(&self, id: &str) -> Result<Record> {
        let id = SandboxId::parse(id);
        if let Some(sandbox) = self.table.get(&id) {
            return Ok(sandbox.fresh_record().await);
        }
        self.context.records.close_orphans().await?;
        self.context.records.get(&id).await
    }

    /// Like [`Self::record`], with what the processes of its commands are doing now.
    pub async fn inspect(&self, id: &str) -> Result<Record> {
        if let Some(sandbox) = self.table.get(&SandboxId::parse(id)) {
            let live = sandbox.state.borrow().live.clone();
            if let Some(live) = live.filter(|_| !sandbox.is_ending()) {
                diagnosis::note_trees(&sandbox, &live).await;
            }
        }
        self.record(id).await
    }

    /// A record, and the folder of its output with all that has been printed so far.
    pub async fn flush(&self, id: &str) -> Result<(Record, PathBuf)> {
        let record = self.record(id).await?;
        if let Some(sandbox) = self.table.get(&record.id) {
            sandbox.save_if_changed().await;
        }
        let folder = output::folder(self.context.records.folder(), &record.id);
        Ok((record, folder))
    }

    /// A record, and all that is kept of its output.
    pub async fn output(&self, id: &str) -> Result<(Record, KeptOutput)> {
        let (record, folder) = self.flush(id).await?;
        let output = KeptOutput::open(folder, &record).await?;
        Ok((record, output))
    }

    /// What main processes printed under other daemons, of the sandboxes that a filter matches.
    pub async fn earlier_logs(&self, filter: RecordFilter) -> Result<Vec<Arc<Entry>>> {
        earlier_logs::entries(&self.context, filter).await
    }

    /// One page of the home's records. This daemon's sandboxes are measured afresh.
    pub async fn search(&self, filter: RecordFilter) -> Result<RecordPage> {
        self.update_records(&filter).await?;
        let mut page = self.context.records.list(filter).await?;
        let fresh = page.records.into_iter().map(|it| self.freshened(it));
        page.records = join_all(fresh).await;
        Ok(page)
    }

    /// All of the home's records that a filter matches. This daemon's sandboxes are measured afresh.
    pub async fn search_all(
        &self,
        filter: RecordFilter,
    ) -> Result<BoxStream<'static, Result<Record>>> {
        self.update_records(&filter).await?;
        let this = self.clone();
        let freshen = move |stored| {
            let this = this.clone();
            async move { Ok(this.freshened(stored).await) }
        };
        Ok(self
            .context
            .records
            .stream(filter)
            .and_then(freshen)
            .boxed())
    }

    /// Of the records that a filter would match in any state and on any page.
    pub async fn survey(&self, filter: RecordFilter) -> Result<Survey> {
        self.update_records(&filter).await?;
        self.context.records.survey(filter).await
    }

    /// Makes the stored records true enough for a search to find what it should.
    async fn update_records(&self, filter: &RecordFilter) -> Result<()> {
        if filter.reads_what_changes() {
            let mut behind = self.table.running();
            behind.retain(|sandbox| sandbox.recorder.dirty.is_set());
            join_all(behind.iter().map(|sandbox| sandbox.save())).await;
        }
        self.context.records.close_orphans().await
    }

    async fn freshened(&self, stored: Record) -> Record {
        match self.table.get(&stored.id) {
            Some(sandbox) => sandbox.fresh_record().await,
            None => stored,
        }
    }

    /// Of every sandbox that this daemon has run, newest first.
    pub async fn own_records(&self) -> Result<Vec<Record>> {
        let filter = RecordFilter {
            daemon: Some(self.context.daemon.clone()),
            ..RecordFilter::default()
        };
        Ok(self.search(filter).await?.records)
    }

    /// Ends those of an app that has stopped. They may still be terminating when this returns.
    pub(crate) fn end_those_of(&self, app_id: &AppId) {
        for sandbox in self.running_in(&Scope::App(app_id.clone())) {
            sandbox.end(Ending::new(Reason::AppStopped));
        }
    }

    /// Notes in the store that this daemon lives, if it has sandboxes that its death would orphan.
    pub(crate) async fn mark_seen(&self) -> Result<()> {
        match self.table.is_idle() {
            true => Ok(()),
            false => self.context.records.mark_seen(&self.context.daemon).await,
        }
    }

    pub(crate) async fn evict_ended(&self) {
        self.table.evict_ended().await;
    }

    /// Begins to end every sandbox, and takes no more. The future waits until they have ended.
    pub(crate) fn end_all(&self) -> impl Future<Output = ()> {
        let ended = self.table.close();
        for sandbox in self.table.running() {
            if sandbox.definition().role == Role::User && !sandbox.is_ending() {
                sandbox.recorder.update(|history| history.leaked = true);
            }
            sandbox.end(Ending::new(Reason::AppStopped).because("its daemon stopped"));
        }
        ended
    }

    /// Has a sandbox's record, output and files outlast this daemon, even if that is fresh.
    pub async fn keep_in_home(&self, id: &str) -> Result<()> {
        let id = self.record(id).await?.id;
        if self.context.config.has_private_records() {
            self.table.bind_for_home(id);
        }
        Ok(())
    }

    /// Carries [`Self::keep_in_home`] out, once every sandbox has ended.
    pub(crate) async fn move_to_home(&self) -> Result<()> {
        let ids = self.table.take_bound_for_home();
        if !ids.is_empty() {
            self.save_all().await;
        }
        export::to_home(&self.context, ids).await
    }

    /// Stores what clients have waited for and read since each sandbox's end.
    pub(crate) async fn save_all(&self) {
        join_all(self.table.all().iter().map(|sandbox| sandbox.save())).await;
    }
}
