//! `--gateway-price`: the Payment scheme of the Machine Payments Protocol, with nothing settled.
//!
//! A challenge carries its own signature, so only those that have been used are remembered.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Json;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use http::header::{CACHE_CONTROL, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use sandlot_core::ids;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::body;
use crate::Server;
use crate::http_error::HttpResult;
use crate::tokens::{Tokens, bearer, same};

const REALM: &str = "sandlot";
const METHOD: &str = "tempo";
const INTENT: &str = "charge";
/// Tempo's test network, so that no wallet signs anything of value.
const CHAIN_ID: u32 = 42431;
/// pathUSD, whose unit is a millionth of a dollar.
const CURRENCY: &str = "0x20c0000000000000000000000000000000000000";
const RECIPIENT: &str = "0x000000000000000000000000000000000000dEaD";
const LIFETIME: Duration = Duration::from_secs(300);
/// Where the credential goes if `Authorization` holds the daemon's token.
const SECOND_HEADER: &str = "Payment-Authorization";

pub(crate) struct Payments {
    /// In millionths of a dollar.
    price: u64,
    accepted: Mutex<Accepted>,
}

#[derive(Default)]
struct Accepted {
    calls: u64,
    /// The expiry and id of each used challenge that has yet to expire.
    challenges: BTreeSet<(SystemTime, String)>,
}

/// The gateway's part of the report.
#[derive(Serialize)]
pub struct Spend {
    pub price_usd: f64,
    pub paid_calls: u64,
    pub spent_usd: f64,
}

#[derive(Deserialize)]
struct Challenge {
    id: String,
    realm: String,
    method: String,
    intent: String,
    request: String,
    expires: String,
    digest: String,
    /// Holds the route and a nonce.
    opaque: String,
}

#[derive(Deserialize)]
struct Credential {
    challenge: Challenge,
    payload: Map<String, Value>,
}

/// What is being paid for.
struct Purchase {
    route: String,
    digest: String,
}

/// Why a call is not paid: the protocol's name for the problem, and a sentence.
struct Unpaid(&'static str, &'static str);

pub(super) async fn charge(
    State(server): State<Arc<Server>>,
    request: Request,
    next: Next,
) -> HttpResult<Response> {
    let Some(payments) = &server.payments else {
        return Ok(next.run(request).await);
    };
    let (head, body) = request.into_parts();
    let body = body::read(body).await?;
    let purchase = Purchase {
        route: head.uri.path().to_owned(),
        digest: format!("sha-256={}", BASE64_STANDARD.encode(Sha256::digest(&body))),
    };
    let now = SystemTime::UNIX_EPOCH + Duration::from_secs_f64(server.core.clock().unix_time());
    let paid = credential(&head.headers)
        .and_then(|credential| payments.accept(credential, &purchase, &server.tokens, now));
    let reference = match paid {
        Ok(reference) => reference,
        Err(unpaid) => {
            let challenge = payments.challenge(purchase, &server.tokens, now);
            return Ok(refusal(
                &unpaid,
                &challenge,
                bearer(&head.headers).is_some(),
            ));
        }
    };
    let response = next.run(Request::from_parts(head, body.into())).await;
    if !response.status().is_success() {
        return Ok(response);
    }
    let receipt = encode(&json!({
        "method": METHOD, "reference": reference, "status": "success", "timestamp": time(now),
    }));
    let headers = [("payment-receipt", &*receipt), ("cache-control", "private")];
    Ok((headers, response).into_response())
}

impl Payments {
    pub fn new(price: u64) -> Self {
        let accepted = Mutex::default();
        Self { price, accepted }
    }

    pub fn spend(&self) -> Spend {
        let paid_calls = self.accepted.lock().calls;
        Spend {
            price_usd: self.price as f64 / 1e6,
            paid_calls,
            spent_usd: self.price.saturating_mul(paid_calls) as f64 / 1e6,
        }
    }

    fn challenge(&self, purchase: Purchase, tokens: &Tokens, now: SystemTime) -> Challenge {
        // The keys are in order, as canonical JSON has them.
        let request = json!({
            "amount": self.price.to_string(),
            "currency": CURRENCY,
            "methodDetails": {"chainId": CHAIN_ID},
            "recipient": RECIPIENT,
        });
        let mut challenge = Challenge {
            id: String::new(),
            realm: REALM.into(),
            method: METHOD.into(),
            intent: INTENT.into(),
            request: encode(&request),
            expires: time(now + LIFETIME),
            digest: purchase.digest,
            opaque: encode(&json!({"nonce": ids::random(22), "route": purchase.route})),
        };
        challenge.id = challenge.signature(tokens);
        challenge
    }

