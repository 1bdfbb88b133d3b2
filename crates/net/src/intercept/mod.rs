//! HTTP and HTTPS that the daemon reads, for mocks, recordings and header replacements.
//!
//! The policy picks the connections. A [`Session`] finds out what each one speaks, and hands its
//! requests to the [`Interceptor`], which has them answered by a mock, the recording or the server.

mod authority;
mod message;
mod mocks;
mod record;
mod replay;
mod requests;
mod secrets;
mod session;
mod upstream;

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;
use std::sync::Arc;

use http::{Request, Response, StatusCode};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use sandlot_recording::{MirrorSettings, Recorder, Replay, Secrets};
use tokio::sync::OnceCell;

use crate::error::unblock;
use crate::settings::HostMirrors;
use crate::{Error, Result};
use authority::DecryptionAuthority;
pub use message::Body;
pub use mocks::{Mock, Mocks};
pub(crate) use secrets::ContainerSecrets;
pub(crate) use session::Session;
use upstream::Upstream;

const MAX_REPORT_LENGTH: usize = 1000;

/// What to do with a folder of exchanges.
#[derive(Clone, Debug)]
pub enum Recording {
    Record(PathBuf),
    Replay(PathBuf),
}

pub(crate) enum OpenRecording {
    Recorder(Arc<Recorder>),
    Replay(Arc<Replay>),
}

impl Recording {
    /// Blocks. `mirrors` gives the host's settings, which a new recording keeps.
    pub(crate) fn open(&self, mirrors: impl FnOnce() -> MirrorSettings) -> Result<OpenRecording> {
        Ok(match self {
            Self::Record(path) => OpenRecording::Recorder(Recorder::open(path, &mirrors())?.into()),
            Self::Replay(path) => OpenRecording::Replay(Replay::open(path)?.into()),
        })
    }
}

/// Who makes a request.
pub(crate) struct Requester {
    pub secrets: Arc<Secrets>,
    /// Told what could not be recorded or replayed.
    pub report: Arc<dyn Fn(&str) + Send + Sync>,
}

/// A report quotes what a container or a recording chose, and ends up on a terminal.
pub(crate) fn printable(text: &str) -> String {
    let visible = text.chars().filter(|it| !it.is_control());
    visible.take(MAX_REPORT_LENGTH).collect()
}

/// One for the daemon.
pub(crate) struct Interceptor {
    pub mocks: Mocks,
    pub recording: Option<OpenRecording>,
    mirrors: Arc<HostMirrors>,
    authority: OnceCell<DecryptionAuthority>,
    roots: OnceCell<Arc<RootCertStore>>,
}

impl Interceptor {
    pub fn new(mocks: Mocks, recording: Option<OpenRecording>, mirrors: Arc<HostMirrors>) -> Self {
        Self {
            mocks,
            recording,
            mirrors,
            authority: OnceCell::new(),
            roots: OnceCell::new(),
        }
    }

    pub fn replay(&self) -> Option<&Replay> {
        match &self.recording {
            Some(OpenRecording::Replay(replay)) => Some(replay),
            _ => None,
        }
    }

    pub async fn certificate_pem(&self) -> Result<&str> {
        Ok(&self.authority().await?.certificate_pem)
    }

    async fn authority(&self) -> Result<&DecryptionAuthority> {
        let generate = async || DecryptionAuthority::generate();
        let authority = self.authority.get_or_try_init(generate).await;
        authority.map_err(Error::io("make an authority for decrypting HTTPS"))
    }

    /// What the host trusts, by which servers are verified.
    async fn roots(&self) -> Result<Arc<RootCertStore>> {
        let parse = async || {
            let pem = self.mirrors.get().await?.roots.clone();
            unblock(move || {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(
                    CertificateDer::pem_slice_iter(pem.as_bytes()).flatten(),
                );
                Ok(Arc::new(roots))
            })
            .await
        };
        self.roots.get_or_try_init(parse).await.cloned()
    }

    /// Answers a request whose URI is absolute. `live` sends it to the real server.
    pub async fn exchange<F>(
        &self,
        request: Request<Body>,
        requester: Requester,
        live: impl FnOnce(Request<Body>) -> F,
    ) -> io::Result<Response<Body>>
    where
        F: Future<Output = io::Result<Response<Body>>>,
    {
        let host = message::host_of(request.uri());
        if let Some(port) = self.mocks.port_of(&host) {
            let mock = Upstream::new(SocketAddrV4::new(Ipv4Addr::LOCALHOST, port));
            return Ok(mock
                .send(request, Default::default())
                .await
                .unwrap_or_else(|cause| {
                    let text = format!(
                        "the mock of {host}, on port {port} of the host, did not answer: {cause}"
                    );
                    message::own_reply(StatusCode::BAD_GATEWAY, &text)
                }));
        }
        match &self.recording {
            Some(OpenRecording::Recorder(recorder)) => {
                record::exchange(recorder.clone(), request, requester, live).await
            }
            Some(OpenRecording::Replay(replay)) => replay::answer(replay, request, requester).await,
            None => live(request).await,
        }
    }
}
