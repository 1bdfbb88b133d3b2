//! An outbound policy that allows decryption, in which the order of the routes matters.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;

use http::{HeaderMap, HeaderName, HeaderValue};
use sandlot_recording::Secret;

use super::Allowlist;
use crate::{Error, Result};

const MAX_HEADERS: usize = 100;

/// One `OutboundRoute`.
#[derive(Default)]
pub struct Route {
    pub cidrs: Vec<String>,
    pub domains: Vec<String>,
    /// `Some` for an `https` route, which is decrypted.
    pub replacements: Option<HeaderReplacements>,
}

#[derive(Debug, PartialEq)]
pub struct Routes {
    ordered: Vec<(Allowlist, Option<HeaderReplacements>)>,
    /// All routes together, if the rest is blocked.
    pub(super) allowlist: Option<Allowlist>,
}

impl Routes {
    pub fn new(routes: Vec<Route>, blocks_the_rest: bool) -> Result<Self> {
        let cidrs: Vec<_> = routes.iter().flat_map(|route| &route.cidrs).collect();
        let domains: Vec<_> = routes.iter().flat_map(|route| &route.domains).collect();
        let all = Allowlist::parse(&cidrs, &domains)?.into_routes();
        let parse = |route: Route| {
            let list = Allowlist::parse(&route.cidrs, &route.domains)?;
            Ok((list.into_routes(), route.replacements))
        };
        Ok(Self {
            ordered: routes.into_iter().map(parse).collect::<Result<_>>()?,
            allowlist: blocks_the_rest.then_some(all),
        })
    }

    /// The same policy, for a sandbox that does not allow decryption.
    pub fn into_allowlist(self) -> Result<Option<Allowlist>> {
        match self.has_https() {
            true => Err(Error::DecryptionNotAllowed),
            false => Ok(self.allowlist),
        }
    }

    pub(super) fn has_https(&self) -> bool {
        self.replacements().next().is_some()
    }

    /// `Some` if the first route that matches is an `https` route.
    pub(super) fn https_route(&self, address: Ipv4Addr, name: &str) -> Option<&HeaderReplacements> {
        let matches =
            |list: &Allowlist| list.range_of(address).is_some() || list.domain_of(name).is_some();
        self.ordered
            .iter()
            .find(|(list, _)| matches(list))?
            .1
            .as_ref()
    }

    pub(crate) fn secrets(&self) -> Vec<Secret> {
        self.replacements()
            .flat_map(|it| it.secrets.clone())
            .collect()
    }

    fn replacements(&self) -> impl Iterator<Item = &HeaderReplacements> {
        self.ordered.iter().filter_map(|(_, it)| it.as_ref())
    }
}

/// The headers that an `https` route sets on each request.
#[derive(Default, PartialEq)]
pub struct HeaderReplacements {
    headers: HeaderMap,
    secrets: Vec<Secret>,
}

impl fmt::Debug for HeaderReplacements {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_set().entries(self.headers.keys()).finish()
    }
}

impl HeaderReplacements {
    /// In `template`, `$KEY` stands for that key's value in `secret`, and `$$` for `$`.
    pub fn add(
        &mut self,
        name: &str,
        template: &str,
        secret: &BTreeMap<String, String>,
    ) -> Result<()> {
        let invalid = |problem: &str| Error::InvalidHeader {
            name: name.escape_debug().take(100).collect(),
            problem: problem.to_owned(),
        };
        let header: HeaderName = name
            .parse()
            .map_err(|_| invalid("that is no header name"))?;
        if self.headers.contains_key(&header) {
            return Err(invalid("the route sets it more than once"));
        }
        if self.headers.len() >= MAX_HEADERS {
            return Err(invalid("a route can set at most 100 headers"));
        }
        let (mut text, mut rest) = (String::new(), template);
        while let Some((before, after)) = rest.split_once('$') {
            text.push_str(before);
            let is_key = |it: char| it.is_ascii_alphanumeric() || it == '_';
            let (key, after_key) =
                after.split_at(after.find(|it| !is_key(it)).unwrap_or(after.len()));
            if key.is_empty() || key.starts_with(|it: char| it.is_ascii_digit()) {
                text.push('$');
                rest = after.strip_prefix('$').unwrap_or(after);
                continue;
            }
            let missing = || invalid(&format!("its secret has no key {key:.100}"));
            let value = secret.get(key).ok_or_else(missing)?;
            text.push_str(value);
            self.secrets.push(Secret {
                variable: key.to_owned(),
                value: value.clone(),
                is_named: true,
            });
            rest = after_key;
        }
        let value = HeaderValue::try_from(text + rest);
        let mut value = value.map_err(|_| invalid("its value holds a control character"))?;
        value.set_sensitive(true);
        self.headers.insert(header, value);
        Ok(())
    }

    pub(crate) fn apply(&self, headers: &mut HeaderMap) {
        headers.extend(self.headers.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(template: &str) -> Result<String> {
        let secret =
            [("KEY", "v$KEY"), ("LINES", "a\nb")].map(|(key, value)| (key.into(), value.into()));
        let mut replacements = HeaderReplacements::default();
        replacements.add("X-Key", template, &secret.into())?;
        Ok(replacements.headers["x-key"].to_str().unwrap().to_owned())
    }

    #[test]
    fn a_template_takes_values_once_and_errors_show_none() {
        assert_eq!(
            fill("a $KEY-$$KEY $$$KEY $1 $").unwrap(),
            "a v$KEY-$KEY $v$KEY $1 $"
        );
        assert!(
            fill("$KEYS")
                .unwrap_err()
                .to_string()
                .contains("no key KEYS")
        );
        assert!(!fill("$LINES").unwrap_err().to_string().contains("a\nb"));
    }

    #[test]
    fn the_first_route_that_matches_decides_on_decryption() {
        let route = |cidrs: &[&str], domains: &[&str], is_https: bool| Route {
            cidrs: cidrs.iter().map(|it| it.to_string()).collect(),
            domains: domains.iter().map(|it| it.to_string()).collect(),
            replacements: is_https.then(HeaderReplacements::default),
        };
        let routes = vec![
            route(&["192.0.2.1"], &[], false),
            route(&[], &["plain.a.test"], false),
            route(&[], &["*.a.test"], true),
        ];
        let routes = Routes::new(routes, false).unwrap();
        let decrypts = |last, name| {
            routes
                .https_route(Ipv4Addr::new(192, 0, 2, last), name)
                .is_some()
        };
        assert!(decrypts(2, "b.a.test"));
        assert!(!decrypts(1, "b.a.test") && !decrypts(2, "plain.a.test") && !decrypts(2, "a.test"));
    }
}
