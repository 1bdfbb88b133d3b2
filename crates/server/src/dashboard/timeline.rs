//! A sandbox's commands and connections, in the order of their starts.

use maud::{Markup, html};
use sandlot_core::model::Outcome;
use sandlot_core::record::{Attempt, OutputRecord, ProcessRecord, Record};
use sandlot_core::report::first_at;
use sandlot_core::report::words::{self, size, span};

const COMMAND_LENGTH: usize = 2000;

struct Event {
    from: f64,
    to: f64,
    tone: &'static str,
    verdict: String,
    what: Markup,
    output: Markup,
}

pub(super) fn render(record: &Record) -> Markup {
    let duration = record.duration().max(f64::EPSILON);
    let end = record.created_at + duration;
    let main = Some(&record.main).filter(|main| !main.argv.is_empty());
    let mut events: Vec<_> = (main.map(|main| command(main, "main", end)).into_iter())
        .chain(record.commands().map(|exec| command(exec, "exec", end)))
        .chain(record.history.connections.iter().map(connection))
        .collect();
    if events.is_empty() {
        return html! { p.quiet { "No commands and no connections." } };
    }
    events.sort_by(|a, b| a.from.total_cmp(&b.from));
    let percent = |seconds: f64| (100.0 * seconds / duration).clamp(0.0, 100.0);
    html! {
        @if record.execs_omitted() > 0 {
            p.quiet { (record.execs_omitted()) " earlier execs are no longer on record." }
        }
        ol.card {
            @for event in events {
                @let since = event.from - record.created_at;
                @let (left, width) = (percent(since), percent(event.to - event.from));
                li.(event.tone) {
                    span.quiet.number { "+" (span(since)) }
                    span.what { (event.what) }
                    span.verdict { (event.verdict) }
                    span.track { span style=(format!("left:{left:.2}%;width:{width:.2}%")) {} }
                    (event.output)
                }
            }
        }
    }
}

fn command(process: &ProcessRecord, kind: &str, end: f64) -> Event {
    Event {
        from: process.received_at,
        to: process.finished_at.unwrap_or(end),
        tone: match process.outcome {
            None => "live",
            Some(Outcome::Code(0)) => "good",
            Some(_) => "bad",
        },
        verdict: words::outcome(process),
        what: html! {
            span.quiet { (kind) " " }
            code { (words::brief(&words::command(process), COMMAND_LENGTH)) }
        },
        output: html! { (output("stdout", &process.stdout)) (output("stderr", &process.stderr)) },
    }
}

fn output(name: &str, output: &OutputRecord) -> Markup {
    html! {
        @if !output.end.is_empty() {
            div.output {
                span.quiet {
                    (name)
                    @if output.bytes > output.end.len() as u64 { ", the end of " (size(output.bytes)) }
                }
                pre { (words::lines(&output.end).join("\n")) }
            }
        }
    }
}

fn connection(attempt: &Attempt) -> Event {
    let (tone, verdict) = if attempt.allowed {
        ("good", "allowed")
    } else {
        ("bad", "denied")
    };
    Event {
        from: first_at(attempt),
        to: first_at(attempt),
        tone,
        verdict: match attempt.count {
            1 => verdict.into(),
            count => format!("{verdict} ×{count}"),
        },
        what: html! {
            span.quiet { "connect " }
            code { (words::visible(&words::destination(attempt))) }
            span.quiet { " " (words::visible(&attempt.rule)) }
        },
        output: html! {},
    }
}
