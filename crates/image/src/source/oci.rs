//! The parts of OCI's and Docker's image documents that sandlot reads. The two formats agree on them.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::image::check_variable_count;
use crate::reference::is_digest;
use crate::{Error, ImageConfig, Result};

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

/// An index, if it lists manifests, or else a manifest.
#[derive(Deserialize)]
pub struct Document {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Clone, Deserialize)]
pub struct Descriptor {
    pub digest: String,
    pub size: u64,
    platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Deserialize)]
struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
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

impl Document {
    pub fn into_manifest(self) -> Result<Manifest> {
        let config = self.config.ok_or_else(|| {
            Error::Unsupported("its manifest is not an OCI one or Docker's schema 2".into())
        })?;
        let layers = self.layers.unwrap_or_default();
        check_layer_count(layers.len())?;
        for blob in layers.iter().chain([&config]) {
            if !is_digest(&blob.digest) {
                return Err(Error::Invalid(format!("{:?} is not a digest", blob.digest)));
            }
        }
        Ok(Manifest { config, layers })
    }
}

pub fn check_layer_count(count: usize) -> Result<()> {
    match count > MAX_LAYERS {
        true => Err(Error::Invalid(format!(
            "it has more than the limit of {MAX_LAYERS} layers"
        ))),
        false => Ok(()),
    }
}

/// The entries of an index that can run here.
pub fn for_this_machine(index: &[Descriptor]) -> Result<Vec<&Descriptor>> {
    let fits = |entry: &&Descriptor| entry.platform.as_ref().is_none_or(|p| p.check().is_ok());
    let fitting: Vec<_> = index.iter().filter(fits).collect();
    if fitting.is_empty() || !fitting.iter().all(|entry| is_digest(&entry.digest)) {
        let offered: Vec<_> = index
            .iter()
            .flat_map(|e| &e.platform)
            .map(Platform::name)
            .collect();
        return Err(Error::Unsupported(format!(
            "it has no image for linux/{ARCHITECTURE}, only for {offered:?}"
        )));
    }
    Ok(fitting)
}

impl Platform {
    fn name(&self) -> String {
        format!("{}/{}", self.os, self.architecture)
    }

    /// Some tools leave the fields out.
    fn check(&self) -> Result<()> {
        match self.os.is_empty() || self.architecture.is_empty() {
            true => Ok(()),
            false => check_platform(&self.name()),
        }
    }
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

#[derive(Deserialize)]
struct ConfigFile {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Settings>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Settings {
    env: Option<Vec<String>>,
    working_dir: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    shell: Option<Vec<String>>,
}

pub fn parse_config(json: &[u8]) -> Result<ImageConfig> {
    let file: ConfigFile = parse(json, "configuration")?;
    file.platform.check()?;
    let settings = file.config.unwrap_or_default();
    let mut config = ImageConfig {
        env: Vec::new(),
        workdir: settings.working_dir.filter(|workdir| !workdir.is_empty()),
        entrypoint: settings.entrypoint.unwrap_or_default(),
        cmd: settings.cmd.unwrap_or_default(),
        shell: settings.shell.unwrap_or_default(),
    };
    let env = settings.env.unwrap_or_default();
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
