//! A running daemon: the core, and the port that it is served on.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use sandlot_core::{Config, Core, Error, Result};
use tokio::net::{TcpListener, TcpSocket};
use tokio_util::sync::CancellationToken;

use crate::gateway::{Payments, Spend};
use crate::grpc::Caller;
use crate::rpc::functions::FunctionApi;
use crate::tokens::{Scope, Tokens};
use crate::{Server, rpc, transport};

const BACKLOG: u32 = 4096;
/// The SDK refuses a token beside any of these. An empty variable also hides the profile's setting.
const OTHER_CREDENTIALS: [&str; 6] = [
    "MODAL_ACCESS_TOKEN",
    "MODAL_OAUTH_CLIENT_ID",
    "MODAL_OAUTH_JWT_KEY",
    "MODAL_OAUTH_REFRESH_TOKEN",
    "MODAL_OIDC_TOKEN_FILE",
    "MODAL_OIDC_TRUST_ID",
];

pub struct Daemon {
    server: Arc<Server>,
    url: String,
    env: BTreeMap<String, String>,
}

impl Daemon {
    pub async fn start(config: Config, address: SocketAddr) -> Result<Self> {
        let (listener, mut address) = listen(address).map_err(|error| {
            Error::Failed(format!(
                "cannot listen on {address}: {error}; choose another address with --listen"
            ))
        })?;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let (api, listeners) = FunctionApi::new();
        let core = Core::open(config, address.port(), Arc::new(api)).await?;
        let client_env = match core.network().client_env() {
            Ok(variables) => variables,
            Err(error) => {
                core.shutdown().await;
                return Err(error.into());
            }
        };
        let (tokens, url) = (Tokens::random(), format!("http://{address}"));
        let own = [
            ("MODAL_SERVER_URL", url.clone()),
            // Streams have a service of their own, which would otherwise be Modal's.
            ("MODAL_STREAMS_URL", url.clone()),
            ("MODAL_TOKEN_ID", tokens.id.clone()),
            ("MODAL_TOKEN_SECRET", tokens.secret.clone()),
            // The SDK then uploads itself for its functions, and sandlot need not fetch it.
            ("MODAL_SYNC_ENTRYPOINT", "1".to_owned()),
            ("SANDLOT_HOME", core.config().home.display().to_string()),
            (
                "SANDLOT_GATEWAY_URL",
                format!("{url}/gateway/{}", tokens.derive(Scope::Gateway)),
            ),
        ];
        let env = own
            .into_iter()
            .chain(OTHER_CREDENTIALS.map(|name| (name, String::new())))
            .map(|(name, value)| (name.to_owned(), value))
            .chain(client_env)
            .collect();
        let server = Arc::new(Server {
            payments: core.config().gateway_price.map(Payments::new),
            core,
            tokens,
            rpcs: rpc::all(),
            has_shown_dashboard: false.into(),
            closed: CancellationToken::new(),
        });
        tokio::spawn(listeners.serve(server.clone()));
        if let Err(error) = server.core.functions().deployments().load_deployed().await {
            tracing::warn!("opening the web endpoints of deployed apps: {error}");
        }
        tokio::spawn(transport::serve(
            listener,
            server.clone(),
            Caller::Owner,
            server.closed.clone(),
        ));
        Ok(Self { server, url, env })
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// The variables that point a client at it.
    pub fn env(&self) -> &BTreeMap<String, String> {
        &self.env
    }

    pub fn core(&self) -> &Arc<Core> {
        &self.server.core
    }

    /// What has been paid to the gateway, if it has a price.
    pub fn gateway_spend(&self) -> Option<Spend> {
        self.server.payments.as_ref().map(Payments::spend)
    }

    /// Whether a client has printed an address of the dashboard.
    pub fn has_shown_dashboard(&self) -> bool {
        self.server.has_shown_dashboard.load(Ordering::Relaxed)
    }

    pub async fn shutdown(self) {
        self.server.core.end_sandboxes().await;
        self.server.closed.cancel();
        self.server.core.shutdown().await;
    }
}

fn listen(address: SocketAddr) -> io::Result<(TcpListener, SocketAddr)> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    let address = socket.local_addr()?;
    Ok((socket.listen(BACKLOG)?, address))
}
