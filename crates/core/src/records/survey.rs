//! One pass over the records in a filter's scope, which answers for the counts and for every page.

use std::cmp::Reverse;

use rusqlite::{Connection, params_from_iter};

use super::RecordFilter;
use crate::Result;

/// How many records are in one state.
#[derive(Debug, Default, PartialEq)]
pub struct StateCount {
    /// The termination reason, or the phase of those that have not ended.
    pub state: String,
    pub count: u64,
    /// Of those, how many have failed.
    pub failed: u64,
    /// How many have failed, were denied a connection, or ran a function that raised.
    pub troubled: u64,
}

/// How each record in a scope stands. Finding a text reads every command, so it is done only once.
#[derive(Default)]
pub struct Survey {
    states: Vec<StateCount>,
    /// Newest first.
    entries: Vec<Entry>,
}

struct Entry {
    number: i64,
    created_at: f64,
    /// Its place in `states`.
    state: usize,
    has_ended: bool,
    has_failed: bool,
    is_troubled: bool,
}

impl Survey {
    pub(super) fn take(db: &Connection, filter: &RecordFilter) -> Result<Self> {
        let (clause, values) = filter.scope().to_sql();
        let mut query = db.prepare_cached(&format!(
            "SELECT number, created_at, state, ended, failed, failed OR denied OR raised \
             FROM records WHERE {clause} ORDER BY created_at DESC"
        ))?;
        let (mut rows, mut survey) = (query.query(params_from_iter(values))?, Self::default());
        while let Some(row) = rows.next()? {
            let state = row.get_ref(2)?.as_bytes().unwrap_or_default();
            let entry = Entry {
                number: row.get(0)?,
                created_at: row.get(1)?,
                state: survey.place_of(state),
                has_ended: row.get(3)?,
                has_failed: row.get(4)?,
                is_troubled: row.get(5)?,
            };
            let total = &mut survey.states[entry.state];
            total.count += 1;
            total.failed += u64::from(entry.has_failed);
            total.troubled += u64::from(entry.is_troubled);
            survey.entries.push(entry);
        }
        Ok(survey)
    }

    fn place_of(&mut self, state: &[u8]) -> usize {
        let known = (self.states.iter()).position(|it| it.state.as_bytes() == state);
        known.unwrap_or_else(|| {
            self.states.push(StateCount {
                state: String::from_utf8_lossy(state).into(),
                ..StateCount::default()
            });
            self.states.len() - 1
        })
    }

    /// The most frequent state first.
    pub fn counts(&self) -> Vec<&StateCount> {
        let mut counts = Vec::from_iter(self.states.iter().filter(|it| it.state != "damaged"));
        counts.sort_by_key(|it| (Reverse(it.count), &it.state));
        counts
    }

    /// Given a filter of the surveyed scope, one that lists the same records without a search.
    pub fn resolve(&self, filter: &RecordFilter) -> RecordFilter {
        let matches = self.entries.iter().filter(|it| {
            let state = &self.states[it.state].state;
            !(filter.running_only && it.has_ended)
                && (!filter.ended_only || it.has_ended)
                && (!filter.failed_only || it.has_failed)
                && (!filter.troubled_only || it.is_troubled)
                && filter.state.as_ref().is_none_or(|asked| asked == state)
                && filter.created_before.is_none_or(|at| it.created_at < at)
        });
        let most = filter.limit.map_or(usize::MAX, |limit| limit as usize);
        RecordFilter {
            numbers: Some(matches.take(most).map(|it| it.number).collect()),
            limit: filter.limit,
            ..RecordFilter::default()
        }
    }
}
