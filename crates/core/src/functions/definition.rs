//! A function as it was defined and is stored.

use bytes::Bytes;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::store::Kind;

/// A deployed one is stored, so a new field needs a default.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Definition {
    pub id: String,
    pub app_id: String,
    pub name: String,
    /// The mount that holds the caller's SDK.
    pub sdk_mount_id: String,
    pub secret_ids: Vec<String>,
    /// The definition as the SDK sent it. [`Api::settings`](super::Api::settings) decodes it.
    #[serde(serialize_with = "to_hex", deserialize_with = "from_hex")]
    pub wire: Bytes,
}

impl Kind for Definition {
    const NAME: &'static str = "Function";
    const ID_PREFIX: &'static str = "fu";
}

fn to_hex<S: Serializer>(bytes: &Bytes, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(&hex::encode(bytes))
}

fn from_hex<'de, D: Deserializer<'de>>(input: D) -> Result<Bytes, D::Error> {
    let bytes = hex::decode(String::deserialize(input)?);
    bytes.map(Bytes::from).map_err(D::Error::custom)
}
