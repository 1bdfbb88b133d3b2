//! Secrets, and the variables that a process gets from them.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::mask::Mask;
use crate::store::{Catalog, Creation, Kind, Object, Page, Store};
use crate::text::quoted;
use crate::{Error, Result, ids};

/// The kernel takes no longer `NAME=value`.
const MAX_VARIABLE_BYTES: usize = 128 * 1024 - 2;

/// Of nameless secrets, so much is sure to be kept, and up to twice as much.
const NAMELESS_BYTES: usize = 32 << 20;
/// What a secret, and each of its variables, takes beside its text.
const OVERHEAD: usize = 256;

pub type Values = BTreeMap<String, String>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Secret {
    pub values: Values,
}

impl Kind for Secret {
    const NAME: &'static str = "Secret";
    const ID_PREFIX: &'static str = "st";
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_set().entries(self.values.keys()).finish()
    }
}

#[derive(Clone)]
pub enum Source {
    Secret(String),
    Inline(Values),
}

/// Variables for a process, and what to hide of them in its record.
#[derive(Default, Clone)]
pub struct Variables {
    pub values: Values,
    pub(crate) mask: Mask,
    /// To keep out of a recording of the network.
    pub(crate) secrets: Vec<sandlot_net::Secret>,
}

pub struct Secrets {
    catalog: Catalog<Secret>,
    /// Older SDKs send every `env=` as a nameless secret, so those stay off the disk.
    nameless: Mutex<Nameless>,
    salt: String,
}

/// Those that were used last. When `recent` is full it replaces `older`, and a use moves one back.
#[derive(Default)]
struct Nameless {
    recent: HashMap<String, Object<Secret>>,
    recent_bytes: usize,
    older: HashMap<String, Object<Secret>>,
}

impl Nameless {
    fn get(&mut self, id: &str) -> Option<Object<Secret>> {
        match self.older.remove(id) {
            Some(secret) => Some(self.add(secret)),
            None => self.recent.get(id).cloned(),
        }
    }

    fn add(&mut self, secret: Object<Secret>) -> Object<Secret> {
        if self.recent_bytes >= NAMELESS_BYTES {
            self.older = std::mem::take(&mut self.recent);
            self.recent_bytes = 0;
        }
        let variables = secret.body.values.iter();
        let sizes = variables.map(|(name, value)| name.len() + value.len() + OVERHEAD);
        self.recent_bytes += sizes.sum::<usize>() + secret.environment.len() + OVERHEAD;
        self.recent.insert(secret.id.clone(), secret.clone());
        secret
    }
}

impl Secrets {
    pub(crate) fn new(store: Store) -> Self {
        Self {
            catalog: Catalog::new(store),
            nameless: Mutex::default(),
            salt: ids::random(32),
        }
    }

    pub async fn named(
        &self,
        environment: &str,
        name: &str,
        creation: Creation,
        values: Values,
    ) -> Result<Object<Secret>> {
        check_variables(&values)?;
        self.catalog
            .get_or_create(environment, name, creation, Secret { values })
            .await
    }

    /// The same values give the same id, so a loop that sends them again and again costs nothing.
    pub fn nameless(&self, environment: &str, values: Values) -> Result<Object<Secret>> {
        check_variables(&values)?;
        let digest = Sha256::digest(serde_json::to_vec(&(&self.salt, environment, &values))?);
        let id = format!("st-{}", hex::encode(&digest[..11]));
        let secret = Object {
            id: id.clone(),
            ..Object::new(environment, None, Secret { values })
        };
        let mut nameless = self.nameless.lock();
        Ok(nameless.get(&id).unwrap_or_else(|| nameless.add(secret)))
    }

    /// Stores a nameless secret, for a deployed app that needs it after this daemon.
    pub async fn persist(&self, id: &str) -> Result<()> {
        let secret = self.nameless.lock().get(id);
        if let Some(secret) = secret {
            self.catalog.put(secret).await?;
        }
        Ok(())
    }

