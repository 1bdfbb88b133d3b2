//! The page of one sandbox.

use maud::{Markup, html};
use sandlot_core::record::Record;
use sandlot_core::report::advice;
use sandlot_core::report::words::{self, span, visible};

use super::page::{Refresh, app_link, badge, frame, tone};
use super::{plot, timeline};

pub(super) fn page(root: &str, record: &Record) -> Markup {
    let title = visible(record.labels.name.as_deref().unwrap_or(&record.id));
    let trail = html! {
        a href={ (root) "/" } { b { "sandlot" } } span.quiet { "/" } (app_link(root, record))
    };
    let body = html! {
        h1 { (title) " " (badge(record)) }
        section #cause .card.(tone(record)) {
            p { b { (visible(&record.cause())) } }
            @for sentence in advice(record) { p { (visible(&sentence)) } }
        }
        dl {
            @for (label, value) in facts(record) { div { dt { (label) } dd { (visible(&value)) } } }
        }
        @if record.status.started_at.is_some() {
            section.plots { (plot::memory(record)) (plot::cpu(record)) }
        }
        section #timeline { h2 { "Timeline" } (timeline::render(record)) }
    };
    let refresh = match record.status.result() {
        None => Refresh::Regularly,
        Some(_) => Refresh::Never,
    };
    frame(&title, refresh, trail, body)
}

fn facts(record: &Record) -> impl Iterator<Item = (&'static str, String)> {
    let (definition, ending) = (&record.definition, record.status.result());
    let list = |items: Vec<String>| (!items.is_empty()).then(|| items.join("; "));
    let tags = record.labels.tags.iter();
    let tags = tags.map(|(tag, value)| format!("{tag}={value}")).collect();
    let facts = [
        ("ID", Some(record.id.to_string())),
        ("Created", Some(words::date(record.created_at))),
        ("Duration", Some(span(record.duration()))),
        ("Exit code", ending.map(|it| it.exit_code.to_string())),
        ("Killed process", ending.and_then(|it| it.victim.clone())),
        ("Lifetime", definition.timeout.map(span)),
        ("Idle timeout", definition.idle_timeout.map(span)),
        (
            "Network",
            definition.block_network.then(|| "blocked".into()),
        ),
        ("Tags", list(tags)),
        ("Injected faults", list(record.history.injected.clone())),
        ("Stand-in", list(definition.stand_ins.clone())),
    ];
    let known = |(label, value): (_, Option<String>)| Some((label, value?));
    facts.into_iter().filter_map(known)
}
