//! Finds the recorded answer to a request.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::atomic::{AtomicUsize, Ordering};

use http::Uri;

use crate::secrets::without_marks;
use crate::{Digest, Exchange, Request, Response};

#[derive(Default)]
pub struct Index {
    /// By URL, in order, so that the nearest to any other is its neighbour.
    urls: BTreeMap<String, HashMap<Key, Variants>>,
    hosts: BTreeSet<String>,
    ports: BTreeSet<u16>,
}

/// With the URL, what a request must share with a recorded one.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    method: String,
    body: Option<Digest>,
}

/// What picks among the answers to one request.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Variant {
    /// `None` for an answer that is not a part.
    range: Option<String>,
    settings: u32,
    is_cut: bool,
    accept: Option<String>,
    authorized: bool,
}

type Variants = BTreeMap<Variant, Sequence>;

#[derive(Default)]
struct Sequence {
    responses: Vec<Response>,
    given: AtomicUsize,
}

impl Extend<Exchange> for Index {
    fn extend<I: IntoIterator<Item = Exchange>>(&mut self, exchanges: I) {
        for Exchange { request, response } in exchanges {
            if let Ok(url) = request.url.parse::<Uri>() {
                self.hosts.extend(url.host().map(str::to_owned));
                self.ports.extend(url.port_u16());
            }
            let variant = Variant {
                range: (request.range.clone()).filter(|_| response.status != 200),
                settings: request.settings,
                is_cut: response.cut,
                accept: request.accept.clone(),
                authorized: request.authorized,
            };
            let url = without_marks(&request.url);
            let variants = self.urls.entry(url).or_default().entry(key(&request));
            let sequence = variants.or_default().entry(variant).or_default();
            sequence.responses.push(response);
        }
    }
}

impl Index {
    /// A repeated request gets its answers in order, and then the last again. An answer that is no
    /// part may be given to a request for a range. The error describes the nearest recorded request.
    pub fn answer(&self, request: &Request) -> Result<&Response, String> {
        let url = without_marks(&request.url);
        let Some(requests) = self.urls.get(&url) else {
            return Err(self.nearest_url(&url));
        };
        let nearest = |method: &str, how| format!("the nearest recorded is {method} {url}{how}");
        let Some(variants) = requests.get(&key(request)) else {
            let methods = || requests.keys().map(|key| key.method.as_str());
            return Err(match methods().find(|method| *method == request.method) {
                Some(method) => nearest(method, ", with another body"),
                None => nearest(methods().min().unwrap_or_default(), ""),
            });
        };
        let found = (request.range.as_ref()).and_then(|range| best(variants, Some(range), request));
        let Some(sequence) = found.or_else(|| best(variants, None, request)) else {
            let has_whole = variants.keys().any(|variant| variant.range.is_none());
            let how = match has_whole {
                true => ", with another Accept header",
                false => ", with another Range header",
            };
            return Err(nearest(&request.method, how));
        };
        let position = sequence.given.fetch_add(1, Ordering::Relaxed);
        Ok(&sequence.responses[position.min(sequence.responses.len() - 1)])
    }

    pub fn has_host(&self, name: &str) -> bool {
        self.hosts.contains(name)
    }

    /// Whether a recorded URL names `port`.
    pub fn has_port(&self, port: u16) -> bool {
        self.ports.contains(&port)
    }

    /// The one with the longest common beginning.
    fn nearest_url(&self, url: &str) -> String {
        let before = (self.urls.range::<str, _>((Unbounded, Excluded(url)))).next_back();
        let after = self.urls.range::<str, _>((Included(url), Unbounded)).next();
        let common = |other: &str| {
            (other.bytes().zip(url.bytes()))
                .take_while(|(a, b)| a == b)
                .count()
        };
        match (before.into_iter().chain(after)).max_by_key(|(other, _)| common(other)) {
            Some((other, requests)) => {
                let method = requests.keys().map(|key| key.method.as_str()).min();
                format!(
                    "the nearest recorded is {} {other}",
                    method.unwrap_or_default()
                )
            }
            None => "the recording is empty".to_owned(),
        }
    }
}

fn key(request: &Request) -> Key {
    Key {
        method: request.method.clone(),
        body: request.body_sha256,
    }
}

fn best<'a>(
    variants: &'a Variants,
    range: Option<&String>,
    request: &Request,
) -> Option<&'a Sequence> {
    let first = |settings| Variant {
        range: range.cloned(),
        settings,
        is_cut: false,
        accept: None,
        authorized: false,
    };
    let fits = |(variant, sequence): &(&Variant, &Sequence)| {
        let kind = sequence.responses[0].header("content-type");
        variant.accept == request.accept || accepts(request.accept.as_deref(), kind)
    };
    let distance = |(variant, _): &(&Variant, &Sequence)| {
        (
            variant.accept != request.accept,
            variant.authorized != request.authorized,
            variant.is_cut,
        )
    };
    let from = |settings| {
        (variants.range(first(settings)..)).take_while(move |(it, _)| it.range.as_ref() == range)
    };
    // A setting that is new in each run, such as a run's id, has no answer of its own.
    let same = from(request.settings).take_while(|(it, _)| it.settings == request.settings);
    let found = same.filter(fits).min_by_key(distance);
    Some(
        found
            .or_else(|| from(0).filter(fits).min_by_key(distance))?
            .1,
    )
}

/// Whether an `Accept` header allows a `Content-Type`.
fn accepts(accept: Option<&str>, kind: Option<&str>) -> bool {
    let Some((accept, kind)) = accept.zip(kind) else {
        return true;
    };
    let bare =
        |text: &str| (text.split(';').next().unwrap_or_default().trim()).to_ascii_lowercase();
    let kind = bare(kind);
    accept.split(',').map(bare).any(|wanted| {
        let family = wanted.strip_suffix('*');
        wanted == kind || family.is_some_and(|family| family == "*/" || kind.starts_with(family))
    })
}
