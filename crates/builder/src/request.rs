//! What a client asks to have built, and the key that the result is cached under.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use sandlot_content::{ContentHash, Result};
use sandlot_image::{Catalog, Credentials, Record, Ref, RefKind, Reference, key_of};

use crate::plan::Plan;
use crate::recipe::{has_recipe, stand_in_name};
use crate::{Author, Mask, StepRunner};

/// Changes when the same request would give another image.
const BUILDER_VERSION: u32 = 1;
const GLOBAL_MOUNT_PREFIX: &str = "mo-global-";

type Watcher = Arc<dyn Fn(&str, &str) + Send + Sync>;

#[derive(Clone, Default)]
pub struct BuildRequest {
    pub dockerfile: String,
    /// Runs after the Dockerfile's last step.
    pub function: Option<FunctionStep>,
    pub author: Author,
    /// Image ids, by the name that FROM or `--from` uses for them.
    pub bases: BTreeMap<String, String>,
    pub context_mount: Option<String>,
    /// More files of the context, by path.
    pub context_files: BTreeMap<String, Bytes>,
    pub build_args: BTreeMap<String, String>,
    /// Variables that only RUN sees.
    pub secrets: BTreeMap<String, String>,
    pub mask: Option<Mask>,
    /// Says which volumes the runner mounts, and where. Their contents are no part of the key.
    pub volumes: Option<String>,
    /// For the registry of the first FROM.
    pub credentials: Option<Credentials>,
    /// Such as `linux/amd64`.
    pub platform: Option<String>,
    pub cache: Cache,
    /// Whether a container asked for it, so that ADD may reach only what its steps may.
    pub is_restricted: bool,
    /// The app that asks for the build.
    pub app_id: String,
    /// Is given the image's id and each piece of its log.
    pub watcher: Option<Watcher>,
}

/// The step of `Image.run_function`.
#[derive(Clone)]
pub struct FunctionStep {
    pub name: String,
    /// Stands for the function's code and arguments.
    pub key: String,
    pub runner: Arc<dyn StepRunner>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Cache {
    #[default]
    Use,
    /// Build again, and put the result in the cache.
    Replace,
    /// Build again, and leave the cache alone.
    Ignore,
}

impl BuildRequest {
    /// Stands for all of the request but its bases.
    pub(crate) fn key(&self) -> String {
        let files = self.context_files.iter();
        let files: Vec<_> = files
            .map(|(path, data)| (path, ContentHash::of(data)))
            .collect();
        let inputs = (&self.context_mount, files, &self.build_args, &self.secrets);
        let key = key_of(&(BUILDER_VERSION, &self.dockerfile, inputs, &self.volumes));
        match &self.function {
            Some(function) => key_of(&(key, &function.key)),
            None => key,
        }
    }

    /// The name of the stand-in that is the context, if one is.
    pub(crate) fn context_stand_in(&self) -> Option<&str> {
        self.context_mount
            .as_ref()?
            .strip_prefix(GLOBAL_MOUNT_PREFIX)
    }
}

/// The id of a mount that Modal supplies and that has a stand-in: the Python of `add_python=`.
pub fn global_mount(name: &str) -> Option<String> {
    has_recipe(name).then(|| format!("{GLOBAL_MOUNT_PREFIX}{name}"))
}

/// What a build of a request with this key, from these images, is cached under.
pub(crate) fn cache_name<'a>(
    key: &str,
    sources: impl Iterator<Item = (&'a String, &'a Record)>,
) -> Ref {
    let digests: Vec<_> = sources
        .map(|(name, image)| (name, image.digest()))
        .collect();
    RefKind::Build.named(key_of(&(key, digests)))
}

/// The ids of the stored images with which the cache answers a request that has no bases: its
/// sources and its result.
pub async fn cached_for(catalog: &Arc<Catalog>, request: &BuildRequest) -> Result<Vec<String>> {
    let mut sources = BTreeMap::new();
    for name in Plan::new(&request.dockerfile, &request.build_args)?.images {
        let reference: Reference = name.parse()?;
        let mut found = catalog.follow(&RefKind::Tag.named(&reference)).await?;
        if let (None, Some(stand_in)) = (&found, stand_in_name(&name)) {
            found = catalog.follow(&stand_in).await?;
        }
        sources.extend(found.map(|record| (name, record)));
    }
    let result = catalog
        .follow(&cache_name(&request.key(), sources.iter()))
        .await?;
    Ok(sources
        .into_values()
        .chain(result)
        .map(|it| it.id)
        .collect())
}
