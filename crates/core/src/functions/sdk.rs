//! Puts the SDK into a function's image. Each part is an ordinary build, so it is cached and saved.

use std::collections::HashMap;

use parking_lot::Mutex;
use sandlot_builder::BuildRequest;
use sandlot_image::{Image, Images};

use crate::builds::Builds;
use crate::sandbox::ContainerSpec;
use crate::{Error, Result};

const DEPENDENCIES: &str = include_str!("../../../../images/function/dependencies.Dockerfile");
const PINS: &[u8] = include_bytes!("../../../../images/function/requirements.txt");
const RELEASE: &str = include_str!("../../../../images/function/release.Dockerfile");
const INSTALL: &str = include_str!("../../../../images/function/install.Dockerfile");

/// An SDK that does not upload itself asks for Modal's copy of its release, under this name.
const RELEASE_MOUNT_NAME: &str = "modal-client-mount-";
const RELEASE_MOUNT_ID: &str = "mo-sdk-";
const ENTRYPOINT_FILE: &str = "/pkg/modal/_container_entrypoint.py";
const MAX_KNOWN_MOUNTS: usize = 10_000;

/// The id that stands for the mount of that name, if it is a release of the SDK.
pub fn release_mount(name: &str) -> Option<String> {
    let version = name
        .strip_prefix(RELEASE_MOUNT_NAME)
        .filter(|text| is_version(text))?;
    Some(format!("{RELEASE_MOUNT_ID}{version}"))
}

fn release_of(mount_id: &str) -> Option<&str> {
    mount_id
        .strip_prefix(RELEASE_MOUNT_ID)
        .filter(|text| is_version(text))
}

fn is_version(text: &str) -> bool {
    (1..=32).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '.')
}

pub struct Sdk {
    images: Images,
    builds: Builds,
    /// The id of the image that holds what the SDK imports.
    dependencies: tokio::sync::Mutex<Option<String>>,
    /// Whether each mount holds the SDK. A sandbox's start should not read its mounts to find out.
    known_mounts: Mutex<HashMap<String, bool>>,
}

impl Sdk {
    pub(super) fn new(images: Images, builds: Builds) -> Self {
        Self {
            images,
            builds,
            dependencies: Default::default(),
            known_mounts: Mutex::default(),
        }
    }

    /// Which of a function's mounts holds the SDK.
    pub async fn find_mount(&self, mount_ids: &[String]) -> Result<String> {
        for id in mount_ids {
            if release_of(id).is_some() || self.holds_sdk(id).await? {
                return Ok(id.clone());
            }
        }
        Err(Error::Unsupported(
            "sandlot runs only functions that Modal's Python SDK runs, and this one has no mount of it.".into(),
        ))
    }

    async fn holds_sdk(&self, mount_id: &str) -> Result<bool> {
        if let Some(known) = self.known_mounts.lock().get(mount_id) {
            return Ok(*known);
        }
        let files = self
            .images
            .catalog()
            .content()
            .mounts
            .files(mount_id)
            .await?;
        let holds = files.iter().any(|file| file.path == ENTRYPOINT_FILE);
        let mut known = self.known_mounts.lock();
        if known.len() >= MAX_KNOWN_MOUNTS {
            known.clear();
        }
        known.insert(mount_id.to_owned(), holds);
        Ok(holds)
    }

    /// `modal shell FILE::FUNCTION` makes a sandbox with a function's mounts, which gets the SDK too.
    pub async fn add_if_mounted(&self, container: &mut ContainerSpec) -> Result<()> {
        match self.find_mount(&container.mount_ids).await {
            Ok(mount_id) => self.add_to(container, &mount_id, "for this shell").await,
            // A mount that is missing fails the start itself.
            Err(_) => Ok(()),
        }
    }

    /// The sandbox keeps the user's image as its own, unless the build had to merge that image's layers.
    pub(super) async fn add_to(
        &self,
        container: &mut ContainerSpec,
        mount_id: &str,
        function_name: &str,
    ) -> Result<()> {
        let image = self.images.get(&container.image_id).await?;
        let mut prepared = self.prepare(&image.id, mount_id, function_name).await?;
        container.mount_ids.retain(|id| id != mount_id);
        let workdir = image.config.workdir.as_deref().unwrap_or("/root");
        container.workdir.get_or_insert_with(|| workdir.to_owned());
        match prepared.layers.strip_prefix(image.layers.as_slice()) {
            Some(added) => {
                prepared.layers = added.to_vec();
                container.overlays.push(prepared);
                container.image = Some(image);
            }
            None => container.image_id = prepared.id,
        }
        Ok(())
    }

