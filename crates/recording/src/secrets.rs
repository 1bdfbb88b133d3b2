//! Keeps credentials and the values of secrets out of a recording.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use aho_corasick::{AhoCorasick, MatchKind};
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, RANGE};
use http::{HeaderMap, Method};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sha2::{Digest as _, Sha256};

use crate::exchange::{header_text, joined, parse_header};
use crate::{Digest, Request};

/// Shorter values, such as `1` or `true`, would match unrelated text.
const SHORTEST_NAMED: usize = 4;
const SHORTEST_NAMELESS: usize = 8;
/// A mark is `<secret:NAME>`. No URL holds an angle bracket of its own.
const MARK_START: &str = "<secret:";
/// In a variable's name, these mark a value of which not even a short hash is kept.
const CREDENTIAL_WORDS: [&str; 8] = [
    "KEY", "TOKEN", "SECRET", "PASS", "PWD", "AUTH", "CRED", "PRIVATE",
];
const SETTINGS_HASH_BYTES: usize = 3;
const SCRUBBED: &str = "scrubbed";
const CREDENTIAL_HEADERS: [&str; 3] = ["authorization", "proxy-authorization", "cookie"];
const URL_ENCODED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~');

/// A variable that a container was given.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Secret {
    pub variable: String,
    pub value: String,
    /// From a named secret. Other values may as well be plain settings: the wire does not say.
    pub is_named: bool,
}

impl Secret {
    /// Zero for what may be a credential. Requests that differ only in a setting are told apart by it.
    fn settings_hash(&self) -> u32 {
        let name = self.variable.to_ascii_uppercase();
        if self.is_named || CREDENTIAL_WORDS.iter().any(|word| name.contains(word)) {
            return 0;
        }
        let digest = Sha256::digest(&self.value);
        (digest[..SETTINGS_HASH_BYTES].iter()).fold(0, |hash, byte| hash << 8 | u32::from(*byte))
    }
}

/// The secrets of one container, ready to be searched for.
#[derive(Clone, Default)]
pub struct Secrets {
    all: Patterns,
    named: Patterns,
    values: BTreeMap<String, String>,
}

#[derive(Clone, Default)]
struct Patterns {
    /// `None` if there are none.
    automaton: Option<AhoCorasick>,
    /// One for each pattern.
    sources: Arc<[Source]>,
}

#[derive(Clone, Default)]
struct Source {
    variable: String,
    settings_hash: u32,
}

impl Secrets {
    pub fn new(secrets: &BTreeSet<Secret>) -> Self {
        let is_long = |secret: &&Secret| match secret.is_named {
            true => secret.value.len() >= SHORTEST_NAMED,
            false => secret.value.len() >= SHORTEST_NAMELESS,
        };
        let long = || secrets.iter().filter(is_long);
        Self {
            all: Patterns::of_secrets(long()),
            named: Patterns::of_secrets(long().filter(|secret| secret.is_named)),
            values: (long().map(|it| (mark(&it.variable), it.value.clone()))).collect(),
        }
    }

    /// What is kept of a request, but for its body. `url` has no password.
    pub fn request(&self, method: &Method, url: &str, headers: &HeaderMap) -> Request {
        let kept = |name| Some(header_text(&self.all.replace(&joined(headers, name)?)));
        let mut in_url = Remover::new(&self.all);
        in_url.feed(url.as_bytes(), true, |_| {});
        Request {
            method: method.to_string(),
            url: String::from_utf8_lossy(&self.all.replace(url.as_bytes())).into_owned(),
            body_sha256: None,
            settings: in_url.settings,
            accept: kept(ACCEPT),
            range: kept(RANGE),
            authorized: headers.contains_key(AUTHORIZATION),
        }
    }

    pub fn scrub_headers(&self, headers: &HeaderMap) -> Vec<(String, String)> {
        let scrubbed = headers.iter().map(|(name, value)| {
            let value = header_text(&self.all.replace(value.as_bytes()));
            let value = match name.as_str() {
                name if CREDENTIAL_HEADERS.contains(&name) => SCRUBBED.to_owned(),
                "set-cookie" => without_cookie_value(&value),
                _ => without_url_passwords(&value),
            };
            (name.to_string(), value)
        });
        scrubbed.collect()
    }

