//! Logins for registries: from the SDK's secret, or else from the user's Docker configuration.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use docker_credential::{DockerCredential, get_credential_from_reader};
use sandlot_content::{Error, Result};
use serde_json::{Value, json};

use crate::reference::DOCKER_HUB;

/// The name under which `docker login` keeps Docker Hub.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";
const HELPER_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

pub enum Login {
    Password(Credentials),
    /// An OAuth refresh token.
    IdentityToken(String),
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

/// What `docker login` has stored for a registry.
pub async fn from_docker_config(registry: &str) -> Result<Option<Login>> {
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
    let config: Value = serde_json::from_str(text).map_err(|error| {
        Error::Invalid(format!(
            "{} is not valid at line {}",
            path.display(),
            error.line()
        ))
    })?;
    // As in Docker, a helper comes before the file. One that knows no login fails or answers empty.
    let helpers = json!({"credHelpers": config["credHelpers"], "credsStore": config["credsStore"]});
    let key = if registry == DOCKER_HUB {
        DOCKER_HUB_KEY
    } else {
        registry
    }
    .to_owned();
    let (sender, answer) = tokio::sync::oneshot::channel();
    // A helper that hangs must not keep the runtime from stopping, as a blocking task would.
    _ = std::thread::Builder::new().spawn(move || _ = sender.send(look_up(&helpers, &key)));
    if let Ok(Ok(Some(login))) = tokio::time::timeout(HELPER_TIMEOUT, answer).await {
        return Ok(Some(login));
    }
    let entries = config["auths"].as_object().into_iter().flatten();
    let auths = entries.filter_map(|(host, entry)| {
        let mut fields = entry.as_object()?.clone();
        fields.retain(|_, value| value != "");
        Some((host.to_lowercase(), fields.into()))
    });
    Ok(look_up(
        &json!({"auths": Value::Object(auths.collect())}),
        registry,
    ))
}

fn look_up(config: &Value, registry: &str) -> Option<Login> {
    match get_credential_from_reader(config.to_string().as_bytes(), registry).ok()? {
        DockerCredential::IdentityToken(token) => Some(Login::IdentityToken(token)),
        DockerCredential::UsernamePassword(_, password) if password.is_empty() => None,
        DockerCredential::UsernamePassword(username, password) => {
            Some(Login::Password(Credentials { username, password }))
        }
    }
}
