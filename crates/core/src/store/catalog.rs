//! Stored objects of any kind: an id, perhaps a name within an environment, and a JSON body.

use std::marker::PhantomData;

use rusqlite::{Connection, Params, TransactionBehavior, params};
use sandlot_home::database;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Store;
use crate::clock::unix_time;
use crate::{Error, Result, ids};

pub const DEFAULT_ENVIRONMENT: &str = "main";

pub fn environment_or_default(name: &str) -> &str {
    if name.is_empty() {
        DEFAULT_ENVIRONMENT
    } else {
        name
    }
}

/// The body of one kind of object.
pub trait Kind: Serialize + DeserializeOwned + Send + 'static {
    /// As users read it, and as it is stored.
    const NAME: &'static str;
    const ID_PREFIX: &'static str;
}

#[derive(Debug, Clone)]
pub struct Object<T> {
    pub id: String,
    pub environment: String,
    pub name: Option<String>,
    pub created_at: f64,
    pub body: T,
}

impl<T: Kind> Object<T> {
    pub fn new(environment: &str, name: Option<&str>, body: T) -> Self {
        Self {
            id: ids::new(T::ID_PREFIX),
            environment: environment_or_default(environment).to_owned(),
            name: name.map(str::to_owned),
            created_at: unix_time(),
            body,
        }
    }
}

/// What to do about a name that is, or is not, taken.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Creation {
    Lookup,
    IfMissing,
    FailIfExists,
    Overwrite,
}

/// A page of a listing that runs from newest to oldest.
#[derive(Debug, Default, Clone, Copy)]
pub struct Page {
    pub created_before: Option<f64>,
    pub limit: Option<u32>,
}

pub struct Catalog<T>(Store, PhantomData<fn() -> T>);

impl<T> Clone for Catalog<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<T: Kind> Catalog<T> {
    pub fn new(store: Store) -> Self {
        Self(store, PhantomData)
    }

    pub async fn get(&self, id: &str) -> Result<Object<T>> {
        let id = id.to_owned();
        self.0.call(move |db| by_id(db, &id)).await
    }

    pub async fn named(&self, environment: &str, name: &str) -> Result<Object<T>> {
        let environment = environment_or_default(environment).to_owned();
        let name = name.to_owned();
        self.0
            .call(move |db| {
                by_name(db, &environment, &name)?.ok_or_else(|| no_name::<T>(&environment, &name))
            })
            .await
    }

    pub async fn get_or_create(
        &self,
        environment: &str,
        name: &str,
        creation: Creation,
        body: T,
    ) -> Result<Object<T>> {
        if creation == Creation::Lookup {
            return self.named(environment, name).await;
        }
        ids::check_name(T::NAME, name)?;
        let (new, name) = (Object::new(environment, Some(name), body), name.to_owned());
        self.write(
            move |db| match (by_name::<T>(db, &new.environment, &name)?, creation) {
                (None, _) => save(db, new),
                (Some(old), Creation::Overwrite) => save(
                    db,
                    Object {
                        body: new.body,
                        ..old
                    },
                ),
                (Some(old), Creation::FailIfExists) => Err(taken(&old)),
                (Some(old), _) => Ok(old),
            },
        )
        .await
    }

    /// Adds the object, or replaces the one with its id.
    ///
    /// One without a name is not synced. It reaches the disk with the next write that is, such as
    /// the deployment that refers to it.
    pub async fn put(&self, object: Object<T>) -> Result<Object<T>> {
        match object.name {
            Some(_) => self.write(move |db| save(db, object)).await,
            None => self.0.call(move |db| save(db, object)).await,
        }
    }

    /// Reads, changes and writes in one transaction. The name may change too.
    pub async fn update(
        &self,
        id: &str,
        change: impl FnOnce(&mut Object<T>) -> Result<()> + Send + 'static,
    ) -> Result<Object<T>> {
        let id = id.to_owned();
        self.write(move |db| {
            let mut object = by_id(db, &id)?;
            change(&mut object)?;
            save(db, object)
        })
        .await
    }

