//! `ADD URL`. The daemon downloads it, and may reach only what a build step could.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures::StreamExt;
use http_body_util::BodyExt;
use reqwest::{Client, Url, header, redirect};

use sandlot_content::{Error, Result, Staged, blocking, with_causes};
use sandlot_image::{BuildLog, USER_AGENT};
use sandlot_net::Body;

use crate::Services;

const MAX_REDIRECTS: usize = 10;
const TIMEOUT: Duration = Duration::from_secs(60);

pub async fn download(
    services: &Services,
    url: &str,
    is_restricted: bool,
    log: &BuildLog,
) -> Result<Staged> {
    let bad_url = |error| Error::Invalid(format!("the URL is not valid: {error}"));
    let mut url = Url::parse(url).map_err(bad_url)?;
    log.announce(&format!(
        "downloading from {}",
        url.host_str().unwrap_or_default()
    ));
    // Redirects are followed here, so that the policy sees every host.
    for _ in 0..=MAX_REDIRECTS {
        let live = async {
            get(services, &url, is_restricted)
                .await
                .map_err(io::Error::other)
        };
        let response = services.network.download(url.as_str(), live).await;
        let (head, body) = response
            .map_err(|error| error.downcast().unwrap_or_else(failed))?
            .into_parts();
        let location = (head.headers.get(header::LOCATION)).and_then(|l| l.to_str().ok());
        if let Some(location) = location.filter(|_| head.status.is_redirection()) {
            url = url.join(location).map_err(bad_url)?;
        } else if head.status.is_client_error() || head.status.is_server_error() {
            return Err(Error::Failed(format!(
                "the download failed: HTTP status {}",
                head.status
            )));
        } else {
            let content = body.into_data_stream().map(|chunk| chunk.map_err(failed));
            let scratch = &services.images.catalog().content().scratch;
            return Ok(scratch.stage_stream(content, (), |(), _| {}).await?.0);
        }
    }
    Err(Error::Failed(format!(
        "the URL redirects more than {MAX_REDIRECTS} times"
    )))
}

/// Asks the real server, where neither a mock nor a recording answers.
async fn get(services: &Services, url: &Url, is_restricted: bool) -> Result<http::Response<Body>> {
    if services.config.offline {
        return Err(Error::Failed("--offline forbids downloads".into()));
    }
    let client = client_for(services, url, is_restricted).await?;
    let response = client.get(url.clone()).send().await;
    let response = http::Response::from(response.map_err(|error| failed(error.without_url()))?);
    Ok(response.map(|body| {
        body.map_err(|error| io::Error::other(error.without_url()))
            .boxed_unsync()
    }))
}

async fn client_for(services: &Services, url: &Url, is_restricted: bool) -> Result<Client> {
    let host = url
        .host_str()
        .unwrap_or_default()
        .trim_matches(['[', ']'])
        .to_owned();
    let port = url.port_or_known_default().unwrap_or_default();
    let addresses = services
        .network
        .resolve_for_build(&host, port, is_restricted)
        .await
        .map_err(Error::failed)?;
    check_dialled_as_allowed(&host, &addresses)?;
    blocking(move || {
        let builder = Client::builder().redirect(redirect::Policy::none());
        let builder = builder.connect_timeout(TIMEOUT).read_timeout(TIMEOUT);
        let builder = builder.user_agent(USER_AGENT);
        builder
            .resolve_to_addrs(&host, &addresses)
            .build()
            .map_err(failed)
    })
    .await
}

/// The client dials an address in a URL as it stands, even where the policy means another by it.
fn check_dialled_as_allowed(host: &str, allowed: &[SocketAddr]) -> Result<()> {
    match host.parse::<IpAddr>() {
        Ok(ip) if allowed.iter().all(|dial| dial.ip() != ip.to_canonical()) => Err(Error::Invalid(
            format!("{host} exists only inside a sandbox; give the host by its name"),
        )),
        _ => Ok(()),
    }
}

fn failed(error: impl std::error::Error + 'static) -> Error {
    Error::Failed(format!("the download failed: {}", with_causes(&error)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_that_the_policy_translates_is_not_dialled() {
        let allowed = ["192.0.2.1:80".parse().unwrap()];
        for host in ["example.com", "192.0.2.1", "::ffff:192.0.2.1"] {
            assert!(check_dialled_as_allowed(host, &allowed).is_ok(), "{host}");
        }
        assert!(check_dialled_as_allowed("192.0.2.2", &allowed).is_err());
    }
}
