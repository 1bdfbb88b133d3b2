//! The page of one sandbox.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::response::Response;
use maud::{Markup, html};
use sandlot_core::record::{LargeProcess, Record};
use sandlot_core::records::RecordFilter;
use sandlot_core::report::words::{self, span, visible};
use sandlot_core::report::{FindingKind, advice, findings};

use super::output::Excerpts;
use super::page::{self, Page, Problem, app_link, badges, prose, sandbox_link, tone};
use super::{Dashboard, list, plot, timeline};

const MOST_CHILDREN: u32 = 50;

pub(super) async fn show(
    State(dashboard): State<Arc<Dashboard>>,
    Path((_, id)): Path<(String, String)>,
) -> Response {
    page::answer(&dashboard.root, load(&dashboard, &id).await)
}

async fn load(dashboard: &Dashboard, id: &str) -> Result<Page, Problem> {
    let root = &dashboard.root;
    let (record, output) = dashboard.source.output(id).await?;
    let excerpts = Excerpts::read(root, &record, &output).await?;
    let title = page::title(&record);
    let body = html! {
        h1 { (title) " " (badges(&record)) }
        (cause(&record))
        dl #facts {
            @for (label, value) in facts(&record) { div { dt { (label) } dd { (visible(&value)) } } }
            @if !record.labels.tags.is_empty() {
                div { dt { "Tags" } dd { (tag_links(root, &record)) } }
            }
            @if let Some(parent) = parent(dashboard, &record).await {
                div { dt { "Made by" } dd { (parent) } }
            }
        }
        @if record.status.started_at.is_some() {
            section #plots { (plot::memory(&record)) (plot::cpu(&record)) }
        }
        (children(dashboard, &record).await?)
        section #timeline { h2 { "Timeline" } (timeline::render(&record, &excerpts)) }
    };
    Ok(Page {
        title,
        trail: vec![app_link(root, &record)],
        is_live: record.status.result().is_none(),
        body,
    })
}

fn cause(record: &Record) -> Markup {
    let mut findings = findings(record);
    findings.retain(|it| {
        matches!(
            it.kind,
            FindingKind::DiffersOnModal | FindingKind::StreamHeldOpen
        )
    });
    let has_files = record.status.result().is_none() || record.history.files_were_kept;
    html! {
        section #cause .card.(if record.has_failed() { "bad" } else { tone(record) }) {
            p { b { (visible(&record.cause())) } }
            @for sentence in advice(record) { p { (prose(&sentence)) } }
            @for finding in findings { p { (prose(&finding.message)) } }
            @if record.has_failed() && has_files {
                p.quiet { "To look around in its files: " code { "sandlot shell " (record.id) } }
            }
        }
    }
}

/// Each leads to the sandboxes that have it.
fn tag_links(root: &str, record: &Record) -> Markup {
    html! {
        @for tag in record.labels.tags.iter().map(|(name, value)| format!("{name}={value}")) {
            a href={ (root) "/" (page::query([("tag", &*tag)])) } { (visible(&tag)) } " "
        }
    }
}

async fn parent(dashboard: &Dashboard, record: &Record) -> Option<Markup> {
    let id = &record.definition.parent.as_ref()?.sandbox_id;
    Some(match dashboard.source.record(id).await {
        Ok(parent) => sandbox_link(&dashboard.root, &parent),
        Err(_) => html! { (id) ", which is no longer on record" },
    })
}

/// The sandboxes that a function's container has made.
async fn children(dashboard: &Dashboard, record: &Record) -> Result<Markup, Problem> {
    if record.definition.role.function_id().is_none() {
        return Ok(html! {});
    }
    let filter = RecordFilter {
        parent: Some(record.id.clone()),
        limit: Some(MOST_CHILDREN),
        ..RecordFilter::default()
    };
    let (root, made) = (&dashboard.root, dashboard.source.search(filter).await?);
    Ok(html! {
        @if !made.records.is_empty() {
            section #children {
                h2 { "Sandboxes that it made" }
                (list::table(root, &made.records, ""))
                @if made.next.is_some() {
                    p { a href={ (root) "/" (page::query([("parent", &*record.id)])) } { "All of them" } }
                }
            }
        }
    })
}

fn facts(record: &Record) -> impl Iterator<Item = (&'static str, String)> {
    let (definition, ending) = (&record.definition, record.status.result());
    let list = |items: &[String]| (!items.is_empty()).then(|| items.join("; "));
    let describe = |it: &LargeProcess| {
        format!(
            "{} ({})",
            words::brief(&it.command, 60),
            words::size(it.memory_bytes)
        )
    };
    let largest: Vec<_> = record
        .history
        .largest
        .iter()
        .take(3)
        .map(describe)
        .collect();
    let facts = [
        ("ID", Some(record.id.to_string())),
        ("Created", Some(words::date(record.created_at))),
        ("Duration", Some(span(record.duration()))),
        ("Exit code", ending.map(|it| it.exit_code.to_string())),
        ("Killed process", ending.and_then(|it| it.victim.clone())),
        (
            "Largest processes",
            ending
                .filter(|it| it.reason.is_for_memory())
                .and_then(|_| list(&largest)),
        ),
        ("Lifetime", definition.timeout.map(span)),
        ("Idle timeout", definition.idle_timeout.map(span)),
        (
            "Network",
            definition.block_network.then(|| "blocked".into()),
        ),
        (
            "Runtime",
            Some(definition.runtime.clone()).filter(|it| it != "container"),
        ),
        ("Injected faults", list(&record.history.injected)),
        ("Stand-in", list(&definition.stand_ins)),
    ];
    let known = |(label, value): (_, Option<String>)| Some((label, value?));
    facts.into_iter().filter_map(known)
}
