//! The requests for one image. The protocol is oci-client's.

use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use oci_client::client::ClientConfig;
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, RegistryOperation, manifest};

use super::endpoint::Endpoint;
use super::fault::{Fault, with_retries};
use crate::error::with_causes;
use crate::reference::{Reference, Version};
use crate::source::USER_AGENT;
use crate::source::credentials::{self, Credentials};
use crate::source::oci::{self, Descriptor, Document, Manifest};
use crate::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a registry has for its first answer, before it counts as silent.
const GREETING_TIMEOUT: Duration = Duration::from_secs(8);
const READ_TIMEOUT: Duration = Duration::from_secs(60);
const MEDIA_TYPES: [&str; 4] = [
    manifest::OCI_IMAGE_INDEX_MEDIA_TYPE,
    manifest::OCI_IMAGE_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_MEDIA_TYPE,
];

#[derive(Clone)]
pub struct Session {
    client: Client,
    image: oci_client::Reference,
    auth: RegistryAuth,
}

impl Session {
    pub async fn new(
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
                user_agent: USER_AGENT,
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

    pub async fn manifest(&self) -> Result<Manifest, Fault> {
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
    pub async fn blob(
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

    pub async fn config(&self, blob: &Descriptor) -> Result<Vec<u8>, Fault> {
        if blob.size > oci::MAX_DOCUMENT_BYTES {
            return Err(
                Error::Invalid("its configuration passes the limit of 16 MiB".into()).into(),
            );
        }
        let chunks = self.blob(blob).await?.map_ok(Vec::from).try_concat().await;
        chunks.map_err(|error| Fault::Passing(error.to_string()))
    }
}
