//! The methods that are served, and their handlers.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use prost::Message;
use tonic::{Status, Streaming};

use super::codec::Reply;
use super::once::Remembered;
use super::{Answer, Call, Refusal, faults, fields};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Service {
    Client,
    Router,
    Control,
}

impl Service {
    fn name(self) -> &'static str {
        match self {
            Self::Client => "modal.client.ModalClient",
            Self::Router => "modal.task_command_router.TaskCommandRouter",
            Self::Control => "sandlot.control.Control",
        }
    }

    pub(super) fn named(name: &str) -> Option<Self> {
        [Self::Client, Self::Router, Self::Control]
            .into_iter()
            .find(|service| service.name() == name)
    }
}

/// The messages of a client's stream.
pub(crate) type Uploads<Q> = BoxStream<'static, Answer<Q>>;

type Replies = BoxStream<'static, Result<Reply, Status>>;
type Handler =
    Arc<dyn Fn(Call, Streaming<Bytes>) -> BoxFuture<'static, Answer<Replies>> + Send + Sync>;

#[derive(Default)]
pub(crate) struct Rpcs {
    handlers: HashMap<String, Handler>,
    remembered: Remembered,
}

impl Rpcs {
    fn add<F>(
        &mut self,
        service: Service,
        methods: &[&str],
        handler: impl Fn(Call, Streaming<Bytes>) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = Answer<Replies>> + Send + 'static,
    {
        let handler: Handler = Arc::new(move |call, requests| handler(call, requests).boxed());
        self.handlers.extend(
            methods
                .iter()
                .map(|method| (format!("/{}/{method}", service.name()), handler.clone())),
        );
    }

    /// The handler is dropped at any await if the client goes away.
    pub fn unary<Q, R, F>(&mut self, service: Service, methods: &[&str], handler: fn(Call, Q) -> F)
    where
        Q: Message + Default + 'static,
        R: Message + 'static,
        F: Future<Output = Answer<R>> + Send + 'static,
    {
        self.add(service, methods, move |call, requests| async move {
            let request = Q::decode(receive(&call, requests).await?)?;
            Ok(one(Reply::new(handler(call, request).await?)))
        });
    }

    /// The handler runs to its end whatever the client does, and a retry gets the first answer.
    pub fn once<Q, R, F>(&mut self, service: Service, methods: &[&str], handler: fn(Call, Q) -> F)
    where
        Q: Message + Default + 'static,
        R: Message + 'static,
        F: Future<Output = Answer<R>> + Send + 'static,
    {
        self.add(service, methods, move |call, requests| async move {
            let bytes = receive(&call, requests).await?;
            let work = handler(call.clone(), Q::decode(bytes.clone())?);
            let work = async { Ok(work.await?.encode_to_vec().into()) };
            Ok(one(Reply::encoded(
                call.server()
                    .rpcs
                    .remembered
                    .run(&call, &bytes, work.boxed())
                    .await?,
            )))
        });
    }

    /// For a stream of replies.
    pub fn streaming<Q, R, S, F>(
        &mut self,
        service: Service,
        methods: &[&str],
        handler: fn(Call, Q) -> F,
    ) where
        Q: Message + Default + 'static,
        R: Message + 'static,
        S: Stream<Item = Answer<R>> + Send + 'static,
        F: Future<Output = Answer<S>> + Send + 'static,
    {
        self.add(service, methods, move |call, requests| async move {
            let request = Q::decode(receive(&call, requests).await?)?;
            Ok(handler(call, request)
                .await?
                .map_ok(Reply::new)
                .err_into()
                .boxed())
        });
    }

    /// For a stream of requests.
    pub fn uploading<Q, R, F>(
        &mut self,
        service: Service,
        methods: &[&str],
        handler: fn(Call, Uploads<Q>) -> F,
    ) where
        Q: Message + Default + 'static,
        R: Message + 'static,
        F: Future<Output = Answer<R>> + Send + 'static,
    {
        self.add(service, methods, move |call, requests| async move {
            let requests = requests.map(|bytes| Ok(Q::decode(bytes?)?)).boxed();
            Ok(one(Reply::new(handler(call, requests).await?)))
        });
    }

    pub(super) async fn call(&self, call: &Call, requests: Streaming<Bytes>) -> Answer<Replies> {
        let handler = self
            .handlers
            .get(call.path())
            .ok_or_else(|| not_served(call.method()))?;
        handler(call.clone(), requests).await
    }
}

async fn receive(call: &Call, mut requests: Streaming<Bytes>) -> Answer<Bytes> {
    let request = requests
        .message()
        .await?
        .ok_or_else(|| Refusal::invalid("The call has no request."))?;
    // Left unread, the end of the request would make the stream end with a reset.
    if requests.message().await?.is_some() {
        return Err(Refusal::invalid("The call has more than one request."));
    }
    fields::apply(call, &request)?;
    faults::apply(call, &request).await?;
    Ok(request)
}

fn one(reply: Reply) -> Replies {
    stream::iter([Ok(reply)]).boxed()
}

fn not_served(method: &str) -> Refusal {
    const FEATURES: [(&[&str], &str); 10] = [
        (
            &["ContainerExec"],
            "`modal container exec` and `modal shell ID` of SDK 1.3. Use the command of 1.4.3 or later",
        ),
        (
            &["Sx"],
            "persistent Sandboxes. Use an ordinary one, and snapshot_filesystem() to keep its files",
        ),
        (
            &["SandboxSnapshot", "SandboxRestore", "TaskSnapshotMemory"],
            "memory snapshots. Use snapshot_filesystem()",
        ),
        (&["Dict"], "modal.Dict. Keep the data in a Volume"),
        (&["Queue"], "modal.Queue. Keep the data in a Volume"),
        (&["Proxy"], "proxies. Leave proxy= out"),
        (&["SharedVolume"], "network file systems. Use a Volume"),
        (
            &["Class", "FunctionBindParams"],
            "classes (@app.cls). Use a plain @app.function",
        ),
        (
            &["Tunnel"],
            "modal.forward. Open the port with encrypted_ports= on a Sandbox",
        ),
        (
            &["TokenFlow"],
            "logging in. `sandlot run` and `sandlot env` set the token",
        ),
    ];
    let feature = FEATURES
        .iter()
        .find(|(prefixes, _)| prefixes.iter().any(|prefix| method.starts_with(prefix)));
    Refusal::unsupported(match feature {
        Some((_, feature)) => format!("sandlot does not support {feature}. ({method})"),
        None => format!(
            "sandlot does not serve {method:.100}. It stands in for Sandboxes and what they need."
        ),
    })
}
