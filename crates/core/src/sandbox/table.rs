//! A daemon's sandboxes in memory: those that run, their names, and those that ended a short while ago.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio_util::task::TaskTracker;

use super::Sandbox;
use crate::ids::{AppId, SandboxId};
use crate::model::Role;
use crate::{Error, Result};

/// So many stay in memory after their end. Others stay only while they have unread output.
const RECENT: usize = 256;
const KEPT_FOR: Duration = Duration::from_secs(600);

pub(super) struct Table {
    entries: Mutex<Entries>,
    max_sandboxes: Option<usize>,
    supervisors: TaskTracker,
}

#[derive(Default)]
struct Entries {
    by_id: HashMap<SandboxId, Arc<Sandbox>>,
    /// By the time of creation, whose bits sort as it does.
    running: BTreeMap<u64, Arc<Sandbox>>,
    /// How many of those have an internal role, which `--max-sandboxes` leaves out.
    internal: usize,
    named: HashMap<(AppId, String), Arc<Sandbox>>,
    ended: Ended<Arc<Sandbox>>,
    /// Those that a fresh daemon moves into the home when it stops.
    bound_for_home: HashSet<SandboxId>,
    is_closed: bool,
}

impl Entries {
    fn check_free(&self, app_id: &AppId, name: &str) -> Result<()> {
        match self.named.get(&(app_id.clone(), name.to_owned())) {
            None => Ok(()),
            Some(holder) => Err(Error::AlreadyExists(format!(
                "A Sandbox named '{name}' already exists in this App: {}.",
                holder.id
            ))),
        }
    }

    fn add_name(&mut self, sandbox: &Arc<Sandbox>) {
        let named = name_key(sandbox).map(|key| (key, sandbox.clone()));
        self.named.extend(named);
    }
}

fn name_key(sandbox: &Sandbox) -> Option<(AppId, String)> {
    Some((sandbox.definition().app_id.clone(), sandbox.labels().name?))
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
    fn next_to_evict(&mut self, now: Instant) -> Option<(Instant, T)> {
        let is_crowded = self.recent.len() > RECENT;
        let is_old = |(ended, _): &mut (Instant, T)| now - *ended >= KEPT_FOR;
        let recent = (self.recent).pop_front_if(|oldest| is_crowded || is_old(oldest));
        recent.or_else(|| self.unread.pop_front_if(is_old))
    }
}

/// Room for one sandbox, and its name. The table is locked until this is filled or dropped.
pub(super) struct Vacancy<'a> {
    entries: MutexGuard<'a, Entries>,
    supervisors: &'a TaskTracker,
}

impl Vacancy<'_> {
    pub fn fill(
        mut self,
        sandbox: &Arc<Sandbox>,
        supervisor: impl Future<Output = ()> + Send + 'static,
    ) {
        let entries = &mut *self.entries;
        entries.add_name(sandbox);
        entries.by_id.insert(sandbox.id.clone(), sandbox.clone());
        (entries.running).insert(sandbox.created_at.to_bits(), sandbox.clone());
        entries.internal += usize::from(sandbox.definition().role.is_internal());
        self.supervisors.spawn(supervisor);
    }
}

impl Table {
    pub fn new(max_sandboxes: Option<usize>) -> Self {
        Self {
            entries: Mutex::default(),
            max_sandboxes,
            supervisors: TaskTracker::new(),
        }
    }