    /// Recorded headers, with this container's values where the recorded one's were. A redirect
    /// may lead to a URL that holds one.
    pub fn restore_headers(&self, headers: &[(String, String)]) -> HeaderMap {
        let restore = |(name, value): &(String, String)| {
            let restored = replace_marks(value, |mark| self.values.get(mark).map_or(mark, |it| it));
            parse_header(name, &restored).or_else(|| parse_header(name, value))
        };
        headers.iter().filter_map(restore).collect()
    }

    /// For the body of a request with these headers.
    pub fn body_digest(&self, headers: &HeaderMap) -> BodyDigest {
        // Clients draw a new boundary for each form.
        let kind = headers
            .get(CONTENT_TYPE)
            .and_then(|kind| kind.to_str().ok());
        let boundary = kind.and_then(|kind| kind.split_once("boundary=")?.1.split(';').next());
        let boundary = boundary.map(|text| {
            (
                Source::default(),
                format!("--{}", text.trim().trim_matches('"')),
            )
        });
        BodyDigest {
            boundary: Remover::new(&Patterns::new(boundary.into_iter().collect())),
            secrets: Remover::new(&self.all),
            hasher: None,
        }
    }

    /// For the body of a response.
    pub fn search(&self) -> SecretSearch {
        SecretSearch {
            patterns: self.named.clone(),
            tail: Vec::new(),
        }
    }
}

impl Patterns {
    fn new(patterns: Vec<(Source, String)>) -> Self {
        let (sources, texts): (Vec<_>, Vec<_>) = patterns.into_iter().unzip();
        let mut builder = AhoCorasick::builder();
        builder.match_kind(MatchKind::LeftmostLongest);
        // A DFA would take 256 times the size of a long value.
        builder.kind(Some(aho_corasick::AhoCorasickKind::NoncontiguousNFA));
        Self {
            // It fails only past two thousand million bytes, far above the limit on secrets.
            automaton: (!texts.is_empty())
                .then(|| builder.build(texts).ok())
                .flatten(),
            sources: sources.into(),
        }
    }

    fn of_secrets<'a>(secrets: impl Iterator<Item = &'a Secret>) -> Self {
        let spelled = |secret: &'a Secret| {
            let source = Source {
                variable: secret.variable.clone(),
                settings_hash: secret.settings_hash(),
            };
            (spellings(&secret.value).into_iter()).map(move |text| (source.clone(), text))
        };
        Self::new(secrets.flat_map(spelled).collect())
    }

    fn replace(&self, bytes: &[u8]) -> Vec<u8> {
        let Some(automaton) = &self.automaton else {
            return bytes.to_vec();
        };
        let mut replaced = Vec::new();
        automaton.replace_all_with_bytes(bytes, &mut replaced, |found, _, out| {
            out.extend(mark(&self.sources[found.pattern().as_usize()].variable).bytes());
            true
        });
        replaced
    }
}

/// A value as it is, and as it stands in JSON, a path, a query and a form.
fn spellings(value: &str) -> BTreeSet<String> {
    let json = serde_json::Value::from(value).to_string();
    let query = utf8_percent_encode(value, URL_ENCODED).to_string();
    let (path, form) = (query.replace("%2F", "/"), query.replace("%20", "+"));
    [
        value.to_owned(),
        json[1..json.len() - 1].to_owned(),
        path,
        query,
        form,
    ]
    .into()
}

fn mark(variable: &str) -> String {
    format!(
        "{MARK_START}{}>",
        utf8_percent_encode(variable, URL_ENCODED)
    )
}

fn replace_marks<'a>(mut text: &'a str, replacement: impl Fn(&'a str) -> &'a str) -> String {
    let mut replaced = String::new();
    while let Some(start) = text.find(MARK_START)
        && let Some(length) = text[start..].find('>')
    {
        replaced.extend([&text[..start], replacement(&text[start..=start + length])]);
        text = &text[start + length + 1..];
    }
    replaced + text
}