    /// Uses the credential up, and returns the receipt's reference.
    fn accept(
        &self,
        Credential { challenge, payload }: Credential,
        purchase: &Purchase,
        tokens: &Tokens,
        now: SystemTime,
    ) -> Result<String, Unpaid> {
        let invalid = |detail| Err(Unpaid("invalid-challenge", detail));
        if payload.is_empty() {
            return Err(Unpaid(
                "invalid-payload",
                "The credential's payload is empty.",
            ));
        }
        if !same(&challenge.id, &challenge.signature(tokens)) {
            return invalid("This daemon did not issue that challenge, or it has been altered.");
        }
        let opaque: Value = decode(&challenge.opaque).unwrap_or_default();
        if challenge.digest != purchase.digest || opaque["route"] != purchase.route {
            return invalid("That challenge is for another route or another body.");
        }
        let expiry = humantime::parse_rfc3339(&challenge.expires).ok();
        let Some(expiry) = expiry.filter(|expiry| *expiry > now) else {
            return Err(Unpaid("payment-expired", "That challenge has expired."));
        };
        let mut accepted = self.accepted.lock();
        // Much later than their expiry, since calls read the clock before they take this lock.
        accepted.challenges = (accepted.challenges).split_off(&(now - LIFETIME, String::new()));
        if !accepted.challenges.insert((expiry, challenge.id.clone())) {
            return invalid("That challenge has been used.");
        }
        accepted.calls += 1;
        Ok(format!("0x{}", hex::encode(Sha256::digest(challenge.id))))
    }
}

impl Challenge {
    fn parameters(&self) -> [(&str, &str); 7] {
        [
            ("realm", &self.realm),
            ("method", &self.method),
            ("intent", &self.intent),
            ("request", &self.request),
            ("expires", &self.expires),
            ("digest", &self.digest),
            ("opaque", &self.opaque),
        ]
    }

    fn signature(&self, tokens: &Tokens) -> String {
        tokens.sign(&json!(["payment", self.parameters()]).to_string())
    }
}

fn credential(headers: &HeaderMap) -> Result<Credential, Unpaid> {
    let values = (["authorization", SECOND_HEADER].into_iter()).flat_map(|it| headers.get_all(it));
    let mut schemes = values.filter_map(|value| value.to_str().ok()?.split_once(' '));
    let Some((_, encoded)) = schemes.find(|it| it.0.eq_ignore_ascii_case("payment")) else {
        let detail = "This daemon runs with --gateway-price, so each call needs a payment.";
        return Err(Unpaid("payment-required", detail));
    };
    decode(encoded.trim()).ok_or(Unpaid(
        "malformed-credential",
        "A credential is base64url of a JSON object with the whole `challenge` and a `payload`.",
    ))
}

fn refusal(&Unpaid(kind, detail): &Unpaid, challenge: &Challenge, has_bearer: bool) -> Response {
    let mut offer = format!("Payment id=\"{}\"", challenge.id);
    let header = has_bearer.then_some(("header", SECOND_HEADER));
    for (name, value) in challenge.parameters().into_iter().chain(header) {
        offer += &format!(", {name}=\"{value}\"");
    }
    let detail = format!("{detail} Answer the challenge in this reply's WWW-Authenticate header.");
    let problem = json!({
        "type": format!("https://paymentauth.org/problems/{kind}"),
        "title": "Payment Required",
        "status": 402,
        "detail": detail,
        "challengeId": challenge.id,
        "error": {"code": kind.replace('-', "_"), "message": detail},
    });
    let headers = [
        (WWW_AUTHENTICATE, &*offer),
        (CACHE_CONTROL, "no-store"),
        (CONTENT_TYPE, "application/problem+json"),
    ];
    (StatusCode::PAYMENT_REQUIRED, headers, Json(problem)).into_response()
}

fn encode(value: &Value) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(value.to_string())
}

fn decode<T: serde::de::DeserializeOwned>(text: &str) -> Option<T> {
    let json = BASE64_URL_SAFE_NO_PAD.decode(text.trim_end_matches('='));
    serde_json::from_slice(&json.ok()?).ok()
}

fn time(at: SystemTime) -> String {
    humantime::format_rfc3339_seconds(at).to_string()
}