    pub async fn get(&self, id: &str) -> Result<Object<Secret>> {
        let nameless = self.nameless.lock().get(id);
        match nameless {
            Some(secret) => Ok(secret),
            None => self.catalog.get(id).await,
        }
    }

    pub async fn list(&self, environment: &str, page: Page) -> Result<Vec<Object<Secret>>> {
        self.catalog.list(environment, page).await
    }

    pub async fn delete(&self, id: &str) -> Result<()> {
        self.catalog.delete(id).await.map(drop)
    }

    /// Undoes [`Self::persist`]. A named secret stays.
    pub(crate) async fn unpersist(&self, id: &str) -> Result<()> {
        match self.catalog.get(id).await {
            Ok(secret) if secret.name.is_none() => self.delete(id).await,
            _ => Ok(()),
        }
    }

    pub async fn values(&self, id: &str) -> Result<Values> {
        Ok(self.get(id).await?.body.values)
    }

    /// A change without a value removes its key.
    pub async fn update(&self, id: &str, changes: Vec<(String, Option<String>)>) -> Result<()> {
        let apply = |secret: &mut Object<Secret>| {
            for (key, value) in changes {
                match value {
                    Some(value) => secret.body.values.insert(key, value),
                    None => secret.body.values.remove(&key),
                };
            }
            check_variables(&secret.body.values)
        };
        self.catalog.update(id, apply).await.map(drop)
    }

    /// Later sources win.
    pub async fn resolve(&self, sources: impl IntoIterator<Item = Source>) -> Result<Variables> {
        let mut variables = Variables::default();
        for source in sources.into_iter().collect::<Vec<_>>() {
            let (values, named) = match source {
                Source::Secret(id) => self
                    .get(&id)
                    .await
                    .map(|secret| (secret.body.values, secret.name.is_some()))?,
                Source::Inline(values) => check_variables(&values).map(|()| (values, false))?,
            };
            for (variable, value) in &values {
                variables.secrets.push(sandlot_net::Secret {
                    variable: variable.clone(),
                    value: value.clone(),
                    is_named: named,
                });
                if named {
                    variables.mask.hide_everywhere(value);
                } else {
                    variables.mask.hide_in_output(value);
                }
            }
            variables.values.extend(values);
        }
        Ok(variables)
    }
}

fn check_variables(values: &Values) -> Result<()> {
    for (name, value) in values {
        // What follows an `=` may well be a value.
        let shown = name.split('=').next().unwrap_or_default();
        let problem = if name.is_empty() || name.contains(['=', '\0']) {
            "a name must not be empty, or hold `=` or a NUL"
        } else if value.contains('\0') {
            "its value holds a NUL; encode it, as base64 for one"
        } else if name.len() + value.len() > MAX_VARIABLE_BYTES {
            "it is over Linux's limit of 128 KiB; pass it in a file"
        } else {
            continue;
        };
        return Err(Error::Invalid(format!(
            "Invalid environment variable {}: {problem}.",
            quoted(shown)
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_variable_is_named_without_its_value() {
        let long = "hunter2".repeat(20_000);
        for (name, value) in [
            ("A=hunter2", ""),
            ("", "hunter2"),
            ("A", "hunter2\0"),
            ("A", &long),
        ] {
            let refusal = check_variables(&[(name.into(), value.into())].into())
                .unwrap_err()
                .to_string();
            assert!(
                refusal.starts_with("Invalid environment variable") && !refusal.contains("hunter2")
            );
        }
    }

    #[test]
    fn nameless_secrets_make_room_unless_they_are_used() {
        let mut nameless = Nameless::default();
        let values = Values::from([("A".into(), "x".repeat(NAMELESS_BYTES / 32))]);
        let secret = || {
            Object::new(
                "",
                None,
                Secret {
                    values: values.clone(),
                },
            )
        };
        let used = nameless.add(secret()).id;
        let unused = nameless.add(secret()).id;
        for _ in 0..4 {
            (0..30).for_each(|_| drop(nameless.add(secret())));
            assert!(nameless.get(&used).is_some());
            assert!(nameless.recent.len() + nameless.older.len() <= 64);
        }
        assert!(nameless.get(&unused).is_none());
    }
}
