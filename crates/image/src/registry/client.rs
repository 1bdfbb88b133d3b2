//! The requests of the OCI distribution protocol for one repository.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::Stream;
use oci_spec::image::{Descriptor, MediaType};
use reqwest::header::{
    ACCEPT, AUTHORIZATION, CONTENT_RANGE, HeaderName, HeaderValue, RANGE, WWW_AUTHENTICATE,
};
use reqwest::{Method, Request, Response, StatusCode, Url};
use sandlot_content::{Error, Result};
use tokio::sync::Mutex;

use super::credentials::{Credentials, Login};
use super::endpoint::{Endpoint, is_loopback};
use super::failure::{Failure, Retries, with_retries};
use super::http::{Http, check_status, read_body};
use crate::oci::MAX_DOCUMENT_BYTES;
use crate::reference::Version;

/// How long a registry has to begin its answer about a manifest.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_TOKEN_BYTES: u64 = 1 << 20;
const REGISTRY: &str = "the registry";

pub struct Client {
    http: Arc<Http>,
    /// Ends in the repository's name and a slash.
    base: Url,
    repository: String,
    login: Option<Login>,
    /// Locked while a challenge is answered, so that parallel requests share one token.
    authorization: Mutex<Option<HeaderValue>>,
}

impl Client {
    pub fn new(
        http: Arc<Http>,
        endpoint: &Endpoint,
        repository: &str,
        login: Option<Login>,
    ) -> Result<Self> {
        let repository = format!("{}{repository}", endpoint.prefix);
        let base = format!("{}/v2/{repository}/", endpoint.origin());
        Ok(Self {
            base: Url::parse(&base).map_err(|error| Error::Invalid(format!("{base}: {error}")))?,
            http,
            repository,
            login,
            authorization: Mutex::default(),
        })
    }

    /// Asks with HEAD, which Docker Hub does not count as a pull. `None` if that does not tell.
    pub async fn digest_of(&self, version: &Version) -> Result<Option<String>, Failure> {
        with_retries(|| async {
            let response = self.ask_for_manifest(Method::HEAD, version).await?;
            let response = match response.status() {
                StatusCode::TOO_MANY_REQUESTS => check_status(response, REGISTRY).await?,
                status if status.is_success() => response,
                _ => return Ok(None),
            };
            let digest = response.headers().get("docker-content-digest");
            Ok(digest.and_then(|it| it.to_str().ok()).map(str::to_owned))
        })
        .await
    }

    pub async fn manifest(&self, version: &Version) -> Result<Vec<u8>, Failure> {
        let response = self.ask_for_manifest(Method::GET, version).await?;
        let body = read_body(check_status(response, REGISTRY).await?, MAX_DOCUMENT_BYTES).await?;
        Ok(body.ok_or_else(|| Error::invalid("its manifest passes the limit of 16 MiB"))?)
    }

    async fn ask_for_manifest(
        &self,
        method: Method,
        version: &Version,
    ) -> Result<Response, Failure> {
        let (Version::Tag(name) | Version::Digest(name)) = version;
        let accepted = format!(
            "{}, {}, application/vnd.docker.distribution.manifest.list.v2+json, \
             application/vnd.docker.distribution.manifest.v2+json",
            MediaType::ImageIndex,
            MediaType::ImageManifest
        );
        let path = format!("manifests/{name}");
        let sent = self.send(method, &path, vec![(ACCEPT, accepted)]);
        let late = |_| Failure::TimedOut(format!("no reply in {ANSWER_TIMEOUT:?}"));
        tokio::time::timeout(ANSWER_TIMEOUT, sent)
            .await
            .map_err(late)?
    }

