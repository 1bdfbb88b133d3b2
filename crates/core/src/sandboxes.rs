//! A daemon's sandboxes: those that run, their names, and those that ended a short while ago.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::record::Record;
use crate::sandbox::Sandbox;
use crate::store::RecordFilter;
use crate::{Core, Error, Result, ids};

/// So many stay in memory after their end. Others stay only while they have unread output.
const RECENT: usize = 256;
const KEPT_FOR: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Sandboxes(Mutex<Table>);

#[derive(Default)]
struct Table {
    by_id: HashMap<String, Arc<Sandbox>>,
    /// By the time of creation, whose bits sort as it does.
    running: BTreeMap<u64, Arc<Sandbox>>,
    /// By app id and name.
    named: HashMap<(String, String), Arc<Sandbox>>,
    ended: Ended<Arc<Sandbox>>,
    is_closed: bool,
}

/// Oldest first, with the time of each one's end.
struct Ended<T> {
    recent: VecDeque<(Instant, T)>,
    unread: VecDeque<(Instant, T)>,
}

impl<T> Default for Ended<T> {
    fn default() -> Self {
        Self {
            recent: VecDeque::new(),
            unread: VecDeque::new(),
        }
    }
}

impl<T> Ended<T> {
    fn next_to_forget(&mut self, now: Instant) -> Option<(Instant, T)> {
        let is_crowded = self.recent.len() > RECENT;
        let is_old = |(ended, _): &mut (Instant, T)| now - *ended >= KEPT_FOR;
        let recent = self
            .recent
            .pop_front_if(|oldest| is_crowded || is_old(oldest));
        recent.or_else(|| self.unread.pop_front_if(is_old))
    }
}

impl Table {
    fn claim(&mut self, name: &str, sandbox: &Arc<Sandbox>) -> Result<()> {
        let key = (sandbox.definition().app_id.clone(), name.to_owned());
        let holder = self.named.entry(key).or_insert_with(|| sandbox.clone());
        if holder.id != sandbox.id {
            return Err(Error::AlreadyExists(format!(
                "A Sandbox named '{name}' already exists in this App: {}.",
                holder.id
            )));
        }
        Ok(())
    }

    fn release_name(&mut self, sandbox: &Sandbox) {
        if let Some(name) = sandbox.labels().name {
            self.named
                .remove(&(sandbox.definition().app_id.clone(), name));
        }
    }
}

impl Sandboxes {
    pub(crate) fn admit(&self, sandbox: &Arc<Sandbox>, most: Option<usize>) -> Result<()> {
        let mut table = self.0.lock();
        if table.is_closed {
            return Err(Error::Conflict("The sandlot daemon is stopping.".into()));
        }
        if let Some(most) = most.filter(|most| table.running.len() >= *most) {
            return Err(Error::Exhausted(format!(
                "{most} sandboxes are running, which is this daemon's limit. Terminate one, or raise --max-sandboxes."
            )));
        }
        if let Some(name) = sandbox.labels().name {
            table.claim(&name, sandbox)?;
        }
        table.by_id.insert(sandbox.id.clone(), sandbox.clone());
        table
            .running
            .insert(sandbox.created_at.to_bits(), sandbox.clone());
        Ok(())
    }

    pub fn rename(&self, sandbox: &Arc<Sandbox>, name: String) -> Result<()> {
        ids::check_name("Sandbox", &name)?;
        let mut table = self.0.lock();
        if !table.running.contains_key(&sandbox.created_at.to_bits()) {
            return Err(Error::Conflict(format!(
                "Sandbox {} has terminated, so it cannot be named.",
                sandbox.id
            )));
        }
        if let Some(old) = sandbox.labels().name.filter(|old| *old != name) {
            return Err(Error::Conflict(format!(
                "Sandbox {} already has the name '{old}'.",
                sandbox.id
            )));
        }
        table.claim(&name, sandbox)?;
        sandbox.set_name(name);
        Ok(())
    }

    /// Frees its name and its place.
    pub(crate) fn retire(&self, sandbox: &Arc<Sandbox>) {
        let mut table = self.0.lock();
        table.running.remove(&sandbox.created_at.to_bits());
        table.release_name(sandbox);
        table
            .ended
            .recent
            .push_back((Instant::now(), sandbox.clone()));
    }

