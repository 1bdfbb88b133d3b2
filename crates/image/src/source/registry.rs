//! Pulls from registries. The protocol is oci-client's; the policy and the retries are here.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError, OciErrorCode};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, RegistryOperation, manifest};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use super::credentials::{self, Credentials};
use super::oci::{self, Descriptor, Document, Manifest};
use crate::error::with_causes;
use crate::image::{Record, image_id};
use crate::progress::{BuildLog, download_bar};
use crate::reference::{DOCKER_HUB, Reference, Version};
use crate::store::{RefKind, StoredArchive};
use crate::{ContentHash, Error, Image, Images, Layers, Origin, Result, key_of};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a registry has for its first answer, before it counts as silent.
const GREETING_TIMEOUT: Duration = Duration::from_secs(8);
const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// After a wait this long for nothing, a registry is left alone for [`QUIET_TIME`].
const SLOW_SILENCE: Duration = Duration::from_secs(1);
const QUIET_TIME: Duration = Duration::from_secs(60);
const RETRY_DELAYS_MS: [u64; 3] = [100, 500, 2000];
const PARALLEL_LAYERS: usize = 4;
const MEDIA_TYPES: [&str; 4] = [
    manifest::OCI_IMAGE_INDEX_MEDIA_TYPE,
    manifest::OCI_IMAGE_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_MEDIA_TYPE,
];

pub struct Registries {
    /// Asked in place of Docker Hub.
    mirror: Option<Endpoint>,
    silent: Mutex<HashMap<String, (Instant, String)>>,
}

#[derive(Clone)]
struct Endpoint {
    host: String,
    /// Goes before every repository's name.
    prefix: String,
    protocol: ClientProtocol,
}

pub enum Answer {
    Image(Box<Remote>),
    /// Why nothing answered. A refusal is an error instead.
    Silence(String),
}

/// An image whose manifest has been read.
pub struct Remote {
    pub reference: Reference,
    session: Session,
    manifest: Manifest,
}

impl Remote {
    pub fn image_id(&self) -> String {
        let blobs = self.manifest.layers.iter().chain([&self.manifest.config]);
        image_id(&key_of(&blobs.map(|blob| &blob.digest).collect::<Vec<_>>()))
    }
}

#[derive(Clone)]
struct Session {
    client: Client,
    image: oci_client::Reference,
    auth: RegistryAuth,
}

/// How one request went wrong.
enum Fault {
    /// No connection.
    Unreachable(String),
    /// Broken off, or a server's error: worth another try, and silence if it lasts.
    Broken(String),
    /// The registry asks for patience, or sent other bytes than it promised.
    Passing(String),
    Final(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Unreachable(why) | Fault::Broken(why) | Fault::Passing(why) => Self::Failed(why),
            Fault::Final(error) => error,
        }
    }
}

impl From<OciDistributionError> for Fault {
    fn from(error: OciDistributionError) -> Self {
        use OciDistributionError as Oci;
        let denied = || {
            Self::Final(Error::Failed(
                "the registry denied access. If the image exists, pass a secret with \
                 REGISTRY_USERNAME and REGISTRY_PASSWORD to Image.from_registry, or log in with Docker"
                    .into(),
            ))
        };
        let not_found = || Self::Final(Error::NotFound("not found in the registry".into()));
        let text = with_causes(&error).replace(char::is_control, " ");
        let text = text[..text.floor_char_boundary(500)].to_owned();
        match error {
            Oci::RequestError(error) if error.is_connect() => Self::Unreachable(text),
            Oci::RequestError(_) | Oci::ServerError { code: 500.., .. } => Self::Broken(text),
            Oci::ServerError { code: 429, .. } | Oci::DigestError(_) => Self::Passing(text),
            Oci::ServerError { code: 404, .. } => not_found(),
            Oci::ServerError { code: 403, .. } => denied(),
            Oci::UnauthorizedError { .. } | Oci::AuthenticationFailure(_) => denied(),
            Oci::RegistryError { envelope, .. } => match envelope.errors.first().map(|e| &e.code) {
                Some(
                    OciErrorCode::ManifestUnknown
                    | OciErrorCode::NameUnknown
                    | OciErrorCode::NotFound,
                ) => not_found(),
                Some(OciErrorCode::Denied | OciErrorCode::Unauthorized) => denied(),
                Some(OciErrorCode::Toomanyrequests) => Self::Passing(text),
                _ => Self::Final(Error::Failed(text)),
            },
            _ => Self::Final(Error::Failed(text)),
        }
    }
}

async fn with_retries<T, F: Future<Output = Result<T, Fault>>>(
    request: impl Fn() -> F,
) -> Result<T, Fault> {
    for delay in RETRY_DELAYS_MS {
        match request().await {
            Err(Fault::Broken(_) | Fault::Passing(_)) => {}
            result => return result,
        }
        tokio::time::sleep(Duration::from_millis(delay)).await;
    }
    request().await
}