    pub fn reserve(&self, app_id: &AppId, name: Option<&str>, role: &Role) -> Result<Vacancy<'_>> {
        let entries = self.entries.lock();
        if entries.is_closed {
            return Err(Error::Conflict("The sandlot daemon is stopping.".into()));
        }
        if let Some(most) = self.max_sandboxes.filter(|_| !role.is_internal())
            && entries.running.len() - entries.internal >= most
        {
            return Err(Error::Exhausted(format!(
                "{most} sandboxes are running, which is this daemon's limit. Terminate one, or raise --max-sandboxes."
            )));
        }
        if let Some(name) = name {
            entries.check_free(app_id, name)?;
        }
        Ok(Vacancy {
            entries,
            supervisors: &self.supervisors,
        })
    }

    pub fn rename(&self, sandbox: &Arc<Sandbox>, name: String) -> Result<()> {
        let (mut entries, id) = (self.entries.lock(), &sandbox.id);
        if !entries.running.contains_key(&sandbox.created_at.to_bits()) {
            return Err(Error::Conflict(format!(
                "Sandbox {id} has terminated, so it cannot be named."
            )));
        }
        match sandbox.labels().name {
            Some(old) if old == name => Ok(()),
            Some(old) => Err(Error::Conflict(format!(
                "Sandbox {id} already has the name '{old}'."
            ))),
            None => {
                entries.check_free(&sandbox.definition().app_id, &name)?;
                sandbox.recorder.relabel(|labels| labels.name = Some(name));
                entries.add_name(sandbox);
                Ok(())
            }
        }
    }

    /// Frees the name and the place of a sandbox that has ended.
    pub fn retire(&self, sandbox: &Arc<Sandbox>) {
        let mut entries = self.entries.lock();
        entries.running.remove(&sandbox.created_at.to_bits());
        entries.internal -= usize::from(sandbox.definition().role.is_internal());
        if let Some(key) = name_key(sandbox) {
            entries.named.remove(&key);
        }
        (entries.ended.recent).push_back((Instant::now(), sandbox.clone()));
    }

    /// Drops ended sandboxes from memory, and leaves them to their stored records.
    pub async fn evict_ended(&self) {
        let next = || self.entries.lock().ended.next_to_evict(Instant::now());
        while let Some((ended, sandbox)) = next() {
            if ended.elapsed() < KEPT_FOR && !sandbox.recorder.is_complete() {
                self.entries.lock().ended.unread.push_back((ended, sandbox));
            } else {
                // Clients may have waited and read since its end.
                sandbox.save().await;
                self.entries.lock().by_id.remove(&sandbox.id);
            }
        }
    }

    pub fn get(&self, id: &SandboxId) -> Option<Arc<Sandbox>> {
        self.entries.lock().by_id.get(id).cloned()
    }

    pub fn named(&self, app_id: &AppId, name: &str) -> Option<Arc<Sandbox>> {
        let key = (app_id.clone(), name.to_owned());
        self.entries.lock().named.get(&key).cloned()
    }

    /// Newest first, of every role.
    pub fn running(&self) -> Vec<Arc<Sandbox>> {
        self.entries
            .lock()
            .running
            .values()
            .rev()
            .cloned()
            .collect()
    }

    pub fn bind_for_home(&self, id: SandboxId) {
        self.entries.lock().bound_for_home.insert(id);
    }

    pub fn is_bound_for_home(&self, id: &SandboxId) -> bool {
        self.entries.lock().bound_for_home.contains(id)
    }

    pub fn take_bound_for_home(&self) -> Vec<SandboxId> {
        self.entries.lock().bound_for_home.drain().collect()
    }

    pub fn is_idle(&self) -> bool {
        self.entries.lock().running.is_empty()
    }

    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        self.entries.lock().by_id.values().cloned().collect()
    }

    /// Takes no more sandboxes. The future waits until every supervisor has finished.
    pub fn close(&self) -> impl Future<Output = ()> {
        self.entries.lock().is_closed = true;
        self.supervisors.close();
        self.supervisors.wait()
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
        let mut evicted_after = |seconds| {
            let next = || ended.next_to_evict(began + Duration::from_secs(seconds));
            Vec::from_iter(std::iter::from_fn(next).map(|(_, number)| number))
        };
        assert_eq!(evicted_after(599), [1]);
        assert_eq!(evicted_after(600), Vec::from_iter((2..=257).chain([0])));
    }
}
