//! The name of an image in a registry.
//!
//! oci-spec has a parser too, but every run would pay for compiling its pattern, and it refuses
//! IPv6 hosts and some tags that stores already hold.

use std::fmt;
use std::str::FromStr;

use sandlot_content::{Error, Result, is_hex};

pub const DOCKER_HUB: &str = "docker.io";

/// Every spelling of one name gives an equal value, which displays in its shortest form.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    pub registry: String,
    pub repository: String,
    pub version: Version,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Version {
    Tag(String),
    Digest(String),
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text.trim()).ok_or_else(|| {
            Error::Invalid(format!(
                "{text:?} is not an image name: write [registry/]repository[:tag][@digest], \
                 with the repository in lower case"
            ))
        })
    }
}

fn parse(text: &str) -> Option<Reference> {
    let (name, digest) = text
        .split_once('@')
        .map_or((text, None), |(n, d)| (n, Some(d)));
    let (name, tag) = match name.rsplit_once(':') {
        Some((name, tag)) if !tag.contains('/') => (name, tag),
        _ => (name, "latest"),
    };
    let (registry, repository) = match name.split_once('/') {
        Some((host, rest)) if host.contains(['.', ':']) || host == "localhost" => (host, rest),
        _ => (DOCKER_HUB, name),
    };
    let registry = match registry.to_ascii_lowercase() {
        host if ["index.docker.io", "registry-1.docker.io"].contains(&&*host) => DOCKER_HUB.into(),
        host => host,
    };
    let repository = match registry == DOCKER_HUB && !repository.contains('/') {
        true => format!("library/{repository}"),
        false => repository.to_owned(),
    };
    let made_of = |text: &str, extra: &str, limit| {
        let allowed = |c: char| c.is_ascii_alphanumeric() || extra.contains(c);
        (1..=limit).contains(&text.len()) && text.chars().all(allowed)
    };
    let valid = made_of(&registry, ".-:[]", 255)
        && made_of(&repository, "._-/", 255)
        && !repository.contains(char::is_uppercase)
        && repository
            .split('/')
            .all(|part| part.starts_with(char::is_alphanumeric))
        && made_of(tag, "._-", 128)
        && !tag.starts_with(['.', '-'])
        && digest.is_none_or(is_digest);
    valid.then(|| Reference {
        registry,
        repository,
        version: digest.map_or(Version::Tag(tag.into()), |d| Version::Digest(d.into())),
    })
}

pub fn is_digest(text: &str) -> bool {
    match text.split_once(':') {
        Some(("sha256", hex)) => is_hex(hex, 64),
        Some(("sha512", hex)) => is_hex(hex, 128),
        _ => false,
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.repository.strip_prefix("library/") {
            _ if self.registry != DOCKER_HUB => write!(f, "{}/{}", self.registry, self.repository)?,
            Some(short) if !short.contains('/') => f.write_str(short)?,
            _ => f.write_str(&self.repository)?,
        }
        match &self.version {
            Version::Tag(tag) => write!(f, ":{tag}"),
            Version::Digest(digest) => write!(f, "@{digest}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_name_agree() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (text, shortest) in [
            ("python", "python:latest"),
            ("docker.io/library/python:3.12", "python:3.12"),
            ("index.docker.io/me/app", "me/app:latest"),
            ("LOCALHOST:5000/app", "localhost:5000/app:latest"),
            (&format!("a:1@{digest}"), &format!("a@{digest}")),
        ] {
            assert_eq!(text.parse::<Reference>().unwrap().to_string(), shortest);
        }
    }

    #[test]
    fn names_that_could_bend_a_url_are_refused() {
        for text in [
            "",
            "App",
            "a/../b",
            "a:",
            "a:..",
            "a b",
            "a?x",
            "a@sha256:12",
            "h.io/",
        ] {
            assert!(text.parse::<Reference>().is_err(), "{text}");
        }
    }
}