    pub async fn delete(&self, id: &str) -> Result<Object<T>> {
        let id = id.to_owned();
        self.write(move |db| {
            let object = by_id(db, &id)?;
            db.execute("DELETE FROM objects WHERE id = ?1", [id])?;
            Ok(object)
        })
        .await
    }

    /// The objects that have a name.
    pub async fn list(&self, environment: &str, page: Page) -> Result<Vec<Object<T>>> {
        let environment = environment_or_default(environment).to_owned();
        let before = page.created_before.unwrap_or(f64::MAX);
        let limit = page.limit.map_or(-1, i64::from);
        let clause = "environment = ?2 AND name IS NOT NULL AND created_at < ?3 ORDER BY created_at DESC LIMIT ?4";
        self.0
            .call(move |db| select(db, clause, params![T::NAME, environment, before, limit]))
            .await
    }

    /// Every object of the kind, in any environment, newest first.
    pub async fn all(&self) -> Result<Vec<Object<T>>> {
        self.0
            .call(|db| select(db, "TRUE ORDER BY created_at DESC", [T::NAME]))
            .await
    }

    /// Every object of the kind that has a name, in any environment.
    pub async fn all_named(&self) -> Result<Vec<Object<T>>> {
        self.0
            .call(|db| select(db, "name IS NOT NULL", [T::NAME]))
            .await
    }

    /// One transaction, which survives a power cut once this has returned.
    async fn write<R: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<R> + Send + 'static,
    ) -> Result<R> {
        let commit = |db: &mut Connection| {
            let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let result = work(&transaction)?;
            transaction.commit()?;
            Ok(result)
        };
        self.0.call(|db| database::synced(db, commit)).await
    }
}

fn select<T: Kind>(db: &Connection, clause: &str, values: impl Params) -> Result<Vec<Object<T>>> {
    let query = format!(
        "SELECT id, environment, name, created_at, body FROM objects WHERE kind = ?1 AND {clause}"
    );
    db.prepare_cached(&query)?
        .query_and_then(values, |row| {
            Ok(Object {
                id: row.get(0)?,
                environment: row.get(1)?,
                name: row.get(2)?,
                created_at: row.get(3)?,
                body: serde_json::from_str(&row.get::<_, String>(4)?)?,
            })
        })?
        .collect()
}

fn by_id<T: Kind>(db: &Connection, id: &str) -> Result<Object<T>> {
    let found = select(db, "id = ?2", [T::NAME, id])?.pop();
    found.ok_or_else(|| Error::NotFound(format!("{} with ID '{id:.80}' not found.", T::NAME)))
}

fn by_name<T: Kind>(db: &Connection, environment: &str, name: &str) -> Result<Option<Object<T>>> {
    Ok(select(
        db,
        "environment = ?2 AND name = ?3",
        [T::NAME, environment, name],
    )?
    .pop())
}

fn save<T: Kind>(db: &Connection, object: Object<T>) -> Result<Object<T>> {
    if let Some(name) = &object.name
        && by_name::<T>(db, &object.environment, name)?.is_some_and(|holder| holder.id != object.id)
    {
        return Err(taken(&object));
    }
    let body = serde_json::to_string(&object.body)?;
    db.prepare_cached("INSERT OR REPLACE INTO objects VALUES (?1, ?2, ?3, ?4, ?5, ?6)")?
        .execute(params![
            object.id,
            T::NAME,
            object.environment,
            object.name,
            object.created_at,
            body
        ])?;
    Ok(object)
}

fn no_name<T: Kind>(environment: &str, name: &str) -> Error {
    Error::NotFound(format!(
        "{} '{name:.80}' not found in environment '{environment:.80}'.",
        T::NAME
    ))
}

fn taken<T: Kind>(object: &Object<T>) -> Error {
    let name = object.name.as_deref().unwrap_or_default();
    Error::AlreadyExists(format!(
        "{} '{name}' already exists in environment '{}'.",
        T::NAME,
        object.environment
    ))
}
