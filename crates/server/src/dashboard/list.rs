//! The page that lists and searches sandboxes: the home's, or one app's.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::response::Response;
use http::StatusCode;
use maud::{Markup, html};
use sandlot_core::Error;
use sandlot_core::model::Reason;
use sandlot_core::record::Record;
use sandlot_core::records::{RecordFilter, RecordPage, StateCount, Survey};
use sandlot_core::report::words::{self, span, visible};
use serde::Deserialize;

use super::Dashboard;
use super::page::{self, Page, Problem, app_link, badges, title};

const PAGE_LENGTH: u32 = 100;
const EARLIER_PROBLEMS: usize = 10;
const TAGS_IN_A_ROW: usize = 6;
const TAG_LENGTH: usize = 120;

/// The parameters of the page's address. An empty one is not set.
#[derive(Default, Clone, Deserialize)]
#[serde(default)]
pub(super) struct Search {
    q: String,
    /// `NAME=VALUE`.
    tag: String,
    parent: String,
    /// A termination reason, or one of `running`, `failures` and `problems`.
    state: String,
    before: String,
}

impl Search {
    fn filter(&self, app_id: Option<&str>) -> Result<RecordFilter, Problem> {
        let given = |text: &str| Some(text.trim().to_owned()).filter(|it| !it.is_empty());
        let tag = self.tag.split_once('=').unwrap_or((&self.tag, ""));
        let tag = Some((tag.0.to_owned(), tag.1.to_owned())).filter(|_| !self.tag.is_empty());
        let mut filter = RecordFilter {
            app_id: app_id.map(Into::into),
            text: given(&self.q),
            tags: tag.into_iter().collect(),
            parent: given(&self.parent).map(Into::into),
            limit: Some(PAGE_LENGTH),
            ..RecordFilter::default()
        };
        match &*self.state {
            "" => {}
            "running" => filter.running_only = true,
            "failures" => filter.failed_only = true,
            "problems" => filter.troubled_only = true,
            state => filter.state = Some(state.to_owned()),
        }
        if !self.before.is_empty() {
            let time = self.before.parse().ok().filter(|it: &f64| it.is_finite());
            filter.created_before = Some(time.ok_or_else(bad_address)?);
        }
        Ok(filter)
    }

    fn address(&self, state: &str, before: &str) -> String {
        let scope = [
            ("q", &*self.q),
            ("tag", &self.tag),
            ("parent", &self.parent),
        ];
        page::query(
            scope
                .into_iter()
                .chain([("state", state), ("before", before)]),
        )
    }
}

fn bad_address() -> Problem {
    let text = "Part of this address is wrong: `before` takes a time in seconds since 1970, \
                and each parameter may come once. Start again from the list.";
    Problem::new(StatusCode::BAD_REQUEST, text)
}

#[derive(Default)]
struct Listing {
    survey: Survey,
    live: Option<RecordPage>,
    ended: Option<RecordPage>,
    /// Those with a problem that are too old for the first page, the last to end first.
    earlier: Vec<Record>,
}

pub(super) async fn show(
    State(dashboard): State<Arc<Dashboard>>,
    Path(parts): Path<HashMap<String, String>>,
    search: Result<Query<Search>, QueryRejection>,
) -> Response {
    let page = async {
        let Query(search) = search.map_err(|_| bad_address())?;
        let (root, app_id) = (&dashboard.root, parts.get("app").map(String::as_str));
        let title = match app_id {
            Some(id) => match dashboard.source.app_name(id).await? {
                Some(name) => visible(&name),
                None => Err(Error::NotFound(format!(
                    "No sandbox of the app {id:.80} is on record."
                )))?,
            },
            None => "Sandboxes".into(),
        };
        let listing = load(&dashboard, &search, app_id).await?;
        Ok(Page {
            body: html! { h1 { (title) } (controls(&search, &listing.survey.counts())) (sections(root, &search, &listing)) },
            title,
            trail: Vec::new(),
            is_live: search.before.is_empty(),
        })
    };
    page::answer(&dashboard.root, page.await)
}

async fn load(
    dashboard: &Dashboard,
    search: &Search,
    app_id: Option<&str>,
) -> Result<Listing, Problem> {
    let (source, filter) = (&dashboard.source, search.filter(app_id)?);
    let mut listing = Listing {
        survey: source.survey(filter.clone()).await?,
        ..Listing::default()
    };
    let find = async |running: bool, mut filter: RecordFilter| {
        (filter.running_only, filter.ended_only) = (running, !running);
        source.search(listing.survey.resolve(&filter)).await
    };
    let is_first_page = filter.created_before.is_none();
    if filter.running_only || (is_first_page && filter.state.is_none()) {
        listing.live = Some(find(true, filter.clone()).await?);
    }
    if filter.running_only {
        return Ok(listing);
    }
    let ended = find(false, filter.clone()).await?;
    if is_first_page && search.state.is_empty() && ended.next.is_some() {
        let older = RecordFilter {
            troubled_only: true,
            created_before: ended.next,
            ..filter
        };
        let mut earlier = find(false, older).await?.records;
        let end = |record: &Record| record.created_at + record.duration();
        earlier.sort_by(|a, b| end(b).total_cmp(&end(a)));
        earlier.truncate(EARLIER_PROBLEMS);
        listing.earlier = earlier;
    }
    listing.ended = Some(ended);
    Ok(listing)
}

