//! A sandbox's processes and connections, in the order of their starts.

use maud::{Markup, html};
use sandlot_core::model::{Ending, Outcome, Reason, Source};
use sandlot_core::record::{Attempt, ProcessRecord, Record};
use sandlot_core::report::first_at;
use sandlot_core::report::words::{self, span, visible};

use super::output::{self, Excerpts};

const COMMAND_LENGTH: usize = 2000;

struct Event {
    /// Stays the same from one refresh to the next.
    id: String,
    from: f64,
    to: f64,
    tone: &'static str,
    verdict: String,
    what: Markup,
    details: Markup,
}

pub(super) fn render(record: &Record, excerpts: &Excerpts) -> Markup {
    let duration = record.duration().max(f64::EPSILON);
    let has_run = |(source, process): &(Source, &ProcessRecord)| {
        *source != Source::Main || !process.argv.is_empty()
    };
    let processes = record.processes().filter(has_run);
    let mut events: Vec<_> = (processes.map(|(source, it)| process(record, &source, it, excerpts)))
        .chain(record.history.connections.iter().map(connection))
        .collect();
    if events.is_empty() {
        return html! { p.quiet { "No commands and no connections." } };
    }
    events.sort_by(|a, b| a.from.total_cmp(&b.from));
    let percent = |seconds: f64| format!("{:.2}%", (100.0 * seconds / duration).clamp(0.0, 100.0));
    let omitted = (record.history.command_count).saturating_sub(record.commands().count() as u64);
    html! {
        @if omitted > 0 {
            p.quiet {
                (omitted) " earlier commands are no longer listed. "
                code { "sandlot logs " (record.id) } " has their output."
            }
        }
        ol.card #events {
            @for event in events {
                @let since = event.from - record.created_at;
                li.(event.tone) #(event.id) {
                    span.quiet.number { "+" (span(since)) }
                    span.what { (event.what) }
                    span.verdict { (event.verdict) }
                    svg.track aria-hidden="true" {
                        line x1=(percent(since)) x2=(percent(event.to - record.created_at)) y1="50%" y2="50%" {}
                    }
                    (event.details)
                }
            }
        }
    }
}

fn process(
    record: &Record,
    source: &Source,
    process: &ProcessRecord,
    excerpts: &Excerpts,
) -> Event {
    let sidecar = (record.sidecars.iter()).find(|it| Source::Sidecar(it.id.clone()) == *source);
    let ending = sidecar.map_or(&record.status, |it| &it.status).result();
    let (tone, verdict) = judge(record, source, process, ending);
    Event {
        id: format!("process-{}", output::name(source)),
        from: process.received_at,
        to: (process.finished_at).unwrap_or(record.created_at + record.duration()),
        tone,
        verdict,
        what: html! {
            span.quiet {
                @match source {
                    Source::Main => "main ",
                    Source::Sidecar(_) => "sidecar ",
                    Source::Command(number) => { "exec " (number) " " },
                }
            }
            code { (command(process)) }
        },
        details: html! {
            @if let Some(ending) = sidecar.and(ending).filter(|it| it.reason.is_error()) {
                p.note { (visible(&ending.to_string().replacen("The sandbox", "The sidecar", 1))) }
            }
            @if process.ran_out_of_memory { p.note { b { "This is the one that ran out of memory." } } }
            @if process.has_held_stream() {
                p.note { "A process that it started kept its output open, so read() had to wait." }
            }
            (tree(record, process))
            (excerpts.of(source))
        },
    }
}

/// A process's tone and verdict, given the ending of its container.
fn judge(
    record: &Record,
    source: &Source,
    process: &ProcessRecord,
    ending: Option<&Ending>,
) -> (&'static str, String) {
    let was_stopped = ending.is_some_and(|it| !it.reason.is_error() && it.reason != Reason::Exited);
    let tone = match process.outcome {
        None => "live",
        Some(Outcome::Code(0)) => "good",
        Some(_) if was_stopped && !matches!(source, Source::Command(_)) => {
            return ("plain", "stopped".into());
        }
        Some(Outcome::Interrupted) if process.ran_out_of_memory => {
            return ("bad", "cut off".into());
        }
        Some(Outcome::Interrupted) if !ending.is_some_and(|it| it.reason.is_error()) => "plain",
        Some(Outcome::Interrupted) if record.processes().any(|it| it.1.ran_out_of_memory) => {
            "plain"
        }
        Some(_) => "bad",
    };
    (tone, words::outcome(process))
}

/// What a command that timed out, was cut off or left a child behind was waiting for.
fn tree(record: &Record, process: &ProcessRecord) -> Markup {
    let was_for_memory = record
        .status
        .result()
        .is_some_and(|it| it.reason.is_for_memory());
    html! {
        @if process.number.is_some() && process.outcome.is_some() && !was_for_memory && !process.tree.is_empty() {
            div.tree {
                @for entry in &process.tree {
                    div {
                        code { ("  ".repeat(entry.depth.min(10))) (words::brief(&entry.command, 100)) }
                        @if let Some(waiting) = &entry.waiting { " " (visible(&words::waiting(record, waiting))) }
                    }
                }
            }
        }
    }
}

/// With its own line breaks, so that a script can be read.
fn command(process: &ProcessRecord) -> String {
    let command = words::command(process);
    let mut shown = words::lines(&format!("{command:.COMMAND_LENGTH$}")).join("\n");
    shown.extend(command.chars().nth(COMMAND_LENGTH).map(|_| '…'));
    shown
}

fn connection(attempt: &Attempt) -> Event {
    let (tone, verdict) = match attempt.allowed {
        true => ("good", "allowed"),
        false => ("bad", "denied"),
    };
    Event {
        id: format!("{verdict}-{}-{}", first_at(attempt), attempt.port),
        from: first_at(attempt),
        to: first_at(attempt),
        tone,
        verdict: match attempt.count {
            1 => verdict.into(),
            count => format!("{verdict} ×{count}"),
        },
        what: html! {
            span.quiet { "connect " }
            code { (visible(&words::destination(attempt))) }
            span.quiet { " " (visible(&attempt.rule)) }
        },
        details: html! {},
    }
}
