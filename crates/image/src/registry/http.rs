//! HTTP as registries need it: redirects that carry no login, and loopback without a proxy.

use std::time::{Duration, SystemTime};

use reqwest::header::{AUTHORIZATION, LOCATION, RETRY_AFTER};
use reqwest::{Request, Response, StatusCode, Url, redirect};
use sandlot_content::{Context, Error, blocking};
use tokio::sync::OnceCell;

use super::endpoint::is_loopback;
use super::failure::Failure;

pub const USER_AGENT: &str = concat!("sandlot/", env!("CARGO_PKG_VERSION"));
/// Long enough for the resolver to repeat a lost query, which it does after 5 seconds.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(6);
const READ_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 10;
const MAX_ERROR_BYTES: u64 = 64 << 10;

/// Each client is made by its first use, since that reads the host's CA certificates.
#[derive(Default)]
pub struct Http {
    direct: OnceCell<reqwest::Client>,
    proxied: OnceCell<reqwest::Client>,
}

impl Http {
    pub async fn client_for(&self, url: &Url) -> Result<&reqwest::Client, Failure> {
        let is_direct = is_loopback(url.authority());
        let make = move || {
            let builder = reqwest::Client::builder().redirect(redirect::Policy::none());
            let builder = builder
                .connect_timeout(CONNECT_TIMEOUT)
                .read_timeout(READ_TIMEOUT);
            let builder = if is_direct {
                builder.no_proxy()
            } else {
                builder
            };
            builder
                .user_agent(USER_AGENT)
                .build()
                .cannot("set up HTTPS")
        };
        let client = if is_direct {
            &self.direct
        } else {
            &self.proxied
        };
        Ok(client.get_or_try_init(|| blocking(make)).await?)
    }

    pub async fn send(&self, mut request: Request) -> Result<Response, Failure> {
        for _ in 0..=MAX_REDIRECTS {
            let url = request.url().clone();
            // Only a request with a body has a login in anything but its headers.
            let next = request
                .try_clone()
                .filter(|request| request.body().is_none());
            let response = self.client_for(&url).await?.execute(request).await?;
            let location = response
                .headers()
                .get(LOCATION)
                .and_then(|it| it.to_str().ok());
            let location = location.filter(|_| response.status().is_redirection());
            let Some((next, location)) = next.zip(location.and_then(|it| url.join(it).ok())) else {
                return Ok(response);
            };
            request = next;
            if location.origin() != url.origin() {
                request.headers_mut().remove(AUTHORIZATION);
            }
            *request.url_mut() = location;
        }
        Err(Error::Failed(format!("it redirects more than {MAX_REDIRECTS} times")).into())
    }
}

/// `None` if the body passes the limit.
pub async fn read_body(mut response: Response, limit: u64) -> Result<Option<Vec<u8>>, Failure> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk);
        if body.len() as u64 > limit {
            return Ok(None);
        }
    }
    Ok(Some(body))
}

/// Turns an error status into a failure that has the server's own words.
pub async fn check_status(response: Response, server: &str) -> Result<Response, Failure> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let wait = response
        .headers()
        .get(RETRY_AFTER)
        .and_then(|it| parse_wait(it.to_str().ok()?));
    let body = read_body(response, MAX_ERROR_BYTES).await.ok().flatten();
    let mut words = format!(
        "{server} answered {status}{}",
        words_in(&body.unwrap_or_default())
    );
    words.extend(wait.map(|wait| format!(", and to come back in {} s", wait.as_secs())));
    Err(match status {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Failure::Final(Error::Failed(format!(
            "the registry denied access ({words}). If the image exists, pass a secret with \
             REGISTRY_USERNAME and REGISTRY_PASSWORD to Image.from_registry, or log in with Docker"
        ))),
        StatusCode::NOT_FOUND => Failure::Final(Error::NotFound(format!(
            "not found in the registry ({words})"
        ))),
        StatusCode::TOO_MANY_REQUESTS => Failure::Busy(words, wait),
        _ if status.is_server_error() && wait.is_some() => Failure::Busy(words, wait),
        _ if status.is_server_error() || status == StatusCode::REQUEST_TIMEOUT => {
            Failure::Broken(words)
        }
        _ => Failure::Final(Error::Failed(words)),
    })
}

/// `Retry-After` is a number of seconds or a date.
fn parse_wait(text: &str) -> Option<Duration> {
    let until = |time: SystemTime| time.duration_since(SystemTime::now()).unwrap_or_default();
    (text.trim().parse().ok().map(Duration::from_secs))
        .or_else(|| httpdate::parse_http_date(text).ok().map(until))
}

/// The message in an error's body, after a colon, or nothing.
fn words_in(body: &[u8]) -> String {
    let json: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
    let fields = [
        &json["errors"][0]["message"],
        &json["details"],
        &json["error_description"],
    ];
    let text = String::from_utf8_lossy(body);
    let text = fields
        .iter()
        .find_map(|it| it.as_str())
        .unwrap_or(&text)
        .trim();
    match text[..text.floor_char_boundary(300)].replace(char::is_control, " ") {
        text if text.is_empty() => text,
        text => format!(": {text}"),
    }
}
