//! What processes printed: the end of each stream on a sandbox's page, and all of one on its own.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use maud::{Markup, html};
use sandlot_core::Result;
use sandlot_core::model::{Outcome, Source, Stream};
use sandlot_core::output::{KeptOutput, Piece};
use sandlot_core::record::{ProcessRecord, Record};
use sandlot_core::report::words::{self, size};
use serde::Deserialize;

use super::page::{self, Page, Problem, app_link, sandbox_link};
use super::{Dashboard, terminal};

/// An excerpt has up to twice this. Its start moves in steps, so most refreshes only add to it.
const EXCERPT_BYTES: u64 = 128 << 10;
/// For all excerpts of a page. Past it, only short streams are shown.
const EXCERPTS_BYTES: u64 = 2 << 20;
const SHORT_BYTES: u64 = 1 << 10;
const PAGE_BYTES: usize = 1 << 20;

/// The boxes of output for each process of a sandbox.
pub(super) struct Excerpts(HashMap<Source, Vec<Markup>>);

impl Excerpts {
    pub async fn read(root: &str, record: &Record, output: &KeptOutput) -> Result<Self> {
        let mut processes: Vec<_> = record.processes().collect();
        processes.reverse();
        processes.sort_by_key(|(_, process)| process.outcome == Some(Outcome::Code(0)));
        let (mut excerpts, mut room) = (HashMap::<_, Vec<_>>::new(), EXCERPTS_BYTES);
        for (source, process) in processes {
            for (stream, _) in process.streams() {
                let length = output.length(&source, stream);
                let from = (length / EXCERPT_BYTES).saturating_sub(1) * EXCERPT_BYTES;
                let pieces = match length - from {
                    0 => continue,
                    shown if shown > room.max(SHORT_BYTES) => None,
                    shown => {
                        room = room.saturating_sub(shown);
                        Some(output.read(&source, stream, from, PAGE_BYTES).await?.pieces)
                    }
                };
                let address = address(root, record, &source, stream);
                excerpts.entry(source.clone()).or_default().push(html! {
                    div.output id={ (name(&source)) "-" (stream) } {
                        span.quiet {
                            (stream) ", " @if from > 0 && pieces.is_some() { "the end of " }
                            a href=(address) { "all " (size(length)) }
                        }
                        @if let Some(pieces) = pieces { (boxed(pieces, from, stream)) }
                    }
                });
            }
        }
        Ok(Self(excerpts))
    }

    pub fn of(&self, source: &Source) -> Markup {
        html! { @for excerpt in self.0.get(source).into_iter().flatten() { (excerpt) } }
    }
}

/// As in addresses and ids: `main`, a command's number, or a sidecar's id.
pub(super) fn name(source: &Source) -> String {
    match source {
        Source::Main => "main".into(),
        Source::Command(number) => number.to_string(),
        Source::Sidecar(id) => id.to_string(),
    }
}

fn address(root: &str, record: &Record, source: &Source, stream: Stream) -> String {
    let query = page::query([("of", &*name(source)), ("stream", &stream.to_string())]);
    format!("{root}/sandboxes/{}/output{query}", record.id)
}

fn boxed(pieces: Vec<Piece>, from: u64, stream: Stream) -> Markup {
    let text = terminal::render(&String::from_utf8_lossy(&joined(pieces)));
    html! { pre tabindex="0" role="group" aria-label=(stream) data-from=(from) { (text) } }
}

fn joined(pieces: Vec<Piece>) -> Vec<u8> {
    let bytes = pieces.into_iter().flat_map(|piece| match piece {
        Piece::Bytes { bytes, .. } => bytes,
        Piece::Dropped(count) => format!("\n{}\n", words::dropped(count)).into_bytes(),
    });
    bytes.collect()
}

#[derive(Deserialize)]
pub(super) struct Selection {
    of: String,
    stream: Stream,
    #[serde(default)]
    from: u64,
    /// All that is kept, as plain text.
    #[serde(default)]
    raw: bool,
}

pub(super) async fn show(
    State(dashboard): State<Arc<Dashboard>>,
    Path((_, id)): Path<(String, String)>,
    selection: Result<Query<Selection>, QueryRejection>,
) -> Response {
    let root = &*dashboard.root;
    let response = async {
        let (record, output) = dashboard.source.output(&id).await?;
        let text =
            "This address names no output that is on record. Follow a link on the sandbox's page.";
        let unknown = || Problem::new(StatusCode::NOT_FOUND, text);
        let Query(selection) = selection.map_err(|_| unknown())?;
        let found = record.processes().find(|it| name(&it.0) == selection.of);
        let (source, process) = found.ok_or_else(unknown)?;
        if selection.raw {
            let all = output
                .read(&source, selection.stream, 0, usize::MAX)
                .await?;
            let kind = [("content-type", "text/plain; charset=utf-8")];
            return Ok((page::headers(), kind, joined(all.pieces)).into_response());
        }
        let page = whole(root, &record, &output, (source, process), &selection).await?;
        Ok(page.render(Some(root)))
    };
    (response.await).unwrap_or_else(|problem: Problem| problem.render(Some(root)))
}

async fn whole(
    root: &str,
    record: &Record,
    output: &KeptOutput,
    (source, process): (Source, &ProcessRecord),
    &Selection { stream, from, .. }: &Selection,
) -> Result<Page> {
    let part = output.read(&source, stream, from, PAGE_BYTES).await?;
    let (length, address) = (
        output.length(&source, stream),
        address(root, record, &source, stream),
    );
    let is_last = part.next >= length;
    let links = html! {
        p.links {
            @if from > 0 { a href=(address) { "The start" } }
            @if !is_last {
                a href={ (address) "&from=" (part.next) } { "The next part" }
                a href={ (address) "&from=" (length.saturating_sub(PAGE_BYTES as u64 / 2)) } { "The end" }
            }
            a href={ (address) "&raw=true" } { "All " (size(length)) " as plain text" }
        }
    };
    Ok(Page {
        title: format!("{stream} of {}", page::title(record)),
        trail: vec![app_link(root, record), sandbox_link(root, record)],
        is_live: is_last && record.status.result().is_none(),
        body: html! {
            h1 { (stream) " " span.badge.plain { (words::outcome(process)) } }
            p { code { (words::brief(&words::command(process), 2000)) } }
            (links)
            div #whole .card { (boxed(part.pieces, from, stream)) }
        },
    })
}
