//! What all pages share.

use std::sync::LazyLock;

use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use http::{HeaderName, StatusCode};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sandlot_core::Error;
use sandlot_core::model::Role;
use sandlot_core::record::Record;
use sandlot_core::report::words::{self, count, visible};
use sha2::{Digest, Sha256};

const STYLE: &str = include_str!("style.css");
const SCRIPT: &str = include_str!("script.js");

/// Only our own script and style apply, whatever a page holds.
static POLICY: LazyLock<String> = LazyLock::new(|| {
    let [script, style] = [SCRIPT, STYLE].map(|it| BASE64_STANDARD.encode(Sha256::digest(it)));
    format!(
        "default-src 'none'; script-src 'sha256-{script}'; style-src 'sha256-{style}'; \
         connect-src 'self'; img-src data:; base-uri 'none'; form-action 'self'; \
         frame-ancestors 'none'"
    )
});

pub(super) fn headers() -> [(HeaderName, &'static str); 4] {
    [
        (CONTENT_SECURITY_POLICY, &POLICY),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-store"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ]
}

pub(super) struct Page {
    pub title: String,
    /// Links to the pages above it, after the first page's.
    pub trail: Vec<Markup>,
    /// Whether it may change, and so is refreshed.
    pub is_live: bool,
    pub body: Markup,
}

impl Page {
    /// Without a `root` it gives no address away.
    pub fn render(self, root: Option<&str>) -> Response {
        let markup = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (self.title) " · sandlot" }
                    link rel="icon" href="data:,";
                    style { (PreEscaped(STYLE)) }
                }
                body {
                    nav aria-label="Pages above this one" {
                        @match root {
                            Some(root) => a href={ (root) "/" } { b { "sandlot" } },
                            None => b { "sandlot" },
                        }
                        @for link in self.trail { span.quiet { "/" } (link) }
                    }
                    main data-live[self.is_live] { (self.body) }
                    p #stopped role="alert" hidden {
                        "This page's server has stopped. Run " code { "sandlot dashboard" }
                        " to see these sandboxes again."
                    }
                    script { (PreEscaped(SCRIPT)) }
                }
            }
        };
        (headers(), markup).into_response()
    }
}

pub(super) struct Problem {
    status: StatusCode,
    text: String,
}

impl Problem {
    pub fn new(status: StatusCode, text: &str) -> Self {
        let text = text.to_owned();
        Self { status, text }
    }

    pub fn render(self, root: Option<&str>) -> Response {
        let title = self.status.canonical_reason().unwrap_or_default();
        let page = Page {
            title: title.into(),
            trail: Vec::new(),
            is_live: false,
            body: html! {
                h1 { (title) }
                p { (prose(&self.text)) }
                @if let Some(root) = root { p { a href={ (root) "/" } { "Go to the list of sandboxes" } } }
            },
        };
        (self.status, page.render(root)).into_response()
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let (status, advice) = match error {
            Error::NotFound(_) => (
                StatusCode::NOT_FOUND,
                "Records are kept for 30 days, and under `--fresh` only until the daemon stops. \
                 Search the list for its name, or check that this is the right `--home`.",
            ),
            _ => (
                StatusCode::INTERNAL_SERVER_ERROR,
                "Load the page again. If that fails too, `sandlot doctor` checks the home.",
            ),
        };
        Self::new(status, &format!("{error} {advice}"))
    }
}

pub(super) fn answer(root: &str, page: Result<Page, Problem>) -> Response {
    match page {
        Ok(page) => page.render(Some(root)),
        Err(problem) => problem.render(Some(root)),
    }
}

/// A sentence of ours, in which code stands between backquotes.
pub(super) fn prose(text: &str) -> Markup {
    let text = visible(text);
    let is_balanced = text.matches('`').count().is_multiple_of(2);
    html! {
        @for (index, part) in text.split(|it| it == '`' && is_balanced).enumerate() {
            @if index % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}

/// A query string of the parameters that have a value.
pub(super) fn query<'a>(parameters: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let given = parameters.into_iter().filter(|it| !it.1.is_empty());
    let encode = |(name, value)| format!("{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC));
    let encoded = given.map(encode).collect::<Vec<_>>().join("&");
    format!("?{}", encoded.replace("%2E", ".").replace("%5F", "_"))
}

/// The class that colours a sandbox's state.
pub(super) fn tone(record: &Record) -> &'static str {
    match record.status.result() {
        None => "live",
        Some(ending) if ending.reason.is_error() => "bad",
        Some(_) => "plain",
    }
}

/// Its state, and a mark for each kind of problem that the state does not show.
pub(super) fn badges(record: &Record) -> Markup {
    let history = &record.history;
    let problems = [
        (history.failed_commands as usize, "failed command"),
        (record.denials().count(), "denied connection"),
        (history.raised_inputs as usize, "raised exception"),
    ];
    html! {
        span.badge.(tone(record)) { (words::state(record)) }
        @for (number, noun) in problems.into_iter().filter(|it| it.0 > 0) {
            " " span.badge.bad { (count(number, noun)) }
        }
    }
}

/// Its name, or else its function's, or else its id.
pub(super) fn title(record: &Record) -> String {
    let labels = &record.labels;
    visible(&match (
        &labels.name,
        &record.definition.role,
        labels.tags.get("function"),
    ) {
        (Some(name), ..) => name.clone(),
        (None, Role::Function(_), Some(function)) => format!("function {function}"),
        _ => record.id.to_string(),
    })
}

pub(super) fn sandbox_link(root: &str, record: &Record) -> Markup {
    html! { a href={ (root) "/sandboxes/" (record.id) } { (title(record)) } }
}

pub(super) fn app_link(root: &str, record: &Record) -> Markup {
    let app = &record.definition;
    html! { a href={ (root) "/apps/" (app.app_id) } { (words::brief(&app.app_name, 100)) } }
}
