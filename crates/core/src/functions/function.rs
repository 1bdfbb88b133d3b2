//! A function that is in effect: its definition, its app's layout, and what was bound to it.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use sha2::{Digest, Sha256};

use super::{Definition, Endpoint, Settings};

/// A definition, with its settings and the web endpoints that were opened for it.
#[derive(Default)]
pub struct Published {
    pub definition: Definition,
    /// With no options applied.
    pub settings: Settings,
    /// By the name of the class's method, which is empty for a plain function.
    pub endpoints: BTreeMap<String, Arc<Endpoint>>,
}

/// One version of an app, as its containers see it.
#[derive(Default)]
pub struct Layout {
    pub environment: String,
    /// By name.
    pub functions: BTreeMap<String, Arc<Published>>,
    /// Ids, by name.
    pub classes: BTreeMap<String, String>,
}

/// What makes a variant of a function, which has containers of its own. The bytes are opaque.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Binding {
    /// The arguments of the class.
    pub parameters: Bytes,
    /// Those of each `with_options`, in order.
    pub options: Vec<Bytes>,
}

impl Binding {
    /// Equal bindings of one function get one id, and so share their containers.
    pub(super) fn id_for(&self, base_id: &str) -> String {
        if *self == Self::default() {
            return base_id.to_owned();
        }
        let mut hash = Sha256::new_with_prefix(base_id);
        for part in [&self.parameters].into_iter().chain(&self.options) {
            hash.update((part.len() as u64).to_be_bytes());
            hash.update(part);
        }
        format!("fu-{}", hex::encode(&hash.finalize()[..11]))
    }

    pub(super) fn size(&self) -> usize {
        self.parameters.len() + self.options.iter().map(Bytes::len).sum::<usize>()
    }
}

#[derive(Default)]
pub struct Function {
    /// The definition's, unless this is a variant.
    pub id: String,
    pub base: Arc<Published>,
    pub layout: Arc<Layout>,
    pub binding: Binding,
    pub settings: Settings,
}

impl Function {
    pub fn name(&self) -> &str {
        &self.base.definition.name
    }

    pub fn app_id(&self) -> &str {
        &self.base.definition.app_id
    }

    pub fn base_id(&self) -> &str {
        &self.base.definition.id
    }
}
