//! Gathers what goes into a sandbox's record, and saves what is new of it.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::exec_list::ExecList;
use super::{Context, Sidecar};
use crate::clock::unix_time;
use crate::dirty::Dirty;
use crate::ids::{SandboxId, SidecarId};
use crate::model::{Definition, Labels, Role, Source, Status};
use crate::output::{self, Keeper};
use crate::process::Process;
use crate::record::{Attempt, History, LargeProcess, Record, Sample, Usage};
use crate::records::Update;
use crate::{Error, Result};

const MAX_SAMPLES: usize = 240;
const RECORDED_SIDECARS: usize = 100;

/// The part of a record that never changes.
pub(super) struct Identity {
    pub id: SandboxId,
    pub daemon: String,
    pub created_at: f64,
    pub definition: Definition,
}

pub(super) struct Recorder {
    pub identity: Identity,
    pub main: Arc<Process>,
    /// Tells the sampler that the stored record is behind.
    pub dirty: Arc<Dirty>,
    contents: Mutex<Contents>,
    saved: Arc<tokio::sync::Mutex<Saved>>,
}

#[derive(Default)]
struct Contents {
    labels: Labels,
    /// Without its samples.
    history: History,
    samples: Vec<Sample>,
    execs: ExecList,
    /// Oldest first.
    sidecars: Vec<Arc<Sidecar>>,
}

/// What the store has of the record.
#[derive(Default)]
struct Saved {
    /// In order.
    sample_times: Vec<f64>,
    output: Option<Keeper>,
    has_warned_of_output: bool,
}

impl Recorder {
    pub fn new(identity: Identity, labels: Labels, history: History, main: Process) -> Self {
        Self {
            identity,
            main: Arc::new(main),
            dirty: Arc::default(),
            contents: Mutex::new(Contents {
                labels,
                history,
                ..Contents::default()
            }),
            saved: Arc::default(),
        }
    }

    /// For a sandbox that has ended, and left its daemon's memory.
    pub fn from_record(mut record: Record) -> Self {
        let identity = Identity {
            id: record.id,
            daemon: record.daemon,
            created_at: record.created_at,
            definition: record.definition,
        };
        let samples = std::mem::take(&mut record.history.samples);
        let main = Process::from_record(&record.main);
        let mut recorder = Self::new(identity, record.labels, record.history, main);
        let contents = recorder.contents.get_mut();
        contents.samples = samples;
        for exec in &record.execs {
            contents.execs.add(Process::from_record(exec));
        }
        let sidecars = record.sidecars.iter().filter_map(Sidecar::from_record);
        contents.sidecars = sidecars.map(Arc::new).collect();
        recorder
    }

    pub fn labels(&self) -> Labels {
        self.contents.lock().labels.clone()
    }

    pub fn relabel(&self, change: impl FnOnce(&mut Labels)) {
        change(&mut self.contents.lock().labels);
        self.dirty.set();
    }

