//! Puts the SDK into a function's image. Each part is an ordinary build, so it is cached and saved.

use sandlot_builder::BuildRequest;
use sandlot_image::Image;

use super::{Function, Functions};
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

impl Functions {
    /// Which of a function's mounts holds the SDK.
    pub async fn sdk_mount(&self, mount_ids: &[String]) -> Result<String> {
        for id in mount_ids {
            let is_sdk = release_of(id).is_some()
                || self
                    .images
                    .catalog()
                    .content()
                    .mounts
                    .files(id)
                    .await?
                    .iter()
                    .any(|file| file.path == ENTRYPOINT_FILE);
            if is_sdk {
                return Ok(id.clone());
            }
        }
        Err(Error::Unsupported(
            "sandlot runs only functions that Modal's Python SDK runs, and this one has no mount of it.".into(),
        ))
    }
}

/// The function's image, with the SDK, its dependencies and their bytecode on top.
pub(super) async fn prepare(functions: &Functions, function: &Function) -> Result<Image> {
    let mut request = BuildRequest {
        dockerfile: INSTALL.to_owned(),
        ..BuildRequest::default()
    };
    request
        .bases
        .insert("function".into(), function.image_id.clone());
    request
        .bases
        .insert("dependencies".into(), dependencies(functions).await?);
    let sdk = match release_of(&function.sdk_mount_id) {
        Some(version) => release(functions, version).await?,
        None => uploaded(functions, &function.sdk_mount_id).await?,
    };
    request.bases.insert("sdk".into(), sdk.id.clone());
    functions.builds.build_own(request).await?.map_err(|cause| {
        Error::Invalid(format!(
            "The image of function {} must have `python` on its PATH; add_python= gives it one. \
             Installing Modal's SDK in it failed: {cause}",
            function.name
        ))
    })
}

/// The sandbox keeps the user's image as its own, unless the build had to merge that image's layers.
pub(super) fn add_to(container: &mut ContainerSpec, image: &Image, mut prepared: Image) {
    match prepared.layers.strip_prefix(image.layers.as_slice()) {
        Some(added) => {
            prepared.layers = added.to_vec();
            container.image_id = image.id.clone();
            container.overlays.push(prepared);
        }
        None => container.image_id = prepared.id,
    }
}

/// The parts of [`prepare`] that could not be made again without the network, by image id.
pub(super) async fn fetched_parts(
    functions: &Functions,
    function: &Function,
) -> Result<Vec<String>> {
    let release = release_of(&function.sdk_mount_id).map(release_request);
    let mut ids = Vec::new();
    for request in release.into_iter().chain([dependencies_request()]) {
        ids.extend(sandlot_builder::cached_for(functions.images.catalog(), &request).await?);
    }
    Ok(ids)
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

/// The image's id, which is looked for again only if it has been pruned.
async fn dependencies(functions: &Functions) -> Result<String> {
    let mut known = functions.dependencies.lock().await;
    if let Some(id) = &*known
        && functions.images.get(id).await.is_ok()
    {
        return Ok(id.clone());
    }
    let image = functions.builds.build_own(dependencies_request()).await?.map_err(|cause| {
        Error::Failed(format!(
            "Functions need the packages that Modal's SDK imports, which sandlot fetches once. Run \
             one with the network, or bring them with `sandlot image load`. Fetching failed: {cause}"
        ))
    })?;
    Ok(known.insert(image.id).clone())
}

async fn release(functions: &Functions, version: &str) -> Result<Image> {
    functions.builds.build_own(release_request(version)).await?.map_err(|cause| {
        Error::Failed(format!(
            "Set MODAL_SYNC_ENTRYPOINT=1, as `sandlot run` and `sandlot env` do, so that the SDK \
             uploads itself. Without it sandlot fetches modal {version}, which failed: {cause}"
        ))
    })
}

async fn uploaded(functions: &Functions, mount_id: &str) -> Result<Image> {
    let request = BuildRequest {
        dockerfile: "FROM scratch\nCOPY pkg /pkg\n".to_owned(),
        context_mount: Some(mount_id.to_owned()),
        ..BuildRequest::default()
    };
    functions
        .builds
        .build_own(request)
        .await?
        .map_err(Error::during("storing the caller's SDK"))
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