fn is_loopback(host: &str) -> bool {
    let url = reqwest::Url::parse(&format!("http://{host}"));
    let name = url
        .as_ref()
        .ok()
        .and_then(|url| url.host_str())
        .unwrap_or_default();
    name == "localhost"
        || name
            .trim_matches(['[', ']'])
            .parse()
            .is_ok_and(|ip: IpAddr| ip.is_loopback())
}

impl Endpoint {
    fn of(host: &str) -> Self {
        Self {
            host: host.to_owned(),
            prefix: String::new(),
            protocol: if is_loopback(host) {
                ClientProtocol::Http
            } else {
                ClientProtocol::Https
            },
        }
    }

    fn of_mirror(url: &str) -> Result<Self> {
        let (scheme, rest) = url.trim().split_once("://").unwrap_or(("", url.trim()));
        let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
        let mut mirror = Self::of(&host.to_ascii_lowercase());
        mirror.prefix = path
            .split_terminator('/')
            .map(|part| format!("{part}/"))
            .collect();
        let is_host =
            reqwest::Url::parse(&format!("https://{host}")).is_ok() && !host.contains('@');
        match &*scheme.to_ascii_lowercase() {
            "https" if is_host => mirror.protocol = ClientProtocol::Https,
            "http" if is_host && is_loopback(host) => {}
            "" if is_host => {}
            _ => {
                return Err(Error::Invalid(
                    "--registry-mirror takes https://HOST[:PORT][/PREFIX] with no login in it; \
                     plain http is for loopback only"
                        .into(),
                ));
            }
        }
        Ok(mirror)
    }
}

impl Registries {
    pub fn new(mirror: Option<&str>) -> Result<Self> {
        Ok(Self {
            mirror: mirror
                .filter(|url| !url.is_empty())
                .map(Endpoint::of_mirror)
                .transpose()?,
            silent: Mutex::default(),
        })
    }

    pub(super) async fn ask(
        &self,
        reference: &Reference,
        login: Option<&Credentials>,
    ) -> Result<Answer> {
        let endpoint = self
            .mirror
            .clone()
            .filter(|_| reference.registry == DOCKER_HUB);
        let endpoint = endpoint.unwrap_or_else(|| Endpoint::of(&reference.registry));
        if let Some((since, cause)) = self.silent.lock().get(&endpoint.host)
            && since.elapsed() < QUIET_TIME
        {
            return Ok(Answer::Silence(cause.clone()));
        }
        let session = Session::new(&endpoint, reference, login).await?;
        let start = Instant::now();
        match session.manifest().await {
            Ok(manifest) => Ok(Answer::Image(Box::new(Remote {
                reference: reference.clone(),
                session,
                manifest,
            }))),
            Err(Fault::Unreachable(cause) | Fault::Broken(cause)) => {
                if start.elapsed() > SLOW_SILENCE {
                    self.silent
                        .lock()
                        .insert(endpoint.host, (Instant::now(), cause.clone()));
                }
                Ok(Answer::Silence(cause))
            }
            Err(fault) => Err(fault.into()),
        }
    }
}

impl Session {
    async fn new(
        endpoint: &Endpoint,
        reference: &Reference,
        login: Option<&Credentials>,
    ) -> Result<Self> {
        let login = match login {
            Some(login) => Some(login.clone()),
            None => credentials::from_docker_config(&endpoint.host).await?,
        };
        let (host, protocol) = (endpoint.host.clone(), endpoint.protocol.clone());
        let repository = format!("{}{}", endpoint.prefix, reference.repository);
        // Making a client reads the host's CA certificates from disk.
        let client = tokio::task::spawn_blocking(|| {
            Client::try_from(ClientConfig {
                protocol,
                connect_timeout: Some(CONNECT_TIMEOUT),
                read_timeout: Some(READ_TIMEOUT),
                user_agent: concat!("sandlot/", env!("CARGO_PKG_VERSION")),
                ..ClientConfig::default()
            })
        });
        Ok(Self {
            client: client.await?.map_err(Fault::from)?,
            image: match reference.version.clone() {
                Version::Tag(tag) => oci_client::Reference::with_tag(host, repository, tag),
                Version::Digest(digest) => {
                    oci_client::Reference::with_digest(host, repository, digest)
                }
            },
            auth: login.map_or(RegistryAuth::Anonymous, |l| {
                RegistryAuth::Basic(l.username, l.password)
            }),
        })
    }

    async fn manifest(&self) -> Result<Manifest, Fault> {
        let greet = || async {
            let greeting = self
                .client
                .auth(&self.image, &self.auth, RegistryOperation::Pull);
            let late = |_| Fault::Unreachable(format!("no reply in {GREETING_TIMEOUT:?}"));
            Ok(tokio::time::timeout(GREETING_TIMEOUT, greeting)
                .await
                .map_err(late)??)
        };
        with_retries(greet).await?;
        let mut image = self.image.clone();
        for _ in 0..=oci::MAX_NESTING {
            let read = || async {
                Ok(self
                    .client
                    .pull_manifest_raw(&image, &self.auth, &MEDIA_TYPES)
                    .await?)
            };
            let document: Document = oci::parse(&with_retries(read).await?.0, "manifest")?;
            match &document.manifests {
                Some(index) => {
                    image = image.clone_with_digest(oci::for_this_machine(index)?[0].digest.clone())
                }
                None => return Ok(document.into_manifest()?),
            }
        }
        Err(oci::too_deep().into())
    }