    /// A blob's stated number of bytes. A download that breaks goes on from where it was.
    pub fn blob(&self, blob: &Descriptor) -> impl Stream<Item = Result<Bytes>> + use<'_> {
        let download = Download {
            client: self,
            path: format!("blobs/{}", blob.digest()),
            size: blob.size(),
            received: 0,
            response: None,
        };
        futures::stream::try_unfold(download, |mut download| async move {
            let mut retries = Retries::default();
            while download.received < download.size {
                match download.next_chunk().await {
                    Ok(chunk) => return Ok(Some((chunk, download))),
                    // The registry was there a moment ago.
                    Err(Failure::Unreachable(cause)) => {
                        retries.after(Failure::Broken(cause)).await?
                    }
                    Err(failure) => retries.after(failure).await?,
                }
            }
            Ok(None)
        })
    }

    /// Any request may be challenged, and is then sent once more.
    async fn send(
        &self,
        method: Method,
        path: &str,
        headers: Vec<(HeaderName, String)>,
    ) -> Result<Response, Failure> {
        let url = Url::parse(&format!("{}{path}", self.base)).map_err(Error::invalid)?;
        let send = |authorization: Option<HeaderValue>| {
            let mut request = Request::new(method.clone(), url.clone());
            let headers = headers
                .iter()
                .filter_map(|(name, it)| Some((name.clone(), it.parse().ok()?)));
            let authorization = authorization.map(|value| (AUTHORIZATION, value));
            request.headers_mut().extend(headers.chain(authorization));
            self.http.send(request)
        };
        let used = self.authorization.lock().await.clone();
        let response = send(used.clone()).await?;
        // A host that the registry redirects to must not be able to ask for the login.
        if response.status() != StatusCode::UNAUTHORIZED || response.url().origin() != url.origin()
        {
            return Ok(response);
        }
        let mut current = self.authorization.lock().await;
        if *current == used {
            let challenges = response.headers().get_all(WWW_AUTHENTICATE).iter();
            let challenges: Vec<_> = challenges.filter_map(|it| it.to_str().ok()).collect();
            match self.answer(&challenges.join(", ")).await? {
                Some(answer) => *current = Some(answer),
                None => return Ok(response),
            }
        }
        let renewed = current.clone();
        drop(current);
        send(renewed).await
    }

    async fn answer(&self, challenges: &str) -> Result<Option<HeaderValue>, Failure> {
        let challenges = http_auth::parse_challenges(challenges).unwrap_or_default();
        let named = |scheme| {
            challenges
                .iter()
                .find(|it| it.scheme.eq_ignore_ascii_case(scheme))
        };
        let answer = match (named("Bearer"), named("Basic"), &self.login) {
            (Some(bearer), ..) => {
                let parameter = |name| {
                    let found = bearer
                        .params
                        .iter()
                        .find(|it| it.0.eq_ignore_ascii_case(name));
                    found.map(|it| it.1.to_unescaped())
                };
                let (realm, service) =
                    (parameter("realm").unwrap_or_default(), parameter("service"));
                format!(
                    "Bearer {}",
                    self.token(&realm, service, parameter("scope")).await?
                )
            }
            (_, Some(_), Some(Login::Password(Credentials { username, password }))) => {
                format!(
                    "Basic {}",
                    BASE64_STANDARD.encode(format!("{username}:{password}"))
                )
            }
            _ => return Ok(None),
        };
        let mut answer =
            HeaderValue::try_from(answer).map_err(|_| Error::failed("its token is not text"))?;
        answer.set_sensitive(true);
        Ok(Some(answer))
    }

    async fn token(
        &self,
        realm: &str,
        service: Option<String>,
        scope: Option<String>,
    ) -> Result<String, Failure> {
        let is_safe = |url: &Url| {
            url.scheme() == "https" || self.login.is_none() || is_loopback(url.authority())
        };
        let url = Url::parse(realm).ok().filter(is_safe);
        let url = url.ok_or_else(|| {
            Error::Failed(format!(
                "its token service {realm:.200?} is not an HTTPS URL"
            ))
        })?;
        let scope = scope.unwrap_or(format!("repository:{}:pull", self.repository));
        let mut fields = Vec::from_iter(service.as_deref().map(|service| ("service", service)));
        let client = self.http.client_for(&url).await?;
        let request = if let Some(Login::IdentityToken(token)) = &self.login {
            fields.extend([("grant_type", "refresh_token"), ("client_id", "sandlot")]);
            fields.extend([("scope", &*scope), ("refresh_token", token)]);
            client.post(url).form(&fields)
        } else {
            fields.extend(scope.split(' ').map(|scope| ("scope", scope)));
            let request = client.get(url).query(&fields);
            match &self.login {
                Some(Login::Password(login)) => {
                    request.basic_auth(&login.username, Some(&login.password))
                }
                _ => request,
            }
        };
        let response =
            check_status(self.http.send(request.build()?).await?, "its token service").await?;
        let body = read_body(response, MAX_TOKEN_BYTES)
            .await?
            .unwrap_or_default();
        let json: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let token = ["token", "access_token"]
            .iter()
            .find_map(|key| json[key].as_str().filter(|it| !it.is_empty()));
        Ok(token
            .ok_or_else(|| Error::failed("its token service gave no token"))?
            .to_owned())
    }
}

struct Download<'a> {
    client: &'a Client,
    path: String,
    size: u64,
    received: u64,
    /// With the place in the blob that its next byte has.
    response: Option<(Response, u64)>,
}

impl Download<'_> {
    async fn next_chunk(&mut self) -> Result<Bytes, Failure> {
        let (mut response, mut position) = match self.response.take() {
            Some(response) => response,
            None => self.request().await?,
        };
        loop {
            let cut_short = || Failure::Broken("it is shorter than its manifest says".into());
            let chunk = response.chunk().await?.ok_or_else(cut_short)?;
            position += chunk.len() as u64;
            if position > self.size {
                return Err(Error::failed("it is longer than its manifest says").into());
            }
            if position > self.received {
                let new = (position - self.received) as usize;
                (self.received, self.response) = (position, Some((response, position)));
                return Ok(chunk.slice(chunk.len() - new..));
            }
        }
    }

    /// A server that ignores the range starts at 0.
    async fn request(&self) -> Result<(Response, u64), Failure> {
        let mut headers = vec![(ACCEPT, "*/*".to_owned())];
        headers.extend((self.received > 0).then(|| (RANGE, format!("bytes={}-", self.received))));
        let response = self.client.send(Method::GET, &self.path, headers).await?;
        let response = check_status(response, REGISTRY).await?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            return Ok((response, 0));
        }
        let range = response
            .headers()
            .get(CONTENT_RANGE)
            .and_then(|it| it.to_str().ok());
        let start = range.and_then(|it| it.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok());
        let start = start.filter(|&start| start <= self.received);
        Ok((
            response,
            start.ok_or_else(|| {
                Failure::Corrupt("it sent another range than was asked for".into())
            })?,
        ))
    }
}