    /// Leaves ended sandboxes to their stored records.
    pub(crate) async fn forget_the_spent(&self) {
        while let Some((ended, sandbox)) = self.next_to_forget() {
            let record = sandbox.record();
            let is_needed = ended.elapsed() < KEPT_FOR && !sandbox.is_spent(&record);
            if is_needed {
                self.0.lock().ended.unread.push_back((ended, sandbox));
            } else {
                // Clients may have waited and read since its end.
                sandbox.save(record).await;
                self.0.lock().by_id.remove(&sandbox.id);
            }
        }
    }

    fn next_to_forget(&self) -> Option<(Instant, Arc<Sandbox>)> {
        self.0.lock().ended.next_to_forget(Instant::now())
    }

    /// Newest first.
    pub fn running(&self) -> Vec<Arc<Sandbox>> {
        self.0.lock().running.values().rev().cloned().collect()
    }

    pub(crate) fn in_memory(&self) -> Vec<Arc<Sandbox>> {
        self.0.lock().by_id.values().cloned().collect()
    }

    pub(crate) fn close(&self) {
        self.0.lock().is_closed = true;
    }

    /// Sandboxes refer to their core, so it cannot be dropped before them.
    pub(crate) fn clear(&self) {
        *self.0.lock() = Table {
            is_closed: true,
            ..Table::default()
        };
    }
}

impl Core {
    /// Takes a sandbox's id or its task's. Another daemon's sandbox is found only once it has ended.
    pub async fn sandbox(self: &Arc<Self>, id: &str) -> Result<Arc<Sandbox>> {
        let id = ids::sandbox_of(id);
        if let Some(sandbox) = self.sandboxes.0.lock().by_id.get(&id) {
            return Ok(sandbox.clone());
        }
        let record = self.records.get(&id).await?;
        if record.status.result().is_none() {
            return Err(Error::NotFound(format!(
                "Sandbox with ID '{id}' not found: it belongs to another sandlot daemon."
            )));
        }
        Ok(Arc::new(Sandbox::from_record(self, record)))
    }

    pub async fn sandbox_named(
        self: &Arc<Self>,
        app_id: &str,
        name: &str,
        include_ended: bool,
    ) -> Result<Arc<Sandbox>> {
        if let Some(sandbox) = self
            .sandboxes
            .0
            .lock()
            .named
            .get(&(app_id.to_owned(), name.to_owned()))
        {
            return Ok(sandbox.clone());
        }
        if include_ended {
            let (app_id, name) = (Some(app_id.to_owned()), Some(name.to_owned()));
            let records = self
                .records
                .list(RecordFilter {
                    app_id,
                    name,
                    limit: Some(16),
                    ..Default::default()
                })
                .await?;
            if let Some(record) = records
                .iter()
                .find(|record| record.status.result().is_some())
            {
                return self.sandbox(&record.id).await;
            }
        }
        Err(Error::NotFound(format!(
            "Sandbox with name '{name:.80}' not found."
        )))
    }

    /// A record of this daemon or of another, as fresh as can be had.
    pub async fn record(&self, id: &str) -> Result<Record> {
        let id = ids::sandbox_of(id);
        let sandbox = self.sandboxes.0.lock().by_id.get(&id).cloned();
        match sandbox {
            Some(sandbox) => Ok(sandbox.record()),
            None => self.records.get(&id).await,
        }
    }

    /// The same for many, newest first.
    pub async fn list_records(&self, filter: RecordFilter) -> Result<Vec<Record>> {
        let records = self.records.list(filter).await?.into_iter();
        Ok(records.map(|stored| self.freshened(stored)).collect())
    }

    pub(crate) fn freshened(&self, stored: Record) -> Record {
        let sandbox = self.sandboxes.0.lock().by_id.get(&stored.id).cloned();
        sandbox.map_or(stored, |sandbox| sandbox.record())
    }

    /// Of every sandbox that this daemon has run, newest first.
    pub async fn own_records(&self) -> Result<Vec<Record>> {
        self.list_records(RecordFilter {
            daemon: Some(self.dir.id.clone()),
            ..Default::default()
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowd_pushes_out_no_sandbox_with_unread_output_but_ten_minutes_do() {
        let (mut ended, began) = (Ended::default(), Instant::now());
        ended.unread.push_back((began, 0));
        ended.recent.extend((1..=257).map(|number| (began, number)));
        let mut forgotten_after = |seconds| {
            let next = || ended.next_to_forget(began + Duration::from_secs(seconds));
            Vec::from_iter(std::iter::from_fn(next).map(|(_, number)| number))
        };
        assert_eq!(forgotten_after(599), [1]);
        assert_eq!(forgotten_after(600), Vec::from_iter((2..=257).chain([0])));
    }
}
