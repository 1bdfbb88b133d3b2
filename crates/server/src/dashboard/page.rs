//! What all pages share.

use axum::response::{IntoResponse, Response};
use http::StatusCode;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use sandlot_core::record::Record;
use sandlot_core::report::words;

const STYLE: &str = include_str!("style.css");
const REFRESH_SECONDS: u32 = 5;

pub(super) enum Refresh {
    Never,
    Regularly,
}

pub(super) fn frame(title: &str, refresh: Refresh, trail: Markup, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                @if let Refresh::Regularly = refresh {
                    meta http-equiv="refresh" content=(REFRESH_SECONDS);
                }
                title { (title) " · sandlot" }
                link rel="icon" href="data:,";
                style { (PreEscaped(STYLE)) }
            }
            body {
                nav { (trail) }
                main { (body) }
            }
        }
    }
}

pub(super) fn problem(status: StatusCode, text: &str) -> Response {
    let title = status.canonical_reason().unwrap_or_default();
    let body = html! { h1 { (title) } p { (text) } };
    let page = frame(title, Refresh::Never, html! { b { "sandlot" } }, body);
    (status, page).into_response()
}

/// The class that colours a sandbox's state.
pub(super) fn tone(record: &Record) -> &'static str {
    match record.status.result() {
        None => "live",
        Some(ending) if ending.reason.is_error() => "bad",
        Some(_) => "plain",
    }
}

pub(super) fn badge(record: &Record) -> Markup {
    html! { span.badge.(tone(record)) { (words::state(record)) } }
}

pub(super) fn app_link(root: &str, record: &Record) -> Markup {
    let app = &record.definition;
    html! { a href={ (root) "/apps/" (app.app_id) } { (words::brief(&app.app_name, 40)) } }
}
