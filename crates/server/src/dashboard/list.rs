//! The page that lists sandboxes: the home's, or one app's.

use maud::{Markup, html};
use sandlot_core::record::Record;
use sandlot_core::report::words::{self, size, span};

use super::page::{Refresh, app_link, badge, frame};

pub(super) struct Listing {
    pub app: Option<String>,
    /// Only the first page has these.
    pub live: Option<Vec<Record>>,
    pub ended: Vec<Record>,
    /// Where the next page begins.
    pub older: Option<f64>,
}

pub(super) fn page(root: &str, listing: &Listing) -> Markup {
    let app = listing.app.as_deref().map(words::visible);
    let title = app.as_deref().unwrap_or("Sandboxes");
    let trail = html! { a href={ (root) "/" } { b { "sandlot" } } };
    let body = html! {
        h1 { (title) }
        @if let Some(live) = &listing.live {
            section #live { h2 { "Live" } (table(root, live, "No sandbox is running.")) }
        }
        section #ended { h2 { "Ended" } (table(root, &listing.ended, "No sandbox has ended.")) }
        @if let Some(before) = listing.older {
            p { a href={ "?before=" (before) } { "Older sandboxes" } }
        }
    };
    let refresh = match listing.live {
        Some(_) => Refresh::Regularly,
        None => Refresh::Never,
    };
    frame(title, refresh, trail, body)
}

fn table(root: &str, records: &[Record], if_empty: &str) -> Markup {
    if records.is_empty() {
        return html! { p.quiet { (if_empty) } };
    }
    html! {
        div.card.scrolls { table {
            thead { tr {
                th { "Sandbox" } th { "App" } th { "State" } th { "Created" }
                th.number { "Duration" } th.number { "Peak memory" } th.number { "CPU time" }
            } }
            tbody { @for record in records { (row(root, record)) } }
        } }
    }
}

fn row(root: &str, record: &Record) -> Markup {
    let usage = record.history.usage;
    let name = record.labels.name.as_deref().unwrap_or(&record.id);
    html! {
        tr {
            td { a.code href={ (root) "/sandboxes/" (record.id) } { (words::brief(name, 40)) } }
            td { (app_link(root, record)) }
            td { (badge(record)) }
            td.quiet { (words::date(record.created_at)) }
            td.number { (span(record.duration())) }
            td.number { (size(usage.peak_memory_bytes)) }
            td.number { (span(usage.cpu_seconds)) }
        }
    }
}
