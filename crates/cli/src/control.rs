//! Finds a running daemon, and calls its control service.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use prost::Message;
use tonic::client::Grpc;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status, Streaming};
use tonic_prost::ProstCodec;

use crate::discovery::{self, Variables};

const CONNECT_TIME: Duration = Duration::from_secs(5);
/// Large enough for the record of a sandbox with a thousand long commands.
const MAX_REPLY_BYTES: usize = 256 << 20;

#[derive(Clone)]
pub struct Control {
    url: String,
    token: AsciiMetadataValue,
    channel: Channel,
}

impl Control {
    /// The daemon that the variables name, or else the home's `serve`.
    pub fn find(home: &Path) -> anyhow::Result<Self> {
        Self::new(&exported(home).map_or_else(|| discovery::newest_serve(home), Ok)?)
    }

    /// The daemon that the variables name, which may have gone since, and the home's `serve`.
    pub fn candidates(home: &Path) -> impl Iterator<Item = Self> {
        let found = [exported(home), discovery::newest_serve(home).ok()];
        let found = found.into_iter().flatten();
        found.filter_map(|variables| Self::new(&variables).ok())
    }

    /// The daemon that the variables name, which may have gone since.
    pub fn exported(home: &Path) -> Option<Self> {
        Self::new(&exported(home)?).ok()
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn new(variables: &Variables) -> anyhow::Result<Self> {
        let get = |name| {
            let value = variables.get(name);
            value.with_context(|| format!("{name} is not set; run: eval \"$(sandlot env)\""))
        };
        let url = get("MODAL_SERVER_URL")?.clone();
        let endpoint = Endpoint::from_shared(url.clone()).context("reading MODAL_SERVER_URL")?;
        let token = get("MODAL_TOKEN_SECRET")?.parse();
        Ok(Self {
            url,
            token: token.context("reading MODAL_TOKEN_SECRET")?,
            channel: endpoint.connect_timeout(CONNECT_TIME).connect_lazy(),
        })
    }

    pub async fn call<Q, R>(&self, method: &str, request: Q) -> anyhow::Result<R>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        let reply = async { self.stream(method, request).await?.message().await };
        let reply = reply.await.map_err(|status| self.error_for(status))?;
        reply.with_context(|| format!("the daemon at {} gave no answer", self.url))
    }

    pub async fn stream<Q, R>(&self, method: &str, request: Q) -> Result<Streaming<R>, Status>
    where
        Q: Message + 'static,
        R: Message + Default + 'static,
    {
        let mut grpc = Grpc::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES);
        let ready = grpc.ready().await;
        ready.map_err(|error| Status::unavailable(error.to_string()))?;
        let path = format!("/sandlot.control.Control/{method}").try_into();
        let path = path.map_err(|_| Status::internal(format!("{method} is no method")))?;
        let mut request = Request::new(request);
        let headers = request.metadata_mut();
        headers.insert("x-modal-token-secret", self.token.clone());
        let replies = grpc.server_streaming(request, path, ProstCodec::default());
        Ok(replies.await?.into_inner())
    }

    pub fn error_for(&self, status: Status) -> anyhow::Error {
        if is_absent(&status) {
            return anyhow!(
                "the daemon at {} has gone, or has another token; \
                 start `sandlot serve`, then run: eval \"$(sandlot env)\"",
                self.url
            );
        }
        anyhow!("{}", status.message())
    }
}

/// Whether the daemon that was looked for is no longer at its address.
pub fn is_absent(status: &Status) -> bool {
    matches!(
        status.code(),
        Code::Unavailable | Code::Unauthenticated | Code::Unknown
    )
}

/// The variables of this process, if a daemon of this home exported them. Anyone else's
/// `MODAL_SERVER_URL` may be Modal itself, which must not be called.
fn exported(home: &Path) -> Option<Variables> {
    let get = |name| std::env::var(name).ok();
    let url = get("MODAL_SERVER_URL")?;
    let is_ours = get("SANDLOT_GATEWAY_URL")?.starts_with(&format!("{url}/"))
        && get("SANDLOT_HOME").is_none_or(|exported| Path::new(&exported) == home);
    let names = ["MODAL_SERVER_URL", "MODAL_TOKEN_SECRET"];
    let pairs = names.map(|name| Some((name.to_owned(), get(name)?)));
    is_ours.then(|| BTreeMap::from_iter(pairs.into_iter().flatten()))
}
