//! One call: who makes it, with which SDK, and what to warn them of.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use http::HeaderMap;
use parking_lot::Mutex;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sandlot_core::Core;
use sandlot_core::functions::Container;
use sandlot_core::sandbox::Sandbox;
use tonic::Status;
use tonic::metadata::MetadataMap;

use super::method::Method;
use super::{RpcResult, Service, access};
use crate::Server;
use crate::tokens::header;

type Version = [u32; 3];

const PYTHON_TESTED: (Version, Version) = ([1, 3, 2], [1, 7, 1]);
const JAVASCRIPT_TESTED: (Version, Version) = ([0, 7, 6], [0, 11, 2]);

/// Who is calling, as known from the listener that the connection came to.
#[derive(Clone)]
pub(crate) enum Caller {
    /// Whoever has the daemon's token.
    Owner,
    /// A function's container, on the listener inside it.
    Container(Arc<Container>),
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Sdk {
    Python(Version),
    JavaScript(Version),
    /// Calls to the router carry no version.
    Unknown,
}

impl Sdk {
    fn of(headers: &HeaderMap) -> Self {
        match header(headers, "x-modal-libmodal-version") {
            Some(library) => library
                .strip_prefix("modal-js/")
                .and_then(version)
                .map(Self::JavaScript),
            None => header(headers, "x-modal-client-version")
                .and_then(version)
                .map(Self::Python),
        }
        .unwrap_or(Self::Unknown)
    }

    fn is_at_least(self, python: Version, javascript: Option<Version>) -> bool {
        match self {
            Self::Python(version) => version >= python,
            Self::JavaScript(version) => javascript.is_some_and(|least| version >= least),
            Self::Unknown => false,
        }
    }
}

fn version(text: &str) -> Option<Version> {
    let mut numbers = text
        .split(|c: char| !c.is_ascii_digit())
        .map(|number| number.parse().ok());
    Some([numbers.next()??, numbers.next()??, numbers.next()??])
}

#[derive(Clone)]
pub(crate) struct Call(Arc<CallInner>);

struct CallInner {
    server: Arc<Server>,
    caller: Caller,
    path: String,
    /// The daemon's host and port, as this client reaches them.
    authority: String,
    headers: HeaderMap,
    sdk: Sdk,
    warnings: Mutex<BTreeSet<String>>,
    warned: Option<Warned>,
}

/// The texts that one connection has been sent by [`Call::warn_client_once`].
#[derive(Clone, Default)]
pub(crate) struct Warned(Arc<Mutex<BTreeSet<String>>>);

impl Call {
    pub(super) fn new<B>(
        server: Arc<Server>,
        caller: Caller,
        address: SocketAddr,
        request: &http::Request<B>,
    ) -> Self {
        let authority = request
            .uri()
            .authority()
            .filter(|authority| authority.port().is_some());
        Self(Arc::new(CallInner {
            server,
            caller,
            path: request.uri().path().to_owned(),
            authority: authority.map_or_else(|| address.to_string(), ToString::to_string),
            headers: request.headers().clone(),
            sdk: Sdk::of(request.headers()),
            warnings: Mutex::default(),
            warned: request.extensions().get().cloned(),
        }))
    }

    pub fn server(&self) -> &Arc<Server> {
        &self.0.server
    }

    pub fn core(&self) -> &Arc<Core> {
        &self.0.server.core
    }

    pub fn caller(&self) -> &Caller {
        &self.0.caller
    }

    /// The function's container that makes the call, if one does.
    pub fn container(&self) -> Option<&Container> {
        match &self.0.caller {
            Caller::Owner => None,
            Caller::Container(container) => Some(container),
        }
    }

    /// For the handler of a call that only containers may make.
    pub fn calling_container(&self) -> RpcResult<&Container> {
        Ok(self
            .container()
            .ok_or_else(|| access::containers_only(self))?)
    }

    /// None if the method is not served.
    pub(super) fn declaration(&self) -> Option<&Method> {
        self.0.server.rpcs.find(&self.0.path)
    }