    /// The stream ends in an error if the bytes do not have the blob's digest, or pass its size.
    async fn blob(
        &self,
        blob: &Descriptor,
    ) -> Result<impl Stream<Item = Result<Bytes>> + use<>, Fault> {
        let stream = match self
            .client
            .pull_blob_stream(&self.image, blob.digest.as_str())
            .await
        {
            Ok(stream) => stream,
            Err(error) => match Fault::from(error) {
                // The registry was there a moment ago.
                Fault::Unreachable(cause) => return Err(Fault::Broken(cause)),
                fault => return Err(fault),
            },
        };
        let mut left = blob.size;
        Ok(stream.map(move |chunk| {
            let chunk = chunk.map_err(|error| Error::Failed(with_causes(&error)))?;
            let too_long = || Error::Failed("it is longer than its manifest says".into());
            left = left.checked_sub(chunk.len() as u64).ok_or_else(too_long)?;
            Ok(chunk)
        }))
    }

    async fn config(&self, blob: &Descriptor) -> Result<Vec<u8>, Fault> {
        if blob.size > oci::MAX_DOCUMENT_BYTES {
            return Err(
                Error::Invalid("its configuration passes the limit of 16 MiB".into()).into(),
            );
        }
        let chunks = self.blob(blob).await?.map_ok(Vec::from).try_concat().await;
        chunks.map_err(|error| Fault::Passing(error.to_string()))
    }
}

impl Images {
    /// Downloads layers side by side, and unpacks each as soon as those beneath it are there.
    pub(super) async fn pull_layers(&self, remote: &Remote, log: &BuildLog) -> Result<Image> {
        let (id, tag) = (remote.image_id(), RefKind::Tag.named(&remote.reference));
        let _turn = self.turn(&id, Some(log)).await?;
        if let Ok(image) = self.get(&id).await {
            self.point(tag, &id).await?;
            return Ok(image);
        }
        let Manifest { config, layers } = &remote.manifest;
        let bytes = layers
            .iter()
            .fold(0u64, |sum, layer| sum.saturating_add(layer.size));
        log.announce(&format!(
            "pulling {} ({})",
            remote.reference,
            indicatif::HumanBytes(bytes)
        ));
        let config = oci::parse_config(&with_retries(|| remote.session.config(config)).await?)?;

        let slots = Arc::new(Semaphore::new(PARALLEL_LAYERS));
        let download = |layer: &Descriptor| {
            let (images, session) = (self.clone(), remote.session.clone());
            let (layer, slots) = (layer.clone(), slots.clone());
            AbortOnDropHandle::new(tokio::spawn(async move {
                let _slot = slots.acquire().await;
                let archive = with_retries(|| images.download_layer(&session, &layer)).await;
                archive.map_err(Error::from)
            }))
        };
        let downloads: Vec<_> = layers.iter().map(download).collect();
        let (mut stack, mut archives) = (Layers::default(), Vec::new());
        for (layer, download) in layers.iter().zip(downloads) {
            let in_layer = |error: Error| error.during(format_args!("layer {}", layer.digest));
            let archive = download.await?.map_err(in_layer)?;
            self.push_archive(&mut stack, &archive)
                .await
                .map_err(in_layer)?;
            log.line(&format!("unpacked {}", layer.digest));
            archives.push(archive);
        }
        self.commit(Record::new(id, Origin::Pulled, config), stack, Some(tag))
            .await
    }

    async fn download_layer(
        &self,
        session: &Session,
        layer: &Descriptor,
    ) -> Result<StoredArchive, Fault> {
        let _turn = self.turn(&key_of(&layer.digest), None).await?;
        if let Ok(hash) = ContentHash::from_hex(layer.digest.trim_start_matches("sha256:"))
            && let Some(archive) = self.blocking(move |store| store.archive(&hash)).await?
        {
            return Ok(archive);
        }
        let bar = download_bar(layer.digest[7..19].to_owned(), layer.size);
        let content = session.blob(layer).await?;
        match self
            .stage_stream(content, bar, |bar, chunk| bar.inc(chunk.len() as u64))
            .await
        {
            Ok((staged, _)) => Ok(self
                .blocking(move |store| store.add_archive(&staged))
                .await?),
            Err(Error::Failed(cause)) => Err(Fault::Passing(cause)),
            Err(error) => Err(error.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_is_for_loopback_only() {
        for host in ["localhost:5000", "127.0.0.2", "[::1]:5000"] {
            assert_eq!(Endpoint::of(host).protocol, ClientProtocol::Http);
            assert!(Endpoint::of_mirror(&format!("http://{host}/")).is_ok());
        }
        for host in ["localhost.example", "127.0.0.1.example", "10.0.0.1:5000"] {
            assert_eq!(Endpoint::of(host).protocol, ClientProtocol::Https);
            assert!(Endpoint::of_mirror(&format!("http://{host}")).is_err());
        }
    }
}