    /// The function's image, with the SDK, its dependencies and their bytecode on top.
    pub(super) async fn prepare(
        &self,
        image_id: &str,
        mount_id: &str,
        function_name: &str,
    ) -> Result<Image> {
        let dependencies = self.dependencies().await?;
        let sdk = match release_of(mount_id) {
            Some(version) => self.release(version).await?,
            None => self.uploaded(mount_id).await?,
        };
        let bases = [
            ("function", image_id),
            ("dependencies", &dependencies),
            ("sdk", &sdk.id),
        ];
        let request = BuildRequest {
            dockerfile: INSTALL.to_owned(),
            bases: bases
                .map(|(name, id)| (name.to_owned(), id.to_owned()))
                .into(),
            ..BuildRequest::default()
        };
        self.builds.build_own(request).await?.map_err(|cause| {
            Error::Invalid(format!(
                "The image of function {function_name} must have `python` on its PATH; add_python= gives it one. \
                 Installing Modal's SDK in it failed: {cause}"
            ))
        })
    }

    /// The parts of [`Self::prepare`] that could not be made again without the network, by image id.
    pub(super) async fn fetched_parts(&self, mount_id: &str) -> Result<Vec<String>> {
        let release = release_of(mount_id).map(release_request);
        let mut ids = Vec::new();
        for request in release.into_iter().chain([dependencies_request()]) {
            ids.extend(sandlot_builder::cached_for(self.images.catalog(), &request).await?);
        }
        Ok(ids)
    }

    /// The image's id, which is looked for again only if it has been pruned.
    async fn dependencies(&self) -> Result<String> {
        let mut known = self.dependencies.lock().await;
        if let Some(id) = &*known
            && self.images.get(id).await.is_ok()
        {
            return Ok(id.clone());
        }
        let image = self.builds.build_own(dependencies_request()).await?.map_err(|cause| {
            Error::Failed(format!(
                "Functions need the packages that Modal's SDK imports, which sandlot fetches once. Run \
                 one with the network, or bring them with `sandlot image load`. Fetching failed: {cause}"
            ))
        })?;
        Ok(known.insert(image.id).clone())
    }

    async fn release(&self, version: &str) -> Result<Image> {
        self.builds.build_own(release_request(version)).await?.map_err(|cause| {
            Error::Failed(format!(
                "Set MODAL_SYNC_ENTRYPOINT=1, as `sandlot run` and `sandlot env` do, so that the SDK \
                 uploads itself. Without it sandlot fetches modal {version}, which failed: {cause}"
            ))
        })
    }

    async fn uploaded(&self, mount_id: &str) -> Result<Image> {
        let request = BuildRequest {
            dockerfile: "FROM scratch\nCOPY pkg /pkg\n".to_owned(),
            context_mount: Some(mount_id.to_owned()),
            ..BuildRequest::default()
        };
        let built = self.builds.build_own(request).await?;
        built.map_err(Error::during("storing the caller's SDK"))
    }
}

fn dependencies_request() -> BuildRequest {
    BuildRequest {
        dockerfile: DEPENDENCIES.to_owned(),
        context_files: [("/requirements.txt".to_owned(), PINS.into())].into(),
        ..BuildRequest::default()
    }
}

fn release_request(version: &str) -> BuildRequest {
    BuildRequest {
        dockerfile: RELEASE.to_owned(),
        build_args: [("VERSION".to_owned(), version.to_owned())].into(),
        ..BuildRequest::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_version_names_a_release() {
        let id = release_mount("modal-client-mount-1.7.1.dev3").unwrap();
        assert_eq!(release_of(&id), Some("1.7.1.dev3"));
        for version in ["", "1 --index-url x", "1;id", "$X"] {
            assert_eq!(
                release_mount(&format!("modal-client-mount-{version}")),
                None
            );
            assert_eq!(release_of(&format!("mo-sdk-{version}")), None);
        }
    }
}
