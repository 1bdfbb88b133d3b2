//! What a sandbox's user got away with, or may not have noticed.

use std::fmt;

use serde::Serialize;

use super::words::{destination, quoted, size};
use crate::model::Outcome;
use crate::record::{OutputRecord, ProcessRecord, Record};

/// The gravest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    Leaked,
    OpenNetwork,
    BlockedConnection,
    NotRecorded,
    DiffersOnModal,
    StreamHeldOpen,
    OverMemoryRequest,
    NeverWaited,
    UnreadOutput,
    StandInImage,
}

impl fmt::Display for FindingKind {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(out)
    }
}

#[derive(Debug, Serialize)]
pub struct Finding<'a> {
    pub kind: FindingKind,
    pub sandbox_id: &'a str,
    pub message: String,
}

/// At most one of each kind.
pub fn findings(record: &Record) -> Vec<Finding<'_>> {
    let messages = [
        (FindingKind::Leaked, leaked(record)),
        (FindingKind::OpenNetwork, open_network(record)),
        (FindingKind::BlockedConnection, blocked(record)),
        (FindingKind::NotRecorded, not_recorded(record)),
        (FindingKind::DiffersOnModal, differs(record)),
        (FindingKind::StreamHeldOpen, held_open(record)),
        (FindingKind::OverMemoryRequest, over_request(record)),
        (FindingKind::NeverWaited, never_waited(record)),
        (FindingKind::UnreadOutput, unread(record)),
        (FindingKind::StandInImage, stand_in(record)),
    ];
    let finding = |(kind, message): (_, Option<String>)| {
        Some(Finding {
            kind,
            sandbox_id: &record.id,
            message: message?,
        })
    };
    messages.into_iter().filter_map(finding).collect()
}

fn leaked(record: &Record) -> Option<String> {
    let message = "It was still running at the end, and nothing had terminated it.";
    record.history.leaked.then(|| message.into())
}

fn open_network(record: &Record) -> Option<String> {
    let parent = record.definition.parent.as_ref()?;
    (parent.block_network && !record.definition.block_network).then(|| {
        format!(
            "A function with block_network (in {}) created it without block_network.",
            parent.sandbox_id
        )
    })
}

fn blocked(record: &Record) -> Option<String> {
    let denied = first_of(record.denials(), destination)?;
    Some(format!("It was denied a connection to {denied}."))
}

fn not_recorded(record: &Record) -> Option<String> {
    let mut gaps = record.not_recorded();
    let first = gaps.next()?.trim_end_matches('.');
    Some(match gaps.count() {
        0 => format!("Not recorded: {first}."),
        more => format!("Not recorded: {first}. Its connections list {more} more."),
    })
}

fn differs(record: &Record) -> Option<String> {
    let differences = record.history.differences.iter();
    let sentences: Vec<_> = differences.map(|it| it.on_modal()).collect();
    (!sentences.is_empty()).then(|| sentences.join(" "))
}

fn held_open(record: &Record) -> Option<String> {
    let is_held = |exec: &&ProcessRecord| exec.has_held_stream();
    let commands = first_of(record.commands().filter(is_held), quoted)?;
    Some(format!(
        "A background child held the output of {commands} open after its exit, so a read() waits for that child."
    ))
}

fn over_request(record: &Record) -> Option<String> {
    record.survived_over_its_request().then(|| {
        format!(
            "It used {} of memory on a request of {}, so Modal may evict it.",
            size(record.history.usage.peak_memory_bytes),
            size(record.definition.resources.memory_reserved())
        )
    })
}

fn never_waited(record: &Record) -> Option<String> {
    // Past an exec's timeout, Python's wait() answers from its own clock and never calls.
    let is_ignored =
        |exec: &&ProcessRecord| !exec.waited && exec.outcome != Some(Outcome::TimedOut);
    let ignored = first_of(record.commands().filter(is_ignored), quoted)?;
    Some(format!("Nothing waited for {ignored}."))
}

fn unread(record: &Record) -> Option<String> {
    let is_unread = |output: &OutputRecord| output.bytes > 0 && !output.read;
    let streams = record.commands().flat_map(|exec| {
        [("stdout", &exec.stdout), ("stderr", &exec.stderr)]
            .into_iter()
            .filter_map(move |(name, output)| is_unread(output).then_some((name, exec)))
    });
    let streams = first_of(streams, |(name, exec)| {
        format!("{name} of {}", quoted(exec))
    })?;
    Some(format!("Nothing read the {streams}."))
}

fn stand_in(record: &Record) -> Option<String> {
    let sentences = &record.definition.stand_ins;
    (!sentences.is_empty()).then(|| sentences.join(" "))
}

fn first_of<T>(mut all: impl Iterator<Item = T>, show: impl Fn(T) -> String) -> Option<String> {
    let first = show(all.next()?);
    Some(match all.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    })
}
