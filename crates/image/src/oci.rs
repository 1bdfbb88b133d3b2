//! OCI's and Docker's image documents, within our limits. The two formats agree on what we read.

use oci_spec::image::{Config, Descriptor, Platform};
use sandlot_content::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::reference::is_digest;
use crate::{ImageConfig, check_variable_count};

/// This machine's processor, as registries name it.
pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") {
    "arm64"
} else {
    "amd64"
};
pub const MAX_DOCUMENT_BYTES: u64 = 16 << 20;
/// How many indexes may lead to a manifest.
pub const MAX_NESTING: usize = 4;
const MAX_LAYERS: usize = 1000;
const UNKNOWN_TYPE: &str = "application/octet-stream";

pub enum Document {
    Index(Vec<Descriptor>),
    Manifest(Box<Manifest>),
}

pub struct Manifest {
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

pub fn parse<T: DeserializeOwned>(json: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(json)
        .map_err(|e| Error::Invalid(format!("its {what} is not valid: {e}")))
}

pub fn too_deep() -> Error {
    Error::Invalid(format!("its indexes nest more than {MAX_NESTING} deep"))
}

fn convert<T: DeserializeOwned>(json: Value, what: &str) -> Result<T> {
    serde_json::from_value(json)
        .map_err(|e| Error::Invalid(format!("its {what} is not valid: {e}")))
}

impl Document {
    /// Goes by the fields, since media types are often missing or wrong.
    pub fn parse(json: &[u8]) -> Result<Self> {
        let json: Value = parse(json, "manifest")?;
        let list = |name| json[name].as_array().into_iter().flatten().map(descriptor);
        if json["manifests"].is_array() {
            return list("manifests").collect::<Result<_>>().map(Self::Index);
        }
        if json["config"].is_null() {
            return Err(Error::Unsupported(
                "its manifest is not an OCI one or Docker's schema 2".into(),
            ));
        }
        check_layer_count(json["layers"].as_array().map_or(0, Vec::len))?;
        let (config, layers) = (
            descriptor(&json["config"])?,
            list("layers").collect::<Result<Vec<_>>>()?,
        );
        let kinds = layers
            .iter()
            .chain([&config])
            .map(|blob| blob.media_type().to_string());
        if let Some(kind) = kinds.into_iter().find(|kind| !is_part_of_an_image(kind)) {
            return Err(Error::Unsupported(format!(
                "it is not a container image that sandlot can read: it holds {kind:.100?}"
            )));
        }
        Ok(Self::Manifest(Manifest { config, layers }.into()))
    }
}

/// Registries also hold charts, signatures and encrypted layers.
fn is_part_of_an_image(media_type: &str) -> bool {
    let families = [
        "application/vnd.oci.image.",
        "application/vnd.docker.",
        UNKNOWN_TYPE,
    ];
    families.iter().any(|it| media_type.starts_with(it)) && !media_type.ends_with("+encrypted")
}

/// Some tools leave out the media type, or parts of the platform, which the specification requires.
fn descriptor(json: &Value) -> Result<Descriptor> {
    let mut fields = json.as_object().cloned().unwrap_or_default();
    if json["mediaType"].as_str().is_none_or(str::is_empty) {
        fields.insert("mediaType".into(), UNKNOWN_TYPE.into());
    }
    if platform_in(&json["platform"]).is_none() {
        fields.remove("platform");
    }
    match json["digest"].as_str().is_some_and(is_digest) {
        true => convert(fields.into(), "manifest"),
        false => Err(Error::Invalid(format!(
            "{:.200} is not a digest",
            json["digest"].to_string()
        ))),
    }
}

fn platform_in(json: &Value) -> Option<String> {
    let field = |name| json[name].as_str().filter(|value| !value.is_empty());
    Some(format!("{}/{}", field("os")?, field("architecture")?))
}

pub fn check_layer_count(count: usize) -> Result<()> {
    match count > MAX_LAYERS {
        true => Err(Error::Invalid(format!(
            "it has more than the limit of {MAX_LAYERS} layers"
        ))),
        false => Ok(()),
    }
}

/// The entries of an index that can run here, the surest first: those that name this platform, and
/// of those the ones that ask least of the processor.
pub fn for_this_machine(index: &[Descriptor]) -> Result<Vec<&Descriptor>> {
    let name = |platform: &Platform| format!("{}/{}", platform.os(), platform.architecture());
    let fits =
        |entry: &&Descriptor| (entry.platform().iter()).all(|it| check_platform(&name(it)).is_ok());
    let mut fitting: Vec<_> = index.iter().filter(fits).collect();
    if fitting.is_empty() {
        let offered: Vec<_> = index
            .iter()
            .flat_map(Descriptor::platform)
            .map(name)
            .collect();
        return Err(Error::Unsupported(format!(
            "it has no image for linux/{ARCHITECTURE}, only for {offered:?}"
        )));
    }
    fitting.sort_by_key(|entry| {
        let platform = entry.platform().as_ref();
        (
            platform.is_none(),
            platform.and_then(|it| it.variant().clone()),
        )
    });
    Ok(fitting)
}

/// Accepts `linux/ARCH[/VARIANT]` and a bare `ARCH`, for this machine's processor.
pub fn check_platform(platform: &str) -> Result<()> {
    let lower = platform.to_ascii_lowercase();
    let architecture = lower
        .strip_prefix("linux/")
        .unwrap_or(&lower)
        .split('/')
        .next();
    match [ARCHITECTURE, std::env::consts::ARCH, "linux"]
        .map(Some)
        .contains(&architecture)
    {
        true => Ok(()),
        false => Err(Error::Unsupported(format!(
            "the platform {platform:?} cannot run here: this machine is linux/{ARCHITECTURE}, \
             and sandlot does not emulate others"
        ))),
    }
}

pub fn parse_config(json: &[u8]) -> Result<ImageConfig> {
    const WHAT: &str = "configuration";
    let json: Value = parse(json, WHAT)?;
    platform_in(&json).map_or(Ok(()), |platform| check_platform(&platform))?;
    let settings = convert::<Option<Config>>(json["config"].clone(), WHAT)?.unwrap_or_default();
    let mut config = ImageConfig {
        env: Vec::new(),
        workdir: settings.working_dir().clone().filter(|it| !it.is_empty()),
        entrypoint: settings.entrypoint().clone().unwrap_or_default(),
        cmd: settings.cmd().clone().unwrap_or_default(),
        // Only Docker's format has it.
        shell: convert::<Option<_>>(json["config"]["Shell"].clone(), WHAT)?.unwrap_or_default(),
    };
    let env = settings.env().clone().unwrap_or_default();
    check_variable_count(env.len())?;
    for (name, value) in env.iter().filter_map(|pair| pair.split_once('=')) {
        config.set_variable(name.into(), value.into());
    }
    Ok(config.with_default_path())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nulls_that_docker_writes_are_read() {
        let json =
            br#"{"config": {"Env": null, "Volumes": null, "ExposedPorts": null, "Labels": null}}"#;
        assert_eq!(
            parse_config(json).unwrap(),
            ImageConfig::default().with_default_path()
        );
    }

    #[test]
    fn a_configuration_has_a_limit_on_its_variables() {
        let with = |count| {
            let json = serde_json::json!({"config": {"Env": vec!["PATH=/bin"; count]}});
            parse_config(json.to_string().as_bytes())
        };
        assert_eq!(with(10_000).unwrap().env, [("PATH".into(), "/bin".into())]);
        let refusal = with(10_001).unwrap_err().to_string();
        assert!(refusal.contains("limit of 10000 variables"), "{refusal}");
    }
}
