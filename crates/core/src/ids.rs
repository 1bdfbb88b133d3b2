//! Identifiers, in the shapes that the SDKs expect.

use rand::distr::{Alphanumeric, SampleString};

use crate::text::quoted;

/// A prefix such as `ap`, a dash, and 22 letters or digits.
pub fn new(prefix: &str) -> String {
    format!("{prefix}-{}", random(22))
}

pub fn random(length: usize) -> String {
    Alphanumeric.sample_string(&mut rand::rng(), length)
}

/// A sandbox id that holds a ULID, which is how the SDKs recognise their newer backend.
pub fn sandbox_ulid() -> String {
    const CROCKFORD: &[u8; 32] = b"0123456789ABCDEFGHJKMNPQRSTVWXYZ";
    let millis = (crate::clock::unix_time() * 1000.0) as u128;
    let value = millis << 80 | rand::random::<u128>() >> 48;
    let digits = (0..26)
        .rev()
        .map(|place| char::from(CROCKFORD[(value >> (5 * place)) as usize % 32]));
    "sb-".chars().chain(digits).collect()
}

/// A sandbox has one task, and they share all but the prefix.
pub fn task_of(sandbox_id: &str) -> String {
    sandbox_id.replacen("sb-", "ta-", 1)
}

/// Takes a sandbox id or a task id.
pub fn sandbox_of(id: &str) -> String {
    id.strip_prefix("ta-")
        .map_or_else(|| id.to_owned(), |rest| format!("sb-{rest}"))
}

/// The rule that Modal has for the names of sandboxes and stored objects.
pub fn check_name(kind: &str, name: &str) -> crate::Result<()> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if (1..=64).contains(&name.len()) && name.chars().all(allowed) {
        return Ok(());
    }
    Err(crate::Error::Invalid(format!(
        "Invalid {kind} name {}: use 1 to 64 letters, digits, dashes, periods or underscores.",
        quoted(name)
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ulid_has_26_upper_case_digits_and_fits_128_bits() {
        let id = sandbox_ulid();
        let ulid = id.strip_prefix("sb-").unwrap();
        assert_eq!(ulid.len(), 26);
        assert!(
            ulid.chars()
                .all(|c| c.is_ascii_digit() || c.is_ascii_uppercase())
        );
        assert!(ulid < "8");
    }

    #[test]
    fn a_task_id_leads_back_to_its_sandbox() {
        let id = new("sb");
        assert_eq!(sandbox_of(&task_of(&id)), id);
        assert_eq!(sandbox_of(&id), id);
    }

    #[test]
    fn names_follow_modals_rule() {
        assert!(check_name("App", "a.b-c_9").is_ok());
        assert!(check_name("App", &"x".repeat(64)).is_ok());
        for bad in ["", "a b", "a/b", "é", &"x".repeat(65)] {
            assert!(check_name("App", bad).is_err(), "{bad}");
        }
    }
}