    pub fn read<T>(&self, pick: impl FnOnce(&History) -> T) -> T {
        pick(&self.contents.lock().history)
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut History) -> T) {
        change(&mut self.contents.lock().history);
        self.dirty.set();
    }

    pub fn exec(&self, id: &str) -> Option<Arc<Process>> {
        self.contents.lock().execs.get(id)
    }

    /// Gives a command its number. If the id is taken, the error is the process that has it.
    pub fn add_exec(&self, mut process: Process) -> Result<Arc<Process>, Arc<Process>> {
        let mut contents = self.contents.lock();
        if let Some(earlier) = contents.execs.get(&process.id) {
            return Err(earlier);
        }
        let history = &mut contents.history;
        history.exec_count += 1;
        if !process.is_filesystem_call() {
            history.command_count += 1;
            process.number = Some(history.command_count);
        }
        self.dirty.set();
        Ok(contents.execs.add(process))
    }

    pub fn execs_where(&self, is_wanted: impl Fn(&Process) -> bool) -> Vec<Arc<Process>> {
        let contents = self.contents.lock();
        contents
            .execs
            .all()
            .filter(|it| is_wanted(it))
            .cloned()
            .collect()
    }

    /// It is stored with the next save, and is no reason for one.
    pub fn set_largest(&self, largest: Vec<LargeProcess>) {
        self.contents.lock().history.largest = largest;
    }

    pub fn evict_old_execs(&self) {
        self.contents.lock().execs.evict(unix_time());
    }

    pub fn with_sidecars<T>(&self, work: impl FnOnce(&mut Vec<Arc<Sidecar>>) -> T) -> T {
        work(&mut self.contents.lock().sidecars)
    }

    pub fn sidecar(&self, id: &SidecarId) -> Result<Arc<Sidecar>> {
        let found = self.with_sidecars(|all| all.iter().find(|it| it.id == *id).cloned());
        found.ok_or_else(|| {
            Error::NotFound(format!(
                "Container with ID '{id:.80}' not found in Sandbox {}.",
                self.identity.id
            ))
        })
    }

    pub fn measured(&self, now: sandlot_runtime::Usage, connections: Vec<Attempt>) {
        let history = &mut self.contents.lock().history;
        let before = history.usage;
        history.connections = connections;
        history.usage = Usage {
            memory_bytes: now.memory_bytes,
            peak_memory_bytes: (now.peak_memory_bytes.max(now.memory_bytes))
                .max(before.peak_memory_bytes),
            cpu_seconds: now.cpu.as_secs_f64().max(before.cpu_seconds),
            throttled_seconds: now.throttled.as_secs_f64().max(before.throttled_seconds),
            pids_refused: now.pids_refused.max(before.pids_refused),
        };
    }

    /// Adds the last measurement to the chart.
    pub fn add_sample(&self) -> Sample {
        let mut contents = self.contents.lock();
        let sample = Sample {
            at: unix_time(),
            memory_bytes: contents.history.usage.memory_bytes,
            cpu_seconds: contents.history.usage.cpu_seconds,
        };
        push_thinning(&mut contents.samples, sample);
        sample
    }

    /// After a memory kill, the last measurement lacks what the killed process had.
    pub fn raise_last_sample_to_peak(&self) {
        let contents = &mut *self.contents.lock();
        if let Some(last) = contents.samples.last_mut() {
            last.memory_bytes = contents.history.usage.peak_memory_bytes;
        }
    }

    pub fn record(&self, status: Status) -> Record {
        let contents = self.contents.lock();
        let mut record = self.summary(&contents, status);
        record.history.samples.clone_from(&contents.samples);
        record.execs = contents.execs.records();
        record
    }

    /// The record without its execs and samples.
    fn summary(&self, contents: &Contents, status: Status) -> Record {
        let sidecars = contents.sidecars.iter().rev().take(RECORDED_SIDECARS).rev();
        Record {
            id: self.identity.id.clone(),
            daemon: self.identity.daemon.clone(),
            created_at: self.identity.created_at,
            definition: self.identity.definition.clone(),
            labels: contents.labels.clone(),
            status,
            history: contents.history.clone(),
            main: self.main.record(),
            execs: Vec::new(),
            sidecars: sidecars.map(|sidecar| sidecar.record()).collect(),
        }
    }

    /// Whether the record holds all that a client has yet to learn.
    pub fn is_complete(&self) -> bool {
        let contents = self.contents.lock();
        self.main.is_whole_in_record()
            && contents.sidecars.len() <= RECORDED_SIDECARS
            && self.identity.definition.exit_snapshot == contents.history.exit_snapshot.is_some()
            && contents.execs.are_whole_in_record()
    }

    /// Waits for the right to save. Take the status after this, so that saves never go back in time.
    pub async fn saver<'a>(&'a self, context: &'a Context) -> Saver<'a> {
        Saver {
            recorder: self,
            context,
            saved: Some(self.saved.clone().lock_owned().await),
        }
    }
}

pub(super) struct Saver<'a> {
    recorder: &'a Recorder,
    context: &'a Context,
    /// The thread that writes output has it meanwhile, and finishes even if the save is dropped.
    saved: Option<OwnedMutexGuard<Saved>>,
}

