//! Where a registry is, and whether it is spoken to in HTTPS.

use std::net::IpAddr;

use sandlot_content::{Error, Result};

use crate::reference::DOCKER_HUB;

#[derive(Clone)]
pub struct Endpoint {
    pub host: String,
    /// Goes before every repository's name.
    pub prefix: String,
    is_https: bool,
}

impl Endpoint {
    pub fn of(host: &str) -> Self {
        Self {
            host: host.to_owned(),
            prefix: String::new(),
            is_https: !is_loopback(host),
        }
    }

    pub fn origin(&self) -> String {
        match (&*self.host, self.is_https) {
            (DOCKER_HUB, _) => "https://registry-1.docker.io".into(),
            (host, true) => format!("https://{host}"),
            (host, false) => format!("http://{host}"),
        }
    }

    pub fn of_mirror(url: &str) -> Result<Self> {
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
            "https" if is_host => mirror.is_https = true,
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

pub fn is_loopback(host: &str) -> bool {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn docker_hub_is_dialled_by_the_name_that_proxies_allow() {
        assert_eq!(
            Endpoint::of(DOCKER_HUB).origin(),
            "https://registry-1.docker.io"
        );
    }

    #[test]
    fn plain_http_is_for_loopback_only() {
        for host in ["localhost:5000", "127.0.0.2", "[::1]:5000"] {
            assert!(!Endpoint::of(host).is_https);
            assert!(Endpoint::of_mirror(&format!("http://{host}/")).is_ok());
        }
        for host in ["localhost.example", "127.0.0.1.example", "10.0.0.1:5000"] {
            assert!(Endpoint::of(host).is_https);
            assert!(Endpoint::of_mirror(&format!("http://{host}")).is_err());
        }
    }
}
