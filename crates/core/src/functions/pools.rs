//! The pools of all functions that are in effect in this daemon, by function id.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::pool::Pool;
use super::starter::Starter;
use super::{Binding, Function, Layout, Published};
use crate::{Error, Result};

/// Of one function. Each keeps a copy of the definition if it has options.
const MAX_VARIANTS: usize = 10_000;
/// Modal's limit on the parameters of a class is 16 KiB. Options are far smaller.
const MAX_BINDING_BYTES: usize = 64 << 10;

pub(super) struct Pools {
    table: Mutex<Table>,
    starter: Arc<Starter>,
}

#[derive(Default)]
struct Table {
    by_id: HashMap<String, Arc<Pool>>,
    /// The ids of each function's variants.
    variants: HashMap<String, Vec<String>>,
}

impl Pools {
    pub fn new(starter: Arc<Starter>) -> Self {
        let table = Mutex::default();
        Self { table, starter }
    }

    pub fn get(&self, id: &str) -> Option<Arc<Pool>> {
        self.table.lock().by_id.get(id).cloned()
    }

    /// Puts a definition into effect, for its variants too.
    pub fn install(&self, base: &Arc<Published>, layout: &Arc<Layout>) -> Result<Arc<Pool>> {
        let function = self.starter.function(base, layout, Binding::default())?;
        let mut table = self.table.lock();
        let variants = table.variants.get(&function.id).into_iter().flatten();
        for pool in variants.filter_map(|id| table.by_id.get(id)) {
            let variant = (self.starter).function(base, layout, pool.function().binding.clone())?;
            pool.change(|scheduler, now| scheduler.replace(variant, now));
        }
        let new = || Pool::new(function.clone(), self.starter.clone());
        let pool = table.by_id.entry(function.id.clone()).or_insert_with(new);
        pool.change(|scheduler, now| scheduler.replace(function, now));
        Ok(pool.clone())
    }

    /// The pool of a variant, which is made if it is new. `None` if the function is gone.
    pub fn bind(&self, base_id: &str, binding: Binding) -> Result<Option<Arc<Pool>>> {
        if binding.size() > MAX_BINDING_BYTES {
            return Err(Error::Invalid(
                "The parameters and options of a class are over 64 KiB. Pass large values to a method.".into(),
            ));
        }
        let (table, id) = (&mut *self.table.lock(), binding.id_for(base_id));
        if let Some(pool) = table.by_id.get(&id) {
            return Ok(Some(pool.clone()));
        }
        let Some(plain) = table.by_id.get(base_id).map(|pool| pool.function()) else {
            return Ok(None);
        };
        let variants = table.variants.entry(base_id.to_owned()).or_default();
        if variants.len() >= MAX_VARIANTS {
            return Err(Error::Exhausted(format!(
                "{} has been given {MAX_VARIANTS} sets of parameters or options. Pass what varies to a method.",
                plain.name()
            )));
        }
        let variant: Arc<Function> = self.starter.function(&plain.base, &plain.layout, binding)?;
        let pool = Pool::new(variant, self.starter.clone());
        variants.push(id.clone());
        table.by_id.insert(id, pool.clone());
        Ok(Some(pool))
    }

    /// Fails the calls of a function and of its variants.
    pub fn remove(&self, id: &str, why: &str) {
        let table = &mut *self.table.lock();
        let variants = table.variants.remove(id).unwrap_or_default();
        for id in variants.iter().map(String::as_str).chain([id]) {
            if let Some(pool) = table.by_id.remove(id) {
                pool.change(|scheduler, now| scheduler.close(why, now));
            }
        }
    }
}
