//! The tokens that open web endpoints which have `requires_proxy_auth=True`.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::store::{Catalog, Kind, Object, Store};
use crate::{Error, Result, ids};

const MAX_NAME_BYTES: usize = 1000;

#[derive(Serialize, Deserialize)]
pub struct ProxyToken {
    pub name: String,
    /// The secret itself is shown once, and never stored.
    secret_sha256: String,
}

impl Kind for ProxyToken {
    const NAME: &'static str = "Proxy token";
    const ID_PREFIX: &'static str = "wk";
}

pub struct ProxyTokens(Catalog<ProxyToken>);

impl ProxyTokens {
    pub(super) fn new(store: Store) -> Self {
        Self(Catalog::new(store))
    }

    /// Returns its id and its secret.
    pub async fn create(&self, name: String) -> Result<(String, String)> {
        if name.len() > MAX_NAME_BYTES {
            return Err(Error::Invalid(
                "A proxy token's name can have at most 1000 bytes.".into(),
            ));
        }
        let secret = ids::new("ws");
        let secret_sha256 = digest(&secret);
        let mut token = Object::new(
            "",
            None,
            ProxyToken {
                name,
                secret_sha256,
            },
        );
        // Only an object with a name is synced to the disk, and users' names need not differ.
        token.name = Some(token.id.clone());
        Ok((self.0.put(token).await?.id, secret))
    }

    pub async fn list(&self) -> Result<Vec<Object<ProxyToken>>> {
        self.0.all().await
    }

    pub async fn delete(&self, id: &str) -> Result<()> {
        self.0.delete(id).await.map(drop)
    }

    pub async fn admit(&self, id: &str, secret: &str) -> Result<bool> {
        match self.0.get(id).await {
            Err(Error::NotFound(_)) => Ok(false),
            found => Ok(found?.body.secret_sha256 == digest(secret)),
        }
    }
}

fn digest(secret: &str) -> String {
    hex::encode(Sha256::digest(secret))
}