fn is_running(count: &StateCount) -> bool {
    count.state.parse::<Reason>().is_err()
}

fn controls(search: &Search, counts: &[&StateCount]) -> Markup {
    let total = |part: fn(&StateCount) -> u64| counts.iter().copied().map(part).sum::<u64>();
    let groups = [
        ("", "All", total(|it| it.count), "plain"),
        (
            "running",
            "Running",
            total(|it| if is_running(it) { it.count } else { 0 }),
            "live",
        ),
        ("failures", "Failed", total(|it| it.failed), "bad"),
        ("problems", "Any problem", total(|it| it.troubled), "bad"),
    ];
    let causes = counts.iter().filter_map(|it| {
        let tone = if it.state.parse::<Reason>().ok()?.is_error() {
            "bad"
        } else {
            "plain"
        };
        Some((&*it.state, &*it.state, it.count, tone))
    });
    let choice = |(state, label, count, tone): (&str, &str, u64, &str)| {
        html! {
            a.choice.(if count > 0 { tone } else { "plain" }) id={ "state-" (state) } href=(search.address(state, ""))
                aria-current=[(search.state == state).then_some("true")] { (label) " " b { (count) } }
        }
    };
    let kept = [
        ("tag", &search.tag),
        ("parent", &search.parent),
        ("state", &search.state),
    ];
    html! {
        form #search role="search" {
            input type="search" name="q" value=(search.q) aria-label="Search"
                placeholder="Name, id, tag, app or command";
            @for (name, value) in kept.iter().filter(|it| !it.1.is_empty()) {
                input type="hidden" name=(name) value=(value);
            }
            button { "Search" }
        }
        @for (name, value) in kept[..2].iter().filter(|it| !it.1.is_empty()) {
            p { "Only with the " (name) " " code { (visible(value)) } ". " a href="?" { "Show all" } }
        }
        div #counts {
            p { @for group in groups { (choice(group)) } }
            p { @for cause in causes { (choice(cause)) } }
        }
    }
}

fn sections(root: &str, search: &Search, listing: &Listing) -> Markup {
    let is_narrowed = search.address(&search.state, "") != "?";
    let section = |id, heading, page: &RecordPage, state, if_empty| {
        html! {
            section #(id) {
                h2 { (heading) }
                @match (page.records.is_empty(), is_narrowed) {
                    (false, _) => (table(root, &page.records, "")),
                    (true, false) => p.quiet { (if_empty) },
                    (true, true) => p.quiet { "None matches. " a href="?" { "Show all" } },
                }
                @if let Some(before) = page.next {
                    p { a href=(search.address(state, &before.to_string())) { "Older sandboxes" } }
                }
            }
        }
    };
    html! {
        @if !listing.earlier.is_empty() {
            section #earlier {
                h2 { "Problems in older sandboxes" }
                (table(root, &listing.earlier, "#cause"))
            }
        }
        @if let Some(live) = &listing.live {
            (section("live", "Live", live, "running", "No sandbox is running."))
        }
        @if let Some(ended) = &listing.ended {
            (section("ended", "Ended", ended, &search.state, "No sandbox has ended."))
        }
    }
}

/// Each row leads to the `part` of its sandbox's page.
pub(super) fn table(root: &str, records: &[Record], part: &str) -> Markup {
    html! {
        table.card {
            thead { tr {
                th { "Sandbox" } th { "State" } th { "App" } th { "Created" }
                th.number { "Duration" } th.number { "Memory" } th.number { "CPU time" }
            } }
            tbody { @for record in records { (row(root, record, part)) } }
        }
    }
}

fn row(root: &str, record: &Record, part: &str) -> Markup {
    html! {
        tr #(record.id) {
            td.name {
                a.code href={ (root) "/sandboxes/" (record.id) (part) } { (title(record)) }
                @let tags = &record.labels.tags;
                @for (name, value) in tags.iter().take(TAGS_IN_A_ROW) {
                    " " span.tag { (words::brief(&format!("{name}={value}"), TAG_LENGTH)) }
                }
                @if tags.len() > TAGS_IN_A_ROW { " …" }
                @if let Some(parent) = &record.definition.parent {
                    " " a href={ (root) "/sandboxes/" (parent.sandbox_id) } { "made by a function" }
                }
            }
            td.state { (badges(record)) }
            td.app { (app_link(root, record)) }
            td.quiet.date { (words::date(record.created_at)) }
            td.number data-label="for" { (span(record.duration())) }
            td.number data-label="peak" { (words::peak_memory(record)) }
            td.number data-label="CPU" { (span(record.history.usage.cpu_seconds)) }
        }
    }
}
