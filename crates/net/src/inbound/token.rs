//! Connect tokens. Each carries its own grant under the sandbox's signature, so the daemon keeps
//! nothing per token.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::HeaderValue;
use ring::hmac;

use crate::{Error, Result};

const METADATA_LIMIT: usize = 512;
const SIGNATURE_BYTES: usize = 32;
const NONCE_BYTES: usize = 8;

#[derive(Debug, PartialEq)]
pub(super) struct Grant {
    pub port: u16,
    pub metadata: Option<HeaderValue>,
}

impl Grant {
    pub fn new(port: u16, metadata: &str) -> Result<Self> {
        let is_short = metadata.chars().count() < METADATA_LIMIT;
        let value = HeaderValue::from_bytes(metadata.as_bytes())
            .ok()
            .filter(|_| is_short);
        let value = value.ok_or(Error::InvalidMetadata(METADATA_LIMIT))?;
        Ok(Self {
            port,
            metadata: (!value.is_empty()).then_some(value),
        })
    }
}

pub(super) struct Signer(hmac::Key);

impl Signer {
    pub fn new() -> Self {
        Self(hmac::Key::new(
            hmac::HMAC_SHA256,
            &rand::random::<[u8; 32]>(),
        ))
    }

    pub fn sign(&self, grant: &Grant) -> String {
        let metadata = grant
            .metadata
            .as_ref()
            .map(HeaderValue::as_bytes)
            .unwrap_or_default();
        let body = [
            &rand::random::<[u8; NONCE_BYTES]>()[..],
            &grant.port.to_be_bytes(),
            metadata,
        ]
        .concat();
        URL_SAFE_NO_PAD.encode([hmac::sign(&self.0, &body).as_ref(), &body].concat())
    }

    pub fn verify(&self, token: &str) -> Option<Grant> {
        let bytes = URL_SAFE_NO_PAD.decode(token).ok()?;
        let (signature, body) = bytes.split_at_checked(SIGNATURE_BYTES)?;
        hmac::verify(&self.0, body, signature).ok()?;
        let (port, metadata) = body.get(NONCE_BYTES..)?.split_first_chunk()?;
        Grant::new(u16::from_be_bytes(*port), str::from_utf8(metadata).ok()?).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_good_only_whole_and_for_its_own_sandbox() {
        let signer = Signer::new();
        let grant = Grant::new(8080, r#"{"user": "zoë"}"#).unwrap();
        let token = signer.sign(&grant);
        assert_eq!(signer.verify(&token), Some(grant));
        assert_eq!(Signer::new().verify(&token), None);
        for index in 0..token.len() {
            let other = if &token[index..=index] == "A" {
                "B"
            } else {
                "A"
            };
            assert_eq!(
                signer.verify(&[&token[..index], other, &token[index + 1..]].concat()),
                None
            );
            assert_eq!(signer.verify(&token[..index]), None);
        }
    }

    #[test]
    fn metadata_is_limited_in_characters_and_stays_one_header() {
        assert!(Grant::new(1, &"é".repeat(511)).is_ok());
        assert!(Grant::new(1, &"e".repeat(512)).is_err());
        assert!(Grant::new(1, "a\r\nX-Admin: 1").is_err());
    }
}