impl Saver<'_> {
    /// A failure is logged, and the next save makes up for it.
    pub async fn save(&mut self, status: Status) {
        self.recorder.dirty.clear();
        if self.recorder.identity.definition.role == Role::Shell {
            return;
        }
        // First, so that a record which shows an end has all of the output.
        self.keep_output().await;
        let Some(saved) = &mut self.saved else { return };
        let update = saved.update(self.recorder, status);
        if let Err(error) = self.context.records.save(update).await {
            let id = &self.recorder.identity.id;
            tracing::warn!("saving the record of {id}: {error}");
            saved.sample_times.clear();
            self.recorder.contents.lock().execs.mark_unsaved();
        }
    }

    async fn keep_output(&mut self) {
        let (recorder, id) = (self.recorder, self.recorder.identity.id.clone());
        let Some(mut saved) = self.saved.take() else {
            return;
        };
        let new = || Keeper::new(output::folder(self.context.records.folder(), &id));
        let keeper = &*saved.output.get_or_insert_with(new);
        let grown: Vec<_> = {
            let contents = recorder.contents.lock();
            let sidecars =
                (contents.sidecars.iter()).map(|it| (Source::Sidecar(it.id.clone()), &*it.main));
            let commands =
                (contents.execs.all()).filter_map(|it| Some((Source::Command(it.number?), &**it)));
            let all = [(Source::Main, &*recorder.main)]
                .into_iter()
                .chain(sidecars)
                .chain(commands);
            all.flat_map(|(source, process)| keeper.growth(source, process))
                .collect()
        };
        if grown.is_empty() {
            self.saved = Some(saved);
            return;
        }
        let keep = move || {
            if let Some(Err(error)) = saved.output.as_mut().map(|keeper| keeper.keep(grown))
                && !std::mem::replace(&mut saved.has_warned_of_output, true)
            {
                tracing::warn!("`sandlot logs` will lack output of {id}: {error}");
            }
            saved
        };
        self.saved = tokio::task::spawn_blocking(keep).await.ok();
    }
}

impl Saved {
    /// What has changed since the last call.
    fn update(&mut self, recorder: &Recorder, status: Status) -> Update {
        let mut contents = recorder.contents.lock();
        contents.history.kept_output_bytes = self.output.as_ref().map_or(0, Keeper::bytes);
        let times: Vec<_> = contents.samples.iter().map(|sample| sample.at).collect();
        let mut dropped_samples = std::mem::replace(&mut self.sample_times, times);
        let newest = dropped_samples.last().copied().unwrap_or(0.0);
        let is_kept = |at: &f64| {
            self.sample_times
                .binary_search_by(|it| it.total_cmp(at))
                .is_ok()
        };
        dropped_samples.retain(|at| !is_kept(at));
        let new_samples = contents.samples.iter().filter(|it| it.at > newest);
        let new_samples = new_samples.copied().collect();
        let (first_exec, execs) = contents.execs.take_unsaved();
        Update {
            record: recorder.summary(&contents, status),
            execs,
            first_exec,
            new_samples,
            dropped_samples,
        }
    }
}

/// Makes room by dropping the sample whose neighbours are closest, so the rest cover the whole life.
fn push_thinning(samples: &mut Vec<Sample>, sample: Sample) {
    samples.push(sample);
    if samples.len() > MAX_SAMPLES {
        let gap = |place: &usize| samples[place + 1].at - samples[place - 1].at;
        if let Some(place) = (1..MAX_SAMPLES).min_by(|a, b| gap(a).total_cmp(&gap(b))) {
            samples.remove(place);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_life_stays_evenly_covered() {
        let mut samples = Vec::new();
        for second in 0..5000 {
            let sample = Sample {
                at: second.into(),
                memory_bytes: 0,
                cpu_seconds: 0.0,
            };
            push_thinning(&mut samples, sample);
        }
        assert_eq!(
            (samples.len(), samples[0].at, samples[MAX_SAMPLES - 1].at),
            (MAX_SAMPLES, 0.0, 4999.0)
        );
        assert!(
            samples
                .windows(2)
                .all(|pair| pair[1].at - pair[0].at <= 64.0)
        );
    }
}