/// In a replay the variables may have other values, or none.
pub(crate) fn without_marks(url: &str) -> String {
    replace_marks(url, |_| "")
}

fn without_cookie_value(cookie: &str) -> String {
    let (pair, attributes) = cookie.split_at(cookie.find(';').unwrap_or(cookie.len()));
    let name = pair.split_once('=').map_or("", |(name, _)| name);
    format!("{name}={SCRUBBED}{attributes}")
}

fn without_url_passwords(text: &str) -> String {
    let mut pieces = text.split("://");
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |done, rest| {
        let authority = &rest[..rest.find(['/', '?', '#', ' ']).unwrap_or(rest.len())];
        done + "://" + &rest[authority.rfind('@').map_or(0, |at| at + 1)..]
    })
}

/// Removes patterns from a stream, wherever its chunks divide them.
struct Remover {
    patterns: Patterns,
    pending: Vec<u8>,
    /// The sum of the hashes of what it has removed.
    settings: u32,
}

impl Remover {
    fn new(patterns: &Patterns) -> Self {
        Self {
            patterns: patterns.clone(),
            pending: Vec::new(),
            settings: 0,
        }
    }

    fn feed(&mut self, bytes: &[u8], is_last: bool, mut emit: impl FnMut(&[u8])) {
        let Some(automaton) = &self.patterns.automaton else {
            return emit(bytes);
        };
        self.pending.extend_from_slice(bytes);
        // A match that starts in the last bytes may go on in the next chunk.
        let held = if is_last {
            0
        } else {
            automaton.max_pattern_len()
        };
        if self.pending.len() < 2 * held {
            return;
        }
        let (settled, mut done) = (self.pending.len() - held, 0);
        for found in (automaton.find_iter(&self.pending)).take_while(|it| it.start() < settled) {
            emit(&self.pending[done..found.start()]);
            let source = &self.patterns.sources[found.pattern().as_usize()];
            self.settings = self.settings.wrapping_add(source.settings_hash);
            done = found.end();
        }
        emit(&self.pending[done..settled.max(done)]);
        self.pending.drain(..settled.max(done));
    }
}

/// The digest of a request's body, without what differs from run to run.
pub struct BodyDigest {
    boundary: Remover,
    secrets: Remover,
    hasher: Option<Sha256>,
}

impl BodyDigest {
    pub fn update(&mut self, bytes: &[u8]) {
        self.feed(bytes, false);
    }

    /// Completes what is kept of the request.
    pub fn finish(mut self, request: &mut Request) {
        self.feed(&[], true);
        request.body_sha256 = self.hasher.map(Digest::from);
        request.settings = request.settings.wrapping_add(self.secrets.settings);
    }

    fn feed(&mut self, bytes: &[u8], is_last: bool) {
        let mut hash = |bytes: &[u8]| {
            if !bytes.is_empty() {
                self.hasher.get_or_insert_default().update(bytes);
            }
        };
        let secrets = &mut self.secrets;
        (self.boundary).feed(bytes, is_last, |bytes| {
            secrets.feed(bytes, false, &mut hash)
        });
        if is_last {
            secrets.feed(&[], true, hash);
        }
    }
}

/// Looks for the values of named secrets in a stream.
pub struct SecretSearch {
    patterns: Patterns,
    tail: Vec<u8>,
}

impl SecretSearch {
    /// The variable whose value ends in these next bytes, if any does.
    pub fn feed(&mut self, bytes: &[u8]) -> Option<String> {
        let automaton = self.patterns.automaton.as_ref()?;
        self.tail.extend_from_slice(bytes);
        let found = automaton.find(&self.tail);
        let passed = self.tail.len().saturating_sub(automaton.max_pattern_len());
        self.tail.drain(..passed);
        Some(
            self.patterns.sources[found?.pattern().as_usize()]
                .variable
                .clone(),
        )
    }
}