    pub(super) fn headers(&self) -> &HeaderMap {
        &self.0.headers
    }

    pub(super) fn path(&self) -> &str {
        &self.0.path
    }

    pub(super) fn service(&self) -> Option<Service> {
        Service::named(self.0.path.split('/').nth(1)?)
    }

    pub fn method(&self) -> &str {
        self.0.path.rsplit('/').next().unwrap_or_default()
    }

    /// Takes a sandbox's id or its task's.
    pub async fn sandbox(&self, id: &str) -> RpcResult<Arc<Sandbox>> {
        let sandbox = self.core().sandboxes().get(id).await?;
        if let Some(container) = self.container() {
            access::check_reach(container, &sandbox)?;
        }
        Ok(sandbox)
    }

    pub fn is_from_javascript(&self) -> bool {
        matches!(self.0.sdk, Sdk::JavaScript(_))
    }

    /// Where this client reaches the daemon's HTTP routes.
    pub fn base_url(&self) -> String {
        format!("http://{}", self.0.authority)
    }

    /// JavaScript and older Python take only `https`. Newer Python would warn of the certificate.
    pub fn router_url(&self) -> String {
        let scheme = if self.0.sdk.is_at_least([1, 5, 0], None) {
            "http"
        } else {
            "https"
        };
        format!("{scheme}://{}", self.0.authority)
    }

    /// The SDK shows each text once. For one that shows none, or shows it inside a container, the
    /// daemon's stderr does.
    pub fn warn(&self, text: impl Into<String>) {
        let text = text.into();
        if self.container().is_some() || !self.0.sdk.is_at_least([1, 6, 1], Some([0, 11, 2])) {
            crate::warn_once(&text);
        }
        self.0.warnings.lock().insert(text);
    }

    /// For a text that many calls have. Python forgets what it has shown whenever its warning
    /// filters change, as they do at each import under `modal run`.
    pub fn warn_client_once(&self, text: String) {
        if (self.0.warned.iter()).all(|warned| warned.0.lock().insert(text.clone())) {
            self.warn(text);
        }
    }

    pub(super) fn trailers(&self) -> MetadataMap {
        let mut trailers = MetadataMap::new();
        for text in self.0.warnings.lock().iter() {
            if let Ok(value) = utf8_percent_encode(text, NON_ALPHANUMERIC)
                .to_string()
                .parse()
            {
                trailers.append("x-modal-warning", value);
            }
        }
        trailers
    }

    pub(super) fn check_sdk(&self) -> Result<(), Status> {
        let (language, version, (oldest, newest)) = match self.0.sdk {
            Sdk::Python(version) => ("Python", version, PYTHON_TESTED),
            Sdk::JavaScript(version) => ("JavaScript", version, JAVASCRIPT_TESTED),
            Sdk::Unknown => return Ok(()),
        };
        let show = |[major, minor, patch]: Version| format!("{major}.{minor}.{patch}");
        if version < oldest {
            return Err(Status::failed_precondition(format!(
                "sandlot does not serve version {} of Modal's {language} SDK. Install {} or later.",
                show(version),
                show(oldest)
            )));
        }
        if version > newest {
            self.warn(format!(
                "sandlot knows Modal's {language} SDK up to {}, and this is {}. Options added since have no effect.",
                show(newest),
                show(version)
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn javascript_is_told_by_its_own_header() {
        let of = |pairs: &[(&'static str, &str)]| {
            Sdk::of(
                &pairs
                    .iter()
                    .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
                    .collect(),
            )
        };
        let (client, library) = ("x-modal-client-version", "x-modal-libmodal-version");
        assert_eq!(of(&[(client, "1.7.2.dev3")]), Sdk::Python([1, 7, 2]));
        assert_eq!(
            of(&[(client, "1.0.0"), (library, "modal-js/0.11.2")]),
            Sdk::JavaScript([0, 11, 2])
        );
        assert_eq!(
            of(&[(client, "1.0.0"), (library, "modal-go/v0.7.0")]),
            Sdk::Unknown
        );
        assert_eq!(of(&[(client, "junk")]), Sdk::Unknown);
    }
}
