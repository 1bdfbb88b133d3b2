//! Logins for registries: from the SDK's secret, or else from the user's Docker configuration.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use tokio::io::AsyncWriteExt;

use crate::reference::DOCKER_HUB;
use crate::{Error, Result};

/// The name under which `docker login` keeps Docker Hub.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";
const HELPER_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Deserialize)]
pub struct Credentials {
    #[serde(rename = "Username")]
    pub username: String,
    #[serde(rename = "Secret")]
    pub password: String,
}

impl Credentials {
    /// Reads a Modal secret, whose keys tell the kind of registry.
    pub fn from_secret(values: &BTreeMap<String, String>) -> Result<Self> {
        let value = |key: &str| values.get(key).cloned();
        let login = value("REGISTRY_USERNAME").zip(value("REGISTRY_PASSWORD"));
        let google = || Some(("_json_key".to_owned(), value("SERVICE_ACCOUNT_JSON")?));
        match login.or_else(google) {
            Some((username, password)) => Ok(Self { username, password }),
            None if values.contains_key("AWS_REGION") => Err(Error::Unsupported(
                "AWS keys for ECR are not supported. Pass a secret with REGISTRY_USERNAME=AWS and \
                 the output of `aws ecr get-login-password` as REGISTRY_PASSWORD to \
                 Image.from_registry, or log in with Docker"
                    .into(),
            )),
            None => Err(Error::Invalid(
                "a registry secret needs REGISTRY_USERNAME and REGISTRY_PASSWORD".into(),
            )),
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DockerConfig {
    #[serde(default)]
    auths: BTreeMap<String, Login>,
    #[serde(default)]
    cred_helpers: BTreeMap<String, String>,
    creds_store: Option<String>,
}

#[derive(Deserialize)]
struct Login {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
}

/// What `docker login` has stored for a registry.
pub async fn from_docker_config(registry: &str) -> Result<Option<Credentials>> {
    let folder = std::env::var_os("DOCKER_CONFIG").map(PathBuf::from);
    let Some(folder) = folder.or_else(|| Some(std::env::home_dir()?.join(".docker"))) else {
        return Ok(None);
    };
    let path = folder.join("config.json");
    let text = tokio::fs::read_to_string(&path).await.unwrap_or_default();
    let text = text.trim_start_matches('\u{feff}').trim();
    if text.is_empty() {
        return Ok(None);
    }
    let config: DockerConfig = serde_json::from_str(text).map_err(|error| {
        Error::Invalid(format!(
            "{} is not valid at line {}",
            path.display(),
            error.line()
        ))
    })?;
    let key = if registry == DOCKER_HUB {
        DOCKER_HUB_KEY
    } else {
        registry
    };
    let is_ours = |name: &str| [host_of(key), registry].contains(&&*host_of(name).to_lowercase());
    let helper = config
        .cred_helpers
        .iter()
        .find(|(name, _)| is_ours(name))
        .map(|entry| entry.1);
    if let Some(helper) = helper.or(config.creds_store.as_ref())
        && let Ok(Some(credentials)) = tokio::time::timeout(HELPER_TIMEOUT, ask(helper, key)).await
    {
        return Ok(Some(credentials));
    }
    let mut logins = config.auths.into_iter().filter(|(name, _)| is_ours(name));
    Ok(logins.find_map(|(_, login)| login.credentials()))
}

fn host_of(name: &str) -> &str {
    let name = name.split_once("://").map_or(name, |parts| parts.1);
    name.split('/').next().unwrap_or(name)
}

impl Login {
    fn credentials(self) -> Option<Credentials> {
        let decoded = || {
            let pair = String::from_utf8(STANDARD.decode(self.auth?).ok()?).ok()?;
            pair.split_once(':')
                .map(|(name, password)| (name.into(), password.into()))
        };
        let (username, password) = decoded().or(self.username.zip(self.password))?;
        Some(Credentials { username, password })
    }
}

/// A helper fails when it knows no login, and then the pull goes on without one.
async fn ask(helper: &str, registry: &str) -> Option<Credentials> {
    let mut child = tokio::process::Command::new(format!("docker-credential-{helper}"))
        .arg("get")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .ok()?;
    child
        .stdin
        .take()?
        .write_all(registry.as_bytes())
        .await
        .ok()?;
    serde_json::from_slice(&child.wait_with_output().await.ok()?.stdout).ok()
}
