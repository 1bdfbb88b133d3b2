//! The points of a run at which Modal could have failed it.

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use super::alike::pattern_of;
use crate::faults::Operation;
use crate::ids::SandboxId;
use crate::model::Reason;
use crate::record::{ProcessRecord, Record};

/// Bounds a journal's memory. Later commands are most likely rounds of a loop.
const MOST_COMMANDS: usize = 50_000;

#[derive(Default, Serialize, Deserialize)]
pub struct Trace {
    /// The user's, in the order of their creation.
    pub(super) sandboxes: Vec<TracedSandbox>,
    /// In the order of their arrival.
    pub(super) commands: Vec<TracedCommand>,
    pub(super) operations: BTreeSet<Operation>,
    /// Whether a client read output that was long enough to be cut.
    pub(super) has_streams: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct TracedSandbox {
    pub number: u64,
    /// Which call of create made it.
    pub create_call: u64,
    pub app: String,
    /// Equal for sandboxes that were created alike.
    pub kind: String,
    pub has_memory_limit: bool,
    /// How long its main process ran, if that ended the sandbox.
    pub main_seconds: Option<f64>,
    pub was_terminated: bool,
    pub has_leaked: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct TracedCommand {
    pub sandbox: u64,
    pub number: u64,
    pub argv: Vec<String>,
    pub received_at: f64,
    pub seconds: f64,
}

impl Trace {
    /// How many sandboxes were left running.
    pub fn leaks(&self) -> usize {
        self.sandboxes.iter().filter(|it| it.has_leaked).count()
    }
}

/// What is noted during a run, since records keep only a sandbox's latest commands, and no calls.
#[derive(Default)]
pub struct Journal {
    /// The number of each, and of its call of create.
    sandboxes: HashMap<SandboxId, (u64, u64)>,
    commands: Vec<TracedCommand>,
    operations: BTreeSet<Operation>,
    create_calls: u64,
}

impl Journal {
    pub fn note_call(&mut self, operation: Operation) {
        self.operations.insert(operation);
        self.create_calls += u64::from(operation == Operation::Create);
    }

    pub fn note_sandbox(&mut self, id: &SandboxId, number: u64) {
        self.sandboxes
            .insert(id.clone(), (number, self.create_calls));
    }

    pub fn note_command(&mut self, sandbox: u64, command: ProcessRecord) {
        if let Some(number) = command
            .number
            .filter(|_| self.commands.len() < MOST_COMMANDS)
        {
            self.commands.push(TracedCommand {
                sandbox,
                number,
                received_at: command.received_at,
                seconds: crate::clock::unix_time() - command.received_at,
                argv: command.argv,
            });
        }
    }

    /// `records` are those of the run's sandboxes, which have ended.
    pub fn into_trace(mut self, records: &[Record]) -> Trace {
        let sandboxes = records.iter().filter_map(|record| {
            let (number, create_call) = *self.sandboxes.get(&record.id)?;
            let (definition, main) = (&record.definition, &record.main);
            let reason = record.status.result().map(|ending| ending.reason);
            let name = Vec::from_iter(record.labels.name.clone());
            let has_exited = matches!(reason, Some(Reason::Exited | Reason::Failed));
            let times = main.started_at.zip(main.finished_at).filter(|_| has_exited);
            Some(TracedSandbox {
                number,
                create_call,
                app: pattern_of(std::slice::from_ref(&definition.app_name)),
                kind: [
                    definition.image_id.clone(),
                    pattern_of(&main.argv),
                    pattern_of(&name),
                ]
                .join(" "),
                has_memory_limit: definition.resources.memory_limit.is_some(),
                main_seconds: times.map(|(start, end)| end - start),
                was_terminated: reason == Some(Reason::UserTerminated) && !record.history.leaked,
                has_leaked: record.history.leaked,
            })
        });
        let mut sandboxes: Vec<_> = sandboxes.collect();
        sandboxes.sort_by_key(|sandbox| sandbox.number);
        (self.commands).sort_by(|a, b| a.received_at.total_cmp(&b.received_at));
        let processes = records
            .iter()
            .flat_map(|record| record.execs.iter().chain([&record.main]));
        let mut streams = processes.flat_map(|process| [&process.stdout, &process.stderr]);
        Trace {
            sandboxes,
            commands: self.commands,
            operations: self.operations,
            has_streams: streams.any(|stream| stream.read && stream.bytes > 1),
        }
    }
}
