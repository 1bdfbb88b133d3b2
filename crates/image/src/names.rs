//! The names that users give images: registry tags, and those of `Image.publish`.

use crate::image::Record;
use crate::reference::Reference;
use crate::store::{Ref, RefKind};
use crate::{Error, Image, Images, Origin, Result};

/// A line of `image list`.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Listed {
    pub id: String,
    pub tag: Option<String>,
    pub origin: Origin,
    /// Unpacked, shared layers included.
    pub size_bytes: u64,
    /// Seconds since 1970.
    pub created: u64,
}

pub struct Published {
    pub name: String,
    pub image_id: String,
    pub created: u64,
    pub updated: u64,
}

impl Images {
    /// Every image once for each of its tags, or once if it has none.
    pub async fn list(&self) -> Result<Vec<Listed>> {
        let images = self.clone();
        self.blocking(move |store| {
            let (records, refs) = store.index.contents()?;
            let mut tags = std::collections::HashMap::<_, Vec<_>>::new();
            for row in refs {
                let tag = match row.name.kind {
                    RefKind::Tag => row.name.name,
                    RefKind::StandIn => row.name.name.split(' ').next().unwrap_or_default().into(),
                    RefKind::Build | RefKind::Published { .. } => continue,
                };
                tags.entry(row.image).or_default().push(Some(tag));
            }
            let mut listed = Vec::new();
            for record in records.iter().filter(|record| images.can_see(record)) {
                let size_bytes = store.size_of(&record.layers);
                listed.extend(
                    tags.remove(&record.id)
                        .unwrap_or(vec![None])
                        .into_iter()
                        .map(|tag| Listed {
                            id: record.id.clone(),
                            tag,
                            origin: record.origin,
                            size_bytes,
                            created: record.created,
                        }),
                );
            }
            listed.sort_by_key(|line| (line.tag.is_none(), line.tag.clone(), line.created));
            Ok(listed)
        })
        .await
    }

    /// Gives a tag to the image with this id or tag, which is pulled or stood in for if need be.
    pub async fn tag(&self, source: &str, tag: &str) -> Result<Image> {
        let name = RefKind::Tag.named(tag.parse::<Reference>()?);
        let image = match self.record(source).await? {
            Some(_) => self.get(source).await?,
            None => self.resolve(source).await?,
        };
        self.point(name, &image.id).await?;
        Ok(image)
    }

    /// Removes a tag, or the image with this id. [`Images::prune`] then frees its layers.
    pub async fn remove(&self, name: &str) -> Result<()> {
        if self.record(name).await?.is_some() {
            return self.delete(name).await;
        }
        if let Ok(reference) = name.parse::<Reference>() {
            let tag = RefKind::Tag.named(&reference);
            if self.unpoint(tag).await? || self.forget_stand_in(&reference).await? {
                return Ok(());
            }
        }
        Err(Error::NotFound(format!(
            "no image has the tag or id {name:?}; `sandlot image list --all` shows them"
        )))
    }

    pub async fn publish(&self, environment: &str, name: &str, id: &str) -> Result<()> {
        let image = self.get(id).await?;
        self.point(self.published_kind(environment).named(name), &image.id)
            .await
    }

    /// The id of the image that was published under this name.
    pub async fn published(&self, environment: &str, name: &str) -> Result<String> {
        let record = self
            .record_of(&self.published_kind(environment).named(name))
            .await?;
        record
            .map(|Record { id, .. }| id)
            .ok_or_else(|| not_published(environment, name))
    }

    pub async fn unpublish(&self, environment: &str, name: &str) -> Result<()> {
        match self
            .unpoint(self.published_kind(environment).named(name))
            .await?
        {
            true => Ok(()),
            false => Err(not_published(environment, name)),
        }
    }

    /// In the order of their names.
    pub async fn list_published(&self, environment: &str) -> Result<Vec<Published>> {
        let kind = self.published_kind(environment);
        let (_, mut rows) = self.blocking(|store| store.index.contents()).await?;
        rows.retain(|row| row.name.kind == kind);
        rows.sort_by(|a, b| a.name.name.cmp(&b.name.name));
        let published = rows.into_iter().map(|row| Published {
            name: row.name.name,
            image_id: row.image,
            created: row.created,
            updated: row.updated,
        });
        Ok(published.collect())
    }

    fn published_kind(&self, environment: &str) -> RefKind {
        RefKind::Published {
            scope: self.scope(),
            environment: environment.to_owned(),
        }
    }

    pub(crate) async fn point(&self, name: Ref, id: &str) -> Result<()> {
        let names = [(name, id.to_owned())];
        self.blocking(move |store| store.index.put(&[], &names))
            .await
    }

    /// Whether the name existed.
    pub(crate) async fn unpoint(&self, name: Ref) -> Result<bool> {
        self.blocking(move |store| store.index.delete_ref(&name))
            .await
    }
}

fn not_published(environment: &str, name: &str) -> Error {
    Error::NotFound(format!(
        "Image '{name}' not found in environment '{environment}'"
    ))
}
