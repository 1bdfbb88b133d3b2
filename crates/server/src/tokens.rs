//! The daemon's token, and the narrower ones that are derived from it.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::HeaderMap;
use ring::hmac;
use sandlot_core::ids;
use subtle::ConstantTimeEq;

/// The year 2100. The SDKs renew a token only when they can see that it has expired.
const CLAIMS: &str = r#"{"exp":4102444800}"#;

/// What a derived token opens.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Scope {
    /// Nothing. The SDKs ask for it, and send it beside the real token.
    Session,
    Router,
    Gateway,
    Dashboard,
}

pub(crate) struct Tokens {
    pub id: String,
    pub secret: String,
}

impl Tokens {
    pub fn random() -> Self {
        Self {
            id: ids::new("ak"),
            secret: format!("as-{}", ids::random(32)),
        }
    }

    pub fn derive(&self, scope: Scope) -> String {
        self.sign(&format!("{scope:?}"))
    }

    /// A token that opens only what `subject` names.
    pub fn sign(&self, subject: &str) -> String {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.secret.as_bytes());
        hex::encode(&hmac::sign(&key, subject.as_bytes()).as_ref()[..16])
    }

    /// A derived token in the shape that the SDKs parse.
    pub fn jwt(&self, scope: Scope) -> String {
        let [header, claims] =
            [r#"{"typ":"JWT"}"#, CLAIMS].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part));
        format!("{header}.{claims}.{}", self.derive(scope))
    }

    /// Whether the headers hold the token itself, as the SDKs send it or as a bearer.
    pub fn admit(&self, headers: &HeaderMap) -> bool {
        let given = header(headers, "x-modal-token-secret").or_else(|| bearer(headers));
        given.is_some_and(|given| same(given, &self.secret))
    }

    pub fn admit_to_router(&self, headers: &HeaderMap) -> bool {
        bearer(headers).is_some_and(|given| same(given, &self.jwt(Scope::Router)))
    }
}

/// Compares in constant time.
pub(crate) fn same(given: &str, expected: &str) -> bool {
    given.as_bytes().ct_eq(expected.as_bytes()).into()
}

pub(crate) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

pub(crate) fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = header(headers, "authorization")?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}
