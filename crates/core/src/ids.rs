//! Identifiers, in the shapes that the SDKs expect.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;

use rand::distr::{Alphanumeric, SampleString};
use serde::{Deserialize, Serialize};

use crate::text::quoted;

/// A prefix such as `ap`, a dash, and 22 letters or digits.
pub fn new(prefix: &str) -> String {
    format!("{prefix}-{}", random(22))
}

pub fn random(length: usize) -> String {
    Alphanumeric.sample_string(&mut rand::rng(), length)
}

macro_rules! id_types {
    ($($(#[$doc:meta])* $name:ident),* $(,)?) => {$(
        $(#[$doc])*
        #[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(String);

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
                self.0.fmt(out)
            }
        }

        impl From<String> for $name {
            fn from(id: String) -> Self {
                Self(id)
            }
        }

        impl From<&str> for $name {
            fn from(id: &str) -> Self {
                Self(id.to_owned())
            }
        }

        impl From<$name> for String {
            fn from(id: $name) -> Self {
                id.0
            }
        }

        impl PartialEq<str> for $name {
            fn eq(&self, other: &str) -> bool {
                self.0 == other
            }
        }

        impl PartialEq<String> for $name {
            fn eq(&self, other: &String) -> bool {
                self.0 == *other
            }
        }
    )*};
}

id_types! {
    AppId,
    FunctionId,
    /// Of any role: a user's sandbox, a function's container or a build step.
    SandboxId,
    SidecarId,
    /// Chosen by the caller, and unique within one sandbox.
    ExecId,
}

impl SandboxId {
    /// In the shape by which the SDKs recognise their older backend.
    pub fn random() -> Self {
        Self(new("sb"))
    }

    /// With a ULID, which is how the SDKs recognise their newer backend.
    pub fn ulid() -> Self {
        const CROCKFORD: &[u8; 32] = b"0123456789ABCDEFGHJKMNPQRSTVWXYZ";
        let millis = (crate::clock::unix_time() * 1000.0) as u128;
        let value = millis << 80 | rand::random::<u128>() >> 48;
        let digits = (0..26)
            .rev()
            .map(|place| char::from(CROCKFORD[(value >> (5 * place)) as usize % 32]));
        Self("sb-".chars().chain(digits).collect())
    }

    /// Takes a sandbox's id or its task's.
    pub fn parse(id: &str) -> Self {
        let of_task = id.strip_prefix("ta-").map(|rest| format!("sb-{rest}"));
        Self(of_task.unwrap_or_else(|| id.to_owned()))
    }

    /// As the name of a folder. Even the id in a damaged record then leads nowhere else.
    pub(crate) fn file_name(&self) -> String {
        self.0.replace(['/', '.'], "_")
    }

    /// A sandbox has one task, and they share all but the prefix.
    pub fn task_id(&self) -> String {
        self.0.replacen("sb-", "ta-", 1)
    }
}

/// One of a sandbox's containers.
#[derive(Debug, Default, Clone, PartialEq)]
pub enum ContainerId {
    #[default]
    Main,
    Sidecar(SidecarId),
}

impl ContainerId {
    /// The SDKs name the main container by an empty id.
    pub fn parse(id: &str) -> Self {
        match id {
            "" => Self::Main,
            id => Self::Sidecar(id.into()),
        }
    }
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
        let id = SandboxId::ulid();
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
        let id = SandboxId::random();
        assert_eq!(SandboxId::parse(&id.task_id()), id);
        assert_eq!(SandboxId::parse(&id), id);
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
