//! The execs of one sandbox: which can still be found, and which have changed since the last save.

use std::collections::HashMap;
use std::sync::Arc;

use crate::ids::ExecId;
use crate::process::{Process, Revision};
use crate::record::ProcessRecord;

/// The SDK promises that a process can be found for this long after its exit.
const KEPT_SECONDS: f64 = 600.0;
/// What `sb.filesystem` has read is not asked for again, except by a retry.
const FILE_CONTENTS_KEPT_SECONDS: f64 = 15.0;
const RECORDED: usize = 1000;
const MOST_KEPT: usize = 10_000;

#[derive(Default)]
pub(super) struct ExecList {
    by_id: HashMap<ExecId, Arc<Process>>,
    /// Oldest first.
    entries: Vec<Entry>,
    added: u64,
}

struct Entry {
    process: Arc<Process>,
    /// Among all of the sandbox's execs, from 1.
    position: u64,
    saved: Option<Revision>,
}

impl ExecList {
    pub fn get(&self, id: &str) -> Option<Arc<Process>> {
        self.by_id.get(id).cloned()
    }

    pub fn add(&mut self, process: Process) -> Arc<Process> {
        let process = Arc::new(process);
        self.added += 1;
        self.by_id.insert(process.id.clone(), process.clone());
        self.entries.push(Entry {
            process: process.clone(),
            position: self.added,
            saved: None,
        });
        process
    }

    fn first_recorded(&self) -> usize {
        self.entries.len().saturating_sub(RECORDED)
    }

    fn recorded(&self) -> impl Iterator<Item = &Process> {
        let entries = self.entries[self.first_recorded()..].iter();
        entries.map(|entry| &*entry.process)
    }

    /// With those that the record no longer lists.
    pub fn all(&self) -> impl Iterator<Item = &Arc<Process>> {
        self.entries.iter().map(|entry| &entry.process)
    }

    pub fn records(&self) -> Vec<ProcessRecord> {
        self.recorded().map(Process::record).collect()
    }

    pub fn are_whole_in_record(&self) -> bool {
        self.recorded().all(Process::is_whole_in_record)
    }

    /// The position of the first exec in the record, and those that are new or have changed.
    pub fn take_unsaved(&mut self) -> (u64, Vec<(u64, ProcessRecord)>) {
        let first = self.first_recorded();
        let unsaved = self.entries[first..].iter_mut().filter_map(|entry| {
            let revision = Some(entry.process.revision());
            (std::mem::replace(&mut entry.saved, revision) != revision)
                .then(|| (entry.position, entry.process.record()))
        });
        let unsaved = unsaved.collect();
        (self.entries.get(first).map_or(1, |it| it.position), unsaved)
    }

    pub fn mark_unsaved(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.saved = None);
    }

    /// Frees the output that has been read, and forgets the oldest of many.
    pub fn evict(&mut self, now: f64) {
        let mut left = self.entries.len();
        self.entries.retain(|Entry { process, .. }| {
            let Some(age) = process.finished_at().map(|at| now - at) else {
                return true;
            };
            let output_kept_seconds = match process.is_filesystem_call() {
                true => FILE_CONTENTS_KEPT_SECONDS,
                false => KEPT_SECONDS,
            };
            if age > output_kept_seconds {
                process.release_read_output();
            }
            let is_kept = left <= RECORDED || (left <= MOST_KEPT && age <= KEPT_SECONDS);
            if !is_kept {
                self.by_id.remove(&process.id);
                left -= 1;
            }
            is_kept
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::unix_time;
    use crate::model::Outcome;
    use crate::process::SpoolSpace;
    use crate::{Error, Result};

    fn add(execs: &mut ExecList, id: impl ToString) -> Arc<Process> {
        execs.add(Process::new(
            id.to_string().into(),
            &[],
            None,
            Arc::default(),
        ))
    }

    async fn read_stderr(process: &Process) -> Result<usize> {
        let (mut reader, mut length) = (process.stderr.reader(0), 0);
        while let Some(chunk) = reader.next().await? {
            length += chunk.len();
        }
        Ok(length)
    }

    #[test]
    fn the_oldest_ended_commands_are_forgotten_by_count_and_then_by_age() {
        let (began, mut execs) = (unix_time(), ExecList::default());
        add(&mut execs, 0);
        (1..=10_000).for_each(|id| add(&mut execs, id).finish(Outcome::Code(0)));
        let mut kept_at = |now| {
            execs.evict(now);
            assert_eq!(&*execs.entries[0].process.id, "0", "it still runs");
            (execs.by_id.len(), execs.entries[1].process.id.clone())
        };
        assert_eq!(kept_at(began + 599.0), (10_000, "2".into()));
        assert_eq!(kept_at(unix_time() + 601.0), (1000, "9002".into()));
    }

    #[test]
    fn a_save_takes_only_what_is_new_or_has_changed() {
        let mut execs = ExecList::default();
        let all: Vec<_> = (1..=1002).map(|id| add(&mut execs, id)).collect();
        let positions = |(first, unsaved): (u64, Vec<(u64, _)>)| {
            (first, Vec::from_iter(unsaved.into_iter().map(|it| it.0)))
        };
        assert_eq!(positions(execs.take_unsaved()), (3, (3..=1002).collect()));
        all[9].finish(Outcome::Code(0));
        all[19].mark_waited();
        add(&mut execs, "last");
        assert_eq!(positions(execs.take_unsaved()), (4, vec![10, 20, 1003]));
        assert_eq!(positions(execs.take_unsaved()), (4, vec![]));
    }

    #[tokio::test]
    async fn output_is_freed_only_if_it_has_been_read_and_is_ten_minutes_old() {
        let folder = tempfile::tempdir().unwrap();
        let space = SpoolSpace::new(folder.path().into(), u64::MAX, Arc::default());
        let (began, output) = (unix_time(), "x".repeat(20_000));
        let mut execs = ExecList::default();
        let (read, unread) = (add(&mut execs, "read"), add(&mut execs, "unread"));
        for process in [&read, &unread] {
            process.never_ran(Outcome::Code(0), &output, &space).await;
        }
        for _ in 0..2 {
            assert_eq!(read_stderr(&read).await.unwrap(), output.len());
            execs.evict(began + 599.0);
        }
        execs.evict(unix_time() + 601.0);
        assert!(matches!(read_stderr(&read).await, Err(Error::NotFound(_))));
        assert_eq!(read_stderr(&unread).await.unwrap(), output.len());
    }
}
